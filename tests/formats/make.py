"""Makes the fixture of a release: `python -m tests.formats.make tests/formats/format<N>`.

Run it once, on the commit that is released, and commit the folder. It refuses to write a fixture
that leaves out an event, a field or a table, so a new one of those needs a run here that uses it.
"""

import contextlib
import gzip
import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import get_args

import psycopg
from opentelemetry.sdk.trace import TracerProvider

from stepwell import events
from stepwell.format import load_content, load_result, load_schedule
from stepwell.otel import OpenTelemetry
from stepwell.testing import record_release
from stepwell_postgres import Admin, Client, Worker, migrate
from stepwell_postgres.local.server import Server
from tests.formats import deployed as d
from tests.formats import flows as f
from tests.formats import reading
from tests.formats.flows import State
from tests.support.processes import Ledger, spawn
from tests.support.roles import Roles
from tests.support.waiting import parked, reaching, until

SIGNED = {"reason": "a reason", "actor": "ann"}
TELEMETRY = OpenTelemetry(tracer_provider=TracerProvider())
LEFT_OUT = {
    "Schedule.held",  # It has a column of its own.
    "Run.outdated_undos",  # Only runs of format 1 have any, and its fixture has those.
    "lost_permits",  # Only a failover to a lagging standby fills it.
}


def work(url, directory, flows):
    # Neither this machine's paths nor its name belong in the fixture.
    sys.tracebacklimit, socket.gethostname = 0, lambda: "fixture"
    options = {"lease": 1, "poll": 0.1, "grace": 0.5, "telemetry": TELEMETRY}
    Worker(url, getattr(d, flows), resources=Ledger(directory), **options).run()


