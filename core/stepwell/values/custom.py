"""Types that users teach Stepwell to store."""

from collections.abc import Callable, Hashable, Iterable
from pathlib import PurePath
from typing import Any, TypeVar

import attrs

from stepwell.errors import InvalidArgument
from stepwell.values.scalars import SCALARS
from stepwell.values.shape import Convert, Json, Misfit, Records, Shape, calling, told_apart

T = TypeVar("T")


@attrs.frozen
class Registration:
    cls: type
    stored_as: Any
    encode: Convert
    decode: Convert
    immutable: bool = False


REGISTRATIONS: dict[type, Registration] = {}

# Paths once had to be registered, and flows that did so keep their stored form.
_BUILT_IN = {list, tuple, set, frozenset, dict} | {
    cls for cls in SCALARS if not issubclass(cls, PurePath)
}


def register_type(
    cls: type[T],
    *,
    stored_as: Any,
    encode: Callable[[T], Any],
    decode: Callable[[Any], T],
    immutable: bool = False,
) -> None:
    """Make `cls` storable, as a value of the storable type `stored_as`.

    Call it before a flow that uses `cls` compiles. With `immutable`, nodes share one decoded
    value; otherwise each attempt gets its own.
    """
    if not isinstance(cls, type) or cls in _BUILT_IN:
        raise InvalidArgument(f"register_type takes a class that is not built in, not {cls!r}")
    if not callable(encode) or not callable(decode):
        raise InvalidArgument("register_type takes functions for encode= and decode=")
    REGISTRATIONS[cls] = Registration(cls, stored_as, encode, decode, immutable)


class Opaque(Shape):
    """A registered type in a process that lacks it: guards can only compare its stored form."""

    def __init__(self, name: str, stored: Shape) -> None:
        self.name, self.stored = name, stored
        self.kinds = stored.kinds - {type(None)}

    def _present(self, stored: Json) -> Json:
        # In an optional field, null must mean None.
        if stored is None:
            raise Misfit(f"{self.name} cannot be stored as None")
        return stored

    def check(self, stored: Json) -> Json:
        return self.stored.check(self._present(stored))

    def comparable(self, stored: Json) -> Hashable:
        return self.stored.comparable(stored)

    def describe(self, records: Records) -> Json:
        return {"custom": self.stored.describe(records)}

    def schema(self, records: Records) -> Json:
        return self.stored.schema(records)


class Custom(Opaque):
    runs_code = True

    def __init__(self, registration: Registration, stored: Shape) -> None:
        super().__init__(registration.cls.__name__, stored)
        self._registration, self.cls = registration, registration.cls
        self.frozen = registration.immutable

    def encode(self, value: Any) -> Json:
        if not isinstance(value, self._registration.cls):
            raise self.misfit(value)
        stored = self.stored.encode(calling(self._registration.encode, value))
        back = self.decode(stored)
        if type(back) is not type(value):
            ours, theirs = told_apart(type(value), type(back))
            raise Misfit(f"this {ours} does not come back from its stored form, but as {theirs}")
        if not calling(lambda back: _equal(value, back), back):
            raise Misfit(f"this {type(value).__name__} does not come back from its stored form")
        return stored

    def decode(self, stored: Json) -> Any:
        return calling(self._registration.decode, self.stored.decode(self._present(stored)))


def _equal(value: Any, back: Any) -> bool:
    """Whether two values of one class are equal, as far as the class can tell."""
    cls: Any = type(value)
    if cls.__eq__ is object.__eq__:
        return True
    verdict = back == value
    if type(verdict) is bool:
        return verdict
    # An array compares item by item, after stretching shapes and converting types to fit.
    if any(getattr(back, name, None) != getattr(value, name, None) for name in ("shape", "dtype")):
        return False
    if callable(equals := getattr(value, "equals", None)):  # A table also has labels.
        return bool(equals(back))
    # A NaN differs from itself, so it counts as kept where both have one.
    return _all_true(verdict) or _all_true(_or_both(verdict, back != back, value != value))


def _or_both(verdict: Any, one: Any, other: Any) -> Any:
    try:
        return verdict | (one & other)
    except TypeError:
        return verdict


def _all_true(verdict: Any) -> bool:
    if callable(getattr(verdict, "all", None)):
        return bool(verdict.all())
    return all(map(_all_true, verdict)) if isinstance(verdict, Iterable) else bool(verdict)
