import itertools
import json
import socket
import threading

import httpx
import pytest
import uvicorn

from examples.agent import FLOWS, Chat, Message, ScriptedModel, agent
from examples.agent_server import make_app
from stepwell.testing import Runner
from stepwell_postgres import local_database, migrate
from tests.support.waiting import until


@pytest.mark.parametrize(("approved", "refunds"), [(True, ["A-17"]), (False, [])])
def test_the_risky_tool_runs_only_if_it_is_approved(approved, refunds):
    runner = Runner(FLOWS, resources=ScriptedModel())
    run = runner.start(agent, Chat((Message("user", "My kettle is broken"),)))
    assert [child.flow for child in run.children()] == ["find_order", "read_policy"]
    [question] = run.questions()
    assert question.data == [{"tool": "refund", "argument": "A-17"}]

    run.answer(question, approved)
    assert ("is refunded" in run.result().messages[-1].text) is approved
    assert [item.value for item in runner.stream("refunds").read()] == refunds


@pytest.fixture
def http(tmp_path):
    with local_database(tmp_path) as url, socket.create_server(("127.0.0.1", 0)) as listening:
        migrate(url)
        server = uvicorn.Server(uvicorn.Config(make_app(url, ScriptedModel()), log_level="error"))
        thread = threading.Thread(target=server.run, args=([listening],))
        thread.start()
        base = f"http://127.0.0.1:{listening.getsockname()[1]}"
        with httpx.Client(base_url=base, timeout=30, trust_env=False) as client:
            yield client
        server.should_exit = True
        thread.join()


def tokens(response):
    """The (id, text) of each event, up to the last."""
    lines = filter(None, response.iter_lines())
    for head, data in zip(lines, lines, strict=True):
        if head == "event: end":
            return
        yield head.removeprefix("id: "), json.loads(data.removeprefix("data: "))["text"]


def test_events_resume_after_a_reconnect_with_nothing_lost_or_repeated(http):
    assert http.get("/chats/1/events").status_code == 404
    assert http.put("/chats/1", json={"text": "My kettle is broken"}).json() is True
    with http.stream("GET", "/chats/1/events") as response:
        heard = list(itertools.islice(tokens(response), 3))

    with http.stream("GET", "/chats/1/events", headers={"Last-Event-ID": heard[-1][0]}) as response:
        rest = tokens(response)
        heard += itertools.islice(rest, 7)
        [question] = until(lambda: http.get("/chats/1/questions").json())
        assert http.put(f"/chats/1/questions/{question['id']}", json={"approved": True}).json()
        heard += rest
    assert "".join(text for _, text in heard) == (
        "Let me look that up. It qualifies for a refund. In short: order A-17 is refunded "
    )
