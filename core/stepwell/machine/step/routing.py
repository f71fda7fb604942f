"""Follows the edges of an outcome, and ends a run that has nothing left to do."""

from stepwell.errors import Failure
from stepwell.graph.awaits import BEGIN, OUTCOME, RESUME
from stepwell.graph.graph import OK, sources_of
from stepwell.graph.parts import END, START
from stepwell.machine.draft import Draft, RunFailure
from stepwell.machine.model import events as e
from stepwell.machine.model.patches import Change
from stepwell.values.shape import Json

_END = END.value


def begin(draft: Draft) -> None:
    if draft.graph.kind.is_workflow:
        draft.emit(e.Scheduled(BEGIN, 1))
    else:
        route(draft, START.value, OK, draft.run.state)


def resume(draft: Draft, node: str, outcome: str, error: Failure | None = None) -> None:
    """Have a workflow's function go on from the await `node`, which has ended."""
    draft.emit(e.Patched(node, (Change("set", OUTCOME, outcome),)))
    draft.emit(e.Scheduled(RESUME, draft.run.last_visit + 1, error))


def route(
    draft: Draft, node: str, outcome: str, before: Json, error: Failure | None = None
) -> None:
    """Fire the edges of `node`'s outcome. `before` is the state before the update."""
    fired = _fire(draft, node, outcome, before, error)
    if outcome != OK:
        if not fired:
            message = f"{_place(node)} finished with the outcome {outcome!r}, which no edge took"
            raise RunFailure(error or Failure("unhandled_outcome", message, node))
        return
    joins = draft.graph.joins.get(node, ())
    for join in joins:
        arrived = draft.run.joins.get(join.name, ())
        if node in arrived:
            continue
        if len(arrived) + 1 < len(join.sources):
            draft.emit(e.Joined(join.name, (*arrived, node)))
            continue
        draft.emit(e.Joined(join.name, ()))
        route(draft, join.name, OK, before)
    if fired is False and not joins and draft.run.dead_end is None:
        draft.emit(e.DeadEnded(node))


def _fire(
    draft: Draft, node: str, outcome: str, before: Json, error: Failure | None
) -> bool | None:
    """Whether any edge fired, or None if there are none."""
    exits = draft.graph.exits.get((node, outcome))
    if exits is None:
        return None
    run = draft.run
    targets = exits.fixed or [to for when, to in exits.edges if not when or when(run.state, before)]
    for target in targets or exits.otherwise:
        if target == _END:
            if not run.reached_end:
                draft.emit(e.ReachedEnd())
        elif target not in run.visits:
            draft.emit(e.Scheduled(target, run.last_visit + 1, error))
    return bool(targets or exits.otherwise)


def conclude(draft: Draft) -> None:
    """After a barrier or the end of a wait: go on, stay parked, complete or fail."""
    run = draft.run
    if run.visits and run.steps >= draft.graph.max_steps:
        node = min(run.visits)
        message = (
            f"node {node!r} would run after {run.steps:,} supersteps without a wait; "
            "end the loop, let it sleep, or raise the flow's max_steps"
        )
        raise RunFailure(Failure("max_steps", message, node))
    if run.visits or run.waits:
        return
    # A dead end is often why a join is half-filled, so the message names both.
    dead_end = run.dead_end and f"no edge of {_place(run.dead_end)} was true"
    if run.joins and not run.reached_end:
        join, arrived = min(run.joins.items())
        missing = [source for source in sources_of(join) if source not in arrived]
        message = f"nothing is left to run, and {_place(join)} still lacks {missing}"
        message += f"; {dead_end}" if dead_end else ""
        raise RunFailure(Failure("incomplete_join", message, missing[0]))
    if dead_end and not run.reached_end:
        message = f"{dead_end}; add one with otherwise=True, to END if that is the end"
        raise RunFailure(Failure("dead_end", message, run.dead_end))
    draft.emit(e.Completed())


def _place(source: str) -> str:
    if source == START.value:
        return "START"
    names = sources_of(source)
    return f"node {source!r}" if len(names) == 1 else f"the join of {names}"
