"""Guards as data: checked against the state's types once, and unable to fail afterwards.

The stored form is `[operator, *operands]`. An operand is `{"field": path}` or `{"value": json}`;
a number that is not of its field's type also has a `"type"`.
"""

import operator
from collections.abc import Callable
from datetime import datetime, timezone
from decimal import Decimal
from typing import Any, TypeAlias

from stepwell.errors import DecodeError, InvalidArgument
from stepwell.graph.refs import Guard, Ref, target
from stepwell.values import to_stored
from stepwell.values.containers import ANY, DICTS, Entries, Items, Members
from stepwell.values.custom import Opaque
from stepwell.values.descriptors import NAMED
from stepwell.values.equipped import ITEMS, Equipped
from stepwell.values.records import Instance, Record
from stepwell.values.scalars import BOOL, FLOAT, INT, SCALARS, STR, Choice
from stepwell.values.shape import Json, Misfit, Shape, Step
from stepwell.values.text import canonical, dumps, same
from stepwell.values.unions import OneOf, alike, without_none

Predicate: TypeAlias = Callable[[Json, Json], bool]
"""Takes the state after an update, and the state before it."""

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_EQUALITIES = {"==": operator.eq, "!=": operator.ne}
_JSON_SCALARS = (BOOL, INT, FLOAT, STR)


def describe_guard(guard: object, state: Instance) -> Json:
    """Check `guard` and give its stored form. Raises a `StepwellError` that names the fault."""
    if isinstance(guard, str | Ref):
        operand, shape = describe_field(guard, state)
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
    left, shape = describe_field(guard.operands[0], state)
    if guard.operator in ("exists", "changed"):
        return [guard.operator, left]
    other = guard.operands[1]
    if isinstance(other, Ref):
        right, other_shape = describe_field(other, state)
    else:
        right, other_shape = _constant(other, shape, f"the value compared with {guard.operands[0]}")
    one, two = without_none(shape), without_none(other_shape)
    ordered = one.order is not None and one.order == two.order
    # What an `Any` holds is known only when a run reads it.
    untyped = (one is ANY and two in _JSON_SCALARS) or (two is ANY and one in _JSON_SCALARS)
    place = f"{guard.operands[0]!r} ({shape.name})"
    if guard.operator in _ORDERINGS:
        ranked = _is_ranked(one) and alike(one, two)
        if other is None or not (ordered or untyped or ranked):
            raise InvalidArgument(f"{place} has no order against {other!r}")
    elif not (ordered or untyped or alike(one, two)):
        raise InvalidArgument(f"{place} cannot be compared with {other!r}")
    return [guard.operator, left, right]


def _is_ranked(shape: Shape) -> bool:
    """An `IntEnum`, or a `Literal` of numbers."""
    return isinstance(shape, Choice) and all(isinstance(v, int | float) for v in shape.values)


def describe_field(field: object, state: Instance) -> tuple[Json, Shape]:
    """The stored form of a path into the state, and the shape at its end."""
    if not isinstance(field, str | Ref):
        raise InvalidArgument(f"expected a field, as F.name or 'name', not {field!r}")
    root, steps = target(field) if isinstance(field, Ref) else (state.cls, field.split("."))
    if not issubclass(state.cls, root) or not steps:
        raise InvalidArgument(f"{field!r} is not a field of {state.name}")
    path: list[Step] = []
    shape: Shape = state
    for step in steps:
        whole = without_none(shape)
        if isinstance(whole, Entries):
            step = next(iter(to_stored(Entries(whole.key, BOOL), {step: True}, repr(field))))
        if type(step) not in (str, int) or (part := whole.part(step)) is None:
            agreed = " of one type in its members" * isinstance(whole, OneOf)
            raise InvalidArgument(f"{field!r}: {whole.name} has no field {step!r}{agreed}")
        path.append(step)
        shape = part
        if isinstance(equipped := without_none(shape), Equipped):
            path.append(ITEMS)
            shape = equipped.contents
    return {"field": path}, shape


