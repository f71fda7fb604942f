"""A shop: reserve the stock, charge the card once, wait for the bank's webhook, and ship.

If the order fails, times out or is cancelled, what it has done is undone, newest first.
"""

from datetime import timedelta
from typing import Protocol

from stepwell import Fail, Retry, Signal, Wait, context, step, workflow


class Shop(Protocol):
    """The outside world, given as `resources=`. A `key` makes a call safe to repeat."""

    def reserve(self, item: str, key: str) -> str: ...
    def release(self, reservation: str) -> None: ...
    def charge(self, cents: int) -> str: ...
    def refund(self, receipt: str, key: str) -> None: ...
    def ship(self, reservation: str, key: str) -> str: ...


class Declined(Exception):
    """The bank has said no, so no money has moved."""


# The webhook's handler calls `client.run(order, order_id).signal(settled, True, id=event_id)`.
settled = Signal("settled", bool)


def release(reservation: str, item: str) -> None:
    context().resources.release(reservation)


def refund(receipt: str, cents: int) -> None:
    context().resources.refund(receipt, context().key)


@step(retry=Retry(attempts=5), undo=release)
def reserve(item: str) -> str:
    return context().resources.reserve(item, context().key)


# This bank takes no idempotency key, so a charge with an unknown outcome must wait for a person.
@step(effect="once", safe_errors=Declined, timeout=30, undo=refund, undo_retry=Retry(attempts=10))
def charge(cents: int) -> str:
    return context().resources.charge(cents)


@step(retry=Retry(attempts=5, delay=600))
def ship(reservation: str) -> str:
    return context().resources.ship(reservation, context().key)


@workflow
async def order(item: str, cents: int) -> str:
    reservation = await reserve(item)
    await charge(cents)
    if not await Wait(settled, timeout=timedelta(days=3)):
        raise Fail("the payment bounced")
    return await ship(reservation)
