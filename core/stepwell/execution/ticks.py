"""Turns a schedule's due ticks into runs. Both drivers call this."""

import contextlib
from collections.abc import Iterable, Sequence

from stepwell.execution.deploys import upgraded_state
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.graph.versions import differences
from stepwell.machine import Moment, Run, decide
from stepwell.machine.model.commands import Start
from stepwell.machine.schedules import Schedule, take_ticks
from stepwell.values import from_outside, to_stored
from stepwell.values.shape import Json


def tick(
    programs: Iterable[Program],
    old: Graph,
    schedule: Schedule,
    now: int,
    *,
    busy: bool,
    elsewhere: bool = False,
) -> tuple[Schedule, Graph, Sequence[Moment]]:
    """The schedule afterwards, and the first moments of its runs. `old` is its own graph.

    If only a worker `elsewhere` has `old`, that may be the newer version, and the runs start in it.
    """
    after, ticks = take_ticks(schedule, now, busy=busy)
    *_, program = (program for program in programs if program.graph.name == old.name)
    graph, state = (
        in_version(old, schedule.state, program.graph, program)
        if ticks and not elsewhere
        else (old, schedule.state)
    )
    starts = {schedule.run_id(at): Start(state, None, schedule.options(at, now)) for at in ticks}
    return (
        after,
        graph,
        [decide(graph, Run(schedule.scope, id), s, now) for id, s in starts.items()],
    )


def in_version(old: Graph, state: Json, new: Graph, program: Program | None) -> tuple[Graph, Json]:
    """A schedule's input in the version `new`, whose code may be at hand.

    If it does not fit, the run starts in the old version, to be adopted or visibly suspended.
    """
    if new.fingerprint == old.fingerprint:
        return new, state
    upgrading = new.has_upgrade and bool(differences(old.document, new))
    with contextlib.suppress(Exception, SystemExit):
        if program:
            return new, to_stored(program.state, upgraded_state(program, state, upgrading), "input")
        if not upgrading:
            return new, from_outside(new.state, state, "input")
    return old, state
