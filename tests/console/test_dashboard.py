"""The dashboard, mounted in an application, without a browser."""

import html
import re

import pytest
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount
from starlette.testclient import TestClient

from stepwell import errors
from stepwell.events import Received
from stepwell_console.dashboard import Access, Dashboard
from stepwell_console.dashboard.actions import ACTIONS
from stepwell_console.dashboard.pages import PAGES
from tests.console import flows
from tests.console.flows import HOSTILE, NAME, Order
from tests.support.flows import State, boom, events, line, result
from tests.support.waiting import parked, reaching, until

OPERATOR = Access("default", actor="ann", may_act=True, whole_store=True)


@pytest.fixture
def visit(db, client):
    def visit(verdict=OPERATOR):
        async def authorize(request):
            return verdict

        dashboard = Dashboard(client, authorize=authorize, admin=db.admin())
        app = Starlette(routes=[Mount("/ops", dashboard)])
        return TestClient(app, "http://site/ops/", headers={"Origin": "http://site"})

    return visit


def marks(page):
    """What the drawing says of each node."""
    found = re.findall(r'class="shape node (\w*)"[^>]*>\s*<title>(.*?):', page.text)
    return {node: mark for mark, node in found if mark}


def test_it_cannot_be_made_without_a_hook(db):
    with pytest.raises(TypeError):
        Dashboard(db.client())
    with pytest.raises(errors.InvalidArgument):
        Dashboard(db.client(), authorize=None)


@pytest.mark.parametrize("verdict", [None, True, "default"])
def test_nothing_is_shown_or_done_without_access(visit, verdict):
    web = visit(verdict)
    assert {web.get(name).status_code for name in PAGES} == {403}
    assert {web.post(name).status_code for name in ACTIONS} == {403}


def test_the_hook_may_send_a_visitor_to_a_login(visit):
    sent = visit(RedirectResponse("/login")).get("", follow_redirects=False)
    assert sent.headers["location"] == "/login"


def test_a_tenant_sees_one_scope_and_by_default_only_looks(visit, client):
    parked(client.scoped("acme").start(flows.order, Order(), id="ours"))
    parked(theirs := client.start(flows.order, Order(), id="theirs"))
    theirs.suspend("why")
    web = visit(Access("acme"))
    pages = "".join(web.get(name, params={"id": "ours"}).text for name in PAGES)
    assert "ours" in pages
    for hidden in ("theirs", "default", 'method="post"', "Live workers"):
        assert hidden not in pages
    assert web.get("run?id=theirs").status_code == 404
    assert web.get("run?id=theirs&scope=default").status_code == 403
    assert web.post("intervene", data={"id": "ours", "action": "terminate"}).status_code == 403
    acting = visit(Access("acme", may_act=True))
    sent = {"id": "theirs", "action": "terminate", "scope": "default"}
    assert acting.post("intervene", data=sent).status_code == 404
    assert acting.post("intervene?scope=default", data=sent).status_code == 403


