"""Connections that neither answer nor close, and statements that are only slow."""

import asyncio
import contextlib
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg.conninfo import make_conninfo

from stepwell import Ask
from stepwell_postgres import Admin, Client, migrate
from stepwell_postgres.errors import DatabaseUnavailable
from stepwell_postgres.transport.address import Address
from stepwell_postgres.transport.loop_thread import LoopThread
from stepwell_postgres.transport.pools import AsyncTransport, Transport
from stepwell_postgres.transport.requests import Query, Transaction
from tests.support.bouncer import pgbouncer
from tests.support.flows import F, State, line, result
from tests.support.proxy import Proxy
from tests.support.waiting import DEADLINE, parked, until

FLOW = line(lambda state: None)
ONE = Query("select 1")


@pytest.fixture(params=["blocking", "async"])
def connect(request, db):
    """Makes a transport of each kind, and gives its `reply_to` as a blocking function."""

    def connect(url, patience=1.5, connections=4):
        address = Address(url, db.schema)
        if request.param == "blocking":
            db.callback((transport := Transport(address, connections, patience)).close)
            return transport.reply_to
        db.callback((thread := LoopThread("test")).close)
        transport = AsyncTransport(address, connections, patience)
        db.callback(lambda: thread.submit(transport.close()).result())
        return lambda query: thread.submit(transport.reply_to(query)).result(DEADLINE)

    return connect


@contextlib.contextmanager
def within(seconds):
    began = time.monotonic()
    yield
    assert time.monotonic() - began < seconds


def once(text):
    times = iter([True])
    return lambda data: text in data and next(times, False)


def test_one_silence_pays_for_all_idle_connections(db, proxy, connect):
    reply_to = connect(proxy.url, patience=3)
    with ThreadPoolExecutor(4) as threads, db.connect() as holder:
        holder.execute("lock table store")
        for _ in range(4):
            threads.submit(reply_to, Query("select from {schema}.store"))
        until(lambda: len(proxy.links) >= 4)
    proxy.black_hole()
    with within(2.5):
        assert [reply_to(ONE) for _ in range(4)] == [[(1,)]] * 4


def test_a_call_gives_up_if_new_connections_are_silent_too(proxy, connect):
    reply_to = connect(proxy.url)
    reply_to(ONE)
    proxy.black_hole(new_links_too=True)
    with within(5), pytest.raises(DatabaseUnavailable, match="not answered"):
        reply_to(ONE)


@pytest.mark.parametrize("at", [b"transaction_isolation", b"begin", b"returning", b"commit\0"])
def test_silence_anywhere_in_a_transaction_leaves_no_lock_for_the_next_try(db, proxy, connect, at):
    def update():
        yield Query("update {schema}.counter set n = n + 1 returning n")

    db.sql("create table counter as select 0 as n")
    first = once(at)
    proxy.silence_at = lambda data: first(data.lower())
    connect(proxy.url, patience=3)(Transaction(update))
    assert db.value("select n from counter") == 1
    assert not first(at)


@pytest.mark.parametrize("pooled", [False, True])
def test_a_statement_that_outlasts_the_patience_runs_once_and_gets_through(db, connect, pooled):
    db.sql("create sequence tries")
    url = db.enter_context(pgbouncer(db.url, connections=3)) if pooled else db.url
    slow = Query("select nextval('{schema}.tries'), pg_sleep(1.5)")
    assert connect(url, patience=0.5)(slow) == [(1, "")]


def test_a_silent_connection_to_a_pooler_is_replaced(db, connect):
    proxy = db.enter_context(Proxy(db.enter_context(pgbouncer(db.url, connections=3))))
    reply_to = connect(proxy.url)
    reply_to(ONE)
    proxy.black_hole()
    assert reply_to(ONE) == [(1,)]


def test_a_slow_statement_has_its_patience_if_the_server_takes_no_more_connections(proxy, connect):
    reply_to = connect(proxy.url, patience=2)
    reply_to(ONE)
    proxy.refusing = True
    assert reply_to(Query("select pg_sleep(1.2)")) == [("",)]


def test_a_large_value_outlasts_the_patience(db, connect):
    text = "x" * 50_000_000
    assert connect(db.url, patience=0.01)(Query("select %s::text", (text,))) == [(text,)]


