"""What each event does to a run. Nothing here needs the flow, so any reader can fold a history.

These rules are part of the stored format: a history must fold to the same run in every release.
So they read no policy that may be tuned, and a change to one needs a new event or a new key.
"""

from collections.abc import Iterable
from typing import Any, assert_never

import attrs

from stepwell.errors import Failure
from stepwell.machine.model import events as e
from stepwell.machine.model import undo_stack
from stepwell.machine.model.patches import patched
from stepwell.machine.model.run import Ending, Place, Progress, Run, Visit

_BLOCK = 256
"""Outcomes in each of `Progress.blocks`."""
_CRASHES_AFTER_RELEASE = 2
"""A run that is released after crashes is still a suspect."""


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
    fresh.detached = run.detached.copy()
    return fresh


def apply(run: Run, event: e.Event) -> None:
    match event:
        case e.Scheduled():
            run.visits[event.node] = Visit(event.node, event.visit, event.error)
            run.last_visit = event.visit
        case e.Finished():
            _leave_superstep(run, event.node)
        case e.Patched():
            run.state = patched(run.state, event.changes)
        case e.Started():
            run.flow, run.fingerprint, run.trace = event.flow, event.fingerprint, event.trace
            run.started_at, run.state, run.parent = event.at, event.state, event.parent
            run.options = event.options
        case e.Completed():
            run.failure = None
            _end(run, "completed")
        case e.ChildEnded():
            waits = run.waits if event.visit in run.waits else run.detached
            wait = waits[event.visit]
            waits[event.visit] = attrs.evolve(wait, progress=with_outcome(wait.progress, event))
        case e.Returned():
            _update(run, event.node, result=event.result)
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
        case e.Reopened():
            wait = run.waits[event.visit]
            run.waits[event.visit] = attrs.evolve(wait, answer=None, objection=event.objection)
        case e.Retrying():
            _next_attempt(run, event.node, event.at)
        case e.Sealed():
            others = tuple(field for field in run.sealed if field != event.field)
            run.sealed = (*others, event.field) if event.sealed else others
        case e.ReachedEnd():
            run.reached_end = True
        case e.DeadEnded():
            run.dead_end = event.node
        case e.ChildrenStarted():
            wait = run.waits[event.visit]
            started, missing = wait.progress.started, wait.progress.missing[event.count :]
            progress = attrs.evolve(wait.progress, started=started + event.count, missing=missing)
            run.waits[event.visit] = attrs.evolve(wait, progress=progress)
        case e.Detached():
            run.detached[event.visit] = run.waits[event.visit]
        case e.Settled():
            del run.detached[event.visit]
        case e.Permitted():
            _update(run, event.node, permit=event.holder)
        case e.Stuck():
            _update(run, event.node, stuck=event.failure)
        case e.Resolved():
            if event.result:
                _update(run, event.node, stuck=None, result=event.result)
            else:
                _next_attempt(run, event.node, 0)
        case e.Owed():
            undo_stack.push(run, event.node, event.visit, patched(run.state, event.changes))
        case e.Excused():
            undo_stack.excuse(run, event.visit)
        case e.Doubted():
            _update(run, event.node, doubtful=True)
        case e.LeftStanding():
            run.standing += event.nodes
            _set_failure(run, run.failure)
        case e.Failed() | e.Cancelled():
            run.closing = "failed" if isinstance(event, e.Failed) else "cancelled"
            _set_failure(run, event.failure)
            run.waits.clear()
        case e.Unwinding():
            run.unwinding, run.closing, run.failure = run.failure, None, None
            if run.unwinding and run.unwinding.code == "deadline_passed":
                run.options = attrs.evolve(run.options, deadline=None)
        case e.Withdrawn():
            _leave_superstep(run, event.node)
        case e.Undoing():
            while not run.pending_undos[-1].owed:
                undo_stack.pop(run)
            run.visits[event.node] = Visit(event.node, event.visit, run.failure, event.undoes)
            run.last_visit = event.visit
        case e.Undone():
            undo_stack.pop(run)
            _leave_superstep(run, event.node)
        case e.Closed():
            _end(run, run.closing or "failed")
        case e.Terminated():
            _set_failure(run, event.failure)
            _end(run, "cancelled")
        case e.Suspended():
            if not run.suspensions:
                run.status_before = "ready" if _had_work(run, event.suspension.at) else "waiting"
            kept = [found for found in run.suspensions if found.code != event.suspension.code]
            run.suspensions = (*kept, event.suspension)
        case e.Released():
            run.suspensions = tuple(h for h in run.suspensions if h.code not in event.codes)
            if "worker_crashes" in event.codes:
                run.crashes = min(run.crashes, _CRASHES_AFTER_RELEASE)
        case e.Crashed() | e.Abandoned():
            for node in event.interrupted:
                _update(run, node, interrupted=True)
            run.isolated = False
            if isinstance(event, e.Crashed):
                run.crashes, run.takeover_holder = run.crashes + 1, event.next_holder
        case e.Isolated():
            run.isolated = True
        case e.Adopted():
            run.fingerprint, run.adopted = event.fingerprint, True
            run.state = patched(run.state, event.changes)
            if event.upgraded:
                run.outdated_undos = len(run.pending_undos)
            if event.place:
                _move_to(run, event.place)
        case e.Forked() | e.Retried():
            state = patched(run.state, event.changes) if isinstance(event, e.Retried) else run.state
            run.__dict__ = copy(event.run).__dict__ | {"state": state, "revision": run.revision}
        case e.Baseline():
            # `fold` adds one to the revision after this moment.
            run.__dict__ = copy(event.run).__dict__ | {"revision": event.run.revision - 1}
        case _:
            assert_never(event)


