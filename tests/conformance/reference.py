"""The reference flow: a node, a once-effect, a wait with a timeout, and a last node.

Run as a program, it is a client that makes one call.
"""

import sys

import attrs

from stepwell import START, Call, Flow, Wait, activity, refs
from stepwell_postgres import Client


@attrs.frozen
class Order:
    patience: float = 3600
    gated: str = ""
    """The node that waits at a gate after its work."""
    receipt: str | None = None
    approved: bool = False


def work(ctx, gated):
    ctx.resources.record(ctx.node, ctx.key)
    if gated == ctx.node:
        ctx.resources.wait("gate")


@activity(effect="once")
def charge(gated: str, ctx) -> str:
    work(ctx, gated)
    return "receipt"


F = refs(Order)
order = Flow("order", Order)
approval = order.signal("approval", into=F.approved)


@order.node
def pay(state, ctx):
    work(ctx, state.gated)
    return Call(charge, state.gated, into=F.receipt)


@order.node
def review(state):
    return Wait(approval, timeout=state.patience)


@order.node
def last(state, ctx):
    work(ctx, state.gated)


order.chain(START, pay, review, last)
order.edge(review, last, on="timeout")
FLOWS = [order, charge]

CALLS = {
    "start": lambda client: client.start(order, Order(), id="1"),
    "signal": lambda client: client.run(order, "1").signal(approval, True, id="mail"),
    "suspend": lambda client: client.run(order, "1").suspend("audit", actor="ann"),
}

if __name__ == "__main__":
    url, schema, call = sys.argv[1:]
    CALLS[call](Client(url, schema=schema, scope="acme"))
