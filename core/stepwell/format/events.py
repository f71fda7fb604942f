"""The stored form of each event, by its tag."""

from stepwell.format.layout import Key, Layout
from stepwell.machine.model import events as e

EVENTS = {
    "started": Layout(
        e.Started,
        flow="flow",
        fingerprint="fingerprint",
        at="at",
        state="state",
        parent=Key("parent", None),
        trace=Key("trace", None),
        options=Key("terms", {}),
    ),
    "scheduled": Layout(e.Scheduled, node="node", visit="visit", error=Key("error", None)),
    "retrying": Layout(
        e.Retrying, node="node", failure="failure", at="at", is_undo=Key("is_undo", False)
    ),
    "returned": Layout(e.Returned, node="node", result="result"),
    "patched": Layout(e.Patched, node="node", changes="changes"),
    "sealed": Layout(e.Sealed, field="field", sealed=Key("sealed", True)),
    "finished": Layout(
        e.Finished, node="node", outcome=Key("outcome", "ok"), failure=Key("failure", None)
    ),
    "parked": Layout(e.Parked, wait="wait"),
    "resumed": Layout(
        e.Resumed,
        node="node",
        visit="visit",
        outcome="outcome",
        signal=Key("signal", None),
        waited=Key("waited", True),
    ),
    "joined": Layout(e.Joined, join="join", arrived="arrived"),
    "reached_end": Layout(e.ReachedEnd),
    "dead_ended": Layout(e.DeadEnded, node="node"),
    "received": Layout(e.Received, number="number", signal="signal"),
    "dropped": Layout(e.Dropped, number="number", objection=Key("objection", None)),
    "answered": Layout(
        e.Answered, visit="visit", question="question", answer="answer", actor=Key("actor", None)
    ),
    "reopened": Layout(e.Reopened, visit="visit", objection="objection"),
    "completed": Layout(e.Completed),
    "failed": Layout(e.Failed, failure="failure", wait=Key("wait", None)),
    "cancelled": Layout(
        e.Cancelled, failure="failure", reason=Key("reason", None), actor=Key("actor", None)
    ),
    "unwinding": Layout(e.Unwinding, since=2),
    "withdrawn": Layout(e.Withdrawn, node="node"),
    "closed": Layout(e.Closed),
    "terminated": Layout(
        e.Terminated, failure="failure", reason=Key("reason", None), actor=Key("actor", None)
    ),
    "children_started": Layout(e.ChildrenStarted, visit="visit", count="count"),
    "child_ended": Layout(
        e.ChildEnded,
        visit="visit",
        index="index",
        outcome="outcome",
        at="at",
        size=Key("size", 0),
        completed=Key("completed", True),
    ),
    "detached": Layout(e.Detached, visit="visit"),
    "settled": Layout(e.Settled, visit="visit"),
    "permitted": Layout(e.Permitted, node="node", holder="holder"),
    "stuck": Layout(e.Stuck, node="node", failure="failure", is_undo=Key("is_undo", False)),
    "resolved": Layout(
        e.Resolved,
        node="node",
        result="result",
        reason=Key("reason", None),
        actor=Key("actor", None),
        is_undo=Key("is_undo", False),
    ),
    "owed": Layout(e.Owed, node="node", visit="visit", changes=Key("changes", [])),
    "excused": Layout(e.Excused, visit="visit"),
    "doubted": Layout(e.Doubted, since=2, node="node"),
    "left_standing": Layout(e.LeftStanding, since=2, nodes="nodes"),
    "undoing": Layout(e.Undoing, node="node", visit="visit", undoes="undoes"),
    "undone": Layout(e.Undone, node="node", undoes="undoes"),
    "suspended": Layout(e.Suspended, suspension="hindrance"),
    "released": Layout(
        e.Released, codes="codes", reason=Key("reason", None), actor=Key("actor", None)
    ),
    "crashed": Layout(
        e.Crashed, next_holder="heir", interrupted=Key("cut", []), stall=Key("stall", None, since=2)
    ),
    "abandoned": Layout(e.Abandoned, interrupted=Key("cut", [])),
    "isolated": Layout(e.Isolated),
    "adopted": Layout(
        e.Adopted,
        fingerprint="fingerprint",
        changes=Key("changes", []),
        upgraded=Key("upgraded", False),
        place=Key("place", None, since=2),
        renamed=Key("renamed", {}, since=2),
        actor=Key("actor", None, since=2),
    ),
    "forked": Layout(e.Forked, run="run"),
    "retried": Layout(
        e.Retried,
        run="run",
        changes=Key("changes", []),
        reason=Key("reason", None),
        actor=Key("actor", None),
    ),
    "baseline": Layout(e.Baseline, run="run"),
}
