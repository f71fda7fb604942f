"""Lost databases, lost replies and lost hints."""

import asyncio
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psycopg
import pytest

from stepwell import Ask, StepwellError, Wait
from stepwell_postgres import Client
from stepwell_postgres.errors import DatabaseUnavailable, StaleEpoch
from tests.support.database import Database
from tests.support.flows import F, State, line, result
from tests.support.waiting import DEADLINE, parked, until


class Gated:
    """Three counted nodes, of which the second waits to be let through."""

    def __init__(self):
        self.calls, self.gate = [], threading.Event()
        self.flow = line(self.node, self.node, self.node)

    def node(self, state, ctx):
        self.calls.append(ctx.node)
        assert ctx.node != "n2" or self.gate.wait(DEADLINE)
        return {"total": 1}


def waiting_flow():
    flow = line(lambda state: Wait("go", timeout=timedelta(hours=1)))
    flow.signal("go", into=F.n)
    return flow


def test_a_worker_keeps_its_result_while_the_server_is_down(own_server, caplog):
    gated = Gated()
    with Database(own_server.url) as db:
        db.serve([gated.flow], lease=0.5, poll=0.1)
        run = db.client(poll=0.1).start(gated.flow, State())
        until(lambda: "n2" in gated.calls)
        own_server.stop("immediate")
        gated.gate.set()
        until(lambda: "trying again" in caplog.text)  # By now the lease has lapsed too.
        own_server.start()
        assert result(run).total == 3
        assert gated.calls == ["n1", "n2", "n3"]


def test_a_worker_rides_out_a_read_only_database(own_server, caplog):
    gated = Gated()
    with Database(own_server.url) as db:

        def set_read_only(value):
            db.sql(f"alter system set default_transaction_read_only = {value}")
            db.sql("select pg_reload_conf()")
            until(lambda: db.value("show default_transaction_read_only") == value)

        db.serve([gated.flow])
        run = db.client().start(gated.flow, State())
        until(lambda: "n2" in gated.calls)
        set_read_only("on")
        gated.gate.set()
        until(lambda: "read-only" in caplog.text)
        assert run.describe().state.total == 1
        set_read_only("off")
        assert result(run).total == 3
        assert gated.calls == ["n1", "n2", "n3"]


def test_the_librarys_work_ignores_a_default_of_repeatable_read(own_server):
    flow = line(*[lambda state: {"total": 1}] * 3, lambda state: Wait("go"))
    flow.signal("go")
    with Database(own_server.url) as db, ThreadPoolExecutor(8) as threads:
        db.sql("alter role current_user set default_transaction_isolation = 'repeatable read'")
        db.sql(
            "create function isolation() returns trigger language plpgsql as $$ begin "
            "assert current_setting('transaction_isolation') = 'read committed'; "
            "return null; end $$"
        )
        db.sql(
            "create trigger isolation after insert or update on runs execute function isolation()"
        )
        db.serve([flow]), db.serve([flow])
        client = db.client()
        runs = list(threads.map(lambda n: client.start(flow, State(), id=f"{n // 2}"), range(80)))
        list(threads.map(lambda run: run.signal("go", id="once"), runs))
        assert {result(run).total for run in runs} == {3}


@pytest.mark.parametrize("commit", [1, 2, 3])
def test_a_commit_whose_reply_is_lost_applies_once(db, proxy, commit):
    gated, seen = Gated(), []
    gated.gate.set()
    proxy.lose_reply_to = lambda data: (
        b"commit_moments" in data and not seen.append(1) and len(seen) == commit
    )
    run = db.client(poll=0.1).start(gated.flow, State())
    db.serve([gated.flow], proxy.url)
    assert result(run).total == 3
    until(lambda: len(seen) > 3)
    assert gated.calls == ["n1", "n2", "n3"]
    assert len(run.history()) == 4


def test_a_client_whose_reply_is_lost_still_learns_that_it_was_first(db, proxy):
    lost = set()

    def lose_each_once(data):
        names = {name for name in (b"start_runs", b"send_message") if name in data} - lost
        lost.update(names)
        return bool(names)

    proxy.lose_reply_to = lose_each_once
    flow = waiting_flow()
    run = db.client(proxy.url).start(flow, State())
    assert (run.created, run.signal("go", 1), len(lost)) == (True, True, 2)
    assert run.describe().unread == 1


