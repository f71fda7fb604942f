"""Writing in the caller's transaction."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psycopg
import pytest
from psycopg import IsolationLevel
from psycopg.rows import dict_row

from stepwell import RunCancelled, Wait, errors
from stepwell_postgres.errors import AccessDenied, DatabaseUnavailable, SchemaMissing
from tests.support.flows import F, State, line, result
from tests.support.receiving import receive, values
from tests.support.waiting import DEADLINE, parked, until

WAITING = line(lambda state: Wait("go"))
WAITING.signal("go", into=F.n)


@pytest.fixture
def conn(db):
    db.sql("create table orders (id text)")
    # As an application may have it: its own rows, and every statement prepared.
    return db.enter_context(db.connect(row_factory=dict_row, prepare_threshold=0))


@pytest.mark.parametrize("round", range(20))
def test_an_item_is_published_with_the_callers_rows_or_not_at_all(db, conn, round):
    # With no poll to fall back on, a lost wake-up shows.
    stream = db.client(poll=600).stream("orders")
    receiver = stream.subscribe()
    with ThreadPoolExecutor(1) as thread:
        receiving = thread.submit(receive, receiver, 2)
        stream.publish("rolled back", conn=conn)
        conn.rollback()
        conn.execute("insert into orders values ('kept')")
        stream.publish("slow", conn=conn)
        stream.publish("quick")
        assert values(stream.read()) == ["quick"]
        conn.commit()
        assert [(item.offset, item.value) for item in receiving.result()] == [
            (1, "quick"),
            (2, "slow"),
        ]
    assert db.sql("table orders") == [("kept",)]


def test_starts_signals_and_cancels_commit_or_roll_back_with_the_caller(db, conn):
    db.serve([WAITING], poll=600)
    client = db.client(poll=600)
    old = client.start(WAITING, State())
    parked(old)
    for finish in (conn.rollback, conn.commit):
        run = client.start("flow", {}, id="new", conn=conn)
        assert (run.created, run.signal("go", 7, id="s", conn=conn), old.cancel(conn=conn)) == (
            True,
        ) * 3
        with pytest.raises(errors.RunNotFound):
            run.describe()
        assert old.describe().status == "waiting"
        finish()
    assert result(run)["n"] == 7
    with pytest.raises(RunCancelled):
        result(old)
    assert (
        conn.execute("select statement from pg_prepared_statements", prepare=False).fetchall() == []
    )


def test_an_ack_commits_with_the_callers_rows(db, conn):
    stream = db.client().stream("jobs")
    stream.publish("a"), stream.publish("b")
    for finish, following in [(conn.rollback, "a"), (conn.commit, "b")]:
        receiver = stream.subscribe(consumer="c")
        receive(receiver)
        assert receiver.ack(conn=conn)
        finish()
        assert stream.subscribe(consumer="c").recv().value == following


def test_a_refusal_leaves_the_transaction_usable_and_its_settings_as_they_were(secured, roles):
    client = secured.client(roles.acme, scope="acme")
    run = client.start(WAITING, State(), id="taken")
    settings = "select current_setting('stepwell.scope'), current_setting('lock_timeout')"
    with psycopg.connect(roles.acme) as conn:
        conn.execute("set local stepwell.scope = 'mine'; create temp table notes (note text)")
        refusals = {
            errors.StartConflict: lambda: client.start(WAITING, State(n=1), id="taken", conn=conn),
            errors.RunNotFound: lambda: client.run(WAITING, "typo").signal("go", 1, conn=conn),
            AccessDenied: lambda: client.scoped("globex").start(WAITING, State(), conn=conn),
        }
        for error, call in refusals.items():
            with pytest.raises(error):
                call()
            assert conn.execute(settings).fetchone() == ("mine", "0")
        assert run.signal("go", 1, conn=conn)
        assert conn.execute(settings).fetchone() == ("mine", "0")
    assert run.describe().unread == 1


@pytest.mark.parametrize("level", [IsolationLevel.READ_COMMITTED, IsolationLevel.REPEATABLE_READ])
def test_an_open_transaction_delays_no_run_steals_no_lease_and_loses_no_wake_up(db, conn, level):
    gate, calls = threading.Event(), []
    flow = line(lambda state: calls.append(1) or (gate.wait(DEADLINE) and Wait("go")), name="busy")
    flow.signal("go", into=F.n)
    for _ in range(2):
        db.serve([flow, WAITING], lease=1, poll=0.05)
    client = db.client()
    busy, idle, overtaken = client.start(flow, State()), *client.start_many(WAITING, [State()] * 2)
    until(lambda: calls), parked(idle), parked(overtaken)

    conn.isolation_level = level
    conn.execute("table orders")
    db.reach(
        db.value("select clock_timestamp() + interval '0.5 s'")
    )  # Leases move past the snapshot.
    for run in (busy, idle, overtaken):
        run.signal("go", 1, conn=conn)
    started = client.start(WAITING, State(), conn=conn)
    client.stream("s").publish("slow", conn=conn)

    overtaken.signal("go", 2)
    client.stream("s").publish("quick")
    assert (result(overtaken).n, values(client.stream("s").read())) == (2, ["quick"])
    db.reach(db.value("select clock_timestamp() + interval '2.5 s'"))
    gate.set()
    assert (parked(busy).status, calls) == ("waiting", [1])
    conn.commit()
    assert (result(busy).n, result(idle).n, parked(started).status) == (1, 1, "waiting")


def test_a_start_that_waits_for_a_callers_transaction_holds_up_no_other(db):
    async def main():
        async with (
            db.async_client() as client,
            await psycopg.AsyncConnection.connect(db.url) as conn,
        ):
            await client.start(WAITING, State(), id="held", conn=conn)
            held, *others = [
                asyncio.create_task(client.start(WAITING, State(), id=id))
                for id in ("held", *"abc")
            ]
            assert [run.created for run in await asyncio.gather(*others)] == [True] * 3
            assert (await client.start(WAITING, State())).created
            with pytest.raises(DatabaseUnavailable, match="another transaction is still open"):
                await asyncio.to_thread(db.client(patience=0).start, WAITING, State(), id="held")
            assert not held.done()
            await conn.commit()
            return (await held).created

    assert asyncio.run(main()) is False


def test_concurrent_and_cancelled_calls_leave_the_transaction_whole(db):
    async def main():
        async with (
            db.async_client() as client,
            await psycopg.AsyncConnection.connect(db.url) as conn,
        ):
            await client.start(WAITING, State(), id="taken")
            published, refused = await asyncio.gather(
                client.stream("s").publish("kept", conn=conn),
                client.start(WAITING, State(n=1), id="taken", conn=conn),
                return_exceptions=True,
            )
            assert (published, type(refused)) == (True, errors.StartConflict)
            for turns in range(40):
                call = asyncio.create_task(client.stream("other").publish(1, conn=conn))
                for _ in range(turns):
                    await asyncio.sleep(0)
                call.cancel()
                await asyncio.wait([call])
                cursor = await conn.execute("select current_setting('stepwell.joined')")
                assert await cursor.fetchone() == ("",)

    asyncio.run(main())
    assert values(db.client().stream("s").read()) == ["kept"]


def test_an_ack_cannot_pass_over_one_that_was_rolled_back(db, conn):
    stream = db.client().stream("jobs")
    stream.publish("a"), stream.publish("b")
    receiver = stream.subscribe(consumer="c")
    first, second = receive(receiver, 2)
    receiver.ack(first, conn=conn)
    conn.rollback()
    with pytest.raises(errors.AckLost):
        receiver.ack(second, conn=conn)
    assert receiver.ack(first, conn=conn)
    assert receiver.ack(second, conn=conn)


def test_what_waits_for_an_open_transaction_gives_up_after_its_patience(db, conn):
    stream = db.client(patience=0).stream("s")
    stream.publish("slow", id="1", conn=conn)
    with db.connect() as other, db.connect(autocommit=True) as auto:
        for call in (
            stream.close,
            *(partial(stream.publish, 1, id="1", conn=c) for c in (other, auto)),
        ):
            with pytest.raises(DatabaseUnavailable, match="still open"):
                call()
        assert other.execute("show lock_timeout").fetchone() == ("0",)
    conn.commit()
    stream.close()
    assert values(stream.subscribe()) == ["slow"]


def test_the_wrong_kind_of_connection_is_named(db, roles):
    client = db.client()
    with pytest.raises(errors.InvalidArgument, match=r"psycopg\.Connection here, not a str"):
        client.start(WAITING, State(), conn=db.url)
    with psycopg.connect(roles.owner) as elsewhere, pytest.raises(SchemaMissing):
        client.start(WAITING, State(), conn=elsewhere)
    with db.connect(autocommit=True) as conn:
        assert client.start(WAITING, State(), conn=conn).describe().status == "ready"
        with conn.pipeline(), pytest.raises(errors.InvalidArgument, match="pipeline"):
            client.start(WAITING, State(), conn=conn)
