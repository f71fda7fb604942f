"""The work of the hot statements, counted in pages, on plans that were made for empty tables."""

from typing import get_args

import psycopg
import pytest

from stepwell.machine.status import Status
from stepwell.values.text import dumps
from stepwell_postgres import migrate
from stepwell_postgres.sql import version, versioned
from tests.support.database import Database

RUNS = 50_000


class Session:
    """One connection, since that is what keeps a function's plans."""

    def __init__(self, db, url=None):
        options = {"autocommit": True, "options": f"-c search_path={db.schema}"}
        self.connection = db.enter_context(psycopg.connect(url or db.url, **options))
        self.epoch = db.value("select epoch from store")
        self.laps = 0
        digest = "encode(sha256('{}'), 'hex')"
        db.sql(f"insert into flows values ({digest}, 'f', '{{}}', '{{}}')")

    def pages(self, function, *params):
        marks = ", ".join(["%s"] * len(params))
        sql = versioned(
            f"explain (analyze, buffers, format json) select * from {function}({marks})"
        )
        plan = self.connection.execute(sql, params, prepare=False).fetchone()[0][0]["Plan"]
        return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]

    def lap(self, count=10):
        """Take `count` new runs through their whole lives, and give the pages of each call."""
        self.laps += 1
        [self.began] = self.connection.execute(versioned("select now from read_store()")).fetchone()
        epoch, events = self.epoch, "\n".join(["[]"] * count)
        ids = [f"{self.laps}-{n}" for n in range(count)]

        def batch(**keys):
            return dumps([{"scope": "s", "id": id, "token": 1} | keys for id in ids])

        started = batch(flow="f", fingerprint="f", wake=0, labels={"a": "b"})
        signal = ("f", 100, "id", True, 1, "digest", "signal", "name", "1")
        child = {"id": f"~{ids[0]}", "flow": "g", "fingerprint": "g", "ancestors": ids[:1]}
        deliveries = [
            {"entry": 1, "scope": "s"} | d for d in (child, {"id": ids[1], "kind": "child"})
        ]
        gate = {"id": "g", "rule": "r", "capacity": count}
        schedule = ("s", ids[0], None, 1, "f", 2**52, False, dumps(ids[:1]), "{}", None, None)
        statuses, far = dumps(get_args(Status)), 2**55

        def find(flow=None, statuses=statuses, parent=None, top=False, ask=False, labels="{}"):
            return "find_runs", epoch, "s", flow, statuses, 0, far, "", parent, top, ask, labels, 10

        family = dumps(deliveries), "[]\n{}"
        marks = [
            {"kind": kind, "scope": "s", "name": name, "after": 1, "position": 2}
            for kind in ("items", "moments", "feed")
            for name in (ids[0], f"~{ids[0]}")
        ]
        calls = {
            "start": ("start_runs", epoch, "s", started, events),
            "start again": ("start_runs", epoch, "s", started, events),
            "claim": (
                "claim_runs",
                epoch,
                None,
                1,
                "{f}",
                10**9,
                count,
                1,
                "{}",
                "",
                '["f"]',
                True,
                True,
                1,
                *("", "{}", "{}"),
            ),
            "gates": ("pass_gates", epoch, 1, batch(revision=1, flow="f", gates=[gate])),
            "signal": ("send_message", epoch, "s", ids[0], *signal),
            "load": ("load_runs", epoch, None, None, batch(after=0), 1, 1000),
            "renew": ("renew_claims", epoch, None, 1, 10**9, batch(), None),
            "set aside": ("set_aside", epoch, batch(token=2, format=2)),
            "step": (
                "commit_moments",
                epoch,
                None,
                10**9,
                batch(revision=1, taken=[0]),
                events,
                *family,
            ),
            "end": (
                "commit_moments",
                epoch,
                None,
                10**9,
                batch(revision=2, ending="completed"),
                events,
                None,
                None,
            ),
            "headers": ("read_headers", epoch, batch(), True),
            "children": ("read_children", epoch, "s", ids[0]),
            "descendants": ("read_descendants", epoch, "s", ids[0], ids[0], True, 100),
            "lock": ("lock_run", epoch, "s", ids[0], 1, 1),
            "publish": ("publish_items", epoch, "s", batch(stream="t"), events),
            "number": ("number_items", epoch, "s", "t"),
            "items": ("read_items", epoch, "s", "t", self.laps * count - count, count, 1000),
            "ack": ("ack_item", epoch, "s", "t", "c", self.laps, 0, 0, 1),
            "feed": ("read_feed", epoch, "s", 2, "", 0, 10, True),
            "marks": ("check_marks", epoch, dumps(marks)),
            "history": ("read_moments", epoch, "s", ids[0], 0, 10),
            "histories": ("read_histories", epoch, "s", dumps(ids)),
            "snapshot": ("save_snapshot", epoch, None, "s", ids[0], 0, 1, 1, "{}"),
            "schedule": ("save_schedule", epoch, *schedule),
            "schedules": ("next_schedules", epoch, '["f"]', "{}"),
            "list": find(),
            "list a flow": find("f", top=True),
            "list a rare status": find(statuses='["failed"]'),
            "list a label": find(labels='{"a": "b"}'),
            "list questions": find(ask=True),
            "list children": find(parent=ids[0]),
            "lengthy": ("read_lengthy", epoch, None, far, "", ""),
            "compact": ("compact_run", epoch, "s", ids[0], 0, 2, 1, "[]"),
            "trim": ("trim_run", epoch, "s", ids[0], 0, 0, False),
            "trim a stream": ("trim_stream", "s", "t", far, far, False),
            "prune": ("prune_runs", epoch, None, far, False, self.began, "", "", None),
        }
        pages = {}
        for name, call in calls.items():
            pages[name] = self.pages(*call)
            if name == "claim":
                self.connection.execute("update runs set claim = 1 where id = any(%s)", [ids])
        # All have ended and are pruned, but for the one whose child is unfinished.
        left = self.connection.execute("select revision from runs where id = any(%s)", [ids])
        assert left.fetchall() == [(3,)]
        return pages


