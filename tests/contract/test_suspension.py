"""Suspending and releasing."""

from datetime import timedelta

import attrs
import pytest

from stepwell import RunCancelled, Sleep, Wait, errors
from stepwell.events import Released
from tests.support.flows import F, State, events, line, result
from tests.support.waiting import parked, until


def waiting(**options):
    flow = line(
        lambda state: Wait("go", timeout=timedelta(days=1)), lambda s: {"total": 1}, **options
    )
    flow.signal("go", into=F.n)
    return flow


def test_a_suspended_run_remembers_why_and_keeps_its_timer(world):
    flow = waiting()
    run = world.open(flow).start(flow, State())
    before = parked(run)
    assert run.release() is False
    with pytest.raises(errors.RevisionConflict):
        run.suspend("audit", expected_revision=before.revision - 1)
    assert run.suspend("audit", actor="ann", expected_revision=before.revision) is True
    assert run.suspend("audit") is False

    world.restart()
    held = run.describe()
    assert (held.status, held.waits) == ("suspended", before.waits)
    assert attrs.astuple(held.suspension)[2:5] == ("operator", "audit", "ann")
    assert held.suspension.earlier_status == "waiting"
    with pytest.raises(errors.RevisionConflict):
        run.release(expected_revision=before.revision)
    assert run.release("all clear", actor="bob") is True
    after = parked(run)
    assert (after.status, after.waits, after.suspension) == ("waiting", before.waits, None)
    assert events(run, Released) == [Released(("operator",), "all clear", "bob")]


def test_a_suspended_run_takes_signals_and_its_timers_fire_on_release(world):
    flow, napping = waiting(), line(lambda state: Sleep(2.5), name="napping")
    client = world.open(flow, napping)
    run, nap = client.start(flow, State()), client.start(napping, State())
    deadline = parked(nap).waits[0].until
    nap.suspend("hold"), parked(run), run.suspend("hold")
    assert run.signal("go", 5) is True
    world.reach(deadline)
    until(lambda: run.describe().revision == 4)
    assert (run.describe().state, nap.describe().status) == (State(), "suspended")
    run.release(), nap.release()
    assert (result(run), result(nap)) == (State(n=5, total=1), State())


def test_a_node_that_runs_through_a_suspension_is_not_run_again(world):
    calls = []

    def node(state, ctx):
        calls.append(client.run("flow", ctx.run_id).suspend("now"))
        return {"n": 1}

    flow = line(node, lambda state: calls.append("next"))
    client = world.open(flow)
    run = client.start(flow, State())
    until(lambda: run.describe().revision == 3)
    world.restart()
    assert (run.describe().state, run.describe().suspension.earlier_status) == (State(), "ready")
    run.release()
    assert (result(run).n, calls) == (1, [True, "next"])


@pytest.mark.parametrize("has_undo", [False, True])
def test_a_suspended_run_can_be_cancelled_but_undoes_nothing_until_released(world, has_undo):
    undone = []
    flow = waiting(undo=undone.append if has_undo else None)
    run = world.open(flow).start(flow, State())
    parked(run)
    run.suspend("hold"), run.cancel()
    if has_undo:
        until(lambda: run.describe().closing)
        assert (run.describe().status, undone) == ("suspended", [])
        run.release()
    with pytest.raises(RunCancelled):
        result(run)
    assert len(undone) == has_undo


def test_describe_shows_a_run_that_no_live_worker_can_serve(world):
    flow = waiting()
    run = world.open(flow).start(flow, State())
    assert not parked(run).unserved
    world.deploy(line(print, name="another"))
    run.signal("go", 1)
    assert (run.describe().status, bool(run.describe().unserved)) == ("ready", True)
    with pytest.raises(errors.ResultTimeout, match="no live worker"):
        run.result(timeout=0)
