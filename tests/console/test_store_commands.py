"""The commands on schedules and on the whole store, and what all commands have in common."""

import json
import xml.etree.ElementTree
from typing import get_args

import pytest
import typer

from stepwell.machine.model.run import SuspensionCode
from stepwell_console.cli import app
from stepwell_console.words import REMEDIES
from stepwell_postgres import Client
from stepwell_postgres.errors import AccessDenied
from tests.console import flows
from tests.console.flows import Order
from tests.support.database import Database
from tests.support.flows import result
from tests.support.pages import commands
from tests.support.processes import ROOT
from tests.support.waiting import parked


def test_migrate_reports_prints_and_applies(offline, server_url):
    with Database(server_url, migrated=False) as db:
        where = "--url", db.url, "--schema", db.schema
        assert "stepwell migrate" in offline("list", *where).complaint(1)
        pending = offline("migrate", "--status", "--json", *where)
        assert (pending.code, json.loads(pending.out)["pending"][0]) == (6, "0001_tables.sql")
        assert (
            offline("migrate", "--sql", *where).out == offline("migrate", "--sql", *where[2:]).out
        )
        assert (
            offline("migrate", "--json", *where).json["applied"]
            == json.loads(pending.out)["pending"]
        )
        assert offline("migrate", "--status", *where).code == 0
        assert offline("migrate", "--sql", *where).out == ""


def test_status_is_a_health_check(stepwell, db):
    run = db.client(scope="acme").start(flows.order, Order())
    found = stepwell("status", "--json", "--max-backlog-age", "0")
    assert (found.code, len(json.loads(found.out)["problems"])) == (6, 2)
    assert stepwell("status", "--min-workers", 0).code == 0
    db.serve([flows.order])
    parked(run)
    run.suspend("why")
    healthy = stepwell("status")
    assert (healthy.code, "1 in acme" in healthy.out, "order" in healthy.out) == (0, True, True)
    assert stepwell("status", "--max-suspended", 0).code == 6


def test_prune_counts_asks_and_deletes(stepwell, client):
    for scope in ("default", "other"):
        result(client.scoped(scope).start(flows.mapping, Order(goal=2)))
    assert "with its unit" in stepwell("prune", "--runs", 30, "--yes").complaint(1)
    assert "at least one" in stepwell("prune", "--yes").complaint(2)
    assert stepwell("prune", "--runs", "1d 12h", "--yes", "--json").json["runs"] == 0
    assert stepwell("prune", "--runs", 0, "--dry-run", "--json").json["runs"] == 6
    declined = stepwell("prune", "--runs", 0, typed="n\n")
    assert (declined.code, "6 runs" in declined.err, "in all scopes" in declined.err) == (
        1,
        True,
        True,
    )
    assert stepwell("prune", "--runs", 0, "--scope", "other", "--yes", "--json").json["runs"] == 3
    assert len(client.runs()) == 3


def test_a_schedule_is_set_paused_triggered_and_deleted(stepwell, client):
    settings = "--cron", "0 9 * * mon", "--timezone", "Asia/Tokyo", "--overlap", "skip"
    assert stepwell("schedule", "set", "weekly", "double", 4, *settings).code == 0
    assert "0 9 * * mon (Asia/Tokyo)" in stepwell("schedule", "list").out
    assert stepwell("schedule", "pause", "weekly", "--json").json["changed"]
    [found] = stepwell("schedule", "list", "--json").json
    assert (found["paused"], found["overlap"], found["input"]) == (True, "skip", 4)
    assert result(client.lookup(stepwell("schedule", "trigger", "weekly").out.strip())) == 8
    assert stepwell("schedule", "resume", "weekly", "--json").json["changed"]
    assert (
        stepwell("schedule", "set", "weekly", "double", 4, "--every", "2h", "--json").json["every"]
        == 7200
    )
    assert stepwell("schedule", "delete", "weekly").code == 2
    assert stepwell("schedule", "delete", "weekly", "--yes").code == 0
    assert "no schedule" in stepwell("schedule", "delete", "weekly", "--yes").complaint(1)


def test_a_scope_is_disabled_and_an_epoch_rotated(stepwell, db):
    db.client().start(flows.order, Order(), id="1")
    assert [stepwell(*c).code for c in (["scope", "disable", "default"], ["epoch", "rotate"])] == [
        2,
        2,
    ]
    assert stepwell("scope", "disable", "default", "--yes", "--json").json["suspended"] == 1
    assert "disabled" in stepwell("start", "order").complaint(1)
    assert stepwell("scope", "enable", "default", "--json").json["released"] == 1
    epoch = stepwell("epoch", "rotate", "--yes", "--json").json["epoch"]
    assert stepwell("status", "--min-workers", 0, "--json").json["epoch"] == epoch
    assert stepwell("show", "1", "--json").json["suspension"]["code"] == "epoch_rotated"
    assert stepwell("epoch", "release", "--failover", "--yes", "--json").json == {"released": 0}
    assert stepwell("epoch", "release", "--yes", "--json").json == {"released": 1}
    assert stepwell("epoch", "keep", "--yes", "--json").json == {"changed": False}


