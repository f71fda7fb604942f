"""What the history says of who did what, and of results that are too large."""

import attrs
import pytest

from stepwell import START, Call, Fail, Flow, Map, Sleep, activity, errors, events
from stepwell.testing import Runner
from tests.support.flows import F, State, boom, failure, line
from tests.support.flows import events as events_of


def signatures(run, kind):
    return [(event.reason, event.actor) for event in events_of(run, kind)]


@pytest.mark.parametrize(
    ("command", "kind"), [("cancel", events.Cancelled), ("terminate", events.Terminated)]
)
def test_a_stop_is_signed_and_reaches_the_children_of_every_wait(command, kind):
    child, flow = line(lambda state: Sleep(9), name="child"), Flow("flow", State)
    flow.edge(START, [flow.node(lambda s: Call(child, State()), name=name) for name in "ab"])
    run = Runner([flow, child]).start(flow, State())
    getattr(run, command)("why", actor="ann")
    assert signatures(run, kind) == [("why", "ann")]
    for found in run.children():
        assert "its parent was" in failure(found).message
        assert signatures(found, kind)[0][1] == ("ann" if command == "terminate" else None)


def test_resolving_and_releasing_are_signed():
    def undo(state):
        raise Fail("no")

    flow = line(lambda state: None, boom, undo=undo)
    run = Runner([flow]).start(flow, State())
    assert "could not be undone" in run.describe().suspension.reason
    run.release("first", actor="ann")
    run.resolve(result=None, reason="second", actor="bob")
    expected = [("first", "ann"), ("second", "bob")]
    assert signatures(run, events.Resolved) == signatures(run, events.Released) == expected
    assert [event.undoes for event in events_of(run, events.Undone)] == [1]


def test_a_mismatch_is_not_released_while_no_code_is_deployed():
    runner = Runner([flow := line(lambda state: Sleep(1))])
    run = runner.start(flow, State())
    runner.restart([line(repr, state=attrs.make_class("S", {"x": attrs.field(type=int)}))])
    runner.advance(1)
    runner.restart([])
    with pytest.raises(errors.DefinitionMismatch, match="field 'x' is new"):
        run.release()


def test_a_childs_result_must_fit_its_own_limit():
    steps = [lambda state: {"trail": ["x" * 400]}] * 3
    child = line(*steps, name="child", settings={"max_bytes": 1000})
    flow = line(lambda state: Call(child, State(), into=F.anything))
    run = Runner([flow, child]).start(flow, State())
    assert (failure(run).code, failure(run).run_id) == ("too_large", run.children()[0].id)
    assert "its result takes" in failure(run).message


def test_childrens_results_together_must_fit_the_parents_limit():
    @activity
    def long(n: int) -> str:
        return "x" * 400

    flow = line(lambda state: Map(long, range(3), into=F.anything), settings={"max_bytes": 1000})
    run = Runner([flow, long]).start(flow, State())
    found = failure(run)
    assert (found.code, found.node, found.run_id) == ("too_large", "n1", run.children()[2].id)
