"""Which nodes to attempt."""

import attrs

from stepwell.graph.graph import Graph
from stepwell.machine.run import Run, Visit


@attrs.define
class Task:
    """One attempt at `visit`, on the state of `run`."""

    run: Run
    visit: Visit

    @property
    def key(self) -> str:
        return self.run.key(self.visit.number)


def plan(graph: Graph, run: Run, now: int) -> list[Task]:
    """The attempts that are due. One stays in the plan until a moment records its result."""
    if run.ending or run.fingerprint != graph.fingerprint:
        return []
    return [
        Task(run, visit)
        for visit in run.visits.values()
        if visit.result is None and visit.retry_at <= now
    ]
