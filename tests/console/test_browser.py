"""The dashboard in headless Chromium. STEPWELL_TEST_SCREENSHOTS names a folder for pictures."""

import os
import re
import secrets
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from decimal import Decimal

import pytest
from playwright.sync_api import expect

from stepwell import Sleep
from stepwell_console.dashboard.standalone import Standalone
from tests.console import flows
from tests.console.flows import HOSTILE, NAME, Address, Delivery, Order, Parcel, Size
from tests.support.flows import State, line, result
from tests.support.pages import commands, write_files
from tests.support.processes import ROOT
from tests.support.waiting import DEADLINE, parked, reaching, until

expect.set_options(timeout=1000 * DEADLINE)


def picture(page, name):
    if folder := os.environ.get("STEPWELL_TEST_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


@pytest.fixture
def server(db):
    with (
        Standalone("127.0.0.1", 0, secrets.token_hex(16)) as server,
        server.serving(db.client(), db.admin()),
    ):
        yield server


@pytest.fixture
def go(page, server):
    page.goto(server.address)
    root = page.url
    return lambda address: page.goto(root + address)


def test_only_the_token_and_a_known_host_let_a_visitor_in(page, server, go):
    def status(address, **headers):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with pytest.raises(urllib.error.HTTPError) as refusal:
            opener.open(urllib.request.Request(address, headers=headers))
        return refusal.value.code

    [cookie] = page.context.cookies()
    assert (cookie["httpOnly"], cookie["path"] + "/" in page.url) == (True, True)
    assert "token" not in page.url
    assert status(page.url) == status(server.address + "x") == status(server.address[:-39]) == 401
    assert status(server.address, Host="example.com") == 400


def test_an_empty_store_says_what_to_do_and_then_shows_the_first_run(page, go, db):
    for address, text in [
        ("attention", "No question is open"),
        ("workers", "No worker is live"),
        ("schedules", "has no schedule"),
        ("", "No runs yet"),
    ]:
        go(address)
        expect(page.locator("main")).to_contain_text(text)
        picture(page, f"empty-{address}")
    db.client().start(flows.order, Order(), id="first")
    page.get_by_role("link", name="first").click()
    expect(page.locator("#needs")).to_contain_text("No live worker can serve order")


def test_a_form_keeps_what_was_typed_through_a_refusal_and_a_refresh(page, go, client):
    parked(run := client.start(flows.delivering, Parcel()))
    reaching(client.start(flows.paying, Order(), id="pay-1"), "suspended")
    reaching(client.start(flows.failing, Order(), id="fetch-1"), "failed")
    go("attention")
    expect(page.locator("fieldset label > span")).to_contain_text(
        ["street", "floor", "size", "fee"]
    )
    page.get_by_label("street").fill("2 High St")
    page.get_by_label("size").select_option("large")
    page.get_by_label("fee").fill("cheap")
    page.get_by_label("notes").fill("ring\nwait")
    press(page, "Answer")
    expect(page.get_by_role("alert")).to_contain_text("not a valid Decimal, such as 12.50")
    client.start(flows.order, Order(), id="order-1")
    expect(page.locator("#questions")).to_contain_text("Ship the lamp?")
    picture(page, "attention")
    page.get_by_label("fee").fill("7.20")
    press(page, "Answer")
    expected = Delivery(Address("2 High St"), Size.LARGE, Decimal("7.20"), notes=("ring", "wait"))
    assert result(run).delivery == expected

    page.get_by_label("It happened").check()
    page.get_by_label("The result").fill('{"receipt": "r-1"}')
    press(page, "Resolve")
    expect(page.locator("#suspended")).to_contain_text("No run is suspended")
    assert result(client.lookup("pay-1"))["receipt"] == "r-1"


def test_an_answer_that_comes_too_late_is_not_taken_for_a_success(page, go, client):
    parked(run := client.start(flows.order, Order()))
    go("attention")
    page.route("**/answer?*", lambda route: (run.answer("ship", True), route.continue_()))
    press(page, "No")
    expect(page.locator("#questions")).to_contain_text("No question is open")
    expect(page.locator("#toast")).to_contain_text("no longer open")


def test_a_run_is_followed_live_and_steered(page, go, client):
    run = client.start(flows.talking, Order(item="world"), id="talk")
    go("run?id=talk")
    expect(page.locator("#output pre")).to_have_text('Hello world{"tokens": 3}')
    press(page, "Yes")
    expect(page.locator("#output pre")).to_have_count(2)
    expect(page.locator("#graph")).to_contain_text("2\N{MULTIPLICATION SIGN}")
    picture(page, "live")
    for action, status in [
        ("Suspend", "suspended"),
        ("Release", "waiting"),
        ("Cancel", "cancelled"),
    ]:
        page.locator("summary", has_text=action).click()
        press(page, f"{action} the run")
        expect(page.locator("h1 .badge")).to_have_text(status)
    assert run.describe().status == "cancelled"

    reaching(failed := client.start(flows.failing, Order(), id="fails"), "failed")
    go("run?id=fails&at=2")
    expect(page.locator("#needs")).to_contain_text("raise KeyError(state.item)")
    picture(page, "failed")
    page.get_by_text("Fork from here").click()
    press(page, "Fork the run")
    page.locator(".facts").get_by_role("link", name="fails").click()
    flows.MENDED.add(failed.id)
    page.locator("summary", has_text="Retry").click()
    press(page, "Retry the run")
    expect(page.locator("h1 .badge")).to_have_text("completed")

    client.schedule("hourly").set(flows.mapping, Order(goal=30), cron="@hourly")
    go("schedules")
    press(page, "Pause")
    expect(page.locator(".badge")).to_have_text("paused")
    page.locator("summary", has_text="Trigger").click()
    picture(page, "schedules")
    press(page, "Start a run")
    expect(page.locator("#children tbody tr")).to_have_count(20)
    picture(page, "children")


def test_a_tall_graph_shows_where_the_run_stands(page, go, db):
    flow = line(*[lambda state: None] * 30, lambda state: Sleep(10**6))
    db.serve([flow])
    parked(db.client().start(flow, State(), id="tall"))
    go("run?id=tall")
    expect(page.locator(".shape.waiting")).to_be_in_viewport()


def test_a_runs_text_does_not_run(page, go, client):
    until(client.start(flows.hostile, Order(item=HOSTILE), id=NAME).questions)
    go("")
    page.get_by_role("link", name=NAME).first.click()
    expect(page.locator("#output .superseded")).to_contain_text("<img src=x")
    picture(page, "hostile")
    page.get_by_label("item").fill(NAME)
    press(page, "Answer")
    expect(page.locator("h1 .badge")).to_have_text("completed")
    assert (page.title(), page.locator("main :is(img, b)").count()) == (f"{NAME} · Stepwell", 0)


def test_100_000_runs_and_a_history_of_10_000_moments(page, go, client, db):
    parked(client.start(flows.order, Order(), id="order"))
    long = client.start(flows.counting, Order(goal=9_999), id="long")
    db.sql(
        "insert into runs (scope, id, created_at, ended_at, revision, status, flow, fingerprint) "
        "select scope, 'order-' || n, created_at - n * interval '1 min', "
        "created_at - n * interval '59.9 s', 7, case when n % 997 = 0 then 'failed' "
        "else 'completed' end, flow, fingerprint from runs, generate_series(1, 100000) n "
        "where id = 'order'"
    )
    long.result(timeout=120)
    go("")
    picture(page, "many")
    page.get_by_label("Status").select_option("failed")
    press(page, "Filter")
    expect(page.locator("tbody tr").first).to_contain_text("order-997")
    page.get_by_role("link", name="Older").click()
    expect(page.locator("tbody tr").first).to_contain_text(f"order-{51 * 997}")

    page.get_by_label("Go to a run's id").fill("long")
    page.keyboard.press("Enter")
    expect(page.locator("#graph")).to_contain_text("9,999")
    expect(page.locator(".timeline li")).to_have_count(50)
    page.get_by_label("Revision", exact=True).fill("5001")
    page.keyboard.press("Enter")
    expect(page.locator("#value")).to_contain_text('"count": 5000')
    expect(page.locator(".timeline [aria-current]")).to_contain_text("count = 5000")
    picture(page, "long")
    page.get_by_role("link", name="Oldest").click()
    expect(page.locator(".timeline li").last).to_contain_text("started with")
    go("workers")
    picture(page, "workers")


def test_the_tutorial(page, tmp_path):
    """Its files and its commands, as they stand on the page, with the real program."""
    tutorial, program = ROOT / "docs/tutorial.md", [sys.executable, "-m", "stepwell_console"]
    write_files(tutorial, tmp_path)
    dev, *others = commands(tutorial)
    options = {"cwd": tmp_path, "text": True, "stdout": subprocess.PIPE}
    # It must not touch the database that the environment names.
    environment = os.environ | {"STEPWELL_DATABASE_URL": "postgresql://127.0.0.1:1/live"}
    with subprocess.Popen([*program, *dev, "--port", "0"], env=environment, **options) as serving:
        try:
            banner = "".join(serving.stdout.readline() for _ in range(5))
            environment["STEPWELL_DATABASE_URL"] = re.search("URL='(.*)'", banner)[1]
            second = subprocess.run([*program, *dev], stderr=subprocess.PIPE, **options)
            assert "another stepwell dev" in second.stderr
            printed = {}
            for words in others:
                if words[0] == "watch":
                    page.goto(re.search(r"http\S+", banner)[0])
                    page.get_by_role("link", name="order-1").click()
                    expect(page.locator("#needs")).to_contain_text("Ship the lamp")
                    picture(page, "tutorial")
                    page.get_by_role("link", name="Needs attention").click()
                    press(page, "Yes")
                ran = subprocess.run([*program, *words], env=environment, check=True, **options)
                printed[words[0]] = printed.get(words[0], "") + ran.stdout
        finally:
            serving.send_signal(signal.SIGTERM)
    assert serving.returncode == 0
    assert not list(tmp_path.glob(".stepwell/**/postmaster.pid"))
    assert "ship returned" in printed["watch"]
    assert "shipped" in printed["show"]
    assert '"receipt": "paid-' in printed["show"]
