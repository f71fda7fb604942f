"""Turns writes into patches. Reducers run once, here; a history records only what they did."""

import contextlib
import decimal
from collections.abc import Collection, Hashable, Mapping

from stepwell.errors import Failure
from stepwell.graph.fields import Additions, Field
from stepwell.graph.graph import Graph
from stepwell.machine.draft import Draft, RunFailure
from stepwell.machine.model.events import Patched, Sealed
from stepwell.machine.model.patches import Change
from stepwell.machine.model.results import NodeResult
from stepwell.machine.model.run import Run
from stepwell.values.containers import Entries
from stepwell.values.scalars import DECIMAL, INT, STR
from stepwell.values.shape import Json, Misfit
from stepwell.values.text import same

# The thread's own decimal context is not ours to depend on, and money must not round.
_EXACT = decimal.Context(prec=1000, traps=[decimal.Inexact, decimal.InvalidOperation])


def write(draft: Draft, node: str, writes: Mapping[str, Json], replaced: Collection[str]) -> None:
    """Fold one node's writes into the state."""
    changes: list[Change] = []
    for name, value in writes.items():
        field, current = draft.graph.fields[name], draft.run.state.get(name)
        if field.reducer and field.reducer.kind == "first":
            sealed = name in draft.run.sealed
            if name not in replaced and (sealed or value is None):
                continue
            if sealed != (value is not None):
                draft.emit(Sealed(name, not sealed))
        try:
            if draft.run.adopted:  # The value may have been checked against an older type.
                value = (field.shape if name in replaced else field.write).check(value)
            changes += (
                _set(name, current, value) if name in replaced else _reduce(field, current, value)
            )
        except (ArithmeticError, Misfit) as error:
            problem = error.problem if isinstance(error, Misfit) else "the sum is out of range"
            message = f"the write of node {node!r} to {name!r} cannot be reduced: {problem}"
            raise RunFailure(Failure("invalid_write", message, node)) from None
    if changes:
        draft.emit(Patched(node, tuple(changes)))


def preview(
    graph: Graph, run: Run, node: str, *results: NodeResult
) -> tuple[tuple[Change, ...], dict[str, Json]]:
    """The changes and the state that the writes of `results` would give, with no siblings."""
    draft = Draft(graph, run, 0)
    with contextlib.suppress(RunFailure):  # Only a barrier may fail the run for it.
        for result in results:
            write(draft, node, result.writes, result.replaced)
    patches = (event for event in draft.events if isinstance(event, Patched))
    return tuple(change for patch in patches for change in patch.changes), draft.run.state


def _set(name: str, current: Json, value: Json) -> list[Change]:
    # The order of a dict's keys is part of its value, though not of `same`.
    is_whole = type(value) in (list, dict)
    return [] if not is_whole and same(current, value) else [Change("set", name, value)]


def _reduce(field: Field, current: Json, value: Json) -> list[Change]:
    name, reducer = field.name, field.reducer
    if reducer is None:
        return _set(name, current, value)
    match reducer.kind:
        case "last" | "first":
            return _set(name, current, value)
        case "sum" if isinstance(field.shape, Entries):
            return _add_counts(name, field.shape, current, value)
        case "sum":
            one, other = field.shape.decode(current), field.shape.decode(value)
            total = _EXACT.add(one, other) if field.shape is DECIMAL else one + other
            return _set(name, current, field.shape.encode(total))
        case "merge":
            assert isinstance(field.shape, Entries)
            return _merge(name, field.shape, current, value)
        case "append":
            added = value[-reducer.keep :] if reducer.keep else value
            excess = max(len(current) + len(added) - reducer.keep, 0) if reducer.keep else 0
            return _unless_empty(Change("append", name, added), Change("trim", name, excess))
        case "union":
            assert isinstance(field.write, Additions)
            return _union(name, field.write, current, value)


def _merge(name: str, shape: Entries, current: Json, entries: Json) -> list[Change]:
    puts = [[key, value] for key, value in entries.items()]
    if shape.key not in (STR, INT):
        # Equal keys can be spelt differently, as 1.0 and 1.00. As in a dict, the first stays.
        spellings = {shape.comparable_key(key): key for key in current}
        puts = [[spellings.get(shape.comparable_key(key), key), value] for key, value in puts]
    return _unless_empty(Change("put", name, puts))


def _add_counts(name: str, shape: Entries, current: Json, counts: Json) -> list[Change]:
    """As `Counter.update` does, this keeps a count that falls to zero or below."""
    return [
        Change("put", name, [[key, INT.encode(current.get(key, 0) + n)] for key, n in put.value])
        for put in _merge(name, shape, current, counts)
    ]


def _union(name: str, shape: Additions, current: list[Json], items: list[Json]) -> list[Change]:
    fresh: dict[Hashable, Json] = {}
    for item in items:
        if (key := shape.key(item)) not in fresh or shape.by is not None:
            fresh[key] = item
    puts = []
    for position, old in enumerate(current):
        if not fresh:
            break
        new = fresh.pop(shape.key(old), old)
        if shape.by is not None and not same(new, old):
            puts.append([position, new])
    return _unless_empty(Change("put", name, puts), Change("append", name, list(fresh.values())))


def _unless_empty(*changes: Change) -> list[Change]:
    return [change for change in changes if change.value]
