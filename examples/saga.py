"""An order saga: reserve the stock, charge the card once, ship. What fails is undone."""

from typing import Protocol

import attrs

from stepwell import START, Call, Context, Flow, Retry, activity, refs


class Shop(Protocol):
    """The outside world. A `key` makes a call safe to repeat."""

    def reserve(self, item: str, key: str) -> str: ...
    def release(self, reservation: str) -> None: ...
    def charge(self, cents: int) -> str: ...
    def refund(self, receipt: str, key: str) -> None: ...
    def ship(self, reservation: str, key: str) -> str: ...


class Declined(Exception):
    """The bank has said no, so no money has moved."""


@attrs.frozen
class Order:
    item: str
    cents: int
    reservation: str = ""
    receipt: str | None = None
    tracking: str | None = None


F = refs(Order)
order = Flow("order", Order)


# This bank takes no idempotency key, so a charge with an unknown outcome must wait for a person.
@activity(effect="once", safe_errors=[Declined], timeout=30)
def charge(cents: int, ctx: Context[Shop]) -> str:
    return ctx.resources.charge(cents)


def release(state: Order, ctx: Context[Shop]) -> None:
    ctx.resources.release(state.reservation)


def refund(state: Order, ctx: Context[Shop]) -> None:
    if state.receipt:  # There is none if the order was cancelled before the charge began.
        ctx.resources.refund(state.receipt, ctx.key)


@order.node(retry=Retry(attempts=5), undo=release)
def reserve(state: Order, ctx: Context[Shop]):
    return {"reservation": ctx.resources.reserve(state.item, ctx.key)}


@order.node(undo=refund, undo_retry=Retry(attempts=10))
def pay(state: Order):
    return Call(charge, state.cents, into=F.receipt)


@order.node(retry=Retry(attempts=5, delay=600))
def ship(state: Order, ctx: Context[Shop]):
    return {"tracking": ctx.resources.ship(state.reservation, ctx.key)}


order.chain(START, reserve, pay, ship)
