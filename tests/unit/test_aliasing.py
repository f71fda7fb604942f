"""Nothing that `Runner` hands out is part of its record. On PostgreSQL all comes from text."""

import attrs

from stepwell import START, Ask, Call, Flow, Wait
from stepwell.testing import Runner
from tests.support.flows import F, State, line
from tests.support.waiting import until


def vandalise(value):
    """Change every list and dict that can be reached from `value`, and every mutable object."""
    if attrs.has(type(value)):
        names = [field.name for field in attrs.fields(type(value)) if field.name[0] != "_"]
        for name in names:
            vandalise(getattr(value, name))
        if hasattr(value, "retry_at") or hasattr(value, "last_visit"):
            setattr(value, names[0], "vandalised")
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            vandalise(part)
    if isinstance(value, list):
        value.append("vandalised")
    elif isinstance(value, dict):
        value["vandalised"] = True


def play(treat):
    child = line(lambda state: {"anything": {"from": ["child"]}}, name="child")
    flow = Flow("flow", State)
    flow.signal("go", into=F.anything)
    flow.node(lambda state, ctx: ctx.emit(["out"]) or ctx.publish("news", ["item"]), name="tell")
    flow.node(lambda state: Call(child, State(anything=[1])), name="call")
    flow.node(lambda state: Ask("Sure?", into=F.flag, id="sure", data={"a": [1]}), name="ask")
    flow.node(lambda state: Wait("go"), name="wait", undo=lambda state: None)
    flow.chain(START, "tell", "call", "ask", "wait")
    runner = Runner([flow, child], auto=False)
    run = runner.start("flow", {"anything": {"list": [1]}}, id="run", labels={"a": "b"})
    runner.schedule("daily").set(child, State(anything=[2]), every=86_400, labels={"c": "d"})

    def look_and_step():
        while True:
            moment, found = runner.step(), run.describe()
            treat([moment, found, found.state, found.outline, run.history(), run.questions()])
            treat([run.state_at(found.revision), runner.runs(), runner.schedules()])
            treat([runner.feed().try_recv(), run.stream().try_recv(), runner.stream("news").read()])
            if moment is None:
                return

    look_and_step()
    run.answer("sure", True)
    run.signal("go", {"sent": [1]})
    look_and_step()
    treat(run.result())
    news = runner.stream("news").read()
    return run.export(), run.result(), runner.runs(), runner.schedules(), news


def test_changing_what_was_handed_out_changes_no_run():
    before = play(lambda value: None)
    assert play(vandalise) == before
    assert play(lambda value: None) == before  # Nor any default that runs share.


def test_changing_evidence_changes_no_later_description():
    def late(state, ctx):
        until(lambda: ctx.cancelled)
        return {"anything": ["late"]}

    slow = line(late, effect="once", timeout=0.05)
    run = Runner([slow]).start(slow, State())
    vandalise(run.describe().evidence)
    assert run.describe().evidence[0].result == {"anything": ["late"]}
