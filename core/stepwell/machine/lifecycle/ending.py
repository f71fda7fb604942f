"""Ends a run that has failed or is cancelled: stops its children, and undoes its visits."""

from collections.abc import Collection

from stepwell.errors import Failure
from stepwell.machine.draft import Draft, RunFailure
from stepwell.machine.lifecycle.unwinding import catch_up, may_unwind, unwind
from stepwell.machine.model import events as e
from stepwell.machine.model.messages import Stop
from stepwell.machine.step.barrier import cross
from stepwell.machine.step.children import detach, settle_detached, stop_children
from stepwell.machine.step.doubts import give_up_visit, leave_superstep_standing
from stepwell.machine.step.reducing import preview

STOP_CODES = ("cancelled", "terminated", "deadline_passed")


def fail(draft: Draft, error: RunFailure) -> None:
    _cancel_children(draft, "its parent failed")
    if error.failure == draft.run.unwinding:  # The cancel has left a workflow's function.
        draft.emit(e.Cancelled(error.failure))
    else:
        draft.emit(e.Failed(error.failure, error.wait))


def expire(draft: Draft) -> None:
    _cancel_children(draft, "the deadline of its parent passed")
    draft.emit(e.Cancelled(Failure("deadline_passed", "its deadline passed")))


def stop(draft: Draft, order: Stop) -> None:
    run, how = draft.run, "terminated" if order.at_once else "cancelled"
    failure = Failure(how, f"it was {how}" + (f": {order.reason}" if order.reason else ""))
    if order.at_once:
        for wait in run.all_waits():
            stop_children(draft, wait, stop_for_children(order.actor))
        leave_superstep_standing(draft)
        draft.emit(e.Terminated(failure, order.reason, order.actor))
    elif not run.closing and not run.unwinding:
        _cancel_children(draft, "its parent was cancelled")
        draft.emit(e.Cancelled(failure, order.reason, order.actor))


def stop_for_children(actor: str | None) -> Stop:
    """What the children of a terminated run are sent."""
    return Stop("its parent was terminated", actor, at_once=True)


def was_stopped(failure: Failure) -> bool:
    """Whether its own run was cancelled, was terminated or ran out of time, and not a child."""
    return failure.code in STOP_CODES and not failure.run_id


def was_terminated(failure: Failure) -> bool:
    return was_stopped(failure) and failure.code == "terminated"


def _cancel_children(draft: Draft, reason: str) -> None:
    for wait in list(draft.run.waits.values()):
        if wait.calls:
            detach(draft, wait, reason)


def continue_ending(draft: Draft, running: Collection[str]) -> None:
    """Wait for running nodes and children, then schedule the next undo, or else end the run."""
    run, graph = draft.run, draft.graph
    visits = sorted(run.visits.values(), key=lambda visit: visit.node)
    if any(not visit.result and (visit.must_finish or visit.node in running) for visit in visits):
        return
    if is_unwinding := may_unwind(draft):
        if catch_up(draft):
            draft.emit(e.Completed())
            return
        visits = list(run.visits.values())
    for visit in visits:
        if visit.result and not visit.result.failure:
            if graph.kind.is_undone_by_parent:
                # An activity has done its work, and only its parent can undo that.
                cross(draft, [(visit.node, visit.result)])
                draft.emit(e.Completed())
                return
            if visit.node in graph.undos:
                # Its superstep never committed, but its effect happened.
                changes, _ = preview(graph, run, visit.node, visit.result)
                draft.emit(e.Owed(visit.node, visit.number, changes))
        else:
            give_up_visit(draft, visit)
        draft.emit(e.Withdrawn(visit.node))
    settle_detached(draft)
    if run.detached or (is_unwinding and unwind(draft)):
        return
    if undo := next((undo for undo in reversed(run.pending_undos) if undo.owed), None):
        draft.emit(e.Undoing(undo.node, run.last_visit + 1, undo.visit))
    else:
        draft.emit(e.Closed())
