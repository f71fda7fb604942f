"""`migrate` beside live work, and beside the releases before and after."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepwell_postgres import Client, migrate, sql
from stepwell_postgres.errors import (
    DatabaseUnavailable,
    SchemaOutdated,
    SchemaTooNew,
    WorkersRunning,
)
from stepwell_postgres.schema.files import Migration
from tests.support.flows import State, line, result
from tests.support.releases import BREAKING, COLUMN, INDEX, release
from tests.support.waiting import DEADLINE, until

FLOW = line(lambda state: {"n": 1})


def upgrade(db, **options):
    return migrate(db.address()["url"], schema=db.schema, **options)


def works(client):
    return result(client.start(FLOW, State())).n == 1


def installed(db):
    """The versions that have functions in the database."""
    names = "select proname from pg_proc where pronamespace = '{schema}'::regnamespace"
    found = {name.rpartition("_")[2] for (name,) in db.sql(names)}
    assert found == {version for (version,) in db.sql("select version from stepwell_functions")}
    return found


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def test_new_code_asks_for_migrate_and_old_code_works_after_it(db):
    with release(COLUMN, INDEX) as version:
        with pytest.raises(SchemaOutdated, match=COLUMN.name):
            db.client()
        assert upgrade(db) == [COLUMN.name, INDEX.name, f"functions_{version}"]
        assert upgrade(db) == []
    # As in a rollback, of a program that migrates whenever it starts.
    assert upgrade(db) == []
    db.serve([FLOW])
    assert works(db.client())
    assert (db.admin().status().migration, installed(db)) == (INDEX.name, {sql.version(), version})


def test_a_change_of_the_functions_alone_needs_no_migration(db):
    with release() as version:
        with pytest.raises(SchemaOutdated, match=f"functions_{version}"):
            db.client()
        assert upgrade(db) == [f"functions_{version}"]
        with db.worker([FLOW]), Client(**db.address()) as client:
            assert works(client)


def test_older_functions_stay_while_a_worker_or_a_connection_uses_them(db):
    def deploy():
        with release() as version:
            upgrade(db)
            return version

    with release() as of_a_client:
        upgrade(db)
        client = db.client(db.url)
        client.runs()
    with release() as of_a_worker:
        upgrade(db)
        db.sql("insert into workers values (1, '', '{}', now(), 'infinity', %s)", of_a_worker)
    unused, *kept = (deploy() for _ in range(4))
    assert installed(db) - {sql.version()} == {of_a_client, of_a_worker, *kept}

    client.close()
    db.sql("delete from workers")
    name = f"stepwell {of_a_client}"
    until(lambda: not db.sql("select from pg_stat_activity where application_name = %s", name))
    newest = deploy()
    assert installed(db) - {sql.version()} == {*kept[1:], newest}
    assert unused not in installed(db)


def test_a_process_whose_functions_are_gone_is_told_and_migrate_brings_them_back(db):
    client = db.client()
    with release(COLUMN):
        upgrade(db)
    db.sql(f"drop function find_runs_{sql.version()}")
    db.sql("delete from stepwell_functions where version = %s", sql.version())
    with pytest.raises(SchemaTooNew, match="upgrade this process"):
        client.runs()
    assert upgrade(db) == [f"functions_{sql.version()}"]
    assert client.runs() == []


def test_a_breaking_migration_waits_for_workers_to_stop_and_then_shuts_old_code_out(db):
    client = db.client()
    db.sql("insert into workers values (1, 'host:7', '{}', now(), 'infinity')")
    with release(COLUMN, INDEX, BREAKING) as version:
        with pytest.raises(WorkersRunning, match="host:7"):
            upgrade(db)
        db.sql("update workers set expires_at = now()")
        assert len(upgrade(db)) == 4
    assert installed(db) == {version}
    for old in (client.runs, db.client, lambda: upgrade(db)):
        with pytest.raises(SchemaTooNew):
            old()


def test_roles_and_forced_security_reach_a_new_table(secured, roles, monkeypatch):
    table = Migration(
        "9001_notes.sql",
        "create table notes (scope text); alter table notes enable row level security;"
        "create policy stepwell_scope on notes using (true);",
    )
    text = sql._text().replace("'select, insert on labels'", "'select, insert on labels, notes'")
    monkeypatch.setattr(sql, "_text", lambda: text)
    with release(table):
        upgrade(secured)
    monkeypatch.undo()
    sql.version.cache_clear()
    assert secured.value("select has_table_privilege('acme', 'notes', 'insert')")
    assert secured.value("select relforcerowsecurity from pg_class where oid = 'notes'::regclass")


@pytest.mark.parametrize("held", ["store, runs", "runs, moments"])
def test_behind_a_dump_migrate_waits_and_the_store_goes_on(db, background, caplog, held):
    db.serve([FLOW])
    client = db.client()
    with db.connect() as dump:
        dump.execute(f"lock table {held} in access share mode")
        migrating = background(upgrade, db, force_rls=True)
        until(lambda: works(client) and "migrate is waiting" in caplog.text)
        assert works(client)
        assert not migrating.done()
    assert migrating.result(DEADLINE) == []
    assert db.value("select relforcerowsecurity from pg_class where oid = 'runs'::regclass")


def test_under_load_no_migrate_fails(db, background):
    db.serve([FLOW])
    client, stop = db.client(), threading.Event()

    def load():
        while not stop.is_set():
            assert all(result(run).n == 1 for run in client.start_many(FLOW, [State()] * 20))

    loads = [background(load) for _ in range(2)]
    try:
        for number in range(10):
            upgrade(db, force_rls=number % 2 == 0)
    finally:
        stop.set()
    assert [load.result(DEADLINE) for load in loads] == [None, None]


def is_valid(db):
    return db.sql("select indisvalid from pg_index where indexrelid = to_regclass('runs_extra')")


def test_an_index_is_built_once_while_writes_go_on(db, background):
    with release(COLUMN):
        upgrade(db)
    with release(COLUMN, INDEX):
        with db.connect() as writer:
            # The build waits for this transaction. A plain one would hold up all other writes too.
            writer.execute("update runs set extra = 1")
            migrating = [background(upgrade, db) for _ in range(3)]
            until(lambda: is_valid(db) == [(False,)])
            db.sql("set lock_timeout = '5s'; update runs set extra = 2")
        applied = [name for future in migrating for name in future.result(DEADLINE)]
        assert (applied.count(INDEX.name), is_valid(db)) == (1, [(True,)])


def test_an_interrupted_build_of_an_index_is_begun_again(db, background):
    with release(COLUMN):
        upgrade(db)
    with release(COLUMN, INDEX):
        with db.connect() as writer:
            writer.execute("update runs set extra = 1")
            migrating = background(upgrade, db)
            until(lambda: is_valid(db) == [(False,)])
            building = "select pg_cancel_backend(pid) from pg_stat_activity where query like %s"
            db.sql(building, f"create index concurrently%{db.schema}%")
            with pytest.raises(DatabaseUnavailable, match="canceling statement"):
                migrating.result(DEADLINE)
        assert (INDEX.name in upgrade(db), is_valid(db)) == (True, [(True,)])
