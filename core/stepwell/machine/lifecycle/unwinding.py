"""Raises a cancel in a workflow's function, so that its handlers run before its undos do.

The run first stops its step and its children as any run does. Then it opens again, and goes on with
the cancel as an exception. When that leaves the function, the run closes for good.
"""

from stepwell.graph.awaits import AT, BEGIN, CANCEL, RESUME
from stepwell.machine.draft import Draft
from stepwell.machine.model import events as e
from stepwell.machine.model.patches import Change
from stepwell.machine.step.routing import resume
from stepwell.machine.step.workflow import cross_await, has_handlers


def may_unwind(draft: Draft) -> bool:
    run = draft.run
    return draft.graph.kind.is_workflow and run.closing == "cancelled" and run.unwinding is None


def catch_up(draft: Draft) -> bool:
    """Take in what the function did before the cancel reached it. Returns whether it returned."""
    for visit in list(draft.run.visits.values()):
        if (result := visit.result) is None:
            continue
        if not result.failure:
            cross_await(draft, visit, result)
        has_left = result.onward.failure if result.onward else visit.node in (BEGIN, RESUME)
        if has_left and AT in draft.run.state:  # By an exception, for which its handlers have run.
            draft.emit(e.Patched(visit.node, (Change("drop", AT),)))
        if not draft.run.visits:
            return True
    return False


def unwind(draft: Draft) -> bool:
    """Returns whether the function has handlers to run."""
    failure = draft.run.failure
    if failure is None or not has_handlers(draft):
        if AT in draft.run.state and any(undo.owed for undo in draft.run.pending_undos):
            # The undos begin, and a deploy meanwhile must not bring handlers after them.
            draft.emit(e.Patched(draft.run.state[AT], (Change("drop", AT),)))
        return False
    draft.emit(e.Unwinding())
    resume(draft, draft.run.state[AT], CANCEL, failure)
    return True
