"""Types that users teach Stepwell to store."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import attrs

from stepwell.errors import InvalidArgument
from stepwell.values.scalars import SCALARS
from stepwell.values.shape import Convert, Json, Misfit, Records, Shape, calling

T = TypeVar("T")


@attrs.frozen
class Registration:
    cls: type
    stored_as: Any
    encode: Convert
    decode: Convert
    immutable: bool = False


REGISTRATIONS: dict[type, Registration] = {}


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
    if not isinstance(cls, type) or cls in (*SCALARS, list, tuple, set, frozenset, dict):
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
        # Some classes have no equality, and an array's is not a bool.
        has_equality = type(value).__eq__ is not object.__eq__
        unequal = has_equality and calling(lambda back: back == value, back) is False
        if type(back) is not type(value) or unequal:
            raise Misfit(f"this {type(value).__name__} does not come back from its stored form")
        return stored

    def decode(self, stored: Json) -> Any:
        return calling(self._registration.decode, self.stored.decode(self._present(stored)))
