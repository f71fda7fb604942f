"""Turns a schedule's due ticks into runs. Both drivers call this."""

import contextlib
from collections.abc import Iterable, Sequence

from stepwell.errors import InvalidValue
from stepwell.execution.deploys import successors
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.graph.lineage import Lineage
from stepwell.graph.transition import transition
from stepwell.machine import Moment, Run, decide
from stepwell.machine.lifecycle.adoption import Stranded, converted_state
from stepwell.machine.model.commands import Start
from stepwell.machine.schedules import Schedule, take_ticks
from stepwell.values import from_outside
from stepwell.values.shape import Json


def tick(
    programs: Iterable[Program],
    lineage: Lineage,
    old: Graph,
    schedule: Schedule,
    now: int,
    *,
    busy: bool,
    elsewhere: bool = False,
) -> tuple[Schedule, Graph, Sequence[Moment]]:
    """The schedule afterwards, and the first moments of its runs. `old` is its own graph.

    If only a worker `elsewhere` has `old`, the runs start in that, as its own would stay in it.
    """
    after, ticks = take_ticks(schedule, now, busy=busy)
    graph, state = old, schedule.state
    for adopter in successors(lineage, old, programs) if ticks and not elsewhere else ():
        # If it fits none, the run starts in the old version, and is visibly suspended.
        with contextlib.suppress(Stranded):
            if not adopter.move.changes_kind:
                graph, state = adopter.program.graph, adopter.state(state)
                break
    starts = {schedule.run_id(at): Start(state, None, schedule.options(at, now)) for at in ticks}
    return (
        after,
        graph,
        [decide(graph, Run(schedule.scope, id), s, now) for id, s in starts.items()],
    )


def without_code(lineage: Lineage, old: Graph, state: Json, new: Graph) -> tuple[Graph, Json]:
    """A schedule's input in the version `new`, if that is newer and needs no code to take it."""
    move = transition(lineage, old, new)
    if lineage.is_older(old, new) and not (move.upgrades or move.gap or move.changes_kind):
        with contextlib.suppress(Stranded, InvalidValue):
            return new, from_outside(new.state, converted_state(move, state), "input")
    return old, state
