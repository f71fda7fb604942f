"""What a node may raise and whom it may call, and what its application's logging cannot do."""

import asyncio
import contextvars
import gc
import logging
import runpy
import weakref

import pytest

from stepwell import START, Call, Fail, Flow, Replace, Retry, activity
from tests.support.flows import State, boom, failure, line, result
from tests.support.waiting import parked, reaching, until

QUICK = Retry(3, delay=0)


def raising(error, calls):
    def node(state):
        calls.append(1)
        raise error

    return node


@pytest.mark.parametrize(("values", "agree"), [((1, 2), False), ((1, 1), True)])
def test_replacements_in_one_superstep_must_agree(world, values, agree):
    flow = Flow("flow", State)
    for name, value in zip("ac", values, strict=True):
        flow.node(lambda state, ctx: {"total": Replace(ctx.config)}, name=name, config=value)
    flow.node(lambda state: {"total": 5}, name="b")
    flow.edge(START, ["a", "b", "c"])
    run = world.open(flow).start(flow, State())
    assert result(run).total == 1 if agree else failure(run).code == "write_conflict"


def test_fail_counts_inside_a_group(world):
    calls = []
    group = ExceptionGroup("outer", [OSError(), ExceptionGroup("inner", [Fail("closed")])])
    flow = line(raising(group, calls), retry=QUICK)
    found = failure(world.open(flow).start(flow, State()))
    assert (found.code, found.type, found.message, calls) == ("fail", "Fail", "closed", [1])
    assert "OSError" in found.traceback


def test_a_groups_message_shows_its_errors(world):
    flow = line(raising(ExceptionGroup("tasks", [OSError("reset"), KeyError("k")]), []))
    found = failure(world.open(flow).start(flow, State()))
    assert found.message.endswith("OSError: reset; KeyError: 'k'")


@pytest.mark.parametrize(
    ("inner", "status"),
    [([Fail()], "failed"), ([Fail(), OSError()], "suspended"), ([KeyError()], "suspended")],
)
def test_only_a_group_of_fails_vouches_for_a_once_effect(world, inner, status):
    flow = line(raising(ExceptionGroup("", inner), []), effect="once", safe_errors=KeyError)
    assert parked(world.open(flow).start(flow, State())).status == status


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (ConnectionResetError(), 3),
        (ValueError(), 1),
        (ExceptionGroup("", [OSError(), KeyError()]), 3),
        (ExceptionGroup("", [OSError(), ValueError()]), 1),
    ],
)
def test_a_retry_picks_its_exceptions(world, error, attempts):
    calls = []
    flow = line(raising(error, calls), retry=Retry(3, delay=0, on=[OSError, KeyError]))
    failure(world.open(flow).start(flow, State()))
    assert len(calls) == attempts


def test_an_undos_retry_picks_its_own(world):
    calls = []
    undo, picky = raising(ValueError(), calls), Retry(3, delay=0, on=OSError)
    flow = line(lambda state: None, boom, retry=QUICK, undo=undo, undo_retry=picky)
    reaching(world.open(flow).start(flow, State()), "suspended")
    assert calls == [1]


def test_an_activity_has_a_limit_of_its_own(world):
    @activity(max_bytes=100)
    def blob(size: int) -> str:
        return "x" * size

    client = world.open(blob)
    assert result(client.start(blob, 5)) == "xxxxx"
    assert failure(client.start(blob, 200)).code == "too_large"


SENDER = """
from stepwell import activity

@activity
def send(to: str) -> str:
    return __file__
"""


def test_a_call_never_runs_a_namesake(world, tmp_path):
    def load(file, module):
        (tmp_path / file).write_text(SENDER)
        return runpy.run_path(str(tmp_path / file), run_name=module)["send"]

    sms, again, mail = load("sms.py", "sms"), load("sms.py", "script"), load("mail.py", "mail")
    flow = line(lambda state: Call(mail if state.flag else again, "ann", into="text"))
    client = world.open(flow, sms)
    assert result(client.start(flow, State())).text.endswith("sms.py")
    refused = failure(client.start(flow, State(flag=True)))
    assert refused.code == "unknown_flow"
    assert "mail.py" in refused.message
    assert "sms.py" in refused.message


@pytest.mark.parametrize("part", ["factory", "filter", "handler"])
def test_broken_logging_changes_no_run(world, monkeypatch, capsys, part):
    def broken(*args, **kwargs):
        if "stepwell" in str(args):
            raise RuntimeError("broken logging")
        return logging.LogRecord(*args, **kwargs) if part == "factory" else True

    def flaky(state, ctx):
        ctx.log.warning("working")
        return boom(state) if ctx.attempt == 1 else {"n": 1}

    handler, logger = logging.Handler(), logging.getLogger("stepwell")
    handler.emit = broken
    flow = line(flaky, retry=QUICK)
    client = world.open(flow)
    with monkeypatch.context() as patch:
        match part:
            case "factory":
                patch.setattr(logging, "_logRecordFactory", broken)
            case "filter":
                patch.setattr(logger, "filters", [broken])
            case "handler":
                patch.setattr(logger, "handlers", [handler])
        assert result(client.start(flow, State())).n == 1
    assert "broken logging" in capsys.readouterr().err


def test_a_record_factory_may_give_our_fields_defaults(world, monkeypatch, caplog):
    def stamped(*args, **kwargs):
        record = logging.LogRecord(*args, **kwargs)
        record.run_id = "-"
        return record

    monkeypatch.setattr(logging, "_logRecordFactory", stamped)
    flow = line(lambda state, ctx: ctx.log.warning("mine"))
    result(world.open(flow).start(flow, State(), id="r"))
    [record] = [record for record in caplog.records if record.msg == "mine"]
    assert (record.run_id, record.pathname) == ("r", __file__)


def test_a_once_effect_that_outlives_its_timeout_lives_to_report(db):
    replies = []

    async def charge(state):
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            reply = asyncio.get_running_loop().create_future()
            replies.append(weakref.ref(reply))
            return {"text": await reply}

    flow = line(charge, effect="once", timeout=0.05)
    db.serve([flow])
    reaching(run := db.client().start(flow, State()), "suspended")
    until(lambda: replies)
    gc.collect()
    reply = replies[0]()
    reply.get_loop().call_soon_threadsafe(reply.set_result, "paid")
    assert until(lambda: run.describe().evidence)[0].result == {"text": "paid"}


def test_no_attempt_inherits_a_variable_that_another_has_set(world):
    variable = contextvars.ContextVar("variable", default="unset")

    async def node(state, ctx):
        seen = variable.get()
        variable.set("set")
        ctx.emit("which sets the engine to work")
        return {"trail": [seen]}

    flow = line(node, node, node)
    assert result(world.open(flow).start(flow, State())).trail == ("unset",) * 3
