"""A module of workflows and steps, as a user would give it to `stepwell worker`."""

from dataclasses import dataclass

from stepwell import Ask, Map, Signal, Sleep, Wait, step, workflow

payment = Signal("payment", bool)


@dataclass
class Item:
    name: str
    parcel: str | None = None


@step(undo=lambda receipt, cents: None)
def charge(cents: int) -> str:
    if cents < 0:
        raise ValueError("declined")
    return f"receipt {cents}"


@step
def ship(item: Item) -> str:
    return f"parcel of {item.name}"


@step(effect="once")
def wire(cents: int) -> Item:
    raise ConnectionError


@workflow
async def checkout(items: list[Item], cents: int) -> list[object]:
    try:
        receipt = await charge(cents)
    except ValueError:
        await Sleep(0)
        raise
    paid = await Wait(payment)  # <b>[red]as text
    gift = await Ask("Which gift?", Item, id="gift")
    count = 0
    for item in items:
        item.parcel = await ship(item)
        count += 1
    return [receipt, paid, count, await Map(ship, [gift])]


@workflow
async def payout(cents: int) -> str:
    return (await wire(cents)).name