class Maker(contextlib.ExitStack):
    def __init__(self, roles, ledger):
        super().__init__()
        self.roles, self.ledger = roles, ledger
        self.admin = self.enter_context(Admin(roles.owner))
        roles.grant(self.admin)
        with Client(roles.app) as client:
            client.start(f.part, State(), id="before the rotation")
            client.schedule("held").set(f.part, State(), every=f.CENTURY)
        self.admin.rotate_epoch(**SIGNED)
        self.client = self.enter_context(Client(roles.app, poll=0.1, telemetry=TELEMETRY))

    def open_worker(self, flows="AFTER_THE_DEPLOY"):
        arguments = self.roles.worker, self.ledger.directory, flows
        self.worker = spawn(self, "-m", __spec__.name, *arguments, stderr=subprocess.DEVNULL)

    def close_worker(self):
        self.worker.terminate()
        self.worker.wait()

    def start(self, flow, mode="", id=None, **options):
        id = id or f"{flow.name} {mode}".strip()
        return self.client.start(flow, State(mode), id=id, **options)

    def settled(self, flow, mode="", id=None, **options):
        run = self.start(flow, mode, id, **options)
        self.rest()
        return run

    def rest(self):
        until(lambda: reading.is_at_rest(self.client))

    def hanging(self, run):
        until(lambda: [*run.id.split()] in self.ledger.entries("risky"))
        return run

    def deploys(self):
        self.open_worker("BEFORE_THE_DEPLOY")
        runs = [self.client.start(x, d.Cents(250), id=x.name) for x in (d.old_invoice, d.old_bill)]
        tour = self.settled(d.old_tour)
        tour.signal("unread 1")
        tour.signal("enough")
        reaching(tour, "suspended")
        self.rest()
        self.close_worker()
        self.admin.adopt([d.tour, f.saga], actor="ann")
        self.open_worker()
        for run in runs:
            run.signal("go")
        self.rest()

    def crashes(self):
        run = self.start(f.risky, "kill")
        while self.worker.poll() is not None or run.describe().status != "suspended":
            if self.worker.poll() is not None:
                self.open_worker()
            until(lambda: self.worker.poll() is not None or run.describe().status == "suspended")
        run.suspend("a second cause")
        abandoned = self.hanging(self.start(f.risky, "abandon"))
        self.close_worker()
        abandoned.suspend(**SIGNED)
        self.open_worker()

    def stalls(self):
        run, stalled = self.start(f.stalling), self.worker
        until(lambda: self.ledger.entries("stalled"))
        self.open_worker()
        reaching(run, "completed")
        stalled.kill()

    def waits(self):
        self.client.start(f.values, f.Values(), id="values")
        self.client.scoped("acme").start(f.values, f.Values(), id="values")
        self.settled(f.wide, labels={"team": "a"}, priority=5, at=-1, deadline=f.FAR)
        self.start(f.wide, "delayed", at=f.FAR)
        run = self.settled(f.wide, "answered")
        run.signal("fleeting")
        # By its name, so that only the worker's validator can object.
        self.client.run("wide", run.id).signal("number", -1, id="objectionable")
        self.client.run("wide", run.id).answer("count", -1)
        self.rest()
        run.answer("count", 2, actor="ann")
        run.signal("number", 7, id="first")
        run.signal("number", 8, id="unread")
        self.rest()
        run.fork(run.describe().revision, writes={"total": 10}, id="fork of wide")
        run.suspend(**SIGNED)
        run.release(**SIGNED)
        self.settled(f.wide, "cancelled").cancel(**SIGNED)
        self.settled(f.wide, "terminated").terminate(**SIGNED)
        failed = self.settled(f.unhandled)
        failed.signal("number", 4)
        reaching(failed, "failed")
        failed.retry(**SIGNED)

    def families(self):
        for mode in ("", "wait", "fail", "all", "map"):
            self.settled(f.family, mode)
        self.settled(f.family, "map", "family detached").signal("enough")
        cancelled = self.settled(f.family, "all", "family cancelled")
        cancelled.children(f.part)[0].suspend("it holds up the cancel")
        cancelled.cancel()
        run = self.settled(f.plain, "wait")
        run.fork(run.describe().revision, id="fork of plain")
        self.settled(f.plain, "fail").retry()

    def sagas(self):
        for mode in ("", "fail", "bad undo", "unknown", "doubt"):
            self.settled(f.saga, mode)
        self.settled(f.saga, "bad undo", "undone by hand").resolve(result=None, **SIGNED)
        self.settled(f.saga, "unknown", "resolved").resolve(result={"total": 5}, **SIGNED)
        late = self.settled(f.saga, "late")
        self.ledger.open("late")
        until(lambda: late.describe().evidence)
        self.settled(f.saga, "", "overdue", deadline=1)

    def workflows(self):
        runs = {
            mode: self.client.start(f.errand(mode), id=f"errand {mode}")
            for mode in ("wait", "complete", "fail", "cancel")
        }
        self.rest()
        runs["complete"].signal("go")
        runs["fail"].signal("go")
        runs["cancel"].cancel(**SIGNED)
        self.rest()
        held = [self.client.start(f.overtaken(m), id=f"overtaken {m}") for m in ("wait", "fail")]
        until(lambda: len(self.ledger.entries("linger")) == len(held))
        for run in held:
            run.suspend(**SIGNED)
        self.ledger.open("held")
        until(lambda: not any(run.describe().pending for run in held))

    def retention(self):
        self.settled(f.long, "compacted")
        self.admin.prune(history=0)
        self.settled(f.long)

    def streams(self):
        news = self.client.stream("news")
        news.publish({"by": "a client"}, id="item")
        receiver = news.subscribe(consumer="mailer")
        receiver.ack(receiver.recv())
        self.client.stream("closed").publish(1)
        self.client.stream("closed").close()

    def schedules(self):
        nightly, often = self.client.schedule("nightly"), self.client.schedule("often")
        options = {"labels": {"team": "b"}, "priority": -1, "deadline": f.CENTURY}
        nightly.set(f.part, State(), cron="0 3 * * *", timezone="Europe/Paris", **options)
        nightly.trigger()
        nightly.pause()
        often.set(f.part, State("wait"), every=0.2, overlap="wait", missed="all")
        until(lambda: '"not_before"' in str(self.rows("schedule::text", "schedules")))

    def work_in_progress(self):
        """Leave claims, permits, tickets, timers and messages of every kind behind."""
        mailed = [self.settled(f.family, "wait", f"family {n}") for n in range(3)]
        asking, signalled = self.settled(f.wide, "answer unread"), self.settled(f.part, "wait")
        closed = self.client.scoped("closed").start(f.part, State("wait"), id="part")
        parked(closed)
        self.admin.disable_scope("closed", **SIGNED)
        self.hanging(self.start(f.effect))
        self.hanging(self.start(f.limited, id="holder"))
        parked(self.start(f.limited, id="in line"))
        parked(self.start(f.timers))
        self.worker.kill()
        self.worker.wait()
        mailed[0].cancel(**SIGNED)
        mailed[1].terminate(**SIGNED)
        mailed[2].children()[0].terminate()
        asking.answer("count", 1)
        signalled.signal("go")
        self.start(f.part, id="never claimed")
        self.client.stream("unread").publish("it has no offset yet")

    def rows(self, columns, table):
        with psycopg.connect(self.roles.owner, options="-c search_path=stepwell") as connection:
            return connection.execute(f"select {columns} from {table}").fetchall()

    def check_coverage(self):
        runs = [run for _, run in reading.handles(self.client)]
        found = [event for run in runs for entry in run.history() for event in entry.events]
        missing = {cls.__name__ for cls in set(get_args(events.Event)) - set(map(type, found))}
        patches = [event for event in found if isinstance(event, events.Patched)]
        missing |= {"splice", "copy"} - {change.op for patch in patches for change in patch.changes}
        found += [folded for run in runs for folded in reading.folds(run)]
        found += [load_content(*row) for row in self.rows("kind, content::text", "inbox")]
        found += [load_result(*row) for row in self.rows("result::text", "evidence")]
        found += [load_schedule(*row) for row in self.rows("schedule::text", "schedules")]
        missing |= reading.unused_fields(found)
        tables = self.rows("tablename", "pg_tables where schemaname = 'stepwell'")
        missing |= {table for (table,) in tables if not self.rows("", table)}
        if missing := missing - LEFT_OUT:
            sys.exit(f"the fixture would not use {', '.join(sorted(missing))}")


