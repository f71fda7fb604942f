"""The reference flow: a node, a once-effect, a wait with a timeout, and a last node.

It is here as a graph and as a workflow. Run as a program, it is a client that makes one call.
"""

import sys

import attrs

from stepwell import (
    START,
    Call,
    Flow,
    Signal,
    Wait,
    activity,
    context,
    labelled,
    refs,
    step,
    workflow,
)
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

verdict = Signal("approval", bool)


def refund(result, gated):
    context().resources.record("refund", context().key)
    if gated == "refund":
        context().resources.wait("gate")


@step(name="pay", undo=refund)
def pay_step(gated: str) -> None:
    work(context(), gated)


@step(effect="once")
def wire(gated: str) -> None:
    work(context(), gated)


@step(name="last")
def last_step(gated: str) -> None:
    work(context(), gated)


@workflow
async def ordering(patience: float = 3600, gated: str = "") -> Order:
    await pay_step(gated)
    receipt = await Call(charge, gated)
    await wire(gated)
    try:
        approved = await labelled("review", Wait(verdict, timeout=patience))
    except TimeoutError:
        approved = False
    finally:
        await last_step(gated)
    return Order(patience, gated, receipt, approved)


FLOWS = [order, ordering, charge]
KINDS = {"graph": order, "workflow": ordering}


def start(client, flow, **input):
    call = [order, Order(**input)] if flow is order else [ordering(**input)]
    return client.start(*call, id=flow.name)


CALLS = {
    "start": start,
    "signal": lambda client, flow: client.run(flow, flow.name).signal("approval", True, id="mail"),
    "suspend": lambda client, flow: client.run(flow, flow.name).suspend("audit", actor="ann"),
}

if __name__ == "__main__":
    url, schema, call, kind = sys.argv[1:]
    CALLS[call](Client(url, schema=schema, scope="acme"), KINDS[kind])
