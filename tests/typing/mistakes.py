"""Planted mistakes. Each type checker must report the lines that end in `# wrong`, and no other.

This is never run.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, assert_type

from stepwell import (
    All,
    Ask,
    Call,
    Flow,
    Map,
    Signal,
    Sleep,
    Wait,
    activity,
    labelled,
    step,
    workflow,
)
from stepwell.testing import Runner
from stepwell_postgres import AsyncClient, Client


@dataclass
class Item:
    name: str


payment, gift, nudge = Signal("payment", bool), Signal("gift", Item), Signal("nudge")
counts, remark = Signal("counts", list[int]), Signal("remark", str | None)


@step
def charge(cents: int) -> str:
    return str(cents)


@step(timeout=timedelta(seconds=5))
async def ship(item: Item, *, express: bool = False) -> int:
    return len(item.name) + express


@workflow
async def checkout(items: list[Item], cents: int) -> Item:
    await charge(cents)
    return items[0]


@workflow(name="again")
async def repeat(times: int) -> list[str]:
    return await Map(charge, range(times))


@activity
def measure(word: str) -> int:
    return len(word)


graph = Flow("graph", Item)


@step(retries=3)  # wrong
def misspelt() -> None: ...


@workflow  # wrong
def not_async() -> None: ...


def number(value: int) -> int:
    return value


def text(value: str) -> str:
    return value


@workflow
async def right(item: Item) -> None:
    assert_type(await charge(5), str)
    assert_type(await ship(item, express=True), int)
    assert_type(await checkout([item], cents=5), Item)
    assert_type(await Call(repeat(1), timeout=60), list[str])
    assert_type(await labelled("first", charge(5)), str)
    assert_type(await Sleep(1), None)
    assert_type(await Wait(payment, timeout=5), bool)
    assert_type(await Wait(nudge), None)
    assert_type(await Wait(counts), list[int])
    assert_type(await Wait(payment, gift), bool | Item)
    assert_type(await Wait(payment, gift, nudge), bool | Item | None)
    assert_type(await Wait(remark), str | None)
    assert_type(await Ask("Why?"), str)
    assert_type(await Ask("Which?", Item), Item)
    assert_type(await Ask("Which?", Item | None), Item | None)
    assert_type(await Ask("Which?", Literal["a", "b"]), Literal["a", "b"])
    assert_type(await All([charge(1), charge(2)]), list[str])
    assert_type(await All(charge(n) for n in range(3)), list[str])
    assert_type(await All([charge(1)], return_exceptions=True), list[str | Exception])
    assert_type(await Map(ship, [item], limit=2), list[int])
    assert_type(await Map(charge, [1], return_exceptions=True), list[str | Exception])
    await All([charge(1), ship(item)])
    await Wait(payment, "by name")
    await Wait(payment, gift, nudge, counts)
    assert_type(await Map(measure, ["a"]), list[int])
    assert_type(await Map(graph, [item]), list[Item])
    assert_type(await Map(graph, [{"name": "pen"}], return_exceptions=True), list[Item | Exception])


@workflow
async def arguments(item: Item) -> None:
    await charge("5")  # wrong
    await charge()  # wrong
    await charge(5, 6)  # wrong
    await ship(item, expres=True)  # wrong
    await ship(item, True)  # wrong
    await checkout([5], 5)  # wrong
    await repeat("twice")  # wrong
    await Map(charge, ["5"])  # wrong
    await Map(charge, [{"cents": 5}])  # wrong
    await Map(checkout, [[item]])  # wrong
    await Map(measure, [5])  # wrong
    await All([charge])  # wrong
    await Sleep("long")  # wrong
    await Wait(payment, timeout="long")  # wrong


@workflow
async def results(item: Item) -> int:
    number(await charge(5))  # wrong
    text(await ship(item))  # wrong
    text(charge(5))  # wrong
    text(await checkout([item], 5))  # wrong
    text(await Call(repeat(1), timeout=60))  # wrong
    number(await labelled("first", charge(5)))  # wrong
    text(await Wait(payment))  # wrong
    text(await Wait(nudge))  # wrong
    text(await Wait(remark))  # wrong
    number(await Wait(payment, gift))  # wrong
    number(await Wait(payment, gift, nudge))  # wrong
    number(await Ask("Why?"))  # wrong
    text(await Ask("Which?", Item))  # wrong
    text(await Ask("Why?", str | None))  # wrong
    number((await All([charge(1)]))[0])  # wrong
    text((await All([charge(1)], return_exceptions=True))[0])  # wrong
    number((await Map(charge, [1]))[0])  # wrong
    text((await Map(charge, [1], return_exceptions=True))[0])  # wrong
    return await charge(5)  # wrong


def blocking(client: Client, runner: Runner, anything: Any) -> None:
    run = client.start(checkout([Item("pen")], 5), id="1")
    assert_type(run.result(), Item)
    assert_type(runner.start(charge(5)).result(), str)
    assert_type(client.run(checkout, "1").result(), Item)
    assert_type(client.start_many([repeat(1)])[0].result(), list[str])
    run.signal(payment, True)
    run.signal(gift, Item("pen"), id="1")
    run.signal(counts, [])
    run.signal(remark, None)
    run.signal(nudge)
    run.signal("payment", anything)
    run.signal("nudge")
    run.answer("which", Item("pen"))
    client.schedule("daily").set(repeat(1), every=86_400)

    client.start(checkout([], "5"))  # wrong
    client.start(checkout)  # wrong
    text(run.result())  # wrong
    number(runner.start(charge(5)).result())  # wrong
    text(client.run(checkout, "1").result())  # wrong
    run.signal(payment, "yes")  # wrong
    run.signal(payment)  # wrong
    run.signal(payment, None)  # wrong
    run.signal(gift, {"name": "pen"})  # wrong
    run.signal(counts, ["1"])  # wrong
    run.signal(remark, 5)  # wrong
    run.signal(nudge, True)  # wrong


async def awaiting(client: AsyncClient) -> None:
    run = await client.start(repeat(1))
    assert_type(await run.result(), list[str])
    assert_type(await run.signal(payment, True), bool)
    await run.signal(nudge)

    text(await run.result())  # wrong
    await run.signal(payment, "yes")  # wrong
    await run.signal(payment)  # wrong
