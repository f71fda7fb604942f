"""Guards as data: checked against the state's types once, and unable to fail afterwards.

The stored form is `[operator, *operands]`. An operand is `{"field": path}` or `{"value": json}`;
a number that is not of its field's type also has a `"type"`.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from stepwell.errors import InvalidArgument
from stepwell.graph.refs import Guard, Ref, target
from stepwell.values import to_stored
from stepwell.values.containers import ANY, Entries, Items
from stepwell.values.custom import Opaque
from stepwell.values.descriptors import NAMED
from stepwell.values.records import Instance, Record
from stepwell.values.scalars import BOOL, SCALARS, Choice
from stepwell.values.shape import Json, Records, Shape
from stepwell.values.text import canonical, dumps, same
from stepwell.values.unions import OneOf, without_none

Predicate: TypeAlias = Callable[[Json, Json], bool]
"""Takes the state after an update, and the state before it."""

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_EQUALITIES = {"==": operator.eq, "!=": operator.ne}


def describe_guard(guard: object, state: Instance) -> Json:
    """Check `guard` and give its stored form. Raises a `StepwellError` that names the fault."""
    if isinstance(guard, str | Ref):
        operand, shape = _field(guard, state)
        if isinstance(without_none(shape), Choice | Opaque | OneOf):
            raise InvalidArgument(f"{guard!r} is a {shape.name}: compare it with a value")
        return ["true", operand]
    if not isinstance(guard, Guard):
        raise InvalidArgument(
            f"when= takes a guard built from refs(), not {guard!r}: write `F.x == None` for "
            "`F.x is None`, and return Route(label) from a node to decide in Python"
        )
    if guard.operator in ("and", "or", "not"):
        parts = [describe_guard(part, state) for part in guard.operands]
        return [guard.operator, *sorted(parts, key=canonical)]
    left, shape = _field(guard.operands[0], state)
    if guard.operator in ("exists", "changed"):
        return [guard.operator, left]
    other = guard.operands[1]
    if isinstance(other, Ref):
        right, other_shape = _field(other, state)
    else:
        right, other_shape = _constant(other, shape, f"the value compared with {guard.operands[0]}")
    ordered = shape.order is not None and shape.order == other_shape.order
    if guard.operator in _ORDERINGS and (not ordered or other is None):
        raise InvalidArgument(
            f"{guard.operands[0]!r} ({shape.name}) has no order against {other!r}"
        )
    if not ordered and not _alike(shape, other_shape):
        raise InvalidArgument(f"{guard.operands[0]!r} ({shape.name}) can never equal {other!r}")
    return [guard.operator, left, right]


def _alike(one: Shape, other: Shape) -> bool:
    records = Records()
    return same(without_none(one).describe(records), without_none(other).describe(records))


def _field(field: object, state: Instance) -> tuple[Json, Shape]:
    if not isinstance(field, str | Ref):
        raise InvalidArgument(f"expected a field, as F.name or 'name', not {field!r}")
    root, steps = target(field) if isinstance(field, Ref) else (state.cls, field.split("."))
    if not issubclass(state.cls, root) or not steps:
        raise InvalidArgument(f"{field!r} is not a field of {state.name}")
    path: list[str] = []
    shape: Shape = state
    for step in steps:
        whole = without_none(shape)
        if isinstance(whole, Entries):
            step = next(iter(to_stored(Entries(whole.key, BOOL), {step: True}, repr(field))))
        if type(step) is not str or (part := _part(whole, step)) is None:
            raise InvalidArgument(f"{field!r}: {whole.name} has no field {step!r}")
        path.append(step)
        shape = part
    return {"field": path}, shape


def _part(whole: Shape, step: str) -> Shape | None:
    if isinstance(whole, Record):
        return whole.fields.get(step)
    if isinstance(whole, Entries):
        return whole.value
    return ANY if whole is ANY else None


def _constant(value: object, shape: Shape, place: str) -> tuple[Json, Shape]:
    if value is None:
        return {"value": None}, shape
    own = SCALARS.get(type(value))
    if own and own.order == shape.order == "number":
        return {"value": to_stored(own, value, place), "type": own.name}, own
    whole = without_none(shape)
    if isinstance(whole, Items) and type(value) in (list, tuple):
        value = whole.cls(value)
    return {"value": to_stored(shape, value, place)}, shape


def read_guard(stored: Json, state: Record) -> Predicate:
    """The predicate of a stored guard."""
    name, *operands = stored
    if name in ("and", "or", "not"):
        parts = [read_guard(part, state) for part in operands]
        combine = all if name == "and" else any
        return lambda new, old: combine(part(new, old) for part in parts) != (name == "not")
    path = operands[0]["field"]
    if name == "exists":
        return lambda new, old: _look_up(new, path) is not None
    if name == "changed":
        return lambda new, old: not same(_look_up(new, path), _look_up(old, path))
    shape = _shape_at(state, path)
    if name == "true" and isinstance(without_none(shape), Items | Entries):
        return lambda new, old: bool(_look_up(new, path))
    left = _reader(operands[0], state, shape)
    if name == "true":
        return lambda new, old: bool(left(new))
    right, compare = _reader(operands[1], state, shape), (_ORDERINGS | _EQUALITIES)[name]

    def holds(new: Json, old: Json) -> bool:
        try:
            return bool(compare(left(new), right(new)))
        except (TypeError, ArithmeticError):
            # None, a naive time against an aware one, a decimal NaN: neither equal nor in order.
            return bool(name == "!=")

    return holds


def _shape_at(shape: Shape, path: list[str]) -> Shape:
    for step in path:
        shape = _part(without_none(shape), step) or ANY
    return shape


def _look_up(stored: Json, path: list[str]) -> Json:
    for step in path:
        stored = stored.get(step) if type(stored) is dict else None
    return stored


def _reader(operand: Json, state: Record, beside: Shape) -> Callable[[Json], Any]:
    def comparable(shape: Shape, stored: Json) -> Any:
        return None if stored is None else shape.comparable(stored)

    if "field" in operand:
        path, shape = operand["field"], _shape_at(state, operand["field"])
        return lambda new: comparable(shape, _look_up(new, path))
    constant = comparable(NAMED.get(operand.get("type"), beside), operand["value"])
    return lambda new: constant


def show_guard(stored: Json) -> str:
    """A stored guard as a person would write it."""
    if isinstance(stored, dict):
        return ".".join(stored["field"]) if "field" in stored else dumps(stored["value"])
    name, *operands = stored
    parts = [show_guard(part) for part in operands]
    if name in ("and", "or"):
        return f"({f' {name} '.join(parts)})"
    if name == "true":
        return parts[0]
    return f"{name}({parts[0]})" if len(parts) == 1 else f" {name} ".join(parts)
