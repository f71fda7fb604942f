"""The commands on runs, against a real store and worker."""

import json
import sys

import pytest

from stepwell import events
from stepwell.testing import Runner
from tests.console import flows
from tests.console.flows import HOSTILE, NAME, Order
from tests.support import flows as support
from tests.support.flows import result
from tests.support.waiting import parked, reaching, until


def test_a_run_is_started_listed_shown_answered_and_watched(stepwell, client):
    started = stepwell("start", "order", '{"item": "vase"}', "--id", "o-1", "--label", "who=ann")
    assert (started.code, started.out, started.err) == (0, "o-1\n", "")
    again = stepwell("start", "order", '{"item": "vase"}', "--id", "o-1", "--json")
    assert again.json == {"id": "o-1", "created": False}
    assert "another input" in stepwell("start", "order", "--id", "o-1").complaint(1)
    parked(client.lookup("o-1"))

    _, row = stepwell("list").out.splitlines()
    assert (row.split()[:3], row.split()[-1]) == (["o-1", "order", "waiting"], "who=ann")
    shown = stepwell("show", "o-1").out
    for part in ("Ship the vase?", "times out in", "stepwell answer o-1 --question ship VALUE"):
        assert part in shown
    found = stepwell("show", "o-1", "--json").json
    assert (found["status"], found["state"]["item"]) == ("waiting", "vase")
    assert found["questions"][0]["schema"] == {"type": "boolean"}

    assert "expected bool" in stepwell("answer", "o-1", "1").complaint(1)
    assert "one of true, false" in stepwell("answer", "o-1", "yes").complaint(1)
    assert stepwell("answer", "o-1", "true", "--json").json == {
        "id": "o-1",
        "question": "ship",
        "changed": True,
    }
    assert not stepwell("answer", "o-1", "true", "--question", "ship", "--json").json["changed"]
    assert "another answer" in stepwell("answer", "o-1", "false", "--question", "ship").complaint(1)
    watched = stepwell("watch", "o-1")
    assert watched.code == 0
    assert 'log += ["ship"]' in watched.out
    assert "ship was answered by ann: true" in watched.out
    assert stepwell("show", "o-1", "--history").out == watched.out
    moments = map(json.loads, stepwell("watch", "o-1", "--after", 1, "--json").out.splitlines())
    last = client.lookup("o-1").describe().revision
    assert [moment["revision"] for moment in moments] == [*range(2, last + 1)]
    assert stepwell("show", "o-1", "--at", 2).json["log"] == ["reserve"]
    export = stepwell("show", "o-1", "--export").out
    assert Runner([flows.order]).load(flows.order, export).result().approved


def test_the_exit_code_says_how_a_run_ended(stepwell, client):
    assert stepwell("start", "double", 21, "--wait", "--id", "d").json == 42
    assert stepwell("show", "d", "--json").json["result"] == 42
    assert "raised KeyError" in stepwell("start", "failing", "--id", "f", "--wait").complaint(4)
    assert stepwell("watch", "f").code == 4
    assert "Traceback" in stepwell("show", "f").out
    assert "waits for its question" in stepwell("start", "order", "--timeout", "1s").err
    late = stepwell("start", "order", "--timeout", "0", "--json")
    assert json.loads(late.complaint(5))["error"] == "result_timeout"
    assert "has no run 'nobody'" in stepwell("show", "nobody").complaint(1)
    assert "no flow 'nothing'" in stepwell("start", "nothing").complaint(1)


def test_a_value_is_legible_on_a_terminal(stepwell, db, monkeypatch):
    db.client().start(flows.order, Order(item="Zoë\x9b"), id="o")
    assert '"Zo\\u00eb\\u009b"' in stepwell("show", "o", "--at", 1).out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert '\n  "item": "Zoë\\x9b",\n' in stepwell("show", "o", "--at", 1).out


def test_a_start_that_no_worker_will_take_says_so(stepwell, db):
    db.worker([flows.order]).step()
    assert "No live worker can serve order" in stepwell("start", "order").err