def fill(db):
    """Runs that are finished, parked, held by a limit, or due but of a flow that is not served."""
    db.sql(
        "insert into runs (scope, id, revision, created_at, status, flow, fingerprint, wake_at, "
        "queued, ended_at, root, parent, labels) "
        "select case when n %% 5 = 1 then 'scope' || n else 's' end, 'old' || n, 1, now(), "
        "(array['completed', 'waiting', 'ready', 'waiting', 'completed'])[n %% 5 + 1], 'f', "
        "case when n %% 5 = 2 then 'other' else 'f' end, "
        "(array[null, now() + '1 day', now()])[n %% 5 + 1], n %% 5 = 2, "
        "case when n %% 5 in (0, 4) then now() end, case when n %% 5 = 4 then 'old5' end, "
        "case when n %% 5 = 4 then 'old5' end, '{\"a\": \"b\"}' from generate_series(1, %s) n",
        RUNS,
    )
    old = "from runs where id like 'old%'"
    db.sql(f"insert into moments select scope, id, 1, now(), 0, 1, '[]', 1 {old}")
    db.sql(f"insert into snapshots select scope, id, 1, 1, '{{}}' {old}")
    db.sql(f"insert into labels select scope, label_digest('a', 'b'), created_at, id {old}")
    db.sql(f"insert into gates select id, 'f', '', 1, 1 {old}")
    db.sql(
        "insert into tickets (scope, run_id, gate, flow, since) "
        f"select scope, id, case when ended_at is null then id else 'full' end, 'f', now() {old}"
    )
    db.sql(f"insert into schedules select scope, id, 1, 'f', 'infinity', false, null, '1' {old}")
    db.sql(f"insert into streams select scope, id {old}")
    db.sql(f"insert into stream_items select scope, id, 1, now(), 1, '1' {old}")
    db.sql(
        f"insert into stream_queue (scope, stream, at, value) select scope, id, now(), '1' {old}"
    )
    db.sql(f"insert into receipts select scope, id, '', 0, '' {old}")
    db.sql(
        "insert into inbox (scope, run_id, at, woken, size, kind, name, content) "
        f"select scope, id, now(), true, 1, '', '', '1' {old}"
    )


@pytest.mark.parametrize("analysed", [False, True])
@pytest.mark.parametrize("role", ["owner", "worker"])
def test_plans_made_on_empty_tables_still_use_the_keys(secured, roles, role, analysed):
    db = secured
    if role == "owner":
        migrate(db.url, schema=db.schema, force_rls=False)
    db.admin().grant("worker", worker=True, prune=True)
    tables = [
        "runs",
        "moments",
        "snapshots",
        "receipts",
        "inbox",
        "streams",
        "stream_items",
        "stream_queue",
        "labels",
        "gates",
        "tickets",
        "schedules",
    ]
    for table in tables:
        db.sql(f"alter table {table} set (autovacuum_enabled = false)")
        if analysed:
            db.sql(f"vacuum analyze {table}")
    session = Session(db, getattr(roles, role))
    small = [session.lap() for _ in range(8)][-1]
    fill(db)
    large = session.lap()
    assert {name: pages for name, pages in large.items() if pages > 3 * small[name] + 20} == {}


def test_claims_ignore_finished_runs_under_an_old_snapshot_and_recover_after_vacuum(own_server):
    with Database(own_server.url) as db:
        session = Session(db)
        session.lap()
        before = session.lap()["claim"]
        with db.connect() as reader:
            reader.execute("set transaction isolation level repeatable read")
            reader.execute("select from runs")
            fill(db)
            assert session.lap()["claim"] < 3 * before
            for _ in range(20):
                session.lap(500)
        db.sql("vacuum runs")
        session.lap()
        assert session.lap()["claim"] < 3 * before


def test_no_function_makes_scans_look_costly_with_jit_on(db):
    # It would spend 10 ms compiling a read of a one-row table, on every call.
    settings = db.sql(
        "select proname, proconfig from pg_proc where pronamespace = '{schema}'::regnamespace"
    )
    steered = {name: config for name, config in settings if "enable_seqscan=off" in (config or ())}
    assert f"commit_moments_{version()}" in steered
    assert [name for name, config in steered.items() if "jit=off" not in config] == []
