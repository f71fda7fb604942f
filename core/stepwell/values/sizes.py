"""Refuses a value that is far too large, before anything copies it or writes it out.

A value that holds one list or string many times is small in memory and may be endless as JSON. So
this adds up a lower bound of the stored size, visits each shared part once, and stops at the limit.
What passes is at most a small multiple of the limit, and `measure` then finds its exact size.
"""

import dataclasses
import enum
import functools
from collections import deque
from collections.abc import Collection
from decimal import Decimal
from pathlib import PurePath
from typing import Any

import attrs

from stepwell.values.containers import DICTS
from stepwell.values.custom import REGISTRATIONS
from stepwell.values.text import over_limit, too_deep

_TINY = frozenset([type(None), bool, float])
_SEQUENCES = frozenset([list, tuple, set, frozenset])
_OWN_FORMS = {"serialization", "serialization_exclude", "serialization_exclude_if"}
"""The keys of a Pydantic schema by which a model may store less than it holds."""


def screen_size(what: str, value: object, max_bytes: int) -> None:
    """Raise `TooLarge` if `value`, a Python value or JSON, cannot be stored in `max_bytes`."""
    kind = type(value)
    if kind is int or kind in _TINY:
        return
    try:
        size = len(value) if kind is str else _least(value, max_bytes, {})  # type: ignore[arg-type]
    except RecursionError:
        raise too_deep(what) from None
    if size > max_bytes:
        raise over_limit(what, size, max_bytes, exact=False)


def _least(value: Any, room: int, seen: dict[int, int]) -> int:
    """A lower bound of the size. It may stop counting once it is past `room`."""
    kind: Any = type(value)
    if (size := seen.get(id(value))) is not None:
        return size
    parts: Collection[Any]
    if kind in _SEQUENCES or (kind is deque and kind not in REGISTRATIONS):
        parts, size = value, 1
    elif kind is dict or (kind in DICTS and kind not in REGISTRATIONS):
        parts, size = value.values(), 1
        for key in value:
            size += len(key) + 3 if type(key) is str else _least(key, room - size, seen) + 3
            if size > room:
                break
    elif kind is bytes or kind is str:
        return len(value)
    elif kind is int:
        return int(value.bit_length()) // 4
    elif kind is Decimal:
        return len(str(value))
    elif REGISTRATIONS and not REGISTRATIONS.keys().isdisjoint(kind.__mro__):
        parts, size = (), _least_registered(value, room)
    elif isinstance(value, PurePath):
        return len(str(value))
    elif names := _field_names(kind):
        parts = [getattr(value, name, None) for name in names]
        size = 0 if names == ("root",) else sum(map(len, names))  # A root model stores no name.
    else:
        return 0
    size += len(parts)
    for part in parts:
        if size > room:
            break
        kind = type(part)
        if kind is str:
            size += len(part) + 2
        elif kind is int:
            size += (part.bit_length() + 3) // 4
        else:
            size += 3 if kind in _TINY else _least(part, room - size, seen)
    seen[id(value)] = size
    return size


def _least_registered(value: Any, room: int) -> int:
    cls: Any = type(value)
    base = next(base for base in cls.__mro__ if base in REGISTRATIONS)
    if base is not cls and (_field_names(cls) or isinstance(value, enum.Enum)):
        return 0  # It may be stored as its own class, and not as the registered one.
    try:
        stored = REGISTRATIONS[base].encode(value)
    except Exception:  # Encoding will say so, with the path.
        return 0
    # The parts of `stored` die with it, and their ids may be used again.
    return _least(stored, room, {})


@functools.lru_cache(maxsize=1024)
def _field_names(cls: Any) -> tuple[str, ...]:
    """The attributes that an instance is sure to store."""
    if issubclass(cls, enum.Enum):
        return ()
    if attrs.has(cls):
        return tuple(field.name for field in attrs.fields(cls))
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if issubclass(cls, tuple):
        return tuple(getattr(cls, "_fields", ()))
    schema = getattr(cls, "__pydantic_core_schema__", None)
    if type(schema) is dict and not _has_own_form(schema):
        return tuple(getattr(cls, "model_fields", ()))
    return ()


def _has_own_form(schema: object) -> bool:
    if type(schema) is dict:
        keys = schema.keys()
        return any(schema[key] for key in keys & _OWN_FORMS) or any(
            _has_own_form(schema[key]) for key in keys - {"default"}
        )
    return isinstance(schema, list | tuple) and any(map(_has_own_form, schema))
