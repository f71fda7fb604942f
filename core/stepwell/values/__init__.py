"""Strict values: each comes back from its stored JSON exactly, or is refused with its path."""

import contextvars
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

from stepwell.errors import DecodeError, InvalidValue, StepwellError
from stepwell.limits import MAX_BYTES_CEILING
from stepwell.values.annotations import Shapes
from stepwell.values.constraints import READING_BACK, Constrained
from stepwell.values.containers import DICTS
from stepwell.values.conversion import conversion
from stepwell.values.custom import REGISTRATIONS
from stepwell.values.equipped import ITEMS, setting_of
from stepwell.values.records import READING_NEWER
from stepwell.values.scalars import PATH, SCALARS
from stepwell.values.shape import Convert, Json, Misfit, Records, Shape, Unstorable
from stepwell.values.sizes import screen_size
from stepwell.values.text import dumps, same, too_deep


def to_stored(shape: Shape, value: Any, place: str) -> Json:
    """The stored form of a Python value. `place` starts the path in an error."""
    stored = _convert(shape.encode, value, place, InvalidValue)
    if shape.needs_round_trip:
        again = _convert(lambda s: shape.encode(shape.decode(s)), stored, place, InvalidValue)
        if not same(stored, again):
            raise InvalidValue(
                f"{place}: a converter or an initialiser changes the value each time it is rebuilt"
            )
    return stored


def from_stored(shape: Shape, stored: Json, place: str) -> Any:
    """The Python value of stored JSON."""
    return _convert(shape.decode, stored, place, DecodeError)


def read_back(shape: Shape, stored: Json, place: str, newer: bool = False) -> Any:
    """`from_stored` for a client, which shows a value that breaks a constraint as it is.

    If the value is of a `newer` version, fields that we lack are passed over.
    """
    context = contextvars.copy_context()
    context.run(READING_BACK.set, True)
    context.run(READING_NEWER.set, newer)
    return context.run(from_stored, shape, stored, place)


def from_outside(shape: Shape, given: Json, place: str) -> Json:
    """The stored form of JSON from a sender that lacks the Python types."""
    return _convert(shape.check, given, place, InvalidValue)


def converted(old: Shape, new: Shape, stored: Json, place: str) -> Json:
    """A stored value for a run whose version has another type for it."""
    return _convert(conversion(old, new).convert, stored, place, InvalidValue)


def read_given(shape: Shape, given: Json, place: str) -> Any:
    """The Python value of JSON from a caller, with the defaults that its classes compute."""
    return _convert(shape.decode, given, place, InvalidValue)


def by_own_type(value: Any, place: str) -> Json:
    """A Python value as JSON for `from_outside`, where no annotation is at hand."""
    screen_size(place, value, MAX_BYTES_CEILING)
    return _by_own_type(value, place)


def _by_own_type(value: Any, place: str) -> Json:
    cls = type(value)
    if cls is PATH.cls and cls not in REGISTRATIONS:
        cls = Path  # That is the name by which it may have been registered.
    try:
        if cls in REGISTRATIONS:
            return to_stored(Shapes().of(cls), value, place)
        if cls in (deque, defaultdict):
            items = _by_own_type(list(value) if cls is deque else dict(value), place)
            return {ITEMS: items, **_convert(setting_of, value, place, InvalidValue)}
        if cls in (list, tuple, set, frozenset):
            return [_by_own_type(item, place) for item in value]
        if cls in DICTS:
            keys = (_by_own_type(key, place) for key in value)
            texts = (key if type(key) is str else dumps(key) for key in keys)
            return {
                text: _by_own_type(v, place) for text, v in zip(texts, value.values(), strict=True)
            }
        return to_stored(SCALARS.get(cls) or Shapes().of(cls), value, place)
    except Unstorable as error:
        raise InvalidValue(f"{place}: {error}") from None
    except RecursionError:
        raise too_deep(place) from None


def check_constraint(shape: Constrained, value: Any, place: str) -> None:
    """Raise unless a value of the right type keeps the constraint."""
    _convert(shape.constraint, value, place, InvalidValue)


def json_schema(shape: Shape) -> Json:
    """The JSON Schema (2020-12) of what `from_outside` takes."""
    records = Records()
    schema = shape.schema(records)
    if "$ref" in schema:
        schema = dict(records.entries[0])
    definitions = {str(number): entry for number, entry in enumerate(records.entries)}
    return schema | {"$defs": definitions} if "#/$defs/" in str(schema) else schema


def _convert(convert: Convert, value: Any, place: str, error: type[StepwellError]) -> Any:
    try:
        return convert(value)
    except Misfit as misfit:
        raise error(f"{place}{misfit.path}: {misfit.problem}") from misfit.__cause__
    except RecursionError:
        deep = too_deep(place)
        raise (DecodeError(str(deep)) if error is DecodeError else deep) from None
