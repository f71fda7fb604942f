"""A workflow's state as callers see it, write to it, and carry it to another version."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from stepwell.errors import InvalidArgument, InvalidValue, StepwellError
from stepwell.execution.workflows.awaited import stored_arguments
from stepwell.graph import awaits
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.graph.transition import Transition
from stepwell.graph.upgrades import EVERY_VERSION, Step
from stepwell.machine import Run
from stepwell.machine.lifecycle.adoption import Stranded
from stepwell.machine.lifecycle.locals import check_locals, convert_fields, has_locals
from stepwell.machine.model.patches import patched
from stepwell.values import by_own_type, from_outside
from stepwell.values.containers import ANY
from stepwell.values.shape import Json, Misfit
from stepwell.values.text import same
from stepwell.workflows.frames.catalog import Catalog
from stepwell.workflows.frames.frame import CELL, Frame, UnstorableLocal
from stepwell.workflows.frames.loading import (
    ARGUMENT,
    arguments_in,
    cells_of,
    is_local,
    load_frame,
    plain_locals,
)


def locals_of(program: Program | None, state: Json) -> dict[str, Any]:
    if program is None:
        return plain_locals(state)
    own = {key: value for key, value in state.items() if is_local(key) or key.startswith(CELL)}
    return {key[1:]: value for key, value in load_frame(program.code.catalog, own).roots.items()}


def with_writes(
    graph: Graph, program: Program | None, state: Json, writes: Mapping[Any, Any]
) -> Json:
    """For a fork: the state with other values for some locals."""
    if not has_locals(graph, state):
        shape, given = graph.kind.input_shape(graph.state), dict(writes)
        given = by_own_type(given, "writes") if program else given
        return graph.kind.state_for(
            from_outside(shape, graph.kind.input_of(state) | given, "writes")
        )
    at = graph.kind.awaits.get(state.get(awaits.AT, ""))
    known = [name for name in at.keeps if name.isidentifier()] if at else []
    if unknown := [name for name in writes if name not in known]:
        raise InvalidArgument(
            f"the run has no local {unknown[0]!r} there; it has {known or 'none'}"
        )
    try:
        return _with_locals(program.code.catalog if program else Catalog(), state, writes)
    except UnstorableLocal as error:
        raise InvalidValue(f"{error.name}: {error.problem}") from None


def _with_locals(catalog: Catalog, state: Json, values: Mapping[str, Any]) -> Json:
    numbers = [int(key[1:]) for key in state if key.startswith(CELL)]
    changes = Frame(catalog, garbage=numbers).save({awaits.LOCAL + k: v for k, v in values.items()})
    return patched(state, [change for change in changes if change.op != "drop"])


def adopted_state(program: Program, move: Transition, steps: Sequence[Step], run: Run) -> Json:
    """The state of a run that has reached an await, in the graph of `program`."""
    plain = program.upgrades.get(EVERY_VERSION)
    if plain and not steps and not move.is_back:
        with contextlib.suppress(Stranded):
            return _adopted(program, move, (), run)
        steps = [plain]
    return _adopted(program, move, steps, run)


def _adopted(program: Program, move: Transition, steps: Sequence[Step], run: Run) -> Json:
    code, state = (
        program.code,
        convert_fields(move, run.state, is_resuming=awaits.RESUME in run.visits),
    )
    supplied = _upgraded(state, steps) if steps else {}
    stop = code.stops.get(state.get(awaits.AT))
    if stop and not run.ending:
        defaults = code.workflow.parameters.defaults
        check_locals(move, run, lambda name: name in supplied or name in defaults)
        lacking = move.lacking_locals(run.state[awaits.AT])
        supplied = {name: defaults[name] for name in lacking if name in defaults} | supplied
        kept = {*stop.variables.values()}
        state = {
            k: v
            for k, v in state.items()
            if k in kept or k[0] != awaits.LOCAL or k.startswith(ARGUMENT)
        }
        supplied = {name: value for name, value in supplied.items() if awaits.LOCAL + name in kept}
    try:
        _check_unshared(state, supplied)
        state = _with_locals(code.catalog, state, supplied)
        frame = load_frame(code.catalog, state)
        is_due = any(v.node != awaits.RESUME and not v.result for v in run.visits.values())
        if stop and stop.step and is_due and not run.closing:
            stop.step.arguments.check_keys(arguments_in(frame), stop.step.arguments.optional)
            stored_arguments(stop.step, arguments_in(frame), program.graph.max_bytes)
    except UnstorableLocal as error:
        raise Stranded(f"the local {error.name!r} cannot be stored: {error.problem}") from None
    except (StepwellError, Misfit) as error:
        raise Stranded(f"its state does not fit: {getattr(error, 'problem', error)}") from None
    return state


def _upgraded(state: Json, steps: Sequence[Step]) -> dict[str, Any]:
    """The locals that the functions add or change. The others keep their classes."""
    before = plain_locals(state)
    after: Any = {name: ANY.decode(value) for name, value in before.items()}
    for step in steps:
        if not isinstance(after := step(after), Mapping):
            raise InvalidValue(
                f"a workflow's upgrade returns its locals by name, not {type(after).__name__}"
            )

    def is_unchanged(name: str, value: Any) -> bool:
        with contextlib.suppress(Misfit):
            return name in before and same(before[name], ANY.encode(value))
        return False

    return {name: value for name, value in after.items() if not is_unchanged(name, value)}


def _check_unshared(state: Json, supplied: Mapping[str, Any]) -> None:
    replaced = {awaits.LOCAL + name for name in supplied} & state.keys()
    others = [
        v
        for k, v in state.items()
        if k[0] == awaits.LOCAL and k not in replaced and not k.startswith(ARGUMENT)
    ]
    shared = set(cells_of(state, others))
    for key in sorted(replaced):
        if any(
            n in shared and type(state[f"{CELL}{n}"]) is list for n in cells_of(state, [state[key]])
        ):
            raise Stranded(
                f"the upgrade changes {key[1:]!r}, whose objects a loop or another local shares"
            )
