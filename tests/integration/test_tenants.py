"""Roles and row-level security, against raw SQL too."""

import asyncio
import threading

import attrs
import psycopg
import pytest

from stepwell import Limit, errors
from stepwell.events import Baseline
from stepwell.format import dump_events
from stepwell_postgres import AsyncClient
from stepwell_postgres.errors import AccessDenied
from stepwell_postgres.sql import versioned
from tests.formats.reading import folds
from tests.support.flows import State, line, result
from tests.support.waiting import DEADLINE, until

FLOW = line(lambda state: {"n": 1})
FLOW.signal("unread")
ROWS = {
    "snapshots": "'r', 1, 0, '{}'",
    "streams": "'t'",
    "stream_queue": "'t', default, now(), '1'",
    "stream_items": "'t', 1, now(), 1, '1'",
    "stream_consumers": "'t', 'c', 1, 0",
    "evidence": "'r', 1, 1, now(), 'n', '{}'",
    "labels": "'', now(), 'r'",
    "schedules": "'s', 1, 'flow', null, false, null, '{}'",
}
TABLES = ["runs", "moments", "inbox", "receipts", "grants", "tickets", *ROWS]


@pytest.fixture
def filled(secured, roles):
    """Both tenants have a row in every table."""
    for scope in ("acme", "globex"):
        secured.client(roles.app, scope=scope).start(FLOW, State(), id="r").signal("unread")
        for table, rest in ROWS.items():
            secured.sql(f"insert into {table} values ('{scope}', {rest})")
        secured.sql(f"insert into tickets (scope, gate, flow) values ('{scope}', 'g', 'f')")
    return secured


def raw(db, url):
    options = f"-c search_path={db.schema}"
    return db.enter_context(psycopg.connect(url, autocommit=True, options=options))


def test_a_pinned_role_reads_only_its_scope_whatever_it_sets(filled, roles):
    connection = raw(filled, roles.acme)
    filled.admin().disable_scope("globex")
    for setting, visible in [("", {"acme"}), ("globex", set())]:
        connection.execute("select set_config('stepwell.scope', %s, false)", [setting])
        for table in set(TABLES) - {"grants"}:
            assert {
                scope for (scope,) in connection.execute(f"select scope from {table}")
            } == visible
    assert connection.execute("select scope from grants").fetchall() == [("acme",)]
    assert connection.execute("select scope from disabled_scopes").fetchall() == []


@pytest.mark.parametrize(
    "statement",
    [
        "insert into moments values ('globex', 'r', 2, now(), 0, 1, '[]')",
        "insert into receipts values ('globex', 'r', 'x', 0, '')",
        "update runs set scope = 'globex', id = 'planted'",
        "update moments set events = '[]'",
        "delete from moments",
        "truncate runs",
        "select * from gates",
        "update tickets set granted = true",
        "select delete_runs('acme', '{r}')",
        "update grants set scope = null",
        "update flows set settings = '{}'",
        "update store set epoch = gen_random_uuid()",
        "select grant_role('acme', null, true, true)",
        "select set_scope_disabled((select epoch from store), 'globex', true)",
        "alter table runs disable row level security",
        "create table mine ()",
    ],
)
def test_a_pinned_role_changes_nothing_beyond_its_scope(filled, roles, statement):
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        raw(filled, roles.acme).execute(versioned(statement))


def test_a_pinned_role_cannot_plant_a_flow_or_touch_anothers_run(filled, roles):
    connection = raw(filled, roles.acme)
    with pytest.raises(psycopg.errors.CheckViolation):
        connection.execute(
            versioned("select register_flow('abc', 'flow', '{}', '{}', '', '[]', false)")
        )
    assert connection.execute("update runs set wake_at = null where scope = 'globex'").rowcount == 0


@pytest.mark.parametrize("role", ["app", "worker"])
def test_roles_for_all_scopes_see_all_and_have_no_ddl_rights(filled, roles, role):
    connection = raw(filled, getattr(roles, role))
    assert connection.execute("select count(distinct scope) from runs").fetchone() == (2,)
    for statement in (
        "drop table runs",
        "create table mine ()",
        "truncate store",
        "delete from moments",
    ):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            connection.execute(statement)


def test_forced_security_binds_the_owner_to_the_scope_that_it_enters(filled, roles):
    connection = raw(filled, roles.owner)
    with connection.transaction():
        connection.execute(
            versioned("select enter_scope((select epoch from store), 'acme', false)")
        )
        assert connection.execute("select scope from runs").fetchall() == [("acme",)]
    assert len(connection.execute("select scope from runs").fetchall()) == 2


def test_a_pinned_client_gets_typed_errors_that_spare_its_other_calls(filled, roles):
    async def start_in_both():
        async with AsyncClient(roles.acme, schema=filled.schema) as client:
            starts = [client.scoped(scope).start(FLOW, State()) for scope in ("globex", "acme")]
            return await asyncio.gather(*starts, return_exceptions=True)

    denied, started = asyncio.run(start_in_both())
    assert (type(denied), started.created) == (AccessDenied, True)
    with pytest.raises(errors.RunNotFound):
        filled.client(roles.acme, scope="globex").run(FLOW, "r").describe()
    with pytest.raises(AccessDenied):
        filled.serve([FLOW], roles.app)


