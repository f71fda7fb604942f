"""Which nodes to attempt."""

import uuid

import attrs

from stepwell.graph.graph import Graph
from stepwell.machine.model.run import Run, Visit


@attrs.define
class Task:
    """One attempt at `visit`, on the state of `run`, or for an undo on its `undo_state`."""

    run: Run
    visit: Visit
    child: int | None = None
    """While a workflow undoes a step that ran as a child: its index."""

    @property
    def key(self) -> str:
        key = self.run.key(self.visit.number)
        return key if self.child is None else str(uuid.uuid5(uuid.UUID(key), str(self.child)))


def plan(graph: Graph, run: Run, now: int, holder: int = 0) -> list[Task]:
    """The attempts that are due. One stays in the plan until a moment records its result."""
    if run.fingerprint != graph.fingerprint:
        return []
    held_back = run.suspensions or run.needs_isolation
    tasks = []
    for visit in due(run, now):
        # Once its permit has committed, an effect has as good as begun.
        if visit.permit == holder or not (held_back or visit.permit or needs_permit(graph, visit)):
            tasks.append(Task(run, visit))
    return tasks


def unfinished(run: Run, now: int) -> list[Visit]:
    """The visits that may be under way."""
    visits = []
    for visit in run.visits.values():  # A plain loop is quickest, and every step runs it.
        if visit.result is None and visit.retry_at <= now and not visit.stuck:
            visits.append(visit)
    return visits


def due(run: Run, now: int) -> list[Visit]:
    visits = unfinished(run, now)
    if run.closing or run.is_overdue(now):
        return [visit for visit in visits if visit.must_finish]
    return visits


def needs_permit(graph: Graph, visit: Visit) -> bool:
    return visit.node in graph.once and visit.undoes is None and visit.permit is None
