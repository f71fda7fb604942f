"""Changes to a stored state. Applying one needs no flow, and leaves the old state as it was."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

import attrs

from stepwell.values.shape import Json
from stepwell.values.text import dumps

Operation: TypeAlias = Literal["set", "append", "put", "trim", "cut", "drop", "splice", "copy"]


@attrs.frozen
class Change:
    """One change to a field.

    `set` it, `append` items, `put` (key, item) pairs, `trim` so many items off the front, `cut`
    it down to its first so many, or `drop` the field. `splice` is [place, count, items]: so many
    give way to those items. `copy` sets it to what a path leads to in the state.
    """

    op: Operation
    field: str
    value: Json = None


def changed_by(value: Any, op: str, operand: Any) -> Any:
    if op == "set":
        return operand
    if op == "append":
        return value + operand
    if op == "trim":
        return value[operand:]
    if op == "splice":
        place, count, items = operand
        return value[:place] + items + value[place + count :]
    if op == "cut":
        return type(value)(
            itertools.islice(value.items() if type(value) is dict else value, operand)
        )
    value = value.copy()
    for key, item in operand:
        value[key] = item
    return value


def patched(state: dict[str, Json], changes: Iterable[Change]) -> dict[str, Json]:
    state = state.copy()
    for change in changes:
        if change.op == "set":
            state[change.field] = change.value
        elif change.op == "drop":
            del state[change.field]
        elif change.op == "copy":
            state[change.field] = functools.reduce(operator.getitem, change.value, state)
        else:
            state[change.field] = changed_by(state.get(change.field), change.op, change.value)
    return state


def difference(source: dict[str, Json], goal: dict[str, Json]) -> tuple[Change, ...]:
    """The changes that make `goal` of `source`. They are short where `source` only grew from it."""
    changes = [Change("drop", name) for name in source if name not in goal]
    for name, value in goal.items():
        if name in source and _identical(source[name], value):
            continue
        if _starts_with(source.get(name), value):
            changes.append(Change("cut", name, len(value)))
        else:
            changes.append(Change("set", name, value))
    return tuple(changes)


def _identical(one: Json, other: Json) -> bool:
    return one is other or (one == other and dumps(one) == dumps(other))


def _starts_with(whole: Json, start: Json) -> bool:
    if type(whole) is not type(start) or type(whole) not in (list, dict) or len(whole) < len(start):
        return False
    pairs = [(whole, start)] + ([(whole.values(), start.values())] if type(whole) is dict else [])
    return all(all(map(operator.is_, *pair)) or all(map(_identical, *pair)) for pair in pairs)
