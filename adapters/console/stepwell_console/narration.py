"""Tells what a moment did, a line for each event that matters to a reader."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, assert_never

import attrs

from stepwell import Failure, HistoryEntry, events
from stepwell_console.words import OWN_CODE, brief, cause, counted, node, shorten, standing

Tone = Literal["plain", "quiet", "change", "good", "wait", "bad"]
_MOST_CHILDREN = 3


@attrs.frozen
class Line:
    text: str
    tone: Tone = "plain"
    failure: Failure | None = None


def narrate(entry: HistoryEntry, is_workflow: bool) -> list[Line]:
    if not is_workflow:
        return _told(entry.events, _lines)
    return _told(entry.events, functools.partial(_workflow_lines, entry))


def _told(
    happened: Sequence[events.Event], lines: Callable[[events.Event], Iterator[Line]]
) -> list[Line]:
    """One moment may take the outcomes of thousands of children, so those are only counted."""
    ended = [event for event in happened if isinstance(event, events.ChildEnded)]
    if len(ended) <= _MOST_CHILDREN:
        return [line for event in happened for line in lines(event)]
    failed = [event for event in ended if event.outcome.failure]
    summary = f"{len(ended):,} children ended" + f", {len(failed):,} in failure" * bool(failed)
    rest = [event for event in happened if not isinstance(event, events.ChildEnded)]
    told = [*failed[:_MOST_CHILDREN], *rest]
    return [Line(summary), *(line for event in told for line in lines(event))]


def _lines(event: events.Event) -> Iterator[Line]:
    if line := _line(event):
        yield line
    if isinstance(event, events.Patched | events.Adopted | events.Retried):
        yield from (Line(_change(change), "change") for change in event.changes)


def _workflow_lines(entry: HistoryEntry, event: events.Event) -> Iterator[Line]:
    """A workflow's patches are in the engine's terms, so the entry's own summaries stand in."""
    match event:
        case events.Started():
            yield Line(f"started with {brief(event.state['input'])}", "good")
        case events.Finished(failure=None):
            if event.node in (results := entry.results):
                yield Line(f"{event.node} returned {brief(results[event.node])}")
            for name, value in entry.locals.items():
                yield Line(f"{name} = {brief(value)}", "change")
        case events.Finished(failure=Failure() as failure):
            yield _failing(f"{event.node} raised", failure)
        case events.Scheduled():
            # A wait that opens at once has a line of its own.
            parked = [e.wait.node for e in entry.events if isinstance(e, events.Parked)]
            if event.node not in (*OWN_CODE, *parked):
                yield Line(f"next: {event.node}", "quiet")
        case events.Parked(wait=wait) if wait.signals:
            yield Line(f"began to wait for the signal {' or '.join(wait.signals)}", "wait")
        case events.Parked():
            yield Line(_parked(event).removeprefix(f"{event.wait.node} "), "wait")
        case events.Resumed():
            how = {"timeout": "timed out", "error": "failed"}.get(event.outcome, "ended")
            yield Line(f"{event.node} {how}", "quiet" if how == "ended" else "wait")
        case events.Returned() if event.node in OWN_CODE:
            pass  # The failure of the run tells of it.
        case events.Returned() if not event.result.failure:
            yield Line(f"{event.node} returned; its result waits for the run to go on", "quiet")
        case events.ChildEnded() if event.outcome.output and not event.outcome.failure:
            yield Line(f"child {event.index} returned {brief(event.outcome.output[-1])}")
        case _:
            yield from filter(None, [_line(event)])


def _change(change: Any) -> str:
    field, value = change.field, change.value
    match change.op:
        case "set":
            return f"{field} = {brief(value)}"
        case "append":
            return f"{field} += {brief(value)}"
        case "put":
            return f"{field} |= {brief(dict(value))}"
        case "trim":
            return f"{field} lost its first {counted(value, 'item')}"
        case "cut":
            return f"{field} was cut to {counted(value, 'item')}"
    return f"{field} was removed"


def subject(event: events.Retrying | events.Stuck | events.Resolved) -> str:
    return f"the undo of {event.node}" if event.is_undo else node(event.node)


def _signed(text: str, reason: str | None, actor: str | None) -> str:
    return text + (f" by {actor}" if actor else "") + (f": {reason}" if reason else "")


def _failing(text: str, failure: Failure) -> Line:
    return Line(f"{text}: {' '.join(shorten(cause(failure), 400).split())}", "bad", failure)