def _constant(value: object, shape: Shape, place: str) -> tuple[Json, Shape]:
    if value is None:
        return {"value": None}, shape
    own = SCALARS.get(type(value))
    if own and own.order == shape.order == "number":
        return {"value": to_stored(own, value, place), "type": own.name}, own
    if shape is ANY and own in _JSON_SCALARS:
        return {"value": to_stored(ANY, value, place)}, own
    whole = without_none(shape)
    similar = (set, frozenset) if isinstance(whole, Members) else (list, tuple)
    if isinstance(whole, Items) and type(value) in similar:
        value = whole.cls(value)
    if isinstance(whole, Entries) and isinstance(value, dict) and type(value) in DICTS:
        value = whole.holding(value)
    return {"value": to_stored(shape, value, place)}, shape


def read_guard(stored: Json, state: Record) -> Predicate:
    """The predicate of a stored guard. Only a damaged state can make it raise."""
    predicate = _read(stored, state)

    def holds(new: Json, old: Json) -> bool:
        try:
            return predicate(new, old)
        except Misfit as misfit:
            problem = f"cannot read the state: {misfit.problem}"
            raise DecodeError(f"the guard {show_guard(stored)} {problem}") from None

    return holds


def _read(stored: Json, state: Record) -> Predicate:
    name, *operands = stored
    if name in ("and", "or", "not"):
        parts = [_read(part, state) for part in operands]
        combine = all if name == "and" else any
        return lambda new, old: combine(part(new, old) for part in parts) != (name == "not")
    look_up, shape = follow(state, operands[0]["field"])
    if name == "exists":
        return lambda new, old: look_up(new) is not None
    if name == "true" and isinstance(shape, Items | Entries):
        return lambda new, old: bool(look_up(new))
    left = _reader(operands[0], state, shape)
    if name == "changed" and isinstance(shape, Members):
        return lambda new, old: bool(left(new) != left(old))  # `union` leaves a set unsorted.
    if name == "changed":
        return lambda new, old: not same(look_up(new), look_up(old))
    if name == "true":
        return lambda new, old: bool(left(new))
    right, compare = _reader(operands[1], state, shape), (_ORDERINGS | _EQUALITIES)[name]

    def holds(new: Json, old: Json) -> bool:
        try:
            return bool(compare(_absolute(left(new)), _absolute(right(new))))
        except (TypeError, ArithmeticError):
            # None, a naive time against an aware one, a NaN: neither equal nor in order.
            return bool(name == "!=")

    return holds


def _absolute(value: Any) -> Any:
    """The value in a form whose comparisons depend on nothing else."""
    if type(value) is float:
        return Decimal.from_float(value)  # The thread's decimal context may forbid a mix.
    if type(value) is datetime and (offset := value.utcoffset()) is not None:
        return value.replace(tzinfo=timezone(offset))  # Within a zone, Python compares wall clocks.
    return value


def follow(shape: Shape, path: list[Step]) -> tuple[Callable[[Json], Json], Shape]:
    """A function that finds what `path` leads to in a stored state, and its shape."""
    steps = []
    for step in path:
        steps.append((shape.pick, step))
        shape = shape.part(step) or ANY

    def look_up(stored: Json) -> Json:
        for pick, step in steps:
            stored = None if stored is None else pick(stored, step)
        return stored

    return look_up, without_none(shape)


def _reader(operand: Json, state: Record, beside: Shape) -> Callable[[Json], Any]:
    def comparable(shape: Shape, stored: Json) -> Any:
        return None if stored is None else shape.comparable(stored)

    if "field" in operand:
        look_up, shape = follow(state, operand["field"])
        return lambda new: comparable(shape, look_up(new))
    constant = comparable(NAMED.get(operand.get("type"), beside), operand["value"])
    return lambda new: constant


def show_guard(stored: Json) -> str:
    """A stored guard as a person would write it."""
    if isinstance(stored, dict):
        return ".".join(map(str, stored["field"])) if "field" in stored else dumps(stored["value"])
    name, *operands = stored
    parts = [show_guard(part) for part in operands]
    if name in ("and", "or"):
        return f"({f' {name} '.join(parts)})"
    if name == "true":
        return parts[0]
    return f"{name}({parts[0]})" if len(parts) == 1 else f" {name} ".join(parts)