def test_the_list_is_filtered_and_paged(stepwell, client):
    result(client.start(flows.mapping, Order(goal=3), id="parent", labels={"a": "b=c"}))
    parked(client.start(flows.order, Order(), id="asking"))
    client.scoped("other").start(flows.order, Order(), id="elsewhere")

    def ids(*arguments):
        return [run["id"] for run in stepwell("list", "--json", *arguments).json["runs"]]

    assert ids() == ids("--since", "1h") == ["asking", "parent"]
    assert ids("--until", "1h") == ids("--since", "2999-01-01") == []
    assert ids("--asking") == ids("--status", "waiting,failed") == ids("order") == ["asking"]
    assert ids("--label", "a=b=c") == ids("--status", "completed", "--top-level") == ["parent"]
    assert len(ids("double")) == len(ids("--parent", "parent")) == 3
    assert ids("--scope", "other") == ["elsewhere"]
    first = stepwell("list", "--limit", 1, "--json").json
    assert stepwell("list", "--limit", 1, "--json", "--after", first["next"]).json["next"] is None
    assert f"--after {first['next']}" in stepwell("list", "--limit", 1).err
    assert "--status takes one or more of" in stepwell("list", "--status", "done").complaint(1)


@pytest.mark.parametrize(
    ("typed", "stored"), [("r 1", "r 1"), ("42", "42"), ('"r\\n"', "r\n"), ("null", None)]
)
def test_a_value_that_can_only_be_text_needs_no_quotes(stepwell, client, typed, stored):
    run = client.start(flows.waiting, Order(receipt="old"))
    assert stepwell("signal", run.id, "receipt", typed, "--id", "1", "--json").json["changed"]
    assert not stepwell("signal", run.id, "receipt", typed, "--id", "1", "--json").json["changed"]
    assert stepwell("signal", run.id, "poke").code == 0
    assert result(run).receipt == stored


def test_a_signal_is_checked(stepwell, client):
    run = client.start(flows.waiting, Order())
    assert "takes a value" in stepwell("signal", run.id, "receipt").complaint(2)
    assert "takes no value" in stepwell("signal", run.id, "poke", "1").complaint(1)
    assert "['poke', 'receipt']" in stepwell("signal", run.id, "recipt").complaint(1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_is_read_as_any_editor_saves_it(stepwell, client, tmp_path, encoding):
    saved = '\r\n{\r\n\t"item": "crème 🍮"\r\n}\r\n\r\n'.encode(encoding)
    (tmp_path / "in put.json").write_bytes(saved)
    for given in (f"@{tmp_path}/in put.json", "-"):
        assert (
            stepwell("start", "counting", given, "--wait", piped=saved).json["item"] == "crème 🍮"
        )


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b"", "is empty"),
        ('{"item": "crème"}'.encode("cp1252"), "save it as UTF-8"),
        (b'{"item": "a",\n "item": "b"}', "'item' more than once"),
        (b'{"item": "a",\n // why\n}', "line 2, column 2"),
        ("“a”".encode(), "straight double quotes"),
        (b'{"count": NaN}', '"nan"'),
        (b'{"count": "1"}', "input.count: expected int"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(8),
)
def test_bad_json_is_refused_with_its_cause(stepwell, client, saved, cause):
    assert cause in stepwell("start", "counting", "-", piped=saved).complaint(1)
    assert client.runs() == []


@pytest.mark.parametrize(
    "command",
    [["cancel"], ["terminate"], ["resolve", "--retry"], ["fork", 1, "--accept", "charge"]],
    ids=lambda c: c[0],
)
def test_what_cannot_be_taken_back_needs_a_yes(stepwell, client, command):
    run = client.start(flows.paying, Order())
    before, (name, *rest) = reaching(run, "suspended").revision, command
    assert "add --yes" in stepwell(name, run.id, *rest, piped=b"y\n").complaint(2)
    assert [stepwell(name, run.id, *rest, typed=no).code for no in ("n\n", "\n", "")] == [1, 1, 130]
    assert (run.describe().revision, len(client.runs())) == (before, 1)
    assert stepwell(name, run.id, *rest, typed="y\n").code == 0


