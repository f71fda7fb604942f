"""Outages, blocked loops, held GILs and crash suspects stop no more than they must."""

import asyncio
import ctypes
import os
import signal
import threading

import psutil
import pytest

from stepwell import activity
from stepwell.events import Crashed
from stepwell.format import dump_events
from stepwell_postgres.worker import renewer
from tests.support.flows import State, events, line, result
from tests.support.processes import Ledger, spawn_worker
from tests.support.proxy import Proxy
from tests.support.waiting import DEADLINE, until


def test_after_an_outage_the_first_worker_back_leaves_its_peers_their_runs(db):
    began, may_return = threading.Event(), threading.Event()
    flow = line(lambda state: began.set() or (may_return.wait(DEADLINE) and None), effect="once")
    early, late = (db.enter_context(Proxy(db.url)) for _ in range(2))
    client, options = db.client(), {"lease": 4, "poll": 0.05}
    db.serve([flow], late.url, **options)
    run = client.start(flow, State())
    assert began.wait(DEADLINE)
    db.serve([flow, quick], early.url, **options)
    for proxy in (early, late):
        proxy.go_down()
    may_return.set()
    # As an outage longer than the lease leaves them.
    db.sql("update workers set (renewed_at, expires_at) = (now() - '9 s'::interval, now())")
    db.sql("update runs set wake_at = now()")
    early.refusing = False
    assert result(client.start(quick, 1)) == 1
    late.refusing = False
    assert (result(run), events(run, Crashed)) == (State(), [])


@activity
async def quick(n: int) -> int:
    return n


def test_a_worker_whose_loop_is_blocked_says_where_and_gives_its_runs_up(db, caplog, monkeypatch):
    monkeypatch.setattr(renewer, "_LEAST_PATIENCE", 0)
    began, unblock, client = threading.Event(), threading.Event(), db.client()

    async def innocent(state, ctx):
        began.set()
        await asyncio.sleep(ctx.resources)

    async def blocks_the_loop(state):
        unblock.wait(DEADLINE)

    waiting, blocking = line(innocent, name="innocent"), line(blocks_the_loop, name="blocking")
    db.serve([waiting, blocking, quick], lease=0.5, resources=DEADLINE)
    db.callback(unblock.set)
    run = client.start(waiting, State())
    assert began.wait(DEADLINE)
    client.start(blocking, State())
    until(lambda: "in blocks_the_loop" in caplog.text)
    until(lambda: not db.admin().status().workers)
    db.serve([waiting], resources=0, poll=0.05)
    assert result(run) == State()
    assert [event.stall for event in events(run, Crashed)] == ["a node blocked the event loop"]
    unblock.set()
    assert result(client.start(quick, 1)) == 1
    until(lambda: len(db.admin().status().workers) == 2)


@activity(effect="once")
def bystander(n: int, ctx) -> None:
    ctx.resources.record("began", n)
    ctx.resources.wait("go")


@activity
def holds_the_gil(fifo: str, ctx) -> None:
    """Opening a pipe blocks until the test opens its other end."""
    if not ctx.resources.entries("holding"):
        ctx.resources.record("holding")
        ctypes.PyDLL(None).open(fifo.encode(), os.O_RDONLY)


FLOWS = [bystander, holds_the_gil]


def hold_the_gil(db, tmp_path, log=None):
    """A worker's process with a once-effect under way and a node that holds the GIL, and a peer."""
    ledger, client, fifo = Ledger(tmp_path), db.client(), tmp_path / "fifo"
    os.mkfifo(fifo)
    process = spawn_worker(db, __name__, ledger, stderr=log, lease=1, poll=0.05)
    once = client.start(bystander, 1)
    until(lambda: ledger.entries("began"))
    holding = client.start(holds_the_gil, str(fifo))
    until(lambda: ledger.entries("holding"))
    db.serve(FLOWS, resources=ledger, lease=1, poll=0.05)
    return process, ledger, once, holding


def test_a_node_that_holds_the_gil_past_the_lease_costs_no_run_its_claim(db, tmp_path):
    with (tmp_path / "log").open("w") as log:
        _, ledger, once, holding = hold_the_gil(db, tmp_path, log)
    [(first_end,)] = db.sql("select max(wake_at) from runs")
    until(lambda: db.sql("select now() > %s::timestamptz + '0.5 s'", first_end) == [(True,)])
    ledger.open("go")
    (tmp_path / "fifo").write_text("")
    assert (result(once), result(holding), events(holding, Crashed)) == (None, None, [])
    until(lambda: "'holds_the_gil.holds_the_gil'" in (tmp_path / "log").read_text())


def test_a_node_that_never_frees_the_gil_is_recorded_as_that(db, tmp_path):
    _, _, once, holding = hold_the_gil(db, tmp_path)
    result(holding)
    assert [event.stall for event in events(holding, Crashed)] == ["a node held the GIL"]
    suspension = until(lambda: once.describe().suspension)
    assert "stood still, because a node held the GIL, after the permit" in suspension.reason


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_nothing_keeps_the_leases_of_a_stopped_or_dead_worker(db, tmp_path, number):
    process, _, _, holding = hold_the_gil(db, tmp_path)
    [helper] = psutil.Process(process.pid).children()
    process.send_signal(number)
    result(holding)
    assert [event.stall for event in events(holding, Crashed)] == [None]
    process.kill()
    until(lambda: not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE)


def test_many_crash_suspects_take_only_a_share_of_a_worker(db):
    begun, client = [], db.client()

    async def long_job(state):
        begun.append(1)
        await asyncio.sleep(600)

    flow = line(long_job)
    client.start_many(flow, [State()] * 60)
    for revision in (2, 3):
        db.sql(
            "insert into moments select scope, id, %s, now(), 0, %s, %s from runs",
            *(revision, *dump_events([Crashed(revision)])),
        )
    db.sql("update runs set revision = 3")
    db.serve([flow, quick], lease=1, grace=0)
    until(lambda: begun)
    # With a pause for each suspect, these would wait for two minutes.
    assert [result(client.start(quick, n)) for n in range(20)] == list(range(20))
    until(lambda: len(begun) == 60)
