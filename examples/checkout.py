"""A saga with two planted faults, for `explore` to find: see test_checkout.py."""

from datetime import timedelta

import attrs

from stepwell import END, START, Context, Fail, Flow, Retry, Wait, refs


class Bank:
    """It drops a charge whose key it has seen. A refund takes back a payment's charges, if any."""

    def __init__(self) -> None:
        self.charges: list[tuple[str, int]] = []
        self.keys: set[str | None] = set()

    def charge(self, payment: str, cents: int, key: str | None) -> None:
        if key is None or key not in self.keys:
            self.charges.append((payment, cents))
        self.keys.add(key)

    def refund(self, payment: str) -> None:
        self.charges = [charge for charge in self.charges if charge[0] != payment]


@attrs.frozen
class Order:
    cents: int
    payment: str = ""
    approved: bool = False
    shipped: bool = False


def checkout(*, forgets_key: bool = False, forgets_refund: bool = False) -> Flow:
    F, flow = refs(Order), Flow("checkout", Order)
    approval = flow.signal("approval", into=F.approved)

    def refund(state: Order, ctx: Context[Bank]) -> None:
        ctx.resources.refund(state.payment)

    # The undo is on the step before, since a charge that has failed may still have moved money.
    @flow.node(undo=refund)
    def prepare(state: Order, ctx: Context[Bank]):
        return {"payment": ctx.key}

    @flow.node(retry=Retry(attempts=5))
    def charge(state: Order, ctx: Context[Bank]) -> None:
        ctx.resources.charge(state.payment, state.cents, None if forgets_key else ctx.key)

    @flow.node
    def review(state: Order):
        return Wait(approval, timeout=timedelta(days=3))

    @flow.node
    def ship(state: Order):
        return {"shipped": True}

    @flow.node
    def reject(state: Order):
        raise Fail("not approved")

    flow.chain(START, prepare, charge, review)
    flow.edge(review, ship, when=F.approved)
    flow.edge(review, reject, otherwise=True)
    # A run that reaches END has completed, so nothing is undone.
    flow.edge(review, END if forgets_refund else reject, on="timeout")
    return flow
