"""URLs, credentials, poolers' errors and event loops."""

import asyncio
import contextlib
import logging
import secrets
import traceback

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from stepwell.errors import InvalidArgument
from stepwell_postgres import Admin, Client, migrate, pending_migrations
from stepwell_postgres.errors import DatabaseUnavailable
from stepwell_postgres.local.server import Server
from stepwell_postgres.transport.address import Address
from stepwell_postgres.transport.pools import AsyncTransport, Transport
from stepwell_postgres.transport.requests import Query
from tests.support.bouncer import pgbouncer
from tests.support.database import Database
from tests.support.flows import State, line, result
from tests.support.waiting import until

FLOW = line(lambda state: {"total": 1})


def failing(db, code, times):
    """Makes `hiccup()`, which raises `code` the first `times` that it is called."""
    db.sql("create sequence tries")
    db.sql(
        "create function hiccup() returns bool language plpgsql as $$ begin "
        f"if nextval('{{schema}}.tries') <= {times} then raise 'no' using errcode = '{code}'; "
        "end if; return true; end $$"
    )


def test_a_passing_internal_error_stops_no_worker_and_fails_no_call(db):
    failing(db, "XX000", 2)
    db.sql("alter table runs add check (hiccup())")
    run = db.client(patience=0).start(FLOW, State())
    db.sql("alter sequence tries restart")
    db.serve([FLOW])
    assert result(run).total == 1


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("code", "tries"), [("XX000", 5), ("XX001", 1), ("XX002", 1)])
def test_corruption_and_a_lasting_internal_error_reach_the_operation(db, code, tries, is_async):
    def op():
        try:
            yield Query("select {schema}.hiccup()")
        except psycopg.Error as error:
            return error.sqlstate

    failing(db, code, 100)
    transport = (AsyncTransport if is_async else Transport)(Address(db.url, db.schema), 1, None)
    caught = transport.run(op())
    assert (asyncio.run(caught) if is_async else caught) == code
    assert db.value("select last_value from tries") == tries


def test_a_first_contact_outlasts_an_internal_error(db):
    def op():
        return (yield Query("select {schema}.hiccup()"))

    failing(db, "XX000", 1)
    assert Transport(Address(db.url, db.schema), 1, 0).first_contact(op()) == [(True,)]


def test_several_hosts_lead_to_the_one_that_takes_writes(own_server, tmp_path):
    other = Server(tmp_path / "other")
    other.start()
    with contextlib.ExitStack() as stack:
        stack.callback(other.stop, "immediate")
        password = secrets.token_hex(8)
        for server in (other, own_server):
            with psycopg.connect(server.url) as connection:
                connection.execute(f"alter role current_user password '{password}'")
                if server is other:
                    connection.execute("alter role all set default_transaction_read_only = on")
        ports = ",".join(conninfo_to_dict(server.url)["port"] for server in (other, own_server))
        url = make_conninfo(other.url, host="127.0.0.1,127.0.0.1", port=ports, password=password)
        migrate(url)
        assert stack.enter_context(Client(url)).start(FLOW, State()).created
        chosen = Address(make_conninfo(url, target_session_attrs="any"), "s").conninfo
        assert conninfo_to_dict(chosen)["target_session_attrs"] == "any"


def test_a_function_gives_each_connection_a_fresh_password(own_server, caplog):
    caplog.set_level(logging.DEBUG, "stepwell")
    passwords = []

    def rotate():
        passwords.append(secrets.token_hex(8))
        db.sql(f"alter role app password '{passwords[-1]}'")
        db.sql("select pg_terminate_backend(pid, 5000) from pg_stat_activity where usename = 'app'")

    def url():
        return make_conninfo(own_server.url, user="app", password=passwords[-1])

    async def start():
        async with db.async_client(url) as client:
            rotate()
            return (await (await client.start(FLOW, State())).result(timeout=30)).total

    with Database(own_server.url, migrated=False) as db:
        db.sql("create role app login superuser")
        rotate()
        assert pending_migrations(url, schema=db.schema) == migrate(url, schema=db.schema)
        db.serve([FLOW], url, listen_url=url, poll=0.1)
        client, admin, stale = db.client(url), db.admin(url), db.client(url(), patience=0.2)
        assert asyncio.run(start()) == result(client.start(FLOW, State())).total == 1
        assert len(admin.status().workers) == 1
        with pytest.raises(DatabaseUnavailable, match="password authentication failed") as caught:
            stale.runs()
    printed = caplog.text + "".join(traceback.format_exception(caught.value))
    assert not any(password in printed for password in passwords)


