"""With a restart at every moment, a random workflow does what CPython does with its function."""

import asyncio
import collections
import contextlib
import dataclasses
import linecache
import logging
import os
import re
import warnings

import hypothesis
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwell import All, RunCancelled, RunFailed, Signal, Sleep, Wait, events, step, workflow
from stepwell.testing import Runner
from tests.property.functions import Writer

COUNT = int(os.environ.get("STEPWELL_FUNCTIONS", 5 * settings().max_examples))
_ROUNDS = 12
ping = Signal("ping", int)


class Declined(Exception):
    def __init__(self, code):
        super().__init__(f"declined with {code}")
        self.code = code


class Refused(Declined):
    pass


@dataclasses.dataclass
class Box:
    n: int
    items: list[int]


class World:
    """What the function and its steps have done."""

    log, rounds = None, 0

    @classmethod
    def begin(cls):
        cls.log, cls.rounds = [], 0
        return cls.log


def see(*values):
    def shown(value):
        return (
            (type(value), str(value), getattr(value, "code", None))
            if isinstance(value, BaseException)
            else value
        )

    text = repr([shown(value) for value in values])
    World.log.append(re.sub(r" at 0x\w+|cannot access [^\"]*", "", text))


def is_spent():
    World.rounds += 1
    return World.rounds > _ROUNDS


def inc(tag: int, n: int) -> int:
    see(tag, n)
    return n + 1


async def flaky(tag: int, n: int) -> int:
    see(tag, n)
    if n % 3:
        raise (Declined, Refused)[n % 3 - 1](n)
    return n


def add(tag: int, numbers: list[int]) -> int:
    see(tag, numbers)
    return sum(numbers)


def listed(tag: int, n: int) -> list[int]:
    see(tag, n)
    return [n, tag]


def double(n: int) -> int:
    return 2 * n


async def plain(n):
    return n


FUNCTIONS = {f.__name__: f for f in (inc, flaky, add, listed, double)}
COMMON = {
    "see": see,
    "note": lambda n: see(n) or n,
    "pick": lambda *ns, last: sum(ns) - last,
    "is_spent": is_spent,
    "plain": plain,
    "ping": ping,
    "deque": collections.deque,
    "Box": Box,
    "Declined": Declined,
    "Refused": Refused,
    "__name__": __name__,
    "suppress": contextlib.suppress,
    "nullcontext": contextlib.nullcontext,
    "CancelledError": asyncio.CancelledError,
}
DURABLE = {name: step(function) for name, function in FUNCTIONS.items()}
DURABLE |= {"Sleep": Sleep, "Wait": Wait, "All": All, "STEPS": [DURABLE["inc"], DURABLE["flaky"]]}


def define(source, names):
    linecache.cache["<generated>"] = len(source), None, source.splitlines(True), "<generated>"
    with warnings.catch_warnings(action="ignore"):
        exec(compile(source, "<generated>", "exec"), namespace := COMMON | names)
    return namespace["function"]


def under_cpython(source, cancel_at):
    """Returns the calls, the ending, and how many durable awaits there were."""
    count, log = 0, World.begin()

    class Later:
        def __init__(self, run):
            self.run = run

        def __await__(self):
            nonlocal count
            if (count := count + 1) == cancel_at:
                raise asyncio.CancelledError
            result = self.run()
            return (yield from result.__await__()) if asyncio.iscoroutine(result) else result

    names = {n: lambda *a, f=f, **k: Later(lambda: f(*a, **k)) for n, f in FUNCTIONS.items()}
    names |= {"Sleep": lambda _: Later(lambda: None), "Wait": lambda _: Later(lambda: 4)}
    names["All"] = lambda calls: Later(lambda: [call.run() for call in calls])
    names["STEPS"] = [names["inc"], names["flaky"]]
    try:
        define(source, names)(2, [1, 2]).send(None)
    except StopIteration as stop:
        ending = "completed", stop.value
    except asyncio.CancelledError:
        ending = "cancelled", None
    except Exception as error:
        ending = failed(type(error).__name__, str(error))
    return log, ending, count


def failed(kind, message):
    return "failed", (
        kind,
        "" if kind in ("UnboundLocalError", "NameError", "ExceptionGroup") else message,
    )


def under_stepwell(flow, cancel_at, *, restarts):
    log, runner, count = World.begin(), Runner([flow], auto=False), 0
    run = runner.start(flow(2, [1, 2]))
    while True:
        if (moment := runner.step()) is None:
            [wait] = run.describe().waits
            run.signal(ping, 4) if wait.signals else runner.advance(0) or wait_out(runner, wait)
        elif moment.run.id == run.id:
            if moment.run.ending:
                break
            arrivals = [
                e for e in moment.events if isinstance(e, events.Scheduled) and e.node[0] != "("
            ]
            if arrivals and (count := count + 1) == cancel_at:
                stop_before_it_begins(runner, run, moment)
        if restarts:
            runner.restart()
    try:
        return log, ("completed", run.result())
    except RunCancelled:
        return log, ("cancelled", None)
    except RunFailed as error:
        return log, failed(error.failure.type, error.failure.message)


def wait_out(runner, wait):
    runner._worker.clock = int(wait.until.timestamp() * 10**6)


def stop_before_it_begins(runner, run, moment):
    for child in moment.children:
        runner.lookup(child.run.id).cancel()
    run.cancel()


@settings(max_examples=COUNT)
@given(st.randoms(use_true_random=True))
def test_a_workflow_does_what_cpython_does(random):
    count, least = 0, random.randint(1, 4)
    while count < least:  # Many end before they have come to that many awaits.
        with contextlib.suppress(
            SyntaxError
        ):  # Such as a `:=` in the wrong part of a comprehension.
            *_, count = under_cpython(source := Writer(random).function(), None)
    hypothesis.note(source)
    cancel_at = random.randint(1, count) if random.randrange(3) == 0 else None
    hypothesis.note(f"cancelled at await {cancel_at}")
    log, ending, count = under_cpython(source, cancel_at)
    hypothesis.event(ending[0])
    hypothesis.event(f"awaits: {min(count, 10)}")
    flow = workflow(define(source, DURABLE))
    logging.disable()
    try:
        for restarts in [True, False][: 1 + (random.randrange(4) == 0)]:
            assert under_stepwell(flow, cancel_at, restarts=restarts) == (log, ending)
    finally:
        logging.disable(logging.NOTSET)
