"""The commands and the dashboard on workflows."""

import itertools
import json
import re

import pytest
from playwright.sync_api import expect

from stepwell import Signal, Wait, step, workflow
from stepwell_console.dashboard.drawing import draw
from stepwell_console.dashboard.path import Paths
from tests.console import workflows
from tests.console.flows import HOSTILE
from tests.console.test_browser import go, picture, press, server  # noqa: F401
from tests.console.test_serving import launch
from tests.console.workflows import Item, checkout, payout
from tests.support.flows import failure, result
from tests.support.waiting import parked, reaching, until

NOISE = re.compile(
    r"\$|#\d|\(start\)|\(resume\)|result of|\b(at|outcome|awaited|children|output) =|answer Item"
)
LINE = "paid = await Wait(payment)  # <b>[red]as text"


@pytest.fixture
def client(db):
    db.serve([checkout, payout])
    return db.client()


def told(stepwell, run):
    """The lines of its history, without their revisions and times."""
    lines = [line[28:] for line in stepwell("show", run.id, "--history").out.splitlines()]
    assert not [line for line in lines if NOISE.search(line)]
    return lines


def taken(run):
    found = run.describe()
    path = Paths().of(run, found)
    edges = [edge for edge in found.outline.edges if path.took(edge)]
    assert sum(arrow.is_taken for arrow in draw(found.outline, found, path).arrows) == len(edges)
    return {tuple(getattr(n, "name", n) for n in (*edge.sources, edge.target)) for edge in edges}


def test_a_workflow_is_started_shown_steered_and_told(stepwell, client):
    stepwell("start", "checkout", '{"items": [{"name": "pen"}], "cents": 5}', "--id", "c")
    revision = parked(run := client.lookup("c")).revision
    shown = stepwell("show", "c").out
    for part in (
        LINE,
        f"{workflows.__file__}:{run.describe().source.line}",
        "Locals",
        '"name": "pen"',
        'charge returned "receipt 5"',
    ):
        assert part in shown
    assert stepwell("show", "c", "--json").json["source"]["text"] == LINE
    assert taken(run) == {("START", "charge"), ("charge", "wait payment")}

    assert "expected bool" in stepwell("signal", "c", "payment", "1").complaint(1)
    stepwell("signal", "c", "payment", "true")
    until(run.questions)
    stepwell("answer", "c", '{"name": "card"}')
    assert result(run) == ["receipt 5", True, 1, ["parcel of card"]]
    assert told(stepwell, run) == [
        'started with {"items": [{"name": "pen", "parcel": null}], "cents": 5}',
        "next: charge",
        'charge returned "receipt 5"',
        'receipt = "receipt 5"',
        "began to wait for the signal payment",
        "signal payment: true",
        "wait payment ended",
        "paid = true",
        'asked "Which gift?"',
        'gift was answered by ann: {"name": "card", "parcel": null}',
        "ask ended",
        "count = 0",
        "next: ship",
        'ship returned "parcel of pen"',
        "count = 1",
        "called ship",
        "1 child started",
        'child 0 returned "parcel of card"',
        "map ship ended",
        "completed",
    ]
    path = ["START", "charge", "wait payment", "ask", "ship", "map ship", "END"]
    assert taken(run) == set(itertools.pairwise(path))
    moments = map(json.loads, stepwell("show", "c", "--history", "--json").out.splitlines())
    assert [moment["results"] for moment in moments if "results" in moment] == [
        {"charge": "receipt 5"},
        {"ship": "parcel of pen"},
    ]

    stepwell("fork", "c", revision, "--writes", '{"receipt": "other"}', "--id", "f", "--yes")
    assert stepwell("show", "f", "--json").json["state"]["receipt"] == "other"
    assert "forked from another run" in told(stepwell, client.lookup("f"))


def test_an_exception_takes_the_error_edge_and_counts_once(stepwell, client):
    failure(run := client.start(checkout([], -1)))
    assert "charge raised: ValueError: declined" in told(stepwell, run)
    assert taken(run) == {("START", "charge"), ("charge", "sleep")}
    assert [failed.node for failed in Paths().of(run, run.describe()).failed_attempts] == ["charge"]


