"""The flows of the fixtures. Stored runs refer to their fingerprints, so only ever add to them.

Their resources are a `Ledger`. While a fixture is made its gates are closed, so some nodes hang or
kill their worker. When its runs are finished, the gates are open.
"""

# ruff: noqa: RUF009 (the defaults of `Values` are immutable)

import asyncio
import ctypes
import dataclasses
import enum
import os
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import pydantic

from stepwell import (
    END,
    START,
    All,
    Ask,
    Call,
    ChildFailure,
    Fail,
    Flow,
    Limit,
    Map,
    Replace,
    Retry,
    Route,
    Signal,
    Sleep,
    Wait,
    activity,
    changed,
    context,
    exists,
    reducers,
    refs,
    register_type,
    step,
    workflow,
)

FAR = datetime(2200, 1, 1, tzinfo=UTC)
CENTURY = timedelta(days=36_500)
GATES = ("mended", "late", "held")
AT_ONCE = Retry(2, delay=0)


class Ratio(Fraction):
    pass


register_type(
    Ratio, stored_as=tuple[int, int], encode=Ratio.as_integer_ratio, decode=lambda p: Ratio(*p)
)
Colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"})
Access = enum.Flag("Access", ["READ", "WRITE"])


@attrs.frozen
class Card:
    number: str


@dataclasses.dataclass(frozen=True)
class Cash:
    cents: int = 0


class Point(NamedTuple):
    x: float
    y: float


class Extras(TypedDict):
    note: str
    rank: NotRequired[int]


class Customer(pydantic.BaseModel):
    name: str
    since: date


@attrs.frozen
class Values:
    text: str = "é\0\ud800"
    big: int = 2**70
    infinite: float = float("inf")
    money: Decimal = Decimal("1.10")
    id: UUID = UUID(int=7)
    raw: bytes = b"\xff\0"
    day: date = date(2024, 2, 29)
    hour: time = time(2, 30)
    when: datetime = datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
    length: timedelta = timedelta(days=1, seconds=0.5)
    colour: Colour = Colour.RED
    access: Access = Access.READ | Access.WRITE
    size: Literal["s", "m"] = "m"
    pair: tuple[int, bool] = (1, True)
    members: frozenset[int] = frozenset({1, 2})
    by_number: dict[int, str] = attrs.Factory(lambda: {1: "a"})
    payment: Card | Cash = Cash(5)
    point: Point = Point(0.5, 1.0)
    extras: Extras = attrs.Factory(lambda: {"note": "n"})
    customer: Customer = attrs.Factory(lambda: Customer(name="Ann", since=date(2020, 1, 1)))
    ratio: Ratio = Ratio(1, 3)
    anything: Any = attrs.Factory(lambda: {"a": [1, None, 2.5]})


V = refs(Values)
values = Flow("values", Values, version="1")
values.signal("go")
values.node(lambda state: Wait("go", writes={"payment": Card("4242")}), name="wait")
values.node(lambda state: {"money": state.money * 2, "ratio": Ratio(2, 3)}, name="double")
values.edge(START, "wait", when=(V.money > 1) & (V.colour == Colour.RED) | ~exists(V.anything))
values.edge("wait", "double", when=~changed(V.size) & (V.big >= V.point.x))


@attrs.frozen
class State:
    mode: str = ""
    n: int = attrs.field(default=0, validator=attrs.validators.ge(0))
    filler: str = ""
    trail: Annotated[tuple[str, ...], reducers.append()] = ()
    recent: Annotated[tuple[str, ...], reducers.append(keep=2)] = ()
    table: Annotated[dict[str, int], reducers.merge()] = attrs.Factory(dict)
    cards: Annotated[tuple[Card, ...], reducers.union(by="number")] = ()
    winner: Annotated[str | None, reducers.first()] = None
    latest: Annotated[int, reducers.last()] = 0
    total: Annotated[int, reducers.sum()] = 0
    results: list[int | None] = attrs.Factory(list)
    errors: list[ChildFailure] = attrs.Factory(list)


