"""What each event does to a run. Nothing here needs the flow, so any reader can fold a history."""

from collections.abc import Iterable
from typing import Any, assert_never

import attrs

from stepwell.machine import events as e
from stepwell.machine.run import Run, Visit


def evolve(run: Run, event: e.Event) -> Run:
    """The run after one event."""
    run = copy(run)
    apply(run, event)
    return run


def fold(run: Run, moments: Iterable[Iterable[e.Event]]) -> Run:
    """The run after some whole moments, each of which is one revision."""
    run = copy(run)
    for events in moments:
        for event in events:
            apply(run, event)
        run.revision += 1
    return run


def copy(run: Run) -> Run:
    """A run that `apply` may change. Everything that it changes in place is copied here."""
    fresh = object.__new__(Run)
    fresh.__dict__ = run.__dict__.copy()
    fresh.visits, fresh.waits = run.visits.copy(), run.waits.copy()
    fresh.joins, fresh.mailbox = run.joins.copy(), run.mailbox.copy()
    return fresh


def changed_by(value: Any, op: str, operand: Any) -> Any:
    """A field's value after one change. The old value is left as it was."""
    if op == "set":
        return operand
    if op == "append":
        return value + operand
    if op == "trim":
        return value[operand:]
    value = value.copy()
    for key, item in operand:
        value[key] = item
    return value


def apply(run: Run, event: e.Event) -> None:
    match event:
        case e.Scheduled():
            run.visits[event.node] = Visit(event.node, event.visit, event.error)
            run.last_visit = event.visit
        case e.Finished():
            _leave_superstep(run, event.node)
        case e.Patched():
            state = run.state = run.state.copy()
            for change in event.changes:
                state[change.field] = changed_by(state[change.field], change.op, change.value)
        case e.Started():
            run.flow, run.fingerprint = event.flow, event.fingerprint
            run.started_at, run.state = event.at, event.state
        case e.Completed():
            run.ending = "completed"
        case e.Returned():
            run.visits[event.node] = attrs.evolve(run.visits[event.node], result=event.result)
        case e.Joined():
            if event.arrived:
                run.joins[event.join] = event.arrived
            else:
                del run.joins[event.join]
        case e.Parked():
            run.waits[event.wait.visit] = event.wait
            _leave_superstep(run, event.wait.node)
        case e.Resumed():
            del run.waits[event.visit]
            if event.signal is not None:
                del run.mailbox[event.signal]
            if event.waited:
                run.steps = 0
        case e.Received():
            run.mailbox[event.number] = event.signal
            run.last_signal = event.number
        case e.Dropped():
            del run.mailbox[event.number]
        case e.Answered():
            run.waits[event.visit] = attrs.evolve(run.waits[event.visit], answer=event.answer)
        case e.Retrying():
            visit = run.visits[event.node]
            run.visits[event.node] = attrs.evolve(
                visit, attempt=visit.attempt + 1, retry_at=event.at
            )
        case e.Sealed():
            others = tuple(field for field in run.sealed if field != event.field)
            run.sealed = (*others, event.field) if event.sealed else others
        case e.ReachedEnd():
            run.reached_end = True
        case e.DeadEnded():
            run.dead_end = event.node
        case e.Failed():
            run.ending, run.failure = "failed", event.failure
            run.waits.clear()
        case _:
            assert_never(event)


def _leave_superstep(run: Run, node: str) -> None:
    del run.visits[node]
    if not run.visits:
        run.steps += 1