def _update(run: Run, node: str, **changes: Any) -> None:
    run.visits[node] = attrs.evolve(run.visits[node], **changes)


def _set_failure(run: Run, failure: Failure | None) -> None:
    """A run's failure names what stands in that run, even if it came up from a child."""
    run.failure = failure and attrs.evolve(failure, standing=run.standing)


def _move_to(run: Run, place: Place) -> None:
    for name, part in attrs.asdict(place, recurse=False).items():
        if part is not None:
            setattr(run, name, part.copy() if type(part) is dict else part)
    if place.undo_state is not None:
        run.outdated_undos = 0
    _set_failure(run, run.failure)


def _next_attempt(run: Run, node: str, at: int) -> None:
    attempt = run.visits[node].attempt + 1
    _update(run, node, attempt=attempt, retry_at=at, permit=None, stuck=None)
    run.isolated = False


def _leave_superstep(run: Run, node: str) -> None:
    del run.visits[node]
    if not run.visits:
        run.steps += 1
        run.crashes, run.isolated = 0, False


def _end(run: Run, ending: Ending) -> None:
    run.ending, run.closing, run.suspensions = ending, None, ()
    run.visits, run.waits, run.detached = {}, {}, {}


def _had_work(run: Run, at: int) -> bool:
    """Whether a run that was suspended at `at` counts as having been ready, and not waiting.

    It agrees with `wake_time`, but does not call it, since that may change and this may not.
    """
    if not run.closing and run.options.deadline is not None and run.options.deadline <= at:
        return True
    if any(wait.startable for wait in run.waits.values()):
        return True
    if run.visits:
        live = [
            v for v in run.visits.values() if not v.result and (v.must_finish or not run.closing)
        ]
        return min((visit.retry_at for visit in live), default=0) <= at
    if not run.waits:
        return (
            not run.detached if run.closing else bool(run.last_visit) or (run.options.at or 0) <= at
        )
    unread = {signal.name for signal in run.mailbox.values()}
    return any(
        wait.answer
        or wait.children_are_done
        or unread & {*wait.signals, *wait.unless}
        or (wait.deadline is not None and wait.deadline <= at)
        for wait in run.waits.values()
    )


def with_outcome(progress: Progress, event: e.ChildEnded) -> Progress:
    full, last = progress.blocks[:-1], progress.blocks[-1] if progress.blocks else ()
    if len(last) == _BLOCK:
        full, last = progress.blocks, ()
    return Progress(
        started=progress.started,
        ended=progress.ended + 1,
        failed=progress.failed + (event.outcome.failure is not None),
        completed=progress.completed + event.completed,
        size=progress.size + event.size,
        last_at=max(progress.last_at, event.at),
        blocks=(*full, (*last, (event.index, event.outcome))),
        missing=progress.missing,
    )