F = refs(State)


def _flow(name, **options):
    flow = Flow(name, State, **options)
    flow.signal("go")
    return flow


def _mark(state, ctx):
    return {"trail": [ctx.node]}


def until_mended(state, ctx):
    if not (ctx.resources.directory / "mended").exists():
        raise ValueError("not mended yet")


def _flaky(state, ctx):
    if ctx.attempt == 1:
        raise ValueError("try again")


# One superstep whose results wait for a sibling's retry, then waits of every kind, and a join.
wide = _flow("wide")
wide.signal("number", into=F.n)
wide.signal("fleeting", keep=False)


@wide.node
def write(state, ctx):
    ctx.emit({"progress": 1})
    ctx.publish("news", {"run": ctx.run_id})
    writes = {"recent": ["a", "b"], "table": {"a": 1}, "cards": [Card("1")], "winner": "write"}
    return Route("side", writes | {"total": Replace(2), "latest": 1})


wide.node(lambda state: {"recent": ["c"], "winner": Replace(None), "total": 1}, name="rewrite")
wide.node(_flaky, name="flaky", retry=AT_ONCE)
wide.node(lambda state: Wait("number", timeout=CENTURY, unless="go"), name="listen")
wide.node(lambda state: Ask("How many?", into=F.n, id="count", data={"max": 3}), name="ask")
wide.node(lambda state: Sleep(FAR, unless="go"), name="doze")
wide.node(lambda state: Sleep(0), name="blink")
wide.node(lambda state: {"n": "text"}, name="wrong")
wide.node(_mark, name="handle")
wide.node(_mark, name="joined")
wide.edge(START, ["write", "flaky", "listen", "ask", "doze", "blink", "wrong"])
wide.edge("write", "rewrite", on="side")
wide.edge("wrong", "handle", on="error")
wide.edge("handle", END, when=F.n > 100)
wide.edge(["flaky", "ask"], "joined")
wide.edge("joined", END, when=F.n > 0)
wide.edge("joined", END, otherwise=True)
for node in ("listen", "doze"):
    wide.edge(node, END, on="go")


# A child. Its mode says whether it completes, fails or waits.
part = _flow("part", output=F.n)


@part.node
def work(state, ctx):
    if state.mode == "fail":
        until_mended(state, ctx)
    return Wait("go") if state.mode == "wait" else None


part.edge(START, work)


@activity(retry=AT_ONCE, limits=Limit(concurrency=100, rate=1000, key="input", per_scope=True))
def double(n: int) -> int:
    return 2 * n


def _parts(*modes):
    return [State(mode, n) for n, mode in enumerate(modes, start=1)]


family = _flow("family")
family.signal("enough")


@family.node(undo=lambda state: None)
def spawn(state):
    match state.mode:
        case "map":
            inputs = _parts("wait", "", "fail", "wait", "wait", "")
            return Map(part, inputs, into=F.results, errors=F.errors, limit=2, unless="enough")
        case "all":
            return All([Call(double, 4, into=F.total), Call(part, State("wait", 5), into=F.n)])
    return Call(part, State(state.mode, 9), into=F.n)


family.node(_flaky, name="sibling", retry=AT_ONCE)
family.edge(START, ["spawn", "sibling"])
family.edge("spawn", END, on="enough")

# A parent with no undo, so that it can be forked and retried in the middle of its wait.
plain = _flow("plain")
plain.node(lambda state: Map(part, _parts(state.mode, ""), into=F.results), name="spawn")
plain.edge(START, "spawn")


def _book(state, ctx):
    if state.mode == "doubt":
        raise ConnectionResetError
    return _mark(state, ctx)


def _undo_book(state, ctx):
    if state.mode == "bad undo":
        until_mended(state, ctx)


