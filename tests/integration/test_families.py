"""Large and busy families of runs, and what `Admin` sees."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import attrs
import pytest

from stepwell import Map, RunCancelled, Sleep, activity
from stepwell.events import Cancelled, ChildrenStarted, Scheduled
from stepwell_postgres.store import loading
from tests.support.flows import State, line, result
from tests.support.waiting import DEADLINE, parked, until


@attrs.frozen
class Job:
    size: int
    limit: int | None = None
    results: tuple[str, ...] = ()


@activity
async def whose(n: int, ctx) -> str:
    return f"{ctx.resources} {n}"


MAPPING = line(lambda job: Map(whose, range(job.size), into="results", limit=job.limit), state=Job)


def test_a_map_costs_in_proportion_and_spreads_over_workers(db, monkeypatch):
    folded, load_run = [], loading.load_run

    def counting(base, moments, revision):
        folded.append(sum(len(text) for _, text in moments))
        return load_run(base, moments, revision)

    monkeypatch.setattr(loading, "load_run", counting)
    for name in "ab":
        db.serve([MAPPING, whose], resources=name)
    stored_sql = (
        "select (select sum(length(events::text)) from moments)"
        " + (select coalesce(sum(length(run::text)), 0) from snapshots)"
    )
    costs, stored = [], 0
    for size in (2_000, 20_000):
        folded.clear()
        results = db.client().start(MAPPING, Job(size, limit=200)).result(timeout=150).results
        assert [int(text[2:]) for text in results] == list(range(size))
        assert {text[0] for text in results} == {"a", "b"}
        stored, before = db.value(stored_sql), stored
        costs.append((stored - before, sum(folded)))
    (small_stored, _), (large_stored, large_read) = costs
    assert large_stored < 12 * small_stored
    # Each worker reads what the other added, once. How much that is in a small map is chance.
    assert large_read < large_stored / 3
    assert db.value("select count(*) from inbox") == 0


def test_200_cancels_at_random_instants_in_endless_loops(db):
    napper = line(lambda state: Sleep(timedelta(days=1)), name="napper")

    async def spin(state):
        return Map(napper, [State()] * 2, timeout=0.005) if state.flag else None

    flow = line(spin, settings={"max_steps": 10**9})
    flow.edge("n1", "n1"), flow.edge("n1", "n1", on="timeout")
    db.serve([flow, napper]), db.serve([flow, napper])
    client = db.client()

    def cancel_one(seed):
        run = client.start(flow, State(flag=seed % 2 == 0))
        revision = random.Random(seed).randrange(12)
        until(lambda: run.history(after=revision, limit=1))
        assert run.cancel()
        known = len(run.history())
        with pytest.raises(RunCancelled):
            result(run)
        history = run.history()
        # One commit may have been under way, unable to see the cancel.
        later = [event for entry in history[known + 1 :] for event in entry.events]
        assert not any(isinstance(event, Scheduled | ChildrenStarted) for event in later)
        assert any(isinstance(event, Cancelled) for entry in history for event in entry.events)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(cancel_one, range(200)))
    [(status, count)] = db.sql("select status, count(*) from runs group by 1")
    assert (status, count > 400) == ("cancelled", True)


def test_a_cancel_reaches_a_running_node_without_hints(db, proxy):
    running = threading.Event()
    flow = line(lambda state, ctx: running.set() or (until(lambda: ctx.cancelled) and None))
    db.serve([flow], proxy.url, poll=0.1)
    run = db.client().start(flow, State())
    assert running.wait(DEADLINE)
    proxy.swallow = lambda data: b'listen "' in data
    for link in proxy.listeners():
        link.cut()
    run.cancel()
    with pytest.raises(RunCancelled):
        run.result(timeout=10)


def test_status_shows_live_workers_and_the_backlog(db):
    admin, flow = db.admin(), line(lambda state: Sleep(timedelta(days=1)))
    idle = admin.status()
    assert (idle.schema, idle.workers, idle.backlog) == (db.schema, (), 0)
    runs = db.client().start_many(flow, [State()] * 3)
    status = admin.status()
    assert status.backlog == 3
    assert status.backlog_age > idle.backlog_age == timedelta(0)
    with db.worker([flow], lease=0.4):
        for run in runs:
            parked(run)
        db.reach(db.value("select clock_timestamp() + interval '0.8 s'"))
        [worker] = until(lambda: admin.status().workers)
        assert (worker.flows, admin.status().backlog) == ({flow.fingerprint: "flow"}, 0)
    assert admin.status().workers == ()


def test_an_activity_that_no_worker_lists_is_named(db, caplog):
    db.serve([MAPPING])
    run = db.client().start(MAPPING, Job(1))
    assert parked(run).unserved == ("whose",)
    assert "calls 'whose', which no live worker has" in caplog.text
    with pytest.raises(TimeoutError, match="no live worker can serve 'whose'"):
        run.result(timeout=0)
