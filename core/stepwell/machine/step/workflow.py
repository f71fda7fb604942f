"""A workflow's barrier. It has one node at a time, and its code says which comes next."""

from stepwell.errors import Failure
from stepwell.graph.awaits import AT, BEGIN, OUTCOME, RESUME
from stepwell.graph.graph import ERROR, OK, TIMEOUT
from stepwell.machine.draft import Draft, RunFailure
from stepwell.machine.model import events as e
from stepwell.machine.model.patches import Change
from stepwell.machine.model.results import NodeResult
from stepwell.machine.model.run import Visit
from stepwell.machine.step.doubts import give_up_visit
from stepwell.machine.step.routing import resume
from stepwell.machine.step.waits import open_wait


def commit_await(draft: Draft, fresh: dict[str, NodeResult]) -> bool:
    """Like `commit_superstep`. If the workflow's own code has failed, the step before it counts."""
    [visit] = draft.run.visits.values()
    result = visit.result or fresh.get(visit.node)
    if result is None:
        return False
    if not result.failure:
        cross_await(draft, visit, result)
        if result.onward and result.onward.failure:
            raise _own_failure(draft, draft.run.visits[RESUME], result.onward.failure)
    elif visit.node in (BEGIN, RESUME):
        raise _own_failure(draft, visit, result.failure)
    else:
        give_up_visit(draft, visit)
        draft.emit(e.Finished(visit.node, ERROR, result.failure))
        resume(draft, visit.node, ERROR, result.failure)
    return True


def cross_await(draft: Draft, visit: Visit, result: NodeResult) -> None:
    """Store a step's result, and then what the function did with it, as far as it came."""
    node, onward = visit.node, result.onward
    changes = onward.changes if onward else ()
    for field, value in result.writes.items():
        stored = Change("set", field, value)
        if node in draft.graph.undos:  # The undo gets the step's arguments as they were.
            draft.emit(e.Patched(node, (stored,)))
            draft.emit(e.Owed(node, visit.number))
        else:
            changes = (stored, *changes)
    if changes:
        draft.emit(e.Patched(node, changes))
    draft.emit(e.Finished(node))
    draft.items += result.published
    if onward is None or onward.failure:
        resume(draft, node, OK)
    elif onward.node:
        draft.emit(e.Scheduled(onward.node, draft.run.last_visit + 1))
        if onward.wait and not draft.run.closing:
            draft.emit(e.Parked(open_wait(draft, draft.run.visits[onward.node], onward.wait)))


def _own_failure(draft: Draft, visit: Visit, failure: Failure) -> RunFailure:
    if visit.result is None:
        draft.emit(e.Returned(visit.node, NodeResult(ERROR, failure=failure)))
    error = RunFailure(failure)
    if visit.node == RESUME and draft.run.state.get(OUTCOME) in (ERROR, TIMEOUT):
        error.wait = visit.number - 1  # A retry goes back to the await that the error came from.
    return error


def has_handlers(draft: Draft) -> bool:
    """Whether the function stands in a `try`, so that it has code to run for a cancel."""
    at = draft.graph.kind.awaits.get(draft.run.state.get(AT, ""))
    return bool(at and at.is_in_try)
