"""Random flows whose results do not depend on timing, so that any two drivers must agree.

Each is a line of stages. A stage's nodes run together and are joined, and each writes a digest of
all that the stages before it wrote: a step that is lost, repeated or out of order changes the end.
"""

import collections
import contextlib
import zlib
from typing import Annotated

import attrs
from hypothesis import strategies as st

from stepwell import (
    START,
    Ask,
    Fail,
    Flow,
    Limit,
    Map,
    Retry,
    Sleep,
    Wait,
    activity,
    errors,
    reducers,
)

nodes = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(
            ["plain", "once", "wait", "map", "flaky", "ask", "sleep", "map once"]
        ),
        "undo": st.booleans(),
    }
)
staged = st.fixed_dictionaries(
    {
        "stages": st.lists(st.lists(nodes, min_size=1, max_size=3), min_size=1, max_size=3),
        "fails": st.booleans(),
        "limited": st.booleans(),
    }
)


@attrs.frozen
class Tally:
    digests: Annotated[dict[str, int], reducers.merge()] = attrs.Factory(dict)
    visits: Annotated[int, reducers.sum()] = 0
    received: Annotated[int, reducers.sum()] = 0
    results: Annotated[tuple[int, ...], reducers.append()] = ()

    def digest(self):
        known = sorted(self.digests.items()), self.visits, self.received, sorted(self.results)
        return zlib.crc32(repr(known).encode())


class World:
    """The resources of such flows: what has happened outside the engine."""

    def __init__(self):
        self.effects = collections.defaultdict(list)
        """What each call of a once-effect returned, by its key."""
        self.undone, self.broken, self.calls = set(), set(), collections.Counter()

    async def work(self, ctx, result, *, once=False):
        self.calls[ctx.node, ctx.key] += 1
        if ctx.node in self.broken:
            raise Fail("broken")
        if once:
            self.effects[ctx.key].append(result)
        await self.pause()
        return result

    async def pause(self):
        pass


@activity
async def triple(n: int, ctx) -> int:
    return await ctx.resources.work(ctx, 3 * n)


@activity(effect="once")
async def triple_once(n: int, ctx) -> int:
    return await ctx.resources.work(ctx, 3 * n, once=True)


async def node(state, ctx):
    kind, digest = ctx.config, state.digest()
    writes = {"digests": {ctx.node: digest}, "visits": 1}
    await ctx.resources.work(ctx, writes, once=kind == "once")
    match kind:
        case "flaky" if ctx.attempt == 1:
            raise ValueError("once only")
        case "wait":
            return Wait(f"for {ctx.node}", writes=writes)
        case "ask":
            return Ask("?", into="received", id=ctx.node, writes=writes)
        case "sleep":
            return Sleep(0.001, writes=writes)
        case "map" | "map once":
            target = triple if kind == "map" else triple_once
            return Map(target, [digest, 1, 2], into="results", limit=2, writes=writes)
        case "fail":
            raise Fail("planned")
    return writes


async def undo(state, ctx):
    ctx.resources.undone.add((ctx.node, state.digests[ctx.node]))


def build(spec):
    """The flows to serve, the first of which is the one to start."""
    flow = Flow("staged", Tally, limits=[Limit(concurrency=1)] * spec["limited"])
    last = [[{"kind": "fail", "undo": False}]] * spec["fails"]
    stages = []
    for number, stage in enumerate(spec["stages"] + last):
        stages.append([f"n{number}{place}" for place in range(len(stage))])
        for name, options in zip(stages[-1], stage, strict=True):
            flow.node(
                node,
                name=name,
                config=options["kind"],
                retry=Retry(2, delay=0),
                effect="once" if options["kind"] == "once" else None,
                undo=undo if options["undo"] else None,
            )
            if options["kind"] == "wait":
                flow.signal(f"for {name}", into="received")
    flow.chain(START, *stages)
    return [flow, triple, triple_once]


def send_signals(run, flow):
    """Every one, or again."""
    for name in flow.document["signals"]:
        with contextlib.suppress(errors.AlreadyTerminal):
            run.signal(name, int(name[-2:]), id=name)


def feed(run, flow):
    send_signals(run, flow)
    for question in run.questions():
        run.answer(question, 1000)


def outcome(run):
    seen = run.describe()
    return seen.status, seen.failure and seen.failure.message, seen.state.digest()
