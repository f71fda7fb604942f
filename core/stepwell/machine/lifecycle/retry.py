"""Takes a run that has failed back to just before it did, with all that it had committed.

A child that failed, or that was cancelled for the failure, is taken back in the same way and not
started anew, so that its own committed nodes do not run again either.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import attrs

from stepwell.errors import CannotRetry
from stepwell.machine.draft import Draft
from stepwell.machine.evolve import apply, copy
from stepwell.machine.model import events as e
from stepwell.machine.model.commands import RetryRun
from stepwell.machine.model.patches import difference
from stepwell.machine.model.run import OpenWait, Run, Visit
from stepwell.machine.step.children import child_prefix, without_outcomes
from stepwell.machine.step.doubts import may_have_had_effect


@attrs.frozen
class RetryPoint:
    """`before` is the run before it began to close, with the results that came in afterwards."""

    before: Run
    failed_children: dict[str, tuple[int, int]]
    """The failed children that are to be retried too, by id, each with its visit and index."""


def retry_point(
    blank: Run, moments: Iterable[tuple[int, Sequence[e.Event]]], now: int
) -> RetryPoint:
    """Read the history of a run that has ended: each moment's time and events."""
    run, before, failed_at, culprit = copy(blank), blank, now, None
    undone: list[str] = []
    late = defaultdict[int, set[int]](set)
    resumed: dict[int | None, Run] = {}
    for at, events in moments:
        # A workflow fails a moment after the await that its error came from.
        resumed = dict(list(resumed.items())[-1:])
        for event in events:
            match event:
                case e.Resumed():
                    resumed[event.visit] = copy(run)
                case e.Finished() if event.failure:
                    resumed[run.visits[event.node].number] = copy(run)
                case e.Failed() | e.Cancelled():
                    culprit, failed_at = getattr(event, "wait", None), at
                    before = resumed.get(culprit) or copy(run)
                    late.clear()
                case e.Withdrawn() if event.node in before.visits:
                    before.visits[event.node] = run.visits[event.node]
                case e.ChildEnded() if run.closing and event.outcome.failure:
                    late[event.visit].add(event.index)
                case e.Settled() if event.visit in before.waits:
                    before.waits[event.visit] = run.detached[event.visit]
                case e.Undoing():
                    undone.append(event.node)
                case e.Terminated():
                    raise CannotRetry(f"run {run.id!r} was terminated; fork it instead")
            apply(run, event)
    if undone:
        raise CannotRetry(
            f"run {run.id!r} has undone its node {undone[0]!r}, so it cannot go on from where it "
            "failed; fork it from before that node"
        )
    # The time for which it lay failed does not count, and the wait that failed it begins anew.
    before.waits = {
        visit: wait.later(now - (wait.opened_at if visit == culprit else failed_at))
        for visit, wait in before.waits.items()
    }
    failed_children = {
        f"{child_prefix(run, wait.visit)}{index}": (wait.visit, index)
        for wait in before.waits.values()
        for index in sorted(wait.unhandled_failures() | late[wait.visit])
    }
    return RetryPoint(before, failed_children)


def check_retriable(run: Run) -> None:
    if run.ending != "failed":
        raise CannotRetry(f"run {run.id!r} has not failed: it is {run.ending or 'unfinished'}")
    if run.parent:
        raise CannotRetry(
            f"run {run.id!r} is a child, whose failure its parent has taken; "
            f"retry run {run.parent.ancestors[0]!r}, or fork this one"
        )


def retry_run(draft: Draft, command: RetryRun) -> None:
    ended, before, now = draft.run, command.before, draft.now
    assert ended.failure
    if ended.ending == "failed" and not before.visits and not before.waits:
        raise CannotRetry(
            f"run {ended.id!r} had nothing left to run ({ended.failure.code}); fork it instead"
        )
    culprit = None if ended.failure.code == "max_steps" else ended.failure.node
    deadline = ended.options.deadline
    run = attrs.evolve(
        ended,
        state={},
        options=attrs.evolve(ended.options, deadline=deadline if (deadline or 0) > now else None),
        sealed=before.sealed,
        visits={
            node: _again(visit, blamed=node == culprit and node not in draft.graph.once)
            for node, visit in before.visits.items()
        },
        steps=0,
        waits={visit: _reopened(wait, command.children) for visit, wait in before.waits.items()},
        joins=before.joins,
        mailbox=dict(sorted((before.mailbox | ended.mailbox).items())),
        reached_end=before.reached_end,
        dead_end=before.dead_end,
        pending_undos=before.pending_undos,
        undo_state=before.undo_state,
        standing=before.standing,
        ending=None,
        failure=None,
    )
    state = before.state if before.fingerprint == ended.fingerprint else ended.state
    draft.emit(e.Retried(run, difference(ended.state, state), command.reason, command.actor))


def _again(visit: Visit, *, blamed: bool) -> Visit:
    """A visit keeps its number, and so its key. What it may have done is still in doubt."""
    if visit.result and not visit.result.failure and not blamed:
        return visit
    return Visit(visit.node, visit.number, visit.error, doubtful=may_have_had_effect(visit))


def _reopened(wait: OpenWait, retried: Collection[tuple[int, int]]) -> OpenWait:
    indexes = {index for visit, index in retried if visit == wait.visit}
    return attrs.evolve(wait, progress=without_outcomes(wait.progress, indexes))
