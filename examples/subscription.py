"""A subscription that bills each month for years, chases failed payments, and can be ended."""

import calendar
from datetime import datetime, timedelta
from typing import Annotated, Protocol

import attrs

from stepwell import (
    END,
    START,
    Call,
    Context,
    Fail,
    Flow,
    Limit,
    Retry,
    Sleep,
    Wait,
    activity,
    reducers,
    refs,
)


class Payments(Protocol):
    def charge(self, customer: str, cents: int, key: str) -> str | None:
        """A receipt, or None if the card is declined."""


@attrs.frozen
class Bill:
    customer: str
    cents: int


@attrs.frozen
class Subscription:
    customer: str
    cents: int
    since: datetime
    months: Annotated[int, reducers.sum()] = 0
    # The state stays small however long it runs, and compaction does the same for its history.
    receipts: Annotated[tuple[str, ...], reducers.append(keep=12)] = ()
    receipt: str = ""
    lapsed: bool = False


@activity(
    retry=Retry(attempts=5),
    limits=[Limit(rate=25, per=1), Limit(concurrency=1, key="customer")],
)
def charge(bill: Bill, ctx: Context[Payments]) -> str:
    if receipt := ctx.resources.charge(bill.customer, bill.cents, ctx.key):
        return receipt
    raise Fail("the card was declined")


F = refs(Subscription)
subscription = Flow("subscription", Subscription)
new_price = subscription.signal("new_price", into=F.cents)
new_card = subscription.signal("new_card", keep=False)
leave = subscription.signal("leave")


@subscription.node
def bill(state: Subscription):
    return Call(charge, Bill(state.customer, state.cents), into=F.receipt)


@subscription.node
def paid(state: Subscription):
    return {"months": 1, "receipts": [state.receipt]}


@subscription.node
def serve(state: Subscription):
    year, month = divmod(state.since.year * 12 + state.since.month - 1 + state.months, 12)
    day = min(state.since.day, calendar.monthrange(year, month + 1)[1])
    return Sleep(state.since.replace(year, month + 1, day), unless=[new_price, leave])


@subscription.node
def chase(state: Subscription):
    return Wait(new_card, timeout=timedelta(days=14), unless=[leave])


@subscription.node
def lapse(state: Subscription):
    return {"lapsed": True}


subscription.chain(START, bill, paid, serve, bill)
subscription.edge(serve, serve, on=new_price)
subscription.edge(serve, END, on=leave)
subscription.edge(bill, chase, on="error")
subscription.edge(chase, bill)
subscription.edge(chase, END, on=leave)
subscription.edge(chase, lapse, on="timeout")
