"""`explore`, and the controls of `Runner` that its stories use."""

import enum
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, TypedDict

import attrs
import pydantic
import pytest
from hypothesis import strategies as st

from examples import saga
from stepwell import Ask, Call, Retry, Sleep, Wait, activity, errors, events
from stepwell.testing import Counterexample, Runner, explore
from tests.support.flows import F, State, failure, line
from tests.support.flows import events as events_of


@pytest.mark.parametrize(
    ("crash", "calls"),
    [({"before": "n2"}, "n1 n2 n2"), ({"after": "n1"}, "n1 n2"), ({"before": 1}, "n1 n1 n2")],
)
def test_a_crash_repeats_only_what_had_not_committed(crash, calls):
    made = []
    flow = line(*[lambda state, ctx: made.append((ctx.node, ctx.key)) or {"total": 1}] * 2)
    runner = Runner([flow])
    runner.crash(**crash)
    run = runner.start(flow, State())
    assert (run.result().total, " ".join(node for node, _ in made)) == (2, calls)
    assert (len(set(made)), len(events_of(run, events.Crashed))) == (2, 1)


@pytest.mark.parametrize("crash", [{"after": 1}, {"before": "n1"}])
def test_a_crash_around_a_once_effect_suspends_until_the_truth_is_known(crash):
    made = []
    runner = Runner([flow := line(lambda state: made.append(1) or {"n": 7}, effect="once")])
    runner.crash(**crash)
    run = runner.start(flow, State())
    assert run.describe().suspension.code == "effect_unknown"
    assert (runner.resolve_effects(), run.result().n, made) == (1, 7, [1])


def test_a_run_that_keeps_crashing_is_suspended():
    runner = Runner([flow := line(lambda state: None)])
    for _ in range(4):
        runner.crash(before="n1")
    assert runner.start(flow, State()).describe().suspension.code == "worker_crashes"


def test_a_node_can_be_made_to_fail_before_or_after_its_work():
    made = []
    runner = Runner([flow := line(made.append, retry=Retry(2))])
    runner.fail(made.append)
    assert (failure(runner.start(flow, State())).code, made) == ("fail", [])
    runner.fail("n1", after=True)
    assert (runner.start(flow, State()).result(), len(made)) == (State(), 2)


def test_stepping_until_a_node_and_naming_a_wrong_one():
    runner = Runner([flow := line(*[lambda state: {"total": 1}] * 3)], auto=False)
    runner.start(flow, State())
    assert runner.step(until="n2").run.state["total"] == 2
    for wrong in [lambda: runner.step(until="n9"), runner.crash, lambda: runner.crash(after=0)]:
        with pytest.raises(errors.InvalidArgument):
            wrong()


def story_of(flow, invariant, **options):
    with pytest.raises(Counterexample) as caught:
        explore(flow, invariant=invariant, inputs=st.just(State()), **options)
    names = {"flow": flow, "invariant": invariant, "Runner": Runner}
    names |= {other.name: other for other in options.get("flows", ())}
    with pytest.raises(AssertionError):
        exec(caught.value.snippet, names)
    return caught.value.story[1:]


def test_it_finds_the_value_of_a_signal_that_matters():
    flow = line(lambda state: Wait("go"))
    flow.signal("go", into=F.n)
    story = story_of(flow, lambda run, _: run.describe().state.n < 100)
    assert "the run is sent 'go' with 100" in story


def test_it_finds_a_signal_that_comes_twice():
    flow = line(lambda state: Wait("go"), lambda state: Sleep(5))
    flow.signal("go")
    story = story_of(flow, lambda run, _: not run.describe().unread, faults=["signal"])
    assert story.count("the run is sent 'go'") == 2


def test_it_answers_a_child_from_a_given_strategy():
    child = line(lambda state: Ask("?", into=F.text, id="q"), name="child")
    flow = line(lambda state: Call(child, State(), into=F.anything))
    options = {"flows": [child], "values": {F.text: st.just("x")}}
    story = story_of(flow, lambda run, _: not run.describe().state.anything, **options)
    assert "its child 'child' has 'q' answered with 'x'" in story


def test_only_the_chosen_faults_happen():
    flow = line(lambda state: None)

    def invariant(run, _):
        return run.describe().status == "completed"

    explore(flow, invariant=invariant, faults=["crash", "signal", "timeout"], stories=50)
    assert story_of(flow, invariant, faults=["cancel"])[0] == "the run is cancelled"
    assert story_of(flow, invariant, faults=["fail"])[0] == "'n1' is going to fail"


class Size(enum.Enum):
    SMALL = "s"


class Note(pydantic.BaseModel):
    stars: int = pydantic.Field(ge=1, le=5)


class Line(TypedDict):
    price: Decimal


@attrs.frozen
class Rich:
    _size: Size | None
    kind: Literal["a", "b"] | float
    at: datetime
    note: Note
    lines: dict[int, tuple[Line, frozenset[bytes]]]
    extra: Any
    parts: "tuple[Rich, ...]"
    even: int = attrs.field(validator=lambda _, __, n: n % 2 == 0 or 1 / 0)


def test_inputs_are_drawn_from_the_declared_types():
    seen = []

    @activity
    def take(value: Rich) -> None:
        seen.append(value)

    explore(take, invariant=lambda run, _: True, faults=[], stories=15)
    assert len({repr(value) for value in seen}) > 5


def test_a_flow_that_never_ends_is_still_checked():
    flow = line(lambda state: Sleep(60, writes={"total": 1}))
    flow.edge("n1", "n1")
    assert story_of(flow, lambda run, _: run.describe().state.total < 5, faults=[], stories=5)


def test_the_example_saga_never_charges_twice():
    class Shop:
        def __init__(self):
            self.charges = []

        def charge(self, cents):
            self.charges.append(cents)
            return "receipt"

        reserve = release = refund = ship = lambda *_: "done"

    explore(
        saga.order,
        resources=Shop,
        invariant=lambda run, shop: len(shop.charges) <= 1 and not run.describe().closing,
        stories=150,
    )


@pytest.mark.parametrize(
    "options",
    [{"faults": ["flood"]}, {"resources": {}}, {"values": {"no": st.none()}}, {"stories": 0}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(errors.InvalidArgument):
        explore(line(repr), invariant=lambda *_: True, **options)