saga = _flow("saga")
saga.node(_book, name="book", undo=_undo_book, undo_retry=AT_ONCE)


@saga.node(effect="once", undo=lambda state: None, timeout=1)
def charge(state, ctx):
    if state.mode == "late":
        ctx.resources.wait("late")
    if state.mode == "unknown":
        until_mended(state, ctx)
    return {"trail": ["charge"], "total": 5}


@saga.node
def ship(state):
    if state.mode in ("fail", "bad undo"):
        raise Fail("no stock")
    return Wait("go")


saga.node(_mark, name="notify", undo=lambda state: None)
saga.chain(START, "book", charge, [ship, "notify"])

# Its second wait ends with an outcome that no edge takes, after it has written to the state.
unhandled = _flow("unhandled")
unhandled.signal("number", into=F.n)
unhandled.node(lambda state: Wait("go", unless="number"), name="wait")
unhandled.edge(START, "wait")


def _risky(state, ctx):
    if not (ctx.resources.directory / "mended").exists():
        ctx.resources.record("risky", ctx.run_id)
        if state.mode == "kill":
            os._exit(1)
        ctx.resources.wait("mended")


risky = _flow("risky")
risky.node(_risky, name="work", undo=lambda state: None)
risky.edge(START, "work")

effect = _flow("effect")
effect.node(_risky, name="work", effect="once")
effect.edge(START, "work")

limited = _flow("limited", limits=Limit(concurrency=1, key=F.mode))
limited.node(_risky, name="work")
limited.edge(START, "work")


def _stall(state, ctx):
    if not ctx.resources.entries("stalled"):
        ctx.resources.record("stalled")
        ctypes.PyDLL(None).pause()  # A `PyDLL` keeps the GIL.


stalling = _flow("stalling")
stalling.node(_stall, name="work")
stalling.edge(START, "work")

timers = _flow("timers")
timers.node(lambda state: Sleep(3), name="sleep")
timers.node(_flaky, name="flaky", retry=Retry(2, delay=3, factor=1.5, max_delay=9, jitter=0))
timers.edge(START, ["sleep", "flaky"])

# Long enough for a snapshot and a baseline, which hold what it would have to undo.
long = _flow("long", max_steps=500, max_bytes=2**20, max_unread=50)
long.node(lambda state: {"n": state.n + 1, "filler": f"{state.n:0>200}"}, name="count")
long.node(lambda state: Wait("go"), name="rest")
for name in ("first", "second"):
    long.node(_mark, name=name, undo=lambda state: None)
long.chain(START, "first", "second", "count")
long.edge("count", "count", when=F.n < 110)
long.edge("count", "rest", otherwise=True)


_go = Signal("go")


@step(undo=lambda result, name: None)
def label(name: str) -> str:
    return f"{name:.<300}"


@step
def refuse(code: int) -> None:
    raise KeyError(code)


@workflow
async def errand(mode: str) -> list[object]:
    """It changes an item in place, keeps a long result, and catches a step's exception."""
    found = [*range(20)]
    text = await label("first")
    found[10] = len(await label("second"))
    try:
        await refuse(7)
    except KeyError as error:
        found.append(error.args[0])
    try:
        await Wait(_go)
    except asyncio.CancelledError:
        await Wait(_go)
        raise
    if mode == "fail":
        await label("third")
        raise Fail("its own code fails after a step")
    return [text, found]


@step
def linger(mode: str) -> str:
    context().resources.record("linger", mode)
    context().resources.wait("held")
    return mode


@workflow
async def overtaken(mode: str) -> str:
    """It is suspended during its step, so where it goes next is stored with the step's result."""
    said = await linger(mode)
    if said == "fail":
        raise Fail("its own code fails after a step")
    await Wait(_go)
    return said


UNCHANGED = [values, wide, part, double, family, plain, saga, unhandled]
UNCHANGED += [risky, effect, limited, stalling, timers, long, errand, overtaken]
