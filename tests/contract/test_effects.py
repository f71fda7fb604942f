"""`effect="once"`: a node that is never run again on a guess."""

import pytest

from stepwell import START, Call, Fail, Flow, Retry, Route, activity, errors
from stepwell.events import Resolved
from tests.support.flows import F, State, events, failure, line, marks, result
from tests.support.waiting import reaching, until


def once(*behaviours, **options):
    """A flow whose first node does the next of `behaviours` on each attempt, and its calls."""
    calls = []

    def effect(state, ctx):
        calls.append(ctx.key)
        if isinstance(behaviour := behaviours[len(calls) - 1], BaseException):
            raise behaviour
        return behaviour

    flow = line(effect, effect="once", retry=Retry(3, delay=0.01), **options)
    marks(flow, "after")
    flow.edge("n1", "after")
    return flow, calls


def test_an_effect_runs_once_and_safe_errors_are_retried(world):
    flow, calls = once(ConnectionRefusedError(), {"n": 1}, safe_errors=[ConnectionError])
    assert result(world.open(flow).start(flow, State())) == State(n=1, trail=("after",))
    assert len(calls) == 2


def test_fail_says_that_nothing_happened(world):
    flow, calls = once(Fail("declined"))
    assert failure(world.open(flow).start(flow, State())).message == "declined"
    assert len(calls) == 1


@pytest.mark.parametrize(
    "doubt", [OSError("reset"), {"n": "unstorable"}], ids=["raises", "returns"]
)
def test_any_other_failure_suspends_until_it_is_resolved(world, doubt):
    flow, calls = once(doubt, safe_errors=ValueError)
    run = world.open(flow).start(flow, State())
    suspension = reaching(run, "suspended").suspension
    assert (suspension.code, suspension.node) == ("effect_unknown", "n1")
    world.restart()
    with pytest.raises(errors.UnresolvedEffect):
        run.release()
    with pytest.raises(errors.InvalidValue):
        run.resolve(result={"n": "7"})
    with pytest.raises(errors.InvalidArgument):
        run.resolve(result=None, retry=True)

    run.resolve(result=Route("ok", {"n": 7}), actor="ann", reason="saw it at the bank")
    assert result(run) == State(n=7, trail=("after",))
    assert len(calls) == 1
    assert [(e.actor, e.reason) for e in events(run, Resolved)] == [("ann", "saw it at the bank")]


def test_resolving_may_retry_under_the_same_key_or_fail(world):
    flow, calls = once(OSError(), OSError())
    run = world.open(flow).start(flow, State())
    reaching(run, "suspended")
    run.resolve(retry=True)
    until(lambda: len(calls) == 2)
    reaching(run, "suspended")
    run.resolve(fail="never arrived")
    assert failure(run).message == "never arrived"
    assert calls[0] == calls[1]


def test_a_timeout_is_an_unknown_outcome_even_if_timeouts_are_safe(world):
    flow = line(
        lambda s, ctx: until(lambda: ctx.cancelled),
        effect="once",
        timeout=0.05,
        safe_errors=OSError,
    )
    run = world.open(flow).start(flow, State())
    assert "NodeTimeout" in reaching(run, "suspended").suspension.reason


def test_a_parent_shows_its_suspended_child_and_wakes_when_that_is_resolved(world):
    @activity(effect="once")
    def charge(cents: int) -> str:
        raise OSError("reset")

    flow = line(lambda state: Call(charge, 5, into=F.text))
    client = world.open(flow, charge)
    run = client.start(flow, State())
    [held] = until(lambda: run.describe().suspended_descendants)
    assert (run.describe().status, held.flow, held.code) == ("waiting", "charge", "effect_unknown")
    with pytest.raises(errors.ResultTimeout, match="is suspended as effect_unknown"):
        run.result(timeout=0)
    with pytest.raises(errors.NothingToResolve):
        run.resolve(retry=True)
    with pytest.raises(errors.InvalidValue):
        client.run(charge, held.run_id).resolve(result=None)
    client.run(held.flow, held.run_id).resolve(result="r-1")
    assert result(run).text == "r-1"


def test_sibling_effects_are_resolved_one_by_one(world):
    flow = Flow("flow", State)
    for name in "ab":
        flow.edge(START, flow.node(lambda state: 1 / 0, name=name, effect="once"))
    run = world.open(flow).start(flow, State())
    until(lambda: sum(type(e).__name__ == "Stuck" for h in run.history() for e in h.events) == 2)
    with pytest.raises(errors.NothingToResolve, match=r"one of \['a', 'b'\]"):
        run.resolve(retry=True)
    run.resolve(result={"total": 1}, node="b")
    assert run.describe().suspension.node == "a"
    run.resolve(result={"total": 2})
    assert result(run).total == 3
