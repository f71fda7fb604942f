"""A node sees the same value with and without a restart, or the write is refused."""

import dataclasses
import enum
import math
import uuid
from decimal import Decimal
from typing import Annotated, Any

import attrs
import pydantic
import pytest

from stepwell import END, START, Ask, Flow, Wait, errors, reducers
from stepwell.events import Dropped
from tests.support.flows import F, State, events, failure, line, result
from tests.support.waiting import parked, until


class Colour(enum.Enum):
    RED = "red"


@attrs.frozen
class Inner:
    colour: Colour


@attrs.frozen
class Typed:
    floats: list[float] = attrs.Factory(list)
    pairs: set[tuple[int, int]] = attrs.Factory(set)
    inner: Inner | None = None
    by_number: dict[int, str] = attrs.Factory(dict)
    price: Decimal = Decimal(0)
    blob: bytes = b""
    id: uuid.UUID | None = None
    texts: dict[str, str] = attrs.Factory(dict)


AWKWARD = ["a\x00b", "\ud800", "\\u0000"]


@pytest.mark.parametrize("restart", [False, True])
def test_values_come_back_exactly(world, restart):
    written = Typed(
        floats=[math.nan, math.inf, -0.0, 1.0, 1e300],
        pairs={(1, 2)},
        inner=Inner(Colour.RED),
        by_number={1: "a"},
        price=Decimal("1.10"),
        blob=b"\x00\xff",
        id=uuid.UUID(int=1),
        texts={text: text for text in AWKWARD},
    )
    seen = []
    flow = line(
        lambda state: attrs.asdict(written, recurse=False),
        lambda state: Wait("go") if restart else None,
        seen.append,
        state=Typed,
    )
    flow.signal("go")
    run = world.open(flow).start(flow, Typed())
    if restart:
        parked(run)
        world.restart()
        run.signal("go")
    assert repr(result(run)) == repr(seen[0]) == repr(written)


@pytest.mark.parametrize("text", AWKWARD, ids=ascii)
def test_awkward_text_passes_in_inputs_signals_and_exceptions(world, text):
    def complain(state):
        raise ValueError(state.text)

    flow = line(lambda state: Wait("go"), complain)
    flow.signal("go", into=F.text)
    run = world.open(flow).start(flow, State(anything={text: text}))
    run.signal("go", text)
    failed = failure(run)
    assert failed.message == text.encode(errors="backslashreplace").decode()
    assert str(failed).isprintable()
    assert run.describe().state == State(text=text, anything={text: text})


def test_a_node_that_mutates_its_state_affects_nothing_else(world):
    @dataclasses.dataclass
    class Loose:
        flat: Annotated[list[int], reducers.append()]
        deep: dict[str, list[int]]
        seen: Annotated[list[str], reducers.append()]

    leaked = [0]

    def vandal(state):
        before = f"{state.flat} {state.deep}"
        state.flat.append(99)
        state.deep["a"].append(99)
        state.seen = None
        leaked.append(99)
        return {"seen": [before]}

    flow = Flow("flow", Loose)
    flow.node(lambda state: {"deep": {"a": leaked}, "flat": [1]}, name="first")
    for name in "abc":
        flow.node(vandal, name=name)
    flow.chain(START, "first", ["a", "b"], "c")
    final = result(world.open(flow).start(flow, Loose([], {}, [])))
    assert final == Loose([1], {"a": [0]}, ["[1] {'a': [0]}"] * 3)


def test_a_write_that_the_states_validator_refuses_fails_its_writer(world):
    @attrs.frozen
    class Stock:
        left: Annotated[int, reducers.sum()] = attrs.field(validator=attrs.validators.ge(0))

    flow = line(*[lambda state: {"left": -1}] * 3, state=Stock)
    run = world.open(flow).start(flow, Stock(1))
    failed = failure(run)
    assert (failed.node, failed.code) == ("n2", "invalid_value")
    assert run.describe().state == Stock(0)


def nested(depth):
    value: Any = 0
    for _ in range(depth):
        value = [value]
    return value


def test_an_unstorable_or_oversized_write_fails_that_node_alone(world):
    loop = []
    loop.append(loop)
    values = [(1, 2), "x" * 2**24, nested(101), nested(100_000), loop, nested(100), "x" * 2**23]
    flow = line(lambda state: {"anything": values[state.n]})
    runs = world.open(flow).start_many(flow, [State(n=n) for n in range(len(values))])
    assert [failure(run).code for run in runs[:5]] == ["invalid_value", *["too_large"] * 4]
    assert [result(run).anything for run in runs[5:]] == values[5:]


def test_the_limit_holds_for_inputs_signals_and_whole_supersteps(world):
    flow = Flow("flow", State, max_bytes=1000)
    flow.signal("go", into=F.text)
    for name in "ab":
        flow.edge(START, flow.node(lambda state: {"trail": ["x" * 600]}, name=name))
        flow.edge(name, END, on="error")
    client = world.open(flow)
    with pytest.raises(errors.TooLarge, match="the input takes"):
        client.start(flow, State(text="x" * 1000))
    run = client.start(flow, State())
    with pytest.raises(errors.TooLarge, match="the limit is 1,000"):
        run.signal("go", "x" * 1000)
    assert len(result(run).trail) == 1


def test_a_value_that_only_the_flows_validators_refuse_is_set_aside_and_the_wait_stays_open(world):
    class Payment(pydantic.BaseModel):
        cents: int = pydantic.Field(gt=0)

    @attrs.frozen
    class Bill:
        payment: Payment | None = None
        tip: int = attrs.field(default=0, validator=attrs.validators.ge(0))

    flow = line(lambda s: Ask("?", into="payment", id="q"), lambda s: Wait("tip"), state=Bill)
    flow.signal("tip", into="tip")
    client = world.open(flow)
    run = client.start(flow, Bill())
    parked(run)
    assert client.run("flow", run.id).answer("q", {"cents": -5})
    assert "greater than 0" in until(run.questions)[0].objection
    assert run.answer("q", Payment(cents=5))
    assert parked(run).waits[0].signals == ("tip",)
    run.signal("tip", -1)
    assert "'tip' must be >= 0" in until(lambda: events(run, Dropped))[0].objection
    run.signal("tip", 1)
    assert result(run) == Bill(Payment(cents=5), 1)


def test_a_write_that_a_converter_would_alter_is_refused(world):
    @attrs.frozen
    class Name:
        text: str = attrs.field(converter=str.lower)

    flow = line(lambda state: {"text": "ok"}, lambda state: {"text": "LOUD"}, state=Name)
    failed = failure(world.open(flow).start(flow, Name("")))
    assert (failed.node, failed.code) == ("n2", "invalid_value")