def test_the_nodes_that_run_its_own_code_are_never_named(stepwell, db):
    @workflow
    async def broken() -> None:
        await workflows.charge(1)
        raise ValueError("a bug")

    run = db.client().start(broken())
    assert not NOISE.search(stepwell("show", run.id).out)
    db.serve([broken])
    failure(run)
    assert not NOISE.search(stepwell("show", run.id).out)
    assert "charge was undone" in told(stepwell, run)


def test_a_once_effect_is_resolved_with_the_steps_result(stepwell, client):
    reaching(run := client.start(payout(1)), "suspended")
    assert stepwell("resolve", run.id, "--result", "5", "--yes").code == 1
    assert stepwell("resolve", run.id, "--result", '{"name": "sent"}', "--yes").code == 0
    assert result(run) == "sent"
    assert 'wire returned {"name": "sent", "parcel": null}' in told(stepwell, run)


def test_graph_draws_the_one_workflow_among_steps(offline, tmp_path):
    drawn = offline("graph", workflows.__name__, "--flow", "checkout").out
    assert ('["wait payment"]' in drawn, '-.->|"on error"|' in drawn) == (True, True)
    assert "map ship" in offline("graph", f"{workflows.__name__}:checkout", "--format", "svg").out
    (app := tmp_path / "one_workflow.py").write_text(
        f"from {workflows.__name__} import payout, wire"
    )
    assert "start --> n0" in offline("graph", app).out


def test_a_worker_serves_a_module_of_workflows_and_steps(stepwell, db):
    worker = launch(db, "worker", workflows.__name__)
    assert "serving charge, ship, wire, checkout, payout" in worker.stdout.readline()
    assert stepwell("start", "charge", '{"cents": 3}', "--wait").json == "receipt 3"
    assert parked(db.client().start(checkout([], 1))).source.text == LINE


def test_the_page_shows_a_workflow_and_its_forms_work(page, go, client):  # noqa: F811
    run = client.start(checkout([Item("pen")], 5), id="c")
    revision = parked(run).revision
    go("run?id=c")
    expect(page.locator("#source")).to_have_text(LINE)
    expect(page.locator("#state")).to_contain_text('"receipt": "receipt 5"')
    press(page, "Yes")
    expect(page.locator("#source")).to_contain_text("await Ask(")
    page.get_by_label("name").fill("card")
    picture(page, "workflow")
    assert not NOISE.search(page.locator("main").inner_text())
    press(page, "Answer")
    expect(page.locator("#result")).to_contain_text("parcel of card")
    expect(page.locator("#timeline")).to_contain_text('ship returned "parcel of pen"')

    go(f"run?id=c&at={revision}")
    page.get_by_text("Fork from here").click()
    page.locator("[name=writes]").fill('{"receipt": "other"}')
    press(page, "Fork the run")
    expect(page.locator("#state")).to_contain_text('"receipt": "other"')

    reaching(held := client.start(payout(1), id="p"), "suspended")
    go("run?id=p")
    page.get_by_label("It happened").check()
    page.get_by_label("The result").fill('{"name": "sent"}')
    press(page, "Resolve")
    assert result(held) == "sent"


def test_results_and_locals_stay_text(page, go, stepwell, db):  # noqa: F811
    done = Signal("done")

    @step
    def echo(text: str) -> str:
        return text

    @workflow
    async def echoing(text: str) -> str:
        kept = await echo(text) + "!" * 300
        await Wait(done)
        return kept

    db.serve([echoing])
    parked(db.client().start(echoing(HOSTILE), id="e"))
    shown = stepwell("show", "e").out
    assert ("\x1b" in shown, 'kept = "' in shown) == (False, True)
    go("run?id=e")
    expect(page.locator("#timeline")).to_contain_text(f"echo returned {json.dumps(HOSTILE)[:20]}")
    expect(page.locator("main script, main img")).to_have_count(0)
