"""Workers as real processes: killed, frozen and told to stop."""

import gc
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest

from stepwell import Sleep
from tests.support.flows import State, line, result
from tests.support.processes import ROOT, spawn_worker
from tests.support.waiting import parked, until


def noted(state, ctx):
    ctx.resources.record(ctx.node, ctx.run_id, ctx.key)
    return {"total": 1}


def gated(state, ctx):
    ctx.resources.record(ctx.node, ctx.run_id, ctx.key)
    number = len(ctx.resources.entries(ctx.node))
    ctx.resources.wait(state.text or f"execution-{number}")
    return {"n": number}


THREE = line(noted, gated, noted, name="three")
TIMER = line(lambda state: Sleep(timedelta(days=1)), name="timer")
FLOWS = [THREE, TIMER]


def test_another_worker_finishes_the_run_of_a_killed_one(db, ledger):
    run = db.client().start(THREE, State())
    worker = spawn_worker(db, __name__, ledger, lease=1)
    until(lambda: ledger.entries("n2"))
    assert run.describe().status == "running"
    worker.kill()
    until(lambda: run.describe().status == "ready")

    ledger.open("execution-2")
    spawn_worker(db, __name__, ledger)
    assert result(run) == State(n=2, total=2)
    assert len(ledger.entries("n1")) == len(ledger.entries("n3")) == 1
    first, second = ledger.entries("n2")
    assert first == second


def test_a_long_node_keeps_its_claim_until_its_worker_is_frozen(db, ledger):
    run = db.client().start(THREE, State())
    slow = spawn_worker(db, __name__, ledger, lease=1.5)
    until(lambda: ledger.entries("n2"))
    db.serve(FLOWS, resources=ledger, poll=0.05)
    db.reach(db.value("select clock_timestamp() + interval '4.5 s'"))
    assert len(ledger.entries("n2")) == 1

    slow.send_signal(signal.SIGSTOP)
    until(lambda: len(ledger.entries("n2")) == 2)
    ledger.open("execution-1")
    slow.send_signal(signal.SIGCONT)
    slow.terminate()
    assert slow.wait(30) == 0
    assert run.describe().state.n == 0
    ledger.open("execution-2")
    assert result(run) == State(n=2, total=2)
    assert len(ledger.entries("n3")) == 1


@pytest.mark.parametrize("database_is_down", [False, True])
def test_sigterm_drains_within_the_grace_period(db, proxy, ledger, database_is_down):
    client, grace = db.client(), 3
    short, hung = client.start_many(THREE, [State(text="short"), State(text="hung")])
    timer = client.start(TIMER, State())
    lease = 2 if database_is_down else 600
    worker = spawn_worker(db, __name__, ledger, proxy.url, grace=grace, lease=lease)
    until(lambda: len(ledger.entries("n2")) == 2)
    deadline = parked(timer).waits[0].until
    if database_is_down:
        proxy.go_down()

    began = time.monotonic()
    worker.terminate()
    ledger.open("short")
    assert worker.wait(30) == 0
    assert time.monotonic() - began < grace + 2  # The interpreter's own exit, on a busy machine.
    assert (short.describe().state.n > 0) is not database_is_down

    ledger.open("hung")
    db.serve(FLOWS, resources=ledger)
    assert result(short).total == result(hung).total == 2
    executions = [run for run, _ in ledger.entries("n2")]
    assert (executions.count(short.id), executions.count(hung.id)) == (1 + database_is_down, 2)
    assert timer.describe().waits[0].until == deadline


def test_a_process_that_never_closes_its_client_exits_quietly(db):
    code = (
        "import sys; from stepwell_postgres import Admin, Client;"
        f"from {__name__} import TIMER, State;"
        "client, admin = (cls(sys.argv[1], schema=sys.argv[2]) for cls in (Client, Admin));"
        "client.start(TIMER, State()); admin.status()"
    )
    command = [sys.executable, "-c", code, db.url, db.schema]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")


@pytest.mark.parametrize(("chosen", "during"), [(700, 50_000), (1234, 1234)])
def test_workers_relax_only_a_default_garbage_collector_and_put_it_back(db, chosen, during):
    db.callback(gc.set_threshold, *gc.get_threshold())
    gc.set_threshold(chosen)
    with db.worker([]):
        with db.worker([]):
            assert gc.get_threshold()[0] == during
        assert gc.get_threshold()[0] == during
    assert gc.get_threshold()[0] == chosen
