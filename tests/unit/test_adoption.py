"""What keeps a run from moving to another version."""

from datetime import date

import attrs
import pytest

from stepwell import START, Ask, Call, Flow, Map, Replace, Retry, Wait, activity, errors
from stepwell.testing import Runner
from tests.support.flows import State, boom, line


@activity
def child(n: int) -> int: ...


def version(returns, field, *, upgrade=None, signal=True):
    """`first` gives `returns`, and a sibling that is being retried may hold its superstep open."""
    fields = {"other": attrs.field(type=int, default=0)}
    fields |= {"x": attrs.field(type=field | None, default=None)} if field else {}
    flow = Flow("flow", attrs.make_class("S", fields), upgrade=upgrade, version=upgrade and "2")
    flow.node(lambda state: returns, name="first")
    flow.node(lambda s: (s.other and boom(s)) or None, name="slow", retry=Retry(9, delay=9999))
    flow.edge(START, ["first", "slow"])
    signal and flow.signal("go", into="x" if field else None)
    flow.signal("never")
    return flow


CASES = {
    "a hidden write": ({"x": 1}, 1, None),
    "a hidden replacement": ({"x": Replace(1)}, 1, None),
    "an unread signal": (Wait("never"), 0, lambda run: run.signal("go", 1)),
    "an answer": (Ask("?", into="x", id="q"), 0, lambda run: run.answer("q", 1)),
}
FIELD_ONLY = {
    "an open question": (Ask("?", into="x"), 0),
    "a hidden question": (Ask("?", into="x"), 1),
    "a call": (Call(child, 1, into="x"), 0),
}


def deploy(returns, holds, meanwhile, field, **options):
    runner = Runner([old := version(returns, int), child], auto=False)
    run = runner.start(old, {"other": holds})
    runner.step()
    meanwhile and meanwhile(run)
    run.signal("never") if not isinstance(returns, Wait) else run.signal("go", 1)
    runner.restart([version(returns, field, upgrade=lambda state: {"other": holds}, **options)])
    runner.advance()
    held = run.describe().suspension
    return held and held.reason


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_a_value_on_its_way_must_fit_its_fields_new_type(case):
    assert deploy(*case, int) is None
    assert "a type for field 'x'" in deploy(*case, str)


@pytest.mark.parametrize("case", FIELD_ONLY.values(), ids=list(FIELD_ONLY))
def test_a_field_that_a_wait_will_write_must_stay(case):
    assert deploy(*case, None, str) is None
    assert "field 'x'" in deploy(*case, None, None)


@pytest.mark.parametrize("holds", [0, 1])
def test_a_signal_that_is_awaited_must_stay(holds):
    assert "signal 'go'" in deploy(Wait("go"), holds, None, int, signal=False)


@pytest.mark.parametrize("holds", [0, 1])
def test_a_signal_that_would_only_end_a_wait_early_may_go(holds):
    assert deploy(Map(child, [1], unless="go"), holds, None, int, signal=False) is None


def test_the_results_that_children_have_given_get_their_new_type():
    @activity
    def day(n: int) -> date:
        return date(2030, 1, n)

    def build(annotation):
        state = attrs.make_class("S", {"days": attrs.field(type=list[annotation], factory=list)})
        return line(lambda s: Map(day, [1, 2], into="days", limit=1), state=state)

    runner = Runner([old := build(date), day], auto=False)
    run = runner.start(old, {})
    while not run.describe().waits or not run.describe().waits[0].children.completed:
        runner.step()
    runner.restart([new := build(date | int | bytes), day])
    assert runner.run(new, run.id).result().days[0] == date(2030, 1, 1)


@pytest.mark.parametrize(("was", "told"), [("b", "the name of a node"), ("old", "taken by 'a'")])
def test_a_former_name_stands_for_one_node(was, told):
    flow = Flow("flow", State)
    flow.chain(START, flow.node(repr, name="a", was="old"), flow.node(repr, name="b", was=was))
    with pytest.raises(errors.InvalidFlow, match=told):
        flow.compile()


def test_a_run_that_was_adopted_as_it_failed_is_retried_under_its_new_names():
    nap = line(lambda state: None, lambda state: None, lambda state: None, name="nap")

    def build(function, name, was=()):
        flow = Flow("flow", State)
        flow.node(lambda state: Call(nap, State()), name="call")
        flow.node(lambda state: None, name="first")
        flow.edge(START, ["call", "first"])
        flow.edge("first", flow.node(function, name=name, was=was))
        return flow

    runner = Runner([old := build(boom, "old"), nap], auto=False)
    run = runner.start(old, State())
    while not run.describe().closing:
        assert runner.step()
    runner.restart([build(lambda state: {"n": 1}, "new", "old"), nap])
    runner.advance()
    run.retry()
    assert run.result().n == 1


def test_a_start_is_no_repeat_if_the_first_input_no_longer_fits():
    runner = Runner([old := line(lambda state: None)])
    runner.start(old, State(), id="r")
    changed = attrs.make_class("S", {"n": attrs.field(type=str, default="")})
    runner.restart([new := line(lambda state: None, state=changed)])
    with pytest.raises(errors.StartConflict):
        runner.start(new, changed(), id="r")