def test_a_wait_for_a_lock_ends_with_the_patience_also_on_the_server(db, connect):
    reply_to = connect(db.url, patience=0.5)
    with db.connect() as holder:
        holder.execute("lock table store")
        with pytest.raises(DatabaseUnavailable):
            reply_to(Query("select from {schema}.store"))
        waiting = "select count(*) from pg_locks where not granted and relation = 'store'::regclass"
        until(lambda: not db.value(waiting))


def test_ctrl_c_stops_the_statement_and_spares_the_transport(db):
    db.callback((transport := Transport(Address(db.url, db.schema), 1, 10)).close)
    slow = f"select pg_sleep(60) as {db.schema}"

    def is_running():
        return db.sql("select from pg_stat_activity where query = %s and state = 'active'", slow)

    def interrupt():
        until(is_running)
        signal.raise_signal(signal.SIGINT)

    db.callback(
        signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler)
    )
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        transport.reply_to(Query(slow))
    until(lambda: not is_running())
    assert transport.reply_to(ONE) == [(1,)]


def test_threads_take_turns_at_one_connection(db, connect):
    reply_to = connect(db.url, connections=1)
    with ThreadPoolExecutor(8) as threads:
        pids = threads.map(lambda _: reply_to(Query("select pg_backend_pid()"))[0], range(400))
        assert len(set(pids)) == 1


def test_clients_and_admins_go_on_after_a_black_hole(db, proxy):
    client, admin = db.client(proxy.url, patience=1.5), db.admin(proxy.url, patience=1.5)

    async def start():
        async with db.async_client(proxy.url, patience=1.5) as client:
            proxy.black_hole()
            return await client.start(FLOW, State())

    with within(5):
        assert asyncio.run(start()).created
        assert client.start(FLOW, State()).created
        assert admin.status().backlog == 2


def test_a_silent_hint_fails_no_call(db, proxy):
    proxy.silence_at = once(b"pg_notify")
    with within(2):
        assert db.client(proxy.url, patience=1.5).start(FLOW, State()).created


@pytest.mark.parametrize("cls", [Client, Admin])
def test_a_silent_first_contact_is_repeated_but_ends(db, proxy, cls):
    proxy.silence_at = once(b"read_store")
    db.enter_context(cls(proxy.url, schema=db.schema, patience=1))
    proxy.silence_at = lambda data: b"read_store" in data
    with within(3), pytest.raises(DatabaseUnavailable):
        cls(proxy.url, schema=db.schema, patience=0.5).__enter__()


def test_a_silent_migration_ends_and_can_be_repeated(db, proxy, monkeypatch):
    monkeypatch.setattr("stepwell_postgres.schema.migrating.LONGEST_CONNECT", 2)
    proxy.silence_at = once(b"COMMIT")
    with pytest.raises(DatabaseUnavailable):
        migrate(proxy.url, schema=db.schema)
    assert migrate(proxy.url, schema=db.schema) == []


def test_a_silent_first_host_is_passed_over(db, proxy):
    other = db.enter_context(Proxy(db.url))
    proxy.black_hole(new_links_too=True)
    url = make_conninfo(proxy.url, host="127.0.0.1,127.0.0.1", port=f"{proxy.port},{other.port}")
    with within(5):
        assert db.client(url, patience=1).start(FLOW, State()).created


def test_a_wait_outlasts_a_black_hole_and_closing_does_not_wait_for_one(db, proxy):
    flow = line(lambda state: Ask("?", into=F.n, id="q"))
    db.serve([flow])
    client = db.client(proxy.url, poll=0.1, patience=1.5)
    parked(run := client.start(flow, State()))
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(result, run)
        until(proxy.listeners)
        proxy.black_hole()
        db.client().run(flow, run.id).answer("q", 4)
        assert waiting.result().n == 4
    proxy.black_hole(new_links_too=True)
    with within(1):
        client.close()


def test_a_worker_renews_its_leases_through_a_black_hole(db, proxy):
    calls, gate = [], threading.Event()
    flow = line(lambda state: {"flag": not calls.append(1) and gate.wait(DEADLINE)})
    db.serve([flow], proxy.url, lease=3)
    run = db.client().start(flow, State())
    registered = db.value("select expires_at from workers")
    until(lambda: calls and db.value("select expires_at from workers") > registered)
    proxy.black_hole()
    db.serve([flow], poll=0.05)  # It would take the run as soon as the lease had lapsed.
    db.reach(db.value("select clock_timestamp() + interval '3.2 s'"))
    gate.set()
    assert (result(run).flag, calls) == (True, [1])