def _parked(event: events.Parked) -> str:
    wait = event.wait
    if wait.question:
        return f"{wait.node} asked {brief(wait.question.prompt)}"
    if wait.calls:
        flows = ", ".join(dict.fromkeys(callee.flow for callee in wait.calls.callees))
        return f"{wait.node} called {flows or 'nothing'}"
    if wait.signals:
        return f"{wait.node} began to wait for the signal {' or '.join(wait.signals)}"
    return f"{wait.node} went to sleep"


def _line(event: events.Event) -> Line | None:
    match event:
        case events.Started():
            return Line(f"started with {brief(event.state)}", "good")
        case events.Scheduled():
            return Line(f"next: {event.node}", "quiet")
        case events.Retrying():
            return _failing(
                f"an attempt of {subject(event)} failed, with more to come", event.failure
            )
        case events.Returned():
            if event.result.failure:
                return _failing(f"{event.node} failed", event.result.failure)
            return Line(f"{event.node} returned; its writes wait for its siblings", "quiet")
        case events.Finished():
            if event.failure:
                return _failing(f"{event.node} failed, and an error edge took it", event.failure)
            return Line(
                f"{event.node} finished" + f" with {event.outcome}" * (event.outcome != "ok")
            )
        case events.Parked():
            return Line(_parked(event), "wait")
        case events.Resumed():
            return Line(f"the wait of {event.node} ended with {event.outcome}")
        case events.DeadEnded():
            return Line(f"no edge of {' & '.join(event.node.splitlines())} was true", "wait")
        case events.Received():
            value = event.signal.value
            return Line(f"signal {event.signal.name}" + f": {brief(value)}" * (value is not None))
        case events.Dropped():
            return Line(f"a signal was dropped: {event.objection or 'no wait was open'}", "wait")
        case events.Answered():
            told = _signed(f"{event.question} was answered", brief(event.answer.value), event.actor)
            return Line(told, "good")
        case events.Reopened():
            return Line(f"the answer was set aside: {event.objection}", "bad")
        case events.Completed():
            return Line("completed", "good")
        case events.Failed():
            return _failing("the run failed", event.failure)
        case events.Cancelled():
            reason = event.reason if event.failure.code == "cancelled" else event.failure.message
            return Line(_signed("cancelled", reason, event.actor), "bad")
        case events.Terminated():
            return Line(_signed("terminated", event.reason, event.actor), "bad")
        case events.Closed():
            return Line("ended")
        case events.ChildrenStarted():
            return Line(f"{counted(event.count, 'child', 'children')} started")
        case events.ChildEnded():
            if event.outcome.failure:
                return _failing(f"child {event.index} failed", event.outcome.failure)
            return Line(f"child {event.index} completed")
        case events.Detached():
            return Line("the children of a wait that ended early were cancelled", "wait")
        case events.Permitted():
            return Line(f"{event.node} may have its effect, once", "quiet")
        case events.Stuck():
            return _failing(f"{subject(event)} is stuck", event.failure)
        case events.Resolved():
            how = "to be tried again" if event.result is None else "with a result"
            how = "as failed" if event.result and event.result.failure else how
            return Line(_signed(f"{subject(event)} was resolved {how}", event.reason, event.actor))
        case events.LeftStanding():
            return Line(standing(event.nodes), "wait")
        case events.Undoing():
            return Line(f"next: the undo of {event.node}", "quiet")
        case events.Undone():
            return Line(f"{event.node} was undone")
        case events.Suspended():
            held = event.suspension
            return Line(_signed(f"suspended as {held.code}", held.reason, held.actor), "wait")
        case events.Released():
            return Line(_signed("released", event.reason, event.actor), "good")
        case events.Crashed():
            how = f"stood still because {event.stall}" if event.stall else "died"
            return Line(f"its worker {how}, and another took over", "bad")
        case events.Unwinding():
            return Line("the cancel is raised in its function", "wait")
        case events.Abandoned():
            return Line("a closing worker gave it up while nodes were running", "wait")
        case events.Isolated():
            return Line("it is tried alone, after repeated crashes", "wait")
        case events.Adopted():
            moved = f"moved to version {event.fingerprint[:12]} of its flow"
            return Line(
                _signed(moved + ", with its state converted" * event.upgraded, None, event.actor)
            )
        case events.Forked():
            return Line("forked from another run", "good")
        case events.Retried():
            return Line(_signed("retried", event.reason, event.actor), "good")
        case events.Baseline():
            return Line("the history up to here has been compacted", "quiet")
        case (
            events.Patched()
            | events.Sealed()
            | events.Joined()
            | events.ReachedEnd()
            | events.Withdrawn()
            | events.Settled()
            | events.Owed()
            | events.Excused()
            | events.Doubted()
        ):
            return None
        case _:
            assert_never(event)