def test_a_damaged_run_is_terminated(stepwell, db):
    db.client().start(flows.order, Order(), id="1")
    db.sql("update moments set events = '[7]'")
    assert "damaged" in stepwell("show", "1").complaint(1)
    assert stepwell("terminate", "1", "--yes", "--json").json["changed"]


def test_every_cause_of_a_suspension_has_a_remedy():
    assert set(REMEDIES) == set(get_args(SuspensionCode))


def test_a_role_is_granted_and_revoked(offline, secured, roles):
    where, role = ("--url", secured.url, "--schema", secured.schema), roles.acme
    assert offline("grant", "acme", "--scope", "moved", *where).code == 0
    with Client(role, schema=secured.schema, scope="moved") as client:
        assert client.start(flows.order, Order()).created
    assert offline("grant", "acme", "--revoke", *where).code == 0
    with pytest.raises(AccessDenied), Client(role, schema=secured.schema):
        pass
    assert "does not exist" in offline("grant", "nobody-at-all", "--worker", *where).complaint(1)


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["list"], 2, "set STEPWELL_DATABASE_URL"),
        (["lsit"], 2, "list"),
        (["show"], 2, "stepwell show --help"),
        (["list", "--url", "postgresql://me:hunter2@127.0.0.1:1/db"], 3, "unavailable"),
        (["list", "--url", "postgresql://me:hunter2@x@127.0.0.1:1/db"], 1, "malformed"),
        (["status", "postgresql://me:hunter2@127.0.0.1/db"], 2, "me:***@"),
        (["status", "host=127.0.0.1 password=hunter2"], 2, "password=***"),
        (["graph", "no_such_module:flows"], 2, "No module named 'no_such_module'"),
        (["graph", "tests.console.flows:flows"], 2, "has no 'flows'"),
        (["graph", "tests.console.flows:Order"], 2, "neither a flow"),
        (["graph", "tests.console.flows:FLOWS"], 2, "give --flow one of order, waiting"),
    ],
)
def test_an_error_is_one_line_with_no_password(offline, arguments, code, cause):
    line = offline(*arguments).complaint(code)
    assert cause in line
    assert "hunter2" not in line


def test_an_error_in_the_users_code_names_its_line(offline, tmp_path):
    (tmp_path / "broken_app.py").write_text("import json\njson.loads('x')\n")
    assert "(broken_app.py, line 2)" in offline("graph", tmp_path / "broken_app.py").complaint(2)


def test_a_graph_is_printed_in_three_ways(offline):
    order = "graph", "tests.console.flows", "--flow", "order"
    assert offline(*order).out == flows.order.outline.mermaid()
    assert offline(*order, "--format", "json").json == flows.order.document
    svg = offline("graph", "tests.console.flows:hostile", "--format", "svg").out
    assert flows.NAME in xml.etree.ElementTree.fromstring(svg).itertext()


def test_the_manual_shows_every_command_and_only_options_that_exist():
    def leaves(command, path=()):
        inner = getattr(command, "commands", {})
        for name, found in inner.items():
            yield from leaves(found, (*path, name))
        if not inner:
            yield path, {option for parameter in command.params for option in parameter.opts}

    known = dict(leaves(typer.main.get_command(app)))
    shown = set()
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for words in commands(page):
            [path] = [path for path in known if tuple(words[: len(path)]) == path]
            assert {word for word in words if word.startswith("--")} <= known[path], words
            shown.add(path)
    assert shown == set(known)


def test_status_is_unhealthy_while_runs_wait_for_a_newer_stepwell(stepwell, db):
    db.client().start(flows.order, Order())
    db.sql("update runs set needs_format = 99, queued = false, wake_at = null")
    found = stepwell("status", "--min-workers", "0")
    assert (found.code, "1 run set aside for a newer Stepwell" in found.out) == (6, True)
    db.sql("insert into workers values (1, 'newer', '{}', now(), 'infinity', '', 99)")
    assert stepwell("status").code == 6  # It lacks the flow.
    db.sql("update workers set fingerprints = array[%s]", flows.order.fingerprint)
    assert stepwell("status").code == 0