@pytest.mark.parametrize("use", [Admin, migrate, lambda url: Client(url).runs()])
@pytest.mark.parametrize(
    ("url", "cause"),
    [(lambda: int("hunter" + "2"), "raised ValueError"), (lambda: "hunter" + "2", "malformed")],
)
def test_a_function_that_fails_is_named_as_the_cause_without_its_secret(use, url, cause):
    with pytest.raises(DatabaseUnavailable, match=cause) as caught:
        use(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_function_that_fails_for_a_while_is_called_again(db, proxy):
    urls = iter([proxy.url, None, db.url])
    client = db.client(lambda: next(urls))
    proxy.go_down()
    assert client.start(FLOW, State()).created


@pytest.mark.parametrize("in_turn", [0, 1])
def test_nothing_listens_on_a_poolers_shared_connections(db, caplog, in_turn):
    caplog.set_level(logging.INFO, "stepwell")
    url = db.enter_context(pgbouncer(db.url, connections=2, server_round_robin=in_turn))
    own = [db.enter_context(psycopg.connect(url, prepare_threshold=None)) for _ in range(2)]

    def channels():
        found = [one.execute("select pg_listening_channels()").fetchall() for one in own]
        for one in own:
            one.commit()
        return found

    channels()  # Now the pooler has both of its connections.
    db.serve([FLOW], url, poll=0.1)
    until(lambda: "listen_url" in caplog.text)
    assert result(db.client(url).start(FLOW, State())).total == 1
    assert channels() == [[], []]


def test_hints_pass_a_pooler_in_session_mode(db):
    url = db.enter_context(pgbouncer(db.url, connections=20, pool_mode="session"))
    db.serve([FLOW], url, poll=600)
    listening = "select count(*) from pg_stat_activity where query = %s"
    store = db.admin().status().store_id
    until(lambda: db.value(listening, f'listen "stepwell_{store.hex}"'))


def test_a_callers_transaction_may_have_two_phases(own_server):
    with psycopg.connect(own_server.url, autocommit=True) as connection:
        connection.execute("alter system set max_prepared_transactions = 2")
    own_server.stop(), own_server.start()
    with Database(own_server.url) as db, contextlib.closing(db.connect()) as conn:
        client = db.client(poll=0.1)
        db.serve([FLOW], poll=0.1)
        conn.tpc_begin("one")
        run = client.start(FLOW, State(), conn=conn)
        client.stream("s").publish(1, conn=conn)
        conn.tpc_prepare()
        conn.tpc_commit()
        assert (result(run).total, len(client.stream("s").read())) == (1, 1)


class Proactor(asyncio.SelectorEventLoop):
    """Stands for the default loop of Windows."""

    def add_reader(self, *_):
        raise NotImplementedError


def test_blocking_forms_choose_their_own_loop_and_async_ones_refuse_a_proactor(db, monkeypatch):
    async def enter(manager):
        async with manager:
            pass

    monkeypatch.setattr(asyncio, "new_event_loop", Proactor)
    db.serve([FLOW])
    assert result(db.client().start(FLOW, State())).total == 1
    monkeypatch.setattr("stepwell_postgres.transport.direct.BaseProactorEventLoop", Proactor)
    for manager in (db.async_client(), db.worker([FLOW])):
        with (
            asyncio.Runner(loop_factory=Proactor) as runner,
            pytest.raises(InvalidArgument, match="SelectorEventLoop"),
        ):
            runner.run(enter(manager))