def test_interventions_are_signed(stepwell, client):
    run = client.start(flows.order, Order())
    revision = parked(run).revision
    assert "not 1" in stepwell("suspend", run.id, "--revision", 1).complaint(1)
    assert stepwell("suspend", run.id, "--reason", "why", "--revision", revision).code == 0
    assert f"stepwell release {run.id}" in stepwell("show", run.id).out
    assert stepwell("release", run.id, "--actor", "bob", "--json").json["changed"]
    assert "was not suspended" in stepwell("release", run.id).out
    assert stepwell("cancel", run.id, "--yes", "--reason", "no stock").code == 0
    told = stepwell("watch", run.id)
    assert told.code == 4
    for line in ("as operator by ann: why", "released by bob", "cancelled by ann: no stock"):
        assert line in told.out


def test_an_unknown_effect_is_resolved_and_a_failure_retried_or_forked(stepwell, client):
    run = client.scoped("acme").start(flows.paying, Order(), id="p")
    reaching(run, "suspended")
    assert (
        "stepwell resolve p --node charge --scope acme"
        in stepwell("show", "p", "--scope", "acme").out
    )
    run.suspend("a second cause")
    assert "also suspended as effect_unknown" in stepwell("show", "p", "--scope", "acme").out
    assert "still suspended as effect_unknown" in stepwell("release", "p", "--scope", "acme").out
    assert "stepwell resolve, not" in stepwell("release", "p", "--scope", "acme").complaint(1)
    assert "exactly one" in stepwell("resolve", "p", "--yes").complaint(2)
    stepwell("resolve", "p", "--scope", "acme", "--result", '{"receipt": "r"}', "--yes")
    assert result(run).receipt == "r"

    failed = client.start(flows.failing, Order())
    reaching(failed, "failed")
    flows.MENDED.update([failed.id, "fork"])
    assert (
        stepwell("fork", failed.id, 2, "--writes", '{"count": 7}', "--id", "fork", "-y").code == 0
    )
    assert result(client.run(flows.failing, "fork")) == Order(count=7, log=("begin",))
    assert stepwell("retry", failed.id).code == 0
    assert result(failed).log == ("begin",)
    assert support.events(failed, events.Retried)[0].actor == "ann"


def test_an_activity_is_not_resolved_with_a_none_that_it_could_not_return(stepwell, client):
    run = client.start(flows.wiring, Order())
    [held] = until(lambda: run.describe().suspended_descendants)
    assert held.run_id in stepwell("resolve", run.id, "--retry", "-y").complaint(1)
    refused = stepwell("resolve", held.run_id, "--result", "null", "-y")
    assert "expected str, got None" in refused.complaint(1)
    stepwell("resolve", held.run_id, "--result", '"r"', "-y")
    assert result(run).receipt == "r"


def test_an_undo_is_told_from_its_node_and_a_fork_must_accept_it(stepwell, client):
    reaching(run := client.start(flows.saga, Order(), id="s"), "suspended")
    shown = stepwell("show", "s").out
    assert "the undo of reserve is stuck" in shown
    assert 'raise OSError("the depot is shut")' in shown
    assert "--result null or --retry" in stepwell("resolve", "s", "--fail", "x", "-y").complaint(1)
    stepwell("resolve", "s", "--result", "null", "-y")
    reaching(run, "failed")
    assert stepwell("fork", "s", 1, "-y").code == 0
    assert "take 'reserve' as done" in stepwell("fork", "s", 2, "-y").complaint(1)
    assert stepwell("fork", "s", 2, "--accept", "reserve", "-y").code == 0


def test_a_runs_text_cannot_drive_the_terminal(stepwell, client):
    run = client.start(flows.hostile, Order(), id=NAME, labels={NAME: NAME})
    until(run.questions)
    run.suspend(HOSTILE)
    printed = [stepwell("list").out, stepwell("show", NAME).out, stepwell("show", HOSTILE).err]
    assert stepwell("show", NAME, "--json").json["questions"][0]["prompt"] == HOSTILE
    run.terminate(HOSTILE)
    printed += [stepwell("watch", NAME, *more).out for more in ([], ["--output"])]
    assert all(line.isprintable() for text in printed for line in text.split("\n"))
    assert NAME in printed[0]
    assert all(r"[red]\x1b[2J" in text for text in printed[1:])
