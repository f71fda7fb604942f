"""Runs that kill their worker, and effects whose worker dies or freezes."""

import asyncio
import os
import signal

import pytest

from stepwell import Retry, RunCancelled
from stepwell.events import Isolated, Retrying
from tests.support.flows import State, events, line, result
from tests.support.processes import spawn_worker
from tests.support.waiting import DEADLINE, reaching, until


def risky(state, ctx):
    ledger = ctx.resources
    ledger.record("began", ctx.run_id, os.getpid())
    alongside = lambda: [run for run, pid in ledger.entries("began") if int(pid) == os.getpid()]  # noqa: E731
    if len(ledger.entries("died")) < 2:
        until(lambda: len(alongside()) == 6)  # All are on board for the first two crashes.
        if not state.flag:
            ledger.wait("never")
    if state.flag and not (ledger.directory / "mended").exists():
        ledger.record("died")
        os.kill(os.getpid(), signal.SIGKILL)


def slow(state, ctx):
    ctx.resources.record("effect", ctx.key)
    ctx.resources.wait("gate")
    return {"n": 1}


def undo(state, ctx):
    ctx.resources.record("undone", state.n)


RISKY = line(risky, name="risky")
ONCE = line(slow, name="once", effect="once")
UNDOABLE = line(slow, name="undoable", undo=undo)
FLOWS = [RISKY, ONCE, UNDOABLE]


def test_a_run_that_kills_its_worker_is_tried_alone_and_suspended_and_its_neighbours_are_not(
    db, ledger
):
    poison, *neighbours = db.client().start_many(RISKY, [State(flag=True)] + [State()] * 5)
    for _ in range(4):
        assert (
            spawn_worker(db, __name__, ledger, lease=1, poll=0.1).wait(DEADLINE) == -signal.SIGKILL
        )
    spawn_worker(db, __name__, ledger, poll=0.1)
    assert reaching(poison, "suspended").suspension.code == "worker_crashes"
    assert [result(run) for run in neighbours] == [State()] * 5
    assert (len(ledger.entries("died")), len(events(poison, Isolated))) == (4, 2)
    ledger.open("mended")
    poison.release()
    assert result(poison).flag


def test_the_result_of_a_frozen_worker_is_kept_as_evidence_and_changes_nothing(db, ledger):
    run = db.client().start(ONCE, State())
    frozen = spawn_worker(db, __name__, ledger, lease=1)
    until(lambda: ledger.entries("effect"))
    frozen.send_signal(signal.SIGSTOP)
    db.serve(FLOWS, resources=ledger, poll=0.1)
    held = reaching(run, "suspended")
    ledger.open("gate")
    frozen.send_signal(signal.SIGCONT)

    [evidence] = until(lambda: run.describe().evidence)
    assert (evidence.node, evidence.attempt, evidence.result) == ("n1", 1, {"n": 1})
    assert (run.describe().revision, run.describe().state) == (held.revision, State())
    run.resolve(result=evidence.result)
    assert (result(run).n, len(ledger.entries("effect"))) == (1, 1)


@pytest.mark.parametrize("how", ["timeout", "terminate"])
def test_an_effect_that_outlasts_its_attempt_leaves_evidence(db, ledger, how):
    flow = line(slow, effect="once", timeout=0.2 if how == "timeout" else None)
    db.serve([flow], resources=ledger)
    run = db.client().start(flow, State())
    until(lambda: ledger.entries("effect"))
    reaching(run, "suspended") if how == "timeout" else run.terminate()
    ledger.open("gate")
    assert until(lambda: run.describe().evidence)[0].result == {"n": 1}


@pytest.mark.parametrize("how", ["kill", "terminate"])
def test_a_cancel_does_not_forget_a_node_whose_result_was_lost_with_its_worker(db, ledger, how):
    run = db.client().start(UNDOABLE, State())
    worker = spawn_worker(db, __name__, ledger, lease=1, grace=1)
    until(lambda: ledger.entries("effect"))
    getattr(worker, how)()
    worker.wait(DEADLINE)
    run.cancel()
    ledger.open("gate")
    db.serve(FLOWS, resources=ledger)
    with pytest.raises(RunCancelled):
        result(run)
    first, second = ledger.entries("effect")
    assert (first, ledger.entries("undone")) == (second, [["1"]])


def test_an_effect_that_outlasts_the_grace_period_is_not_begun_again(db, ledger):
    run = db.client().start(ONCE, State())
    with db.worker([ONCE], resources=ledger, grace=1):
        until(lambda: ledger.entries("effect"))
    ledger.open("gate")
    assert run.describe().suspension.code == "effect_unknown"
    assert len(ledger.entries("effect")) == 1


@pytest.mark.parametrize("cancel_first", [True, False])
def test_a_lost_attempt_keeps_its_retries_in_a_cancelled_run(db, cancel_first):
    calls = []

    async def book(state):
        calls.append("book")
        if len(calls) == 1:
            await asyncio.sleep(DEADLINE)
        assert len(calls) == 3

    flow = line(book, retry=Retry(delay=1), undo=lambda state: calls.append("undo"))
    run = db.client().start(flow, State())
    with db.worker([flow], grace=1):
        until(lambda: calls)
    if cancel_first:
        run.cancel()
    db.serve([flow])
    until(lambda: events(run, Retrying))
    run.cancel()
    reaching(run, "cancelled")
    assert calls == ["book"] * 3 + ["undo"]