def write_json(path, entries):
    """A line for each entry."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(entries.items())]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def make(folder, server, ledger):
    roles = Roles(server.url)
    migrate(roles.owner, force_rls=True)
    with Maker(roles, ledger) as maker:
        for stage in (
            *(maker.deploys, maker.crashes, maker.stalls, maker.waits, maker.families),
            *(maker.sagas, maker.workflows, maker.retention, maker.streams, maker.schedules),
            maker.work_in_progress,
        ):
            print(stage.__name__)
            stage()
        maker.check_coverage()
        client = maker.client
        dump = subprocess.check_output(
            [server.bin / "pg_dump", "--enable-row-security", roles.owner]
        )
        # A workflow's settings name its file, and this machine's paths do not belong here.
        dump = dump.replace(f"{Path(__file__).parents[2]}/".encode(), b"")
        folder.mkdir()
        (folder / "store.sql.gz").write_bytes(gzip.compress(dump, mtime=0))
        (folder / "export.json").write_text(client.run(f.family, "family map").export() + "\n")
        write_json(folder / "contents.json", reading.read_store(client))
        record_release(d.ALL_VERSIONS, folder / "releases")
        reading.prepare_to_finish(client, maker.admin, ledger)
        maker.open_worker("FLOWS")
        write_json(folder / "endings.json", reading.finish(client))


if __name__ == "__main__" and len(sys.argv) > 2:
    work(*sys.argv[1:])
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        server = Server(Path(name, "server"))
        server.start()
        try:
            make(Path(sys.argv[1]), server, Ledger(name))
        finally:
            server.stop("immediate")