def test_grants_are_explicit_replaceable_and_revocable(filled, roles):
    admin = filled.admin()
    for role, options in [("acme", {}), ("nobody", {"scope": "a"}), ("owner", {"scope": "a"})]:
        with pytest.raises(errors.InvalidArgument):
            admin.grant(role, **options)
    admin.grant("worker", scope="globex")
    assert raw(filled, roles.worker).execute("select scope from runs").fetchall() == [("globex",)]
    with pytest.raises(AccessDenied):
        filled.serve([FLOW], roles.worker)
    admin.revoke("worker")
    with pytest.raises(AccessDenied):
        filled.client(roles.worker)


MESSAGE = "insert into inbox (scope, run_id, at, woken, size, kind, content) values ('acme', 'r', "


@pytest.mark.parametrize(
    "damage",
    [
        MESSAGE + "now(), false, 2, 'unknown', '{}')",
        MESSAGE + "'infinity', false, 2, 'stop', '{}')",
        MESSAGE + """now(), false, 2, 'child', '{"visit": 1}')""",
        "update runs set wake_at = 'infinity'",
        "update schedules set wake_at = now()",
        "update tickets set due_at = '-infinity', since = now()",
        "update runs set wake_at = '-infinity', created_at = 'infinity'",
        "insert into moments values ('acme', 'r', 2, now(), 0, 1, '[]')",
        "insert into flows (fingerprint, name, document, settings, scope) "
        "values (encode(sha256('{}'), 'hex'), 'flow', '{}', '{}', 'acme');"
        "update runs set fingerprint = encode(sha256('{}'), 'hex')",
    ],
)
def test_a_tenants_own_bad_rows_do_not_stop_the_worker_of_others(filled, roles, damage):
    raw(filled, roles.acme).execute(damage)
    filled.serve([FLOW], roles.worker)
    client = filled.client(roles.globex, scope="globex")
    assert result(client.run(FLOW, "r")).n == result(client.start(FLOW, State())).n == 1


def test_the_owner_alone_needs_no_grants(filled, roles):
    filled.serve([FLOW])
    assert result(filled.client(scope="globex").run(FLOW, "r")).n == 1


def test_a_tenants_history_cannot_turn_its_run_into_anothers(filled, roles):
    theirs = filled.client(roles.globex, scope="globex").run(FLOW, "r")
    run = next(iter(folds(theirs)))
    forged = dump_events([Baseline(attrs.evolve(run, revision=2))])
    connection = raw(filled, roles.acme)
    connection.execute("insert into moments values ('acme', 'r', 2, now(), 0, %s, %s)", forged)
    connection.execute("update runs set revision = 2")
    operator = filled.client(roles.app, scope="acme")
    with pytest.raises(errors.DecodeError, match="names another run"):
        operator.run(FLOW, "r").describe()
    theirs.suspend("so that both have two moments")
    filled.serve([FLOW], roles.worker)
    until(lambda: operator.runs(status="suspended"))
    assert operator.run(FLOW, "r").terminate()
    assert (theirs.describe().status, theirs.describe().state.n) == ("suspended", 0)


def test_a_grant_takes_away_default_privileges_and_refuses_inherited_ones(secured, roles):
    secured.sql("grant usage on schema {schema} to stranger")
    secured.sql("grant all on all tables in schema {schema} to stranger")
    connection = raw(secured, roles.stranger)
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        connection.execute("insert into grants values ('stranger', null, true, true)")
    secured.admin().grant("stranger", scope="acme")
    for statement in ("update grants set scope = null", "truncate runs", "delete from workers"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            connection.execute(statement)
    secured.sql("grant update on store to public")
    with pytest.raises(errors.InvalidArgument, match="through PUBLIC"):
        secured.admin().grant("stranger", scope="globex")
    assert secured.value("select scope from grants where role = 'stranger'") == "acme"


def test_a_pinned_role_cannot_keep_a_shared_limits_slot(secured, roles):
    began, may_return = threading.Event(), threading.Event()
    flow = line(
        lambda state: began.set() or (may_return.wait(DEADLINE) and None),
        settings={"limits": Limit(concurrency=1)},
    )
    secured.serve([flow], roles.worker, poll=0.1)
    mine, connection = (
        secured.client(roles.acme, scope="acme").start(flow, State()),
        raw(secured, roles.acme),
    )
    assert began.wait(DEADLINE)
    for change in ("run_id = 'other'", "run_id = null, due_at = 'infinity'", "run_id = null"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            connection.execute(f"update tickets set {change}")
    connection.execute("update runs set ticketed = false")  # So its commit gives nothing back.
    may_return.set()
    result(mine)
    assert result(secured.client(roles.globex, scope="globex").start(flow, State())) == State()


def test_a_pinned_role_reads_no_default_and_its_flows_count_only_for_itself(secured, roles):
    keyed = line(
        lambda state: None,
        state=attrs.make_class("Keyed", {"key": attrs.field(type=str, default="s3cret")}),
    )
    secured.serve([keyed], roles.worker)
    connection, tenant = raw(secured, roles.acme), secured.client(roles.acme, scope="acme")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        connection.execute("select settings from flows")
    assert "s3cret" not in str(
        connection.execute("select document, public_settings from flows").fetchall()
    )
    with pytest.raises(errors.InvalidValue, match="key"):
        tenant.start("flow", {})
    assert result(tenant.start("flow", {"key": "mine"})) == {"key": "mine"}
    assert result(secured.client(roles.app).start("flow", {})) == {"key": "s3cret"}

    planted, other = line(lambda state: None, name="planted"), secured.client(roles.app)
    tenant.start(planted, State())
    with pytest.raises(errors.UnknownFlow):
        other.start("planted", {})
    other.start(planted, State())
    assert other.start("planted", {}).created
