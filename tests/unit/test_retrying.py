"""What `retry()` restores, piece by piece."""

from datetime import timedelta

import pytest

from stepwell import END, START, Call, ChildFailure, Flow, Map, Sleep, Wait, errors, events
from stepwell.testing import Runner
from tests.property.specs import Everything
from tests.support.flows import F, State, boom, failure, line, result
from tests.support.flows import events as events_of


def beside(node, *others, state=State, **options):
    """A flow in which `node` parks, and then a sibling branch fails when `fail` is sent."""
    flow, broken = Flow("flow", state), [True]
    flow.signal("fail")
    flow.node(node, name="node", **options)
    flow.node(lambda state: Wait("fail"), name="wait")
    flow.node(lambda state: broken.pop() and boom(state) if broken else None, name="break")
    flow.chain(START, "wait", "break")
    flow.edge(START, "node")
    runner = Runner([flow, *others])
    return runner, runner.start(flow, state(), deadline=1000)


def test_a_wait_has_the_time_left_that_it_had_and_the_deadline_stays():
    runner, run = beside(lambda state: Sleep(100))
    runner.advance(30)
    run.signal("fail")
    runner.advance(500)
    run.retry("mended", actor="ann")
    seen, [event] = run.describe(), events_of(run, events.Retried)
    assert seen.waits[0].until == runner.now + timedelta(seconds=70)
    assert seen.deadline == seen.started_at + timedelta(seconds=1000)
    assert (event.reason, event.actor, event.run.state) == ("mended", "ann", {})


def test_a_failure_that_a_field_has_taken_stays_and_a_cancelled_sibling_goes_on():
    child = line(lambda state: Sleep(5) if state.n else boom(state), name="child")
    calls = Map(child, [State(0), State(1)], errors="failures")
    _, run = beside(lambda state: calls, child, state=Everything)
    run.signal("fail")
    assert [failure(c).code for c in run.children()] == ["node_failed", "cancelled"]
    run.retry()
    [taken] = result(run).failures
    assert (type(taken), taken.index) == (ChildFailure, 0)
    assert [c.describe().status for c in run.children()] == ["failed", "completed"]


def test_a_result_that_came_after_the_cancel_is_not_computed_again():
    calls = []

    def slow(state):
        calls.append(1)
        run.signal("fail")
        runner.advance()

    child = line(lambda state: Sleep(1), slow, name="child")
    runner, run = beside(lambda state: Call(child, State()), child)
    failure(run)
    run.retry()
    assert (result(run), calls) == (State(), [1])


def test_a_terminated_child_cannot_go_on():
    child = line(lambda state: Sleep(5), name="child")
    _, run = beside(lambda state: Call(child, State()), child)
    run.children()[0].terminate()
    with pytest.raises(errors.CannotRetry, match="terminated"):
        run.retry()


def test_the_signal_whose_outcome_failed_the_run_is_taken_again_once():
    def version(handles):
        flow = line(lambda s: Sleep(99, unless="add"), settings={"upgrade": dict})
        flow.signal("add", into=F.total)
        handles and flow.edge("n1", END, on="add")
        return flow

    runner = Runner([old := version(False)])
    run = runner.start(old, State())
    run.signal("add", 5)
    assert (failure(run).code, run.describe().state.total) == ("unhandled_outcome", 5)
    runner.restart([version(True)])
    run.retry()
    assert result(run).total == 5


def test_a_call_that_had_failed_is_owed_again():
    undone, broken = [], [True]
    child = line(lambda state: broken.pop() and boom(state) if broken else Sleep(5), name="child")
    _, run = beside(lambda state: Call(child, State()), child, undo=undone.append)
    run.retry()
    run.cancel()
    assert (failure(run).code, len(undone)) == ("cancelled", 1)


def test_an_error_handler_gets_its_error_again():
    seen = []
    flow = line(boom)
    flow.edge("n1", flow.node(lambda s, ctx: seen.append(ctx.error) or 1 / 0, name="h"), on="error")
    Runner([flow]).start(flow, State()).retry()
    assert [error.message for error in seen] == ["boom", "boom"]