def test_an_operators_links_and_forms_stay_in_the_scope_looked_at(visit, client):
    parked(client.scoped("acme").start(flows.order, Order(), id="1"))
    page = visit().get("run?id=1&scope=acme").text
    links = re.findall(r'(?:href|method="post" action)="([^"]*)"', page)
    assert len(links) > 10
    assert [link for link in links if "scope=acme" not in link and "/static/" not in link] == []


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": ""},
        {"Origin": "null"},
        {"Origin": "http://site.example"},
        {"Origin": "http://site:81"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_a_form_from_another_origin_does_nothing(visit, client, headers):
    run = client.start(flows.order, Order())
    sent = {"id": run.id, "action": "terminate"}
    assert visit().post("intervene", data=sent, headers=headers).status_code == 403
    assert visit().get("intervene", params=sent).status_code == 405
    assert parked(run).status == "waiting"


def test_a_runs_text_stays_text(visit, client):
    run = client.start(flows.hostile, Order(item=HOSTILE), id=NAME, labels={NAME: NAME})
    until(run.questions)
    run.suspend(HOSTILE, actor=NAME)
    client.schedule(NAME).set(flows.hostile, Order(), every=10**6)
    web = visit()
    for name in PAGES.keys() - {"state", "pulse"}:
        page = web.get(name, params={"id": NAME, "at": 1})
        assert html.escape("<b>") in page.text
        assert not re.search("<b>|<img src=x|[\x00\x1b\u202e]", page.text)
        assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "<b>" not in web.get("", params={"status": NAME, "flow": NAME}).text
    assert web.get("state", params={"id": NAME}).json()["item"] == HOSTILE
    for link in re.findall(r'href="(/ops/[^"#]*)', web.get("").text):
        assert web.get(f"http://site{html.unescape(link)}").status_code == 200


@pytest.mark.parametrize(
    "address",
    [
        *("run", "run?id=%00", "run?id=1&at=x", "run?id=1&before=x", "pulse?id=1&offset=-1"),
        *(
            "?since=yesterday",
            "?label=%27",
            "?label=a",
            "?after=1",
            "?scope=%0A",
            "state?id=1&at=99",
        ),
    ],
)
def test_a_bad_address_is_refused_in_words(visit, client, address):
    client.start(flows.order, Order(), id="1")
    assert visit().get(address).status_code == 400


def test_the_graph_shows_the_path_and_where_the_run_stands(visit, client):
    web, run = visit(), client.start(flows.order, Order(), id="1")
    parked(run)
    before = dict.fromkeys(["reserve", "check_stock", "check_fraud"], "visited")
    assert marks(web.get("run?id=1")) == before | {"review": "waiting"}
    run.answer("ship", False)
    result(run)
    page = web.get("run?id=1")
    assert marks(page) == before | {"review": "visited", "refund": "visited"}
    taken = re.findall(r'class="condition taken".*?</title>(.*?)<', page.text)
    assert (taken, page.text.count("arrow taken")) == (["otherwise"], 7)

    reaching(client.start(flows.failing, Order(), id="2"), "failed")
    page = web.get("run?id=2")
    assert marks(page) == {"begin": "visited", "fetch": "failed"}
    assert re.findall(r"</strong>, attempt (\d)", page.text) == ["2", "1"]


def test_a_page_left_open_cannot_act_on_a_later_wait(visit, client):
    web, talk = visit(), client.start(flows.talking, Order())
    [question] = until(talk.questions)
    sent = {"id": talk.id, "question": question.id, "visit": question.visit, "value": "true"}
    assert [web.post("answer", data=sent).status_code for _ in range(2)] == [200, 409]

    run = client.start(flows.waiting, Order())
    sent = {"id": run.id, "name": "receipt", "visit": parked(run).waits[0].visit, "value": "r"}
    assert web.post("signal", data=sent).status_code == 200
    until(lambda: run.describe().waits[0].node == "b")
    assert web.post("signal", data=sent).status_code == 409
    assert (parked(run).status, run.describe().state.receipt) == ("waiting", "r")
    run.suspend("so that the wait stays open after its signal")
    sent["visit"] = run.describe().waits[0].visit
    assert web.post("signal", data=sent).status_code == 200
    until(lambda: len(events(run, Received)) == 2)
    assert [web.post("signal", data=sent | {"value": v}).status_code for v in "rs"] == [409] * 2
    assert run.describe().unread == 1


def test_a_resolution_must_be_clear_and_for_the_suspension_that_was_shown(visit, client):
    web, run = visit(), client.start(flows.paying, Order())
    since = reaching(run, "suspended").suspension.at.isoformat()
    sent = {"id": run.id, "how": "retry", "since": since}
    assert web.post("resolve", data=sent | {"result": '{"receipt": "r"}'}).status_code == 400
    assert web.post("resolve", data=sent).status_code == 200
    reaching(run, "suspended")
    assert web.post("resolve", data=sent).status_code == 409


def test_a_damaged_run_is_named_and_hides_no_other(visit, client, db):
    for id in ("damaged", "whole"):
        run = client.start(flows.order, Order(), id=id)
        parked(run)
        run.suspend("for a look")
    db.sql("update moments set events = '[7]' where run_id = 'damaged' and revision = 2")
    page = visit().get("attention").text
    assert re.search(r">damaged</a> of order cannot be read", page)
    assert re.search(r">whole</a> of order is suspended", page)


def test_the_timeline_pages_through_every_moment_that_is_left(visit, client, db):
    def revisions():
        found, address = [], "/ops/run?id=1"
        while address:
            page = web.get(f"http://site{html.unescape(address)}").text
            found += map(int, re.findall(r'title="The state after it">(\d+)', page))
            address = next(iter(re.findall(r'href="([^"]*)#timeline">Older', page)), None)
        return found

    web, run = visit(), client.start(flows.talking, Order(), id="1")
    for _ in range(40):
        run.answer(until(run.questions)[0], True)
    until(run.questions)
    assert revisions() == list(range(run.describe().revision, 0, -1))
    assert db.admin().prune(history=0).compacted == 1
    assert revisions() == [entry.revision for entry in run.history()][::-1]
    assert "has been compacted" in web.get("run?id=1&at=5").text
    assert web.get("pulse?id=1").status_code == 200


def test_a_fork_of_undone_work_must_accept_it(visit, client):
    reaching(client.start(flows.saga, Order(), id="s"), "suspended")
    web, form = visit(), {"id": "s", "revision": 2}
    assert 'name="accept"' in web.get("run?id=s&at=2").text
    assert "take 'reserve' as done" in html.unescape(web.post("fork", data=form).text)
    assert "Fork of" in web.post("fork", data=form | {"accept": "other\r\nreserve\r\n"}).text


def test_an_effect_that_was_left_standing_is_shown(visit, stepwell, db):
    db.serve([flow := line(boom, undo=repr)])
    reaching(db.client().start(flow, State(), id="s"), "failed")
    told = "n1 may have had an effect that is not undone"
    assert f"<p>{told}</p>" in visit().get("run?id=s").text
    shown = stepwell("show", "s").out
    assert told in shown.partition("Left standing")[2]
