"""Migrations, and the check that clients and workers make."""

import pytest

from stepwell import errors
from stepwell_postgres import Client, Worker, migrate, migration_sql, pending_migrations
from stepwell_postgres.errors import SchemaAltered, SchemaMissing, SchemaTooNew
from stepwell_postgres.schema.files import migrations
from tests.support.database import Database
from tests.support.flows import State, line, result
from tests.support.processes import spawn
from tests.support.releases import COLUMN, INDEX, release
from tests.support.waiting import DEADLINE, until

FLOW = line(lambda state: {"n": 1})
MIGRATOR = """
import sys
from stepwell_postgres import migrate
from tests.support.processes import Ledger
url, schema, ledger = sys.argv[1], sys.argv[2], Ledger(sys.argv[3])
ledger.record("ready")
ledger.wait("go")
ledger.record("applied", len(migrate(url, schema=schema)))
"""


@pytest.fixture
def empty(server_url):
    with Database(server_url, migrated=False) as db:
        yield db


def refusal(db, error, match):
    for opening in (db.client, lambda: db.serve([FLOW])):
        with pytest.raises(error, match=match):
            opening()


def test_a_missing_schema_is_not_made_by_clients_or_workers(empty):
    refusal(empty, SchemaMissing, r"run migrate\(url\)")
    assert not empty.sql("select from pg_namespace where nspname = %s", empty.schema)


def test_the_printed_sql_makes_what_migrate_makes(empty):
    def run(script):
        with empty.connect(autocommit=True) as connection:
            connection.execute(script)

    run(migration_sql(schema=empty.schema))
    empty.sql("create table orders (id int)")
    with release(COLUMN, INDEX):
        first, *_ = pending_migrations(empty.url, schema=empty.schema)
        run(migration_sql(first, schema=empty.schema))
        empty.sql("drop table orders")
        assert (first, migrate(empty.url, schema=empty.schema)) == (COLUMN.name, [])
        empty.serve([FLOW])
        assert result(empty.client().start(FLOW, State())).n == 1


def test_functions_are_made_only_from_their_own_folder():
    assert [m.name for m in migrations()[11:] if "create function" in m.sql.lower()] == []


@pytest.mark.parametrize(
    ("change", "error", "match"),
    [
        (
            "insert into stepwell_migrations values ('9999.sql', '', '{}', now(), true)",
            SchemaTooNew,
            "has had 9999.sql",
        ),
        ("update stepwell_migrations set checksum = 'x'", SchemaAltered, "another 0001"),
        ("drop index runs_queue", SchemaAltered, "index runs_queue"),
        ("drop index runs_set_aside", SchemaAltered, "index runs_set_aside"),
        ("alter table runs drop column unread", SchemaAltered, "column runs.unread"),
        (
            "create or replace function pause_store() returns void language sql as ''",
            SchemaAltered,
            "function pause_store",
        ),
    ],
)
def test_a_schema_that_is_not_ours_is_refused_by_all(db, change, error, match):
    db.sql(change)
    refusal(db, error, match)
    with pytest.raises(error, match=match):
        migrate(db.url, schema=db.schema)


def test_a_schema_may_hold_the_users_own_objects_but_not_our_names(empty):
    empty.sql("create schema {schema}")
    empty.sql("create table orders (id int); create table runs (id int)")
    with pytest.raises(errors.InvalidArgument, match='"runs" already exists'):
        migrate(empty.url, schema=empty.schema)
    empty.sql("drop table runs")
    migrate(empty.url, schema=empty.schema)
    empty.sql("drop table orders; create index on runs (created_at)")
    assert empty.client().start(FLOW, State()).created


def test_a_schemas_name_is_only_text(empty):
    name = f'{empty.schema} %s "; {{x}} é'
    empty.callback(empty.sql, 'drop schema "' + name.replace('"', '""') + '" cascade')
    migrate(empty.url, schema=name)
    with release(COLUMN, INDEX):
        assert len(migrate(empty.url, schema=name)) == 3
    with Client(empty.url, schema=name) as client, Worker(empty.url, [FLOW], schema=name):
        assert result(client.start(FLOW, State())).n == 1


def test_ten_processes_migrate_at_once(empty, ledger):
    arguments = ["-c", MIGRATOR, empty.url, empty.schema, ledger.directory]
    processes = [spawn(empty, *arguments) for _ in range(10)]
    until(lambda: len(ledger.entries("ready")) == 10, deadline=90)
    ledger.open("go")
    assert [process.wait(DEADLINE) for process in processes] == [0] * 10
    counts = sorted(int(count) for [count] in ledger.entries("applied"))
    assert counts == [0] * 9 + [len(migrations()) + 1]
