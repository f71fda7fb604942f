"""What a workflow's locals may be, and what storing them costs."""

import collections
import contextlib
import dataclasses
import enum
import io
import itertools
import logging
import re
import traceback
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import attrs
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwell import All, Wait, errors, register_type, step, workflow
from stepwell.testing import Runner, explore
from stepwell.workflows.frames.edits import edits
from stepwell.workflows.frames.frame import Frame
from tests.workflows.running import echo, go, restarting, stored


class Colour(enum.Enum):
    RED = (1, 2)


class Rights(enum.Flag):
    READ, WRITE = 1, 2


class Point(NamedTuple):
    x: int
    y: list[int]


@attrs.frozen(cache_hash=True)
class Key:
    name: str


@dataclasses.dataclass(slots=True)
class Link:
    next: "Link | None"


class Message(pydantic.BaseModel):
    text: str
    tags: list[Key] = []
    model_config = pydantic.ConfigDict(arbitrary_types_allowed=True)


class Plain:
    def __init__(self, n):
        self.n = n

    def __eq__(self, other):
        return self.n == other.n


class Vector(list):
    pass


register_type(Vector, stored_as=list[int], encode=list, decode=Vector)
MISSING, SHARED, log = object(), [], logging.getLogger(__name__)


def samples():
    return [
        *(None, 2**70, -0.0, float("inf"), "é\0" * 50, b"\xff" * 99, Decimal("1.10"), 1j),
        *(datetime(2030, 1, 1, tzinfo=UTC), Path("a/b"), Fraction(1, 3), range(1, 9, 2)),
        *(re.compile("a+", re.I), slice(1, None), bytearray(b"ab"), (1, [2]), frozenset([(1,)])),
        *({Key("k"): {Key("m")}}, Colour.RED, Rights.READ | Rights.WRITE, Point(1, [2])),
        *(Link(Link(None)), Message(text="hi", tags=[Key("t")]), Plain([1]), Vector([1])),
        *(collections.Counter("aab"), collections.OrderedDict(b=1, a=2), {1: 2, (3,): 4}),
        *(collections.defaultdict(list, a=[1]), collections.deque([1], maxlen=2)),
    ]


def test_each_kind_of_value_comes_back():
    @workflow
    async def flow() -> bool:
        _ = Colour, Rights, Point, Link, Message, Plain, Vector
        values = samples()
        await echo()
        values[-2]["b"].append(1), values[-1].extend([2, 3]), values[-6].append(2)
        await echo()
        again = samples()
        again[-2]["b"].append(1), again[-1].extend([2, 3]), again[-6].append(2)
        assert [(type(v), v) for v in values] == [(type(v), v) for v in again]
        return True

    assert restarting(flow()).result()


def test_what_the_function_names_is_itself_after_a_restart():
    @workflow
    async def flow() -> list[bool]:
        import json

        def helper():
            return json.dumps(limit)

        marker, shared, say, tool, limit = MISSING, SHARED, log.info, echo, 3
        await echo()
        say("%s", await tool(1))
        return [marker is MISSING, shared is SHARED, helper() == "3"]

    assert restarting(flow()).result() == [True] * 3


def test_cycles_and_long_chains_are_stored():
    @workflow
    async def flow() -> int:
        ring, chain = [], None
        ring.append((ring, 1))
        for _ in range(5000):
            chain = Link(chain)
        await echo()
        length = 0
        while chain:
            chain, length = chain.next, length + 1
        return length * (ring[0][0] is ring)

    assert restarting(flow()).result() == 5000


def test_loops_keep_their_place_in_each_container():
    @workflow
    async def flow() -> list[object]:
        table, seen = collections.OrderedDict(a=1, b=2), []
        for key, value in table.items():
            table["b"] = await echo(9)
            seen.append([key, value])
        for n, (a, b) in enumerate(zip(collections.deque([1, 2]), b"xy", strict=True), 5):
            seen.append([n, a, await echo(b)])
        for n in itertools.count(7, 2):
            if await echo(n) > 9:
                break
        seen.append(n)
        return seen + sorted([await echo(n) for n in {1, 2, 3}])

    assert restarting(flow()).result() == [
        ["a", 1],
        ["b", 9],
        [5, 1, 120],
        [6, 2, 121],
        11,
        1,
        2,
        3,
    ]


def test_what_is_used_between_two_awaits_is_not_stored():
    @workflow
    async def flow() -> int:
        total = 0
        for _ in range(2):
            with io.StringIO("12") as file, contextlib.nullcontext():
                reader = io.StringIO(file.read())
            if found := re.match("1", reader.read()):
                secret = "s3cret"
                total += len(found[0] + secret)
            await echo()
        return total

    run = restarting(flow())
    assert (run.result(), "s3cret" in "".join(stored(run))) == (14, False)


def test_calls_may_wait_in_a_local():
    @workflow
    async def flow() -> list[int]:
        calls = []
        for n in range(2):
            calls.append(echo(await echo(n)))
        return await All(calls)

    assert restarting(flow()).result() == [0, 1]


def test_a_step_takes_any_signature_and_closures_work():
    calls = 0

    @step
    def anything(a: int, /, b: int = 2, *rest: str, c: Key = Key("c"), **more: float) -> str:
        return repr((a, b, rest, c.name, more))

    @workflow
    async def flow(first: int, /, *rest: str, last: int = 7) -> list[str]:
        nonlocal calls
        calls += 1
        return [await anything(first), await anything(last, 3, *rest, c=Key("k"), z=0.5)]

    expected = ["(1, 2, (), 'c', {})", "(7, 3, ('x',), 'k', {'z': 0.5})"]
    assert (restarting(flow(1, "x")).result(), calls) == (expected, 1)


