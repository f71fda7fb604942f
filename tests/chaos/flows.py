"""The mixed runs of the chaos test. Each carries its number, and its result follows from that."""

import asyncio
from typing import Annotated

import attrs

from stepwell import (
    START,
    Call,
    Fail,
    Flow,
    Limit,
    Map,
    Retry,
    Signal,
    Sleep,
    Wait,
    activity,
    context,
    reducers,
    refs,
    step,
    workflow,
)


@attrs.frozen
class Job:
    number: int
    total: Annotated[int, reducers.sum()] = 0
    parts: Annotated[tuple[int, ...], reducers.append()] = ()


F = refs(Job)


async def one(state):
    return {"total": 1}


def one_on_a_thread(state):
    return {"total": 1}


async def one_at_the_second_attempt(state, ctx):
    if ctx.attempt == 1:
        raise ConnectionError
    return {"total": 1}


@activity(effect="once")
async def charge(number: int, ctx) -> int:
    ctx.resources.record("charged", number)
    await asyncio.sleep(0.002)
    return 1


@activity(limits=Limit(concurrency=20))
async def double(n: int) -> int:
    return 2 * n


chain = Flow("chain", Job)
chain.node(one_at_the_second_attempt, name="flaky", retry=Retry(2, delay=0.01))
chain.node(one_on_a_thread, name="thread")
chain.node(lambda state: Sleep(0.05, writes={"total": 1}), name="sleep")
chain.chain(
    START, chain.node(one, name="first"), ["flaky", "thread", "sleep"], chain.node(one, name="last")
)

signalled = Flow("signalled", Job)
add = signalled.signal("add", into=F.parts)
signalled.node(lambda state: Wait(add, writes={"total": 1}), name="wait")
signalled.edge(START, "wait")
signalled.edge("wait", "wait", when=F.total < 3)
signalled.edge("wait", signalled.node(one, name="last"), otherwise=True)

fan_out = Flow("fan-out", Job)
fan_out.edge(START, fan_out.node(lambda s: Map(double, [s.number, 1, 2], into=F.parts), name="map"))

saga = Flow("saga", Job)


@saga.node(undo=lambda state, ctx: ctx.resources.record("refunded", state.number))
def pay(state):
    return Call(charge, state.number, into=F.total)


@saga.node
async def ship(state):
    if is_refunded(state.number):
        raise Fail("out of stock")


saga.chain(START, pay, ship)

more, never = Signal("add", list[int]), Signal("never")


@step(undo=lambda result, number: context().resources.record("refunded", number))
def reserve(number: int) -> int:
    return 1


@step(effect="once")
async def debit(number: int) -> int:
    context().resources.record("charged", number)
    await asyncio.sleep(0.002)
    return 1


@step
async def triple(n: int) -> int:
    return 3 * n


@step
def close(number: int, total: int, parts: list[int]) -> None:
    context().resources.record("closed", number, total, *parts)


@workflow
async def order(number: int) -> Job:
    total, parts = 0, []
    try:
        total += await reserve(number)
        total += await debit(number)
        for _ in range(3):
            parts += await Wait(more)
        parts += await Map(triple, [number, 1])
        if ending_of(number) == "failed":
            raise Fail("out of stock")
        if ending_of(number) == "cancelled":
            await Wait(never)
        return Job(number, total, tuple(parts))
    finally:
        await close(number, total, parts)


KINDS = [chain, signalled, fan_out, saga, order]
FLOWS = [*KINDS, charge, double]


def kind_of(number):
    return KINDS[number % len(KINDS)]


def ending_of(number):
    if kind_of(number) is order:
        return ["failed", "cancelled", "completed"][number % 3]
    return "failed" if is_refunded(number) else "completed"


def is_refunded(number):
    return (kind_of(number) is saga and number % 3 == 0) or (
        kind_of(number) is order and ending_of(number) != "completed"
    )


def expected(number):
    """The last state of a graph, or what a workflow has gathered when it comes to its end."""
    total, parts = {
        chain: (5, ()),
        signalled: (4, (1, 2, 3)),
        fan_out: (0, (2 * number, 2, 4)),
        saga: (1, ()),
        order: (2, (1, 2, 3, 3 * number, 3)),
    }[kind_of(number)]
    return Job(number, total, parts)