@pytest.mark.parametrize("fault", ["cut", "black-holed"])
def test_polling_stands_in_for_a_broken_listener_until_it_returns(db, proxy, fault):
    flow = waiting_flow()
    db.serve([flow], proxy.url, poll=0.2)
    run = db.client().start(flow, State())
    parked(run)
    [listener] = until(proxy.listeners)
    listener.silent = True
    if fault == "cut":
        listener.cut()
    run.signal("go", 1)
    assert result(run).n == 1
    assert until(proxy.listeners) != [listener]


def test_a_signal_to_a_locked_run_is_swept_up_later(db):
    flow = waiting_flow()
    db.serve([flow], poll=0.1)
    run = db.client().start(flow, State())
    parked(run)
    with db.connect() as locker:
        locker.execute("select from runs for update")
        assert run.signal("go", 1)
        assert db.value("select woken from inbox") is False
    assert result(run).n == 1


def test_a_timeout_does_not_commit_over_an_earlier_signal(db):
    client, sent = db.client(), []

    def wait(state, ctx):
        # The worker has not seen this signal when it decides that the time is up.
        sent.append(client.run(flow, ctx.run_id).signal("go", 1))
        db.reach(db.value("select clock_timestamp() + interval '50 ms'"))
        return Wait("go", timeout=0)

    flow = line(wait)
    flow.signal("go", into=F.n)
    run = client.start(flow, State())
    assert db.worker([flow]).step() == 1  # By hand there is no listener, and so no hint.
    assert (result(run).n, sent) == (1, [True])


def test_a_wait_for_a_result_outlasts_an_outage(db, proxy):
    flow = line(lambda state: Ask("?", into=F.n, id="q"))
    db.serve([flow])
    run = db.client(proxy.url, poll=0.1, patience=0).start(flow, State())
    parked(run)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(result, run)
        until(proxy.listeners)
        proxy.go_down()
        with pytest.raises(DatabaseUnavailable):
            run.describe()
        db.client().run(flow, run.id).answer("q", 4)
        proxy.refusing = False
        assert waiting.result().n == 4


def test_a_changed_epoch_stops_writers(db):
    gated = Gated()
    client = db.client()

    async def work():
        async with db.worker([gated.flow]) as worker:
            await asyncio.to_thread(until, lambda: "n2" in gated.calls)
            db.sql("update store set epoch = gen_random_uuid()")
            gated.gate.set()
            await asyncio.to_thread(worker._stop.wait, DEADLINE)

    run = client.start(gated.flow, State())
    with pytest.raises(StaleEpoch):
        asyncio.run(work())
    assert db.client().run(gated.flow, run.id).describe().state.total == 1
    with pytest.raises(StaleEpoch):
        client.start(gated.flow, State())


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:hunter2@127.0.0.1:{port}/name",
        "postgresql+psycopg://user:hunter2@127.0.0.1:{port}/name",
        "postgresql://user:x@hunter2@127.0.0.1:{port}/name",
        "postgresql://user:hunter2/x@127.0.0.1:{port}/name",
        "postgresql://user:hunter2%zz@127.0.0.1:{port}/name",
        "host=127.0.0.1 port={port} password=x hunter2",
    ],
)
def test_an_unusable_url_is_reported_at_once_without_its_password(proxy, url):
    proxy.refusing = True
    url = url.format(port=psycopg.conninfo.conninfo_to_dict(proxy.url)["port"])
    with pytest.raises(StepwellError) as caught, Client(url):
        pass
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_runs_of_a_lost_claim_return_after_a_lease_beside_a_long_node(db, proxy):
    gate, once = threading.Event(), iter([True])
    flow = line(lambda state: {"flag": gate.wait(2 * DEADLINE)} if state.flag else None)
    client = db.client()
    lost = client.start_many(flow, [State()] * 2)
    client.start(flow, State(flag=True))
    proxy.lose_reply_to = lambda data: b"claim_runs" in data and next(once, False)
    db.serve([flow], proxy.url, concurrency=2, lease=0.5, poll=0.1)
    assert [result(run) for run in lost] == [State()] * 2
    gate.set()
