"""A worker that meets something in a newer format leaves it to newer workers."""

import threading

import pytest

from stepwell import Limit, Wait
from stepwell.errors import NewerFormat
from stepwell.events import Crashed
from stepwell_postgres.worker import claimer
from tests.support.flows import State, events, line, result
from tests.support.waiting import DEADLINE, parked, reaching, until

NEWER = """('{"format":99,' || substr(%s::text, 2))::json"""
OLDER = """replace(%s::text, '"format":99,', '')::json"""


def waiting_flow(**options):
    flow = line(lambda state: Wait("go"), lambda state: {"n": 1}, **options)
    flow.signal("go")
    return flow


def set_aside(db, count=1):
    admin = db.admin()
    until(lambda: admin.status().set_aside == count)
    return admin.status()


@pytest.fixture
def upgrade_worker(monkeypatch):
    """Call it to have the worker claim as one that reads format 99."""
    return lambda: monkeypatch.setattr(claimer, "NEWEST", 99)


def test_a_run_with_a_newer_moment_leaves_the_queue_until_a_newer_worker_comes(
    db, caplog, upgrade_worker
):
    flow, client = waiting_flow(), db.client()
    run = client.start(flow, State())
    db.sql("update moments set format = 99")
    db.serve([flow], poll=0.05)
    status = set_aside(db)
    assert (status.backlog, status.suspended, client.runs()[0].status) == (0, 0, "ready")
    assert ("newer format 99" in caplog.text, "damaged" in caplog.text) == (True, False)
    with pytest.raises(NewerFormat):
        run.describe()
    run.signal("go")  # It is kept. The worker meets the run again, and sets it aside again.
    until(lambda: caplog.text.count("left to newer workers") == 2)
    db.sql("update moments set format = 1")
    upgrade_worker()
    assert (result(run).n, events(run, Crashed), db.admin().status().set_aside) == (1, [], 0)


def test_a_run_that_is_set_aside_gives_back_its_slot_and_keeps_the_trace_of_a_crash(
    db, upgrade_worker
):
    flow = line(lambda state: {"n": 1}, settings={"limits": Limit(concurrency=1)})
    client, never = db.client(), threading.Event()
    stuck = line(lambda state: never.wait(DEADLINE), settings={"limits": Limit(concurrency=1)})
    db.callback(never.set)
    run = client.start(flow, State())
    with db.worker([stuck], grace=0):
        until(lambda: db.value("select count(*) from tickets where granted"))
    # As if a newer worker had died with it.
    db.sql("update runs set claim = 7, ticketed = true, queued = false, wake_at = now()")
    db.sql("update tickets set run_id = %s, due_at = null", run.id)
    db.sql("update moments set format = 99")
    db.serve([flow], poll=0.05)
    set_aside(db)
    assert result(client.start(flow, State())).n == 1
    db.sql("update moments set format = 1")
    upgrade_worker()
    assert (result(run).n, len(events(run, Crashed))) == (1, 1)


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_newer_message_does_not_cost_the_result_of_a_running_once_effect(
    db, upgrade_worker, cancelled
):
    began, may_return, calls = threading.Event(), threading.Event(), []

    def charge(state):
        calls.append("charge")
        began.set()
        may_return.wait(DEADLINE)

    flow = line(charge, lambda state: calls.append("next") or Wait("go"), effect="once")
    flow.signal("go")
    worker = db.serve([flow], poll=0.05)
    run = db.client().start(flow, State())
    assert began.wait(DEADLINE)
    with db.connect() as connection:
        run.signal("go", conn=connection)
        connection.execute(f"update inbox set content = {NEWER % 'content'}")
    [held] = worker._engine._held
    worker._thread.loop.call_soon_threadsafe(held.hint)
    until(lambda: held.claim.is_leaving)
    if cancelled:
        run.cancel()
        until(lambda: run.describe().closing)
        may_return.set()
        assert (reaching(run, "cancelled").evidence, calls) == ((), ["charge"])
        return
    may_return.set()
    set_aside(db)
    assert (calls, run.describe().pending) == (["charge"], ("n2",))
    db.sql(f"update inbox set content = {OLDER % 'content'}")
    upgrade_worker()
    assert (result(run), calls) == (State(), ["charge", "next"])


def test_a_newer_worker_takes_no_more_than_it_has_room_for_and_no_run_looks_overdue(
    db, upgrade_worker
):
    may_return, client = threading.Event(), db.client()
    flow = line(lambda state: may_return.wait(DEADLINE) and None)
    runs = client.start_many(flow, [State()] * 20)
    db.sql(
        "update runs set needs_format = 99, queued = false, wake_at = null, created_at = 'epoch'"
    )
    upgrade_worker()
    db.serve([flow], concurrency=3, poll=600)
    until(lambda: len(client.runs(status="running")) == 3)
    assert (db.admin().status().backlog, set_aside(db, 17).backlog_age.days) == (0, 0)
    may_return.set()
    assert [result(run) for run in runs] == [State()] * 20


def test_a_newer_snapshot_is_passed_over(db):
    flow = waiting_flow()
    with db.worker([flow]):
        parked(run := db.client().start(flow, State()))
    db.sql("insert into snapshots select scope, id, revision, 99, '{\"novel\": 1}' from runs")
    run.signal("go")
    db.serve([flow])
    assert result(run).n == 1


def test_a_run_of_a_newer_document_is_set_aside_and_not_suspended(db):
    flow, client = waiting_flow(), db.client()
    client.start(flow, State())
    db.sql(
        "with newer as (insert into flows (fingerprint, name, document, settings, created_at) "
        "select encode(sha256(convert_to(d, 'UTF8')), 'hex'), name, d::json, settings, 'epoch' "
        "from flows, replace(document::text, '\"format\":1', '\"format\":99') d "
        "returning fingerprint) "
        "update runs set fingerprint = (table newer)"
    )
    db.serve([flow], poll=0.05)
    status = set_aside(db)
    assert (status.suspended, status.unexamined) == (0, 1)


def test_a_newer_schedule_is_neither_put_off_nor_in_the_way(db, caplog):
    flow, client = line(lambda state: None), db.client()
    for name in ("newer", "plain"):
        client.schedule(name).set(flow, State(), every=0.05)
    db.sql(f"update schedules set schedule = {NEWER % 'schedule'} where name = 'newer'")
    newer = "select token, wake_at from schedules where name = 'newer'"
    before = db.sql(newer)
    db.serve([flow], poll=0.05)
    until(lambda: len(client.runs(labels={"schedule": "plain"})) >= 3)
    assert (db.sql(newer), caplog.text.count("left to newer workers")) == (before, 1)
