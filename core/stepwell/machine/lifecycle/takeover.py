"""The rules about a run's holder: when nodes may start, permits, crashes, and giving up."""

from collections.abc import Sequence

from stepwell.errors import Failure
from stepwell.graph.graph import Graph
from stepwell.machine.draft import Draft
from stepwell.machine.lifecycle.suspension import mark_stuck, suspend
from stepwell.machine.model import events as e
from stepwell.machine.model.commands import Advance
from stepwell.machine.model.messages import Message, Stop
from stepwell.machine.model.moment import Moment
from stepwell.machine.model.run import SUSPEND_AFTER
from stepwell.machine.plan import due, needs_permit, plan, unfinished
from stepwell.machine.step.doubts import can_be_undone


def count_stops(inbox: Sequence[Message]) -> int:
    return sum(type(message.content) is Stop for message in inbox)


def may_start_nodes(advance: Advance) -> bool:
    """A crash and a stop must be on the record before any node starts."""
    return not advance.inherited and not (advance.messages and count_stops(advance.messages))


def gives_up(graph: Graph, advance: Advance, moment: Moment, *, leaving: bool) -> bool:
    """Whether the holder's claim ends with this moment. It may be `leaving` for its own reasons."""
    if advance.running or (not leaving and moment.goes_on):
        return False
    if advance.mismatch and count_stops(advance.messages):
        return False  # The cancel may have closed the wait that did not fit.
    # The claim lasts until its permits are used, or their effects would count as unknown.
    tasks = plan(graph, moment.run, moment.at, advance.holder) if graph.once else ()
    return not any(task.visit.permit for task in tasks)


def take_over(draft: Draft, advance: Advance) -> None:
    """Account for attempts whose reports will never come."""
    run, graph = draft.run, draft.graph
    crashed = (
        advance.inherited and run.takeover_holder != advance.holder and not run.needs_isolation
    )
    lost, stall = [], advance.stall and f"stood still, because {advance.stall},"
    for visit in unfinished(run, draft.now):
        if visit.permit and (visit.permit != advance.holder or visit.node in advance.abandoned):
            message = f"its worker {stall or 'stopped'} after the permit and before the result"
            mark_stuck(draft, visit, Failure("effect_unknown", message, visit.node))
        elif not needs_permit(graph, visit) and (crashed or visit.node in advance.abandoned):
            lost.append(visit.node)
    # Interrupted nodes run again even if the run is cancelled, so that their work can be undone.
    interrupted = tuple(node for node in lost if can_be_undone(draft, node))
    if crashed and lost:
        draft.emit(e.Crashed(advance.holder, interrupted, advance.stall))
        if run.crashes >= SUSPEND_AFTER:
            how = f"its worker {stall or 'died'} {run.crashes} times in a row"
            reason = f"{how}, also when it ran alone"
            suspend(draft, "worker_crashes", reason, node=lost[0])
    elif interrupted or (lost and run.isolated):
        draft.emit(e.Abandoned(interrupted))


def issue_permits(draft: Draft, advance: Advance) -> None:
    """Issue permits for the due once-effects, and start a crash suspect's trial."""
    run = draft.run
    if run.needs_isolation:
        if not advance.alone:
            return
        draft.emit(e.Isolated())
    nodes = [visit.node for visit in due(run, draft.now) if needs_permit(draft.graph, visit)]
    if nodes and advance.history_lost:
        which = " and ".join(f"node {node!r}" for node in nodes)
        reason = f"{which} may have had its effect in history that a failover lost"
        suspend(draft, "history_lost", reason, node=nodes[0])
        return
    for node in nodes:
        draft.emit(e.Permitted(node, advance.holder))