def test_an_exception_of_a_class_that_is_not_named_keeps_its_bases_and_message():
    class Odd(FileNotFoundError):
        def __str__(self):
            return f"odd {self.helper()}"

    @step
    def fails(is_odd: bool) -> None:
        error = Odd() if is_odd else FileNotFoundError(2, "gone", "a.txt")
        error.helper = lambda: "one"
        raise error from KeyError("why")

    @workflow
    async def flow(is_odd: bool) -> list[object]:
        try:
            await fails(is_odd)
        except OSError as error:
            await echo()
            return [type(error).__name__, str(error), error.errno, repr(error.__cause__)]
        return []

    assert restarting(flow(True)).result() == ["Odd", "odd one", None, "KeyError('why')"]
    assert restarting(flow(False)).result()[:3] == [
        "FileNotFoundError",
        "[Errno 2] gone: 'a.txt'",
        2,
    ]


def test_a_traceback_shows_the_functions_own_line():
    @workflow
    async def flow() -> float:
        return 1 + (await echo(1)) / 0

    with pytest.raises(errors.RunFailed) as caught:
        restarting(flow()).result()
    [frame] = [
        f for f in traceback.extract_tb(caught.value.__cause__.__traceback__) if f.name == "flow"
    ]
    assert (frame.filename, frame.line) == (__file__, "return 1 + (await echo(1)) / 0")
    assert caught.value.failure.traceback.count("File ") == 1


def test_a_notebooks_cell_is_a_source(monkeypatch):
    import linecache

    cell = "@workflow\nasync def flow() -> int:\n    return await echo(4)\n"
    monkeypatch.setitem(
        linecache.cache, "<cell-1>", (len(cell), None, cell.splitlines(True), "<cell-1>")
    )
    exec(
        compile(cell, "<cell-1>", "exec"),
        namespace := {"workflow": workflow, "echo": echo, "__name__": "__main__"},
    )
    assert restarting(namespace["flow"]()).result() == 4


@step
def describe(text: str, numbers: list[int]) -> str:
    return "!" * 1000


def test_a_step_is_one_commit_and_stores_what_has_changed():
    @workflow
    async def flow(text: str) -> int:
        numbers, rows, recent, seen = list(range(1000)), {}, collections.deque(maxlen=20), set()
        for n in range(100):
            rows[n] = {"said": await describe(text, numbers)}
            numbers.append(n), recent.append(n), seen.add(n)
            numbers[0] += numbers.pop(500)
        return len(rows) + len(recent) + len(seen)

    moments = stored(restarting(flow("?" * 10_000)))
    assert (len(moments), "".join(moments).count("?" * 10_000)) == (102, 1)
    assert [moment.count("!" * 1000) for moment in moments[2:]] == [1] * 100
    assert max(map(len, moments[2:])) < 2000


def test_collecting_results_does_not_look_at_the_earlier_ones(monkeypatch):
    @step
    def row(item: dict[str, int]) -> dict[str, int]:
        return item

    @workflow
    async def flow(items: list[dict[str, int]]) -> int:
        results = []
        for item in items:
            results.append(await row(item))
        return len(results) + len(items)

    compared, compare = [], Frame._compare
    monkeypatch.setattr(Frame, "_compare", lambda *a: compared.append(1) or compare(*a))
    assert Runner([flow]).start(flow([{"n": n} for n in range(300)])).result() == 600
    assert len(compared) < 5 * 300


def test_locals_past_the_limit_fail_the_run_with_the_line():
    @workflow(max_bytes=1000)
    async def flow() -> int:
        text = "x" * (2000 + await echo())
        await Wait(go)
        return len(text)

    with pytest.raises(errors.RunFailed, match=r"TooLarge: .*test_locals.py:\d+: what has changed"):
        restarting(flow()).result()


def test_stubs_stand_in_for_steps_undos_and_workflows():
    undone = []

    def refund(receipt, cents): ...

    @step(undo=refund)
    def charge(cents: int) -> int: ...

    @workflow
    async def inner(a: int, b: int = 1) -> int: ...

    @workflow
    async def flow() -> None:
        raise ValueError([await charge(1), await inner(2), await All([charge(3)]), await echo()])

    stubs = {charge: lambda cents: -cents, inner: lambda a, b=0: a + b, "echo": lambda n=0: 9}
    run = restarting(flow(), stubs=stubs | {refund: lambda *given: undone.append(given)})
    assert (run.describe().failure.message, undone) == ("[-1, 3, [-3], 9]", [(-3, 3), (-1, 1)])


@pytest.mark.parametrize("is_planted", [True, False])
def test_explore_finds_a_double_charge(is_planted):
    from stepwell import Retry, context
    from stepwell.testing import Counterexample

    @step(retry=Retry(attempts=3))
    def charge(cents: int) -> None:
        charges = context().resources
        charges[len(charges) if is_planted else context().key] = cents

    @workflow
    async def flow(cents: int) -> None:
        await charge(cents)
        await Wait(go)

    found = (
        pytest.raises(Counterexample, match="'charge'") if is_planted else contextlib.nullcontext()
    )
    with found:
        explore(flow, invariant=lambda run, charges: len(charges) <= 1, resources=dict, stories=100)


@given(st.lists(st.integers(0, 5), max_size=60), st.data())
def test_edits_make_the_new_list_of_the_old(old, data):
    new = list(old)
    for _ in range(data.draw(st.integers(0, 4))):
        at, count = data.draw(st.integers(0, len(new))), data.draw(st.integers(0, 12))
        new[at : at + count] = data.draw(st.lists(st.integers(0, 5), max_size=12))
    made = list(old)
    for at, count, items in edits(old, new):
        made[at : at + count] = items
    assert made == new
