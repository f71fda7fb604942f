"""Suspends runs and lets them go on. A suspended run takes messages, but starts no node."""

from collections.abc import Sequence

from stepwell.errors import DefinitionMismatch, Failure, NothingToResolve, UnresolvedEffect
from stepwell.machine.draft import Draft
from stepwell.machine.lifecycle.adoption import can_serve
from stepwell.machine.model import events as e
from stepwell.machine.model.commands import Release, Resolve
from stepwell.machine.model.run import Run, SuspensionCode, SuspensionReason, Visit


def suspend(
    draft: Draft,
    code: SuspensionCode,
    reason: str,
    *,
    actor: str | None = None,
    node: str | None = None,
) -> None:
    known = draft.run.suspension(code)
    if known is None or (known.reason, known.node) != (reason, node):
        draft.emit(e.Suspended(SuspensionReason(code, reason, draft.now, actor, node)))


def record_mismatch(draft: Draft, mismatch: str | None) -> None:
    """Suspend a run that the deployed code does not fit, and release it when some does."""
    if mismatch:
        suspend(draft, "definition_mismatch", mismatch)
    elif draft.run.suspension("definition_mismatch"):
        draft.emit(e.Released(("definition_mismatch",), "code that fits is deployed"))


def mark_stuck(draft: Draft, visit: Visit, failure: Failure) -> None:
    """An effect's outcome is unknown, or an undo has failed for good."""
    draft.emit(e.Stuck(visit.node, failure, visit.undoes is not None))
    _suspend_for(draft, draft.run.visits[visit.node])


def _code(visit: Visit) -> SuspensionCode:
    return "effect_unknown" if visit.undoes is None else "undo_failed"


def _suspend_for(draft: Draft, visit: Visit) -> None:
    what = "may or may not have had its effect" if visit.undoes is None else "could not be undone"
    suspend(draft, _code(visit), f"node {visit.node!r} {what}: {visit.stuck}", node=visit.node)


def stuck_visit(run: Run, node: str | None) -> Visit:
    lost = run.suspension("history_lost")
    doubted = lost and (node or lost.node)  # Its siblings are in doubt too, and go by name.
    stuck = [
        visit
        for visit in run.visits.values()
        if (visit.stuck or (visit.node == doubted and not visit.result))
        and node in (None, visit.node)
    ]
    if not stuck:
        which = "no node" if node is None else f"no node {node!r}"
        raise NothingToResolve(
            f"run {run.id!r} has {which} with an unknown effect or a failed undo; "
            "for a child, use its own handle: see describe().suspended_descendants"
        )
    if len(stuck) > 1:
        nodes = [visit.node for visit in stuck]
        raise NothingToResolve(
            f"run {run.id!r} has several nodes to resolve; give node= one of {nodes}"
        )
    return stuck[0]


def resolve(draft: Draft, command: Resolve) -> None:
    visit = stuck_visit(draft.run, command.visit.node)
    if visit != command.visit:
        raise NothingToResolve(f"node {visit.node!r} has been resolved, and is stuck anew")
    is_undo = visit.undoes is not None
    draft.emit(e.Resolved(visit.node, command.result, command.reason, command.actor, is_undo))
    if command.result and visit.undoes is not None:
        draft.emit(e.Undone(visit.node, visit.undoes))
    if not visit.stuck:
        draft.emit(e.Released(("history_lost",), command.reason, command.actor))
    elif other := next((other for other in draft.run.visits.values() if other.stuck), None):
        _suspend_for(draft, other)
    else:
        draft.emit(e.Released((_code(visit),), command.reason, command.actor))


def release(draft: Draft, command: Release) -> None:
    run = draft.run
    codes = tuple(found.code for found in run.suspensions if found.code != "effect_unknown")
    if run.suspensions and not codes:
        raise UnresolvedEffect(f"{run.suspensions[0].reason}; call resolve(), not release()")
    mismatch = run.suspension("definition_mismatch")
    if (
        codes
        and (mismatch or command.deployed)
        and not can_serve(command.lineage, command.deployed, draft.graph, run)
    ):
        raise DefinitionMismatch(
            f"no live worker has a version of flow {run.flow!r} that fits run {run.id!r}"
            + (f": {mismatch.reason}" if mismatch else "")
        )
    if (undo := run.suspension("undo_failed")) and undo.node:
        draft.emit(e.Resolved(undo.node, None, command.reason, command.actor, is_undo=True))
    if codes:
        draft.emit(e.Released(codes, command.reason, command.actor))


def clears_lost_history(events: Sequence[e.Event]) -> bool:
    """Whether an operator has said that the once-effects now due did not happen in lost history.

    That holds for the run's next permits only, since lost history may have taken another path.
    """
    lifted = any(type(event) is e.Released and "history_lost" in event.codes for event in events)
    return lifted and not any(type(event) is e.Resolved and event.result for event in events)
