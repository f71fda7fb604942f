"""What becomes of a visit that has failed, but may have had its effect.

With `undo_on_failure=True` it is owed its undo, as if it had succeeded and written nothing.
Otherwise its node is noted as standing, and the run's failure, if it comes to one, names it.
"""

from collections.abc import Iterable

from stepwell.graph.awaits import BEGIN
from stepwell.machine.draft import Draft
from stepwell.machine.model import events as e
from stepwell.machine.model.patches import Change
from stepwell.machine.model.run import OpenWait, Visit


def may_have_had_effect(visit: Visit) -> bool:
    """Whether a visit that has not succeeded made an attempt that nobody has vouched for.

    An attempt at a once-effect ends only when the node or an operator has said what happened.
    """
    is_unsettled = visit.permit is not None and visit.result is None
    return visit.doubtful or visit.interrupted or is_unsettled


def can_be_undone(draft: Draft, node: str) -> bool:
    """Whether the node has an undo, or is an activity whose caller has one."""
    graph, parent = draft.graph, draft.run.parent
    return node in graph.undos or bool(
        graph.kind.is_undone_by_parent and parent and parent.has_undo
    )


def doubt_attempt(draft: Draft, visit: Visit) -> None:
    """An attempt has failed, and did not vouch that nothing happened."""
    if visit.undoes is None and not may_have_had_effect(visit) and can_be_undone(draft, visit.node):
        draft.emit(e.Doubted(visit.node))


def give_up_visit(draft: Draft, visit: Visit) -> None:
    """The visit has failed for good, or will not be attempted again.

    Call it once, with the visit as `draft.run` has it, before the visit leaves its superstep.
    """
    if may_have_had_effect(visit):
        _owe_or_leave(draft, visit.node, visit.number)


def give_up_call(draft: Draft, wait: OpenWait) -> None:
    """An activity of the wait has failed in doubt. An undo that is owed already covers that."""
    if not any(undo.visit == wait.visit and undo.owed for undo in draft.run.pending_undos):
        _owe_or_leave(draft, wait.node, wait.visit)


def _owe_or_leave(draft: Draft, node: str, visit: int) -> None:
    if node in draft.graph.undone_on_failure:
        # A workflow's state may still have the result of the step's last visit.
        field = draft.graph.kind.result_field_of(node)
        draft.emit(e.Owed(node, visit, (Change("set", field, None),) if field else ()))
    else:
        _leave_standing(draft, [node])


def leave_superstep_standing(draft: Draft) -> None:
    """The run is being terminated, so no option gets a visit in doubt its undo."""
    failing = (v for v in draft.run.visits.values() if not v.result or v.result.failure)
    _leave_standing(draft, sorted(visit.node for visit in failing if may_have_had_effect(visit)))


def take_from_children(draft: Draft, wait: OpenWait) -> bool:
    """Note what the wait's failed children have left standing.

    An activity's effect is its caller's to undo. If the caller has an undo, such an effect is not
    noted: this returns True, and `give_up_call` is due once the wait's undo has been settled.
    """
    if not (wait.calls and wait.progress.failed):
        return False
    nodes: list[str] = []
    is_in_doubt = False
    for index, outcome in sorted(wait.progress.outcomes(), key=lambda pair: pair[0]):
        if outcome.failure and outcome.failure.standing:
            is_activity = wait.calls.callees[wait.calls.inputs[index][0]].node not in (None, BEGIN)
            # A step that a workflow calls has its own undo, and decides for itself.
            if is_activity and wait.node in draft.graph.undos and not draft.graph.kind.is_workflow:
                is_in_doubt = True
            else:
                nodes += outcome.failure.standing
    _leave_standing(draft, nodes)
    return is_in_doubt


def _leave_standing(draft: Draft, nodes: Iterable[str]) -> None:
    # Each name is kept once, so that a loop or a large `Map` does not grow the run.
    if fresh := tuple(node for node in dict.fromkeys(nodes) if node not in draft.run.standing):
        draft.emit(e.LeftStanding(fresh))
