"""Values without parts."""

import base64
import enum
import math
import re
import reprlib
from collections.abc import Hashable, Iterable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Context, Decimal, InvalidOperation
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from stepwell.limits import MAX_INT_BITS
from stepwell.values.shape import (
    Convert,
    Json,
    Misfit,
    Records,
    Shape,
    Unstorable,
    told_apart,
    type_name,
)
from stepwell.values.text import dumps

_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_DURATION = re.compile(
    r"(-?)P(?=.)(?:(\d+)D)?(?:T(?=.)(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)(?:\.(\d{1,6}))?S)?)?"
)
_CLOCK = re.compile(r"([^][]+)(?:\[([^][=]+)\])?(\[fold=1\])?")
_NOT_FINITE = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}
# The thread's own context may spell exponents otherwise, or read nonsense as NaN.
_DECIMALS = Context(capitals=1, traps=[InvalidOperation])


class Scalar(Shape):
    """A type that JSON has too."""

    def __init__(self, cls: type, json_type: str, order: str | None = None) -> None:
        self.cls = cls
        self.name = "None" if cls is type(None) else cls.__name__
        self.kinds = frozenset([cls])
        self.order = order
        self._schema: Json = {"type": json_type}

    def encode(self, value: Any) -> Json:
        if type(value) is not self.cls:
            raise self.misfit(value)
        return value

    def decode(self, stored: Json) -> Any:
        if type(stored) is not self.cls:
            raise self.misfit(stored)
        return stored

    def comparable(self, stored: Json) -> Hashable:
        value: Hashable = self.decode(stored)
        # A decimal NaN may refuse to be hashed.
        return math.nan if type(value) is Decimal and value.is_nan() else value

    def describe(self, records: Records) -> Json:
        return self.name

    def schema(self, records: Records) -> Json:
        return dict(self._schema)


class _Str(Scalar):
    def encode(self, value: Any) -> Json:
        if type(value) is not str:
            raise self.misfit(value)
        if not value.isascii() and _SURROGATE_PAIR.search(value):
            raise Misfit("two surrogates side by side would come back as one character")
        return value


class _Int(Scalar):
    def encode(self, value: Any) -> Json:
        if type(value) is not int:
            raise self.misfit(value)
        if value.bit_length() > MAX_INT_BITS:
            raise Misfit(f"an int may have at most {MAX_INT_BITS:,} bits")
        return value


class _Float(Scalar):
    """An int may stand for a float, as it may for a type checker, and it stays an int."""

    def __init__(self) -> None:
        super().__init__(float, "number", "number")
        self.kinds = frozenset([float, int])

    def encode(self, value: Any) -> Json:
        if type(value) is float:
            return value if math.isfinite(value) else repr(value)
        if type(value) is int:
            return INT.encode(value)
        raise self.misfit(value)

    def decode(self, stored: Json) -> Any:
        if type(stored) in self.kinds:
            return stored
        if type(stored) is str and stored in _NOT_FINITE:
            return _NOT_FINITE[stored]
        raise self.misfit(stored)

    def check(self, stored: Json) -> Json:
        # Many senders cannot write 1.0.
        whole = type(stored) is int and abs(stored) <= 2**53
        return float(stored) if whole else super().check(stored)


_EXAMPLES = {
    "date": "2030-01-31",
    "date-time": "2030-01-31T09:00:00+00:00",
    "time": "09:00:00",
    "duration": "P1DT2H",
    "decimal": "12.50",
}
"""By format, for those who type a value."""


class _Spelled(Scalar):
    """A type that is stored as a string."""

    def __init__(
        self, cls: type, spell: Convert, parse: Convert, order: str | None, **schema: str
    ) -> None:
        super().__init__(cls, "string", order)
        self.kinds = frozenset([str])
        self._spell, self._parse = spell, parse
        self._schema |= schema
        self._example = _EXAMPLES.get(schema.get("format", ""))
        if self._example:
            self._schema["examples"] = [self._example]

    def encode(self, value: Any) -> Json:
        return self._spell(super().encode(value))

    def decode(self, stored: Json) -> Any:
        if type(stored) is not str:
            raise Misfit(f"expected {self.name} as a string, got {type_name(stored)}")
        try:
            return self._parse(stored)
        except (ValueError, ArithmeticError, KeyError, OSError, TypeError):
            hint = f", such as {self._example}" if self._example else ""
            raise Misfit(f"{reprlib.repr(stored)} is not a valid {self.name}{hint}") from None


class PathText(_Spelled):
    """A path. It is described as a registered type that is stored as a string.

    So the stored text is what is checked and compared, with the flow's code or without it.
    """

    def __init__(self, cls: type[PurePath], name: str) -> None:
        super().__init__(cls, _spell_path, cls, None)
        self.name = name

    def check(self, stored: Json) -> Json:
        return STR.check(stored)

    def comparable(self, stored: Json) -> Hashable:
        return STR.comparable(stored)

    def describe(self, records: Records) -> Json:
        return {"custom": STR.describe(records)}


def _spell_path(value: PurePath) -> Json:
    text = str(value)
    if type(value)(text).parts != value.parts:
        raise Misfit(f"{reprlib.repr(text)} would come back as another path")
    return STR.encode(text)


def _spell_clock(value: datetime | time) -> str:
    """ISO 8601, then suffixes as in RFC 9557: the zone, and a fold that no offset tells."""
    zone, text = value.tzinfo, value.isoformat()
    if isinstance(zone, ZoneInfo) and zone.key is not None:
        text += f"[{zone.key}]"
    elif zone is not None and zone.utcoffset(None) is None:
        raise Misfit(f"a {type_name(zone)} would lose its rules: use zoneinfo.ZoneInfo")
    if value.fold and value.utcoffset() == value.replace(fold=0).utcoffset():
        text += "[fold=1]"
    return text


def _parse_clock(cls: type[datetime] | type[time], text: str) -> datetime | time:
    if not (match := _CLOCK.fullmatch(text)):
        raise ValueError
    text, key, folded = match.groups()
    value = cls.fromisoformat(text)
    if key is None:
        return value.replace(fold=1) if folded else value
    zone = ZoneInfo(key)
    for fold in (1, 0) if folded else (0, 1):
        zoned = value.replace(tzinfo=zone, fold=fold)
        if value.tzinfo is None or zoned.utcoffset() == value.utcoffset():
            return zoned
    if isinstance(value, time):
        raise ValueError
    # The zone's rules have changed since: keep the instant.
    return value.astimezone(UTC).astimezone(zone)


def _spell_duration(value: timedelta) -> str:
    size = abs(value)
    fraction = f".{size.microseconds:06}".rstrip("0") if size.microseconds else ""
    return f"{'-' * (value.days < 0)}P{size.days}DT{size.seconds}{fraction}S"


def _parse_duration(text: str) -> timedelta:
    if not (match := _DURATION.fullmatch(text)):
        raise ValueError
    sign, *units, fraction = match.groups("0")
    days, hours, minutes, whole = map(int, units)
    size = timedelta(days, whole, int(fraction.ljust(6, "0")), hours=hours, minutes=minutes)
    return -size if sign else size


NONE = Scalar(type(None), "null")
BOOL = Scalar(bool, "boolean")
INT = _Int(int, "integer", "number")
FLOAT = _Float()
STR = _Str(str, "string", "str")
DECIMAL = _Spelled(
    Decimal,
    _DECIMALS.to_sci_string,
    lambda text: Decimal(text, _DECIMALS),
    "number",
    format="decimal",
)
TIMEDELTA = _Spelled(timedelta, _spell_duration, _parse_duration, "timedelta", format="duration")
PATH = PathText(type(Path()), "Path")
"""Of the class that `Path()` makes here. Its name, a union's tag, is the same on every system."""
SCALARS: dict[type, Scalar] = {
    shape.cls: shape
    for shape in [
        *(NONE, BOOL, INT, FLOAT, STR, DECIMAL, TIMEDELTA, PATH),
        PathText(PurePosixPath, "PurePosixPath"),
        PathText(PureWindowsPath, "PureWindowsPath"),
        _Spelled(
            bytes,
            lambda value: base64.b64encode(value).decode(),
            lambda text: base64.b64decode(text, validate=True),
            None,
            contentEncoding="base64",
        ),
        _Spelled(UUID, str, UUID, None, format="uuid"),
        _Spelled(date, date.isoformat, date.fromisoformat, "date", format="date"),
        _Spelled(time, _spell_clock, lambda text: _parse_clock(time, text), "time", format="time"),
        _Spelled(
            datetime,
            _spell_clock,
            lambda text: _parse_clock(datetime, text),
            "datetime",
            format="date-time",
        ),
    ]
}


def _is_plain(value: object) -> bool:
    return type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value))


def _stored_choice(value: object) -> Json:
    if isinstance(value, enum.Enum):
        by_value = all(_is_plain(member.value) for member in type(value))
        return value.value if by_value else value.name
    if value is None or _is_plain(value):
        return value
    raise Unstorable(f"the literal {value!r} has no JSON form")


class Choice(Shape):
    """A `Literal` or an enum. Members are stored by value, or by name if a value is not JSON."""

    def __init__(self, name: str, values: Iterable[object]) -> None:
        self.name = name
        # Keyed by type too, since 1, 1.0 and True are equal.
        stored = {(type(value), value): _stored_choice(value) for value in values}
        self._stored = dict(sorted(stored.items(), key=lambda entry: dumps(entry[1])))
        self.values = [value for _, value in self._stored]
        self._values = {(type(s), s): value for (_, value), s in self._stored.items()}
        if len(self._values) < len(self._stored):
            raise Unstorable(f"two values of {name} would be stored alike")
        self.kinds = frozenset(kind for kind, _ in self._values)

    def encode(self, value: Any) -> Json:
        return self._look_up(self._stored, value)

    def decode(self, stored: Json) -> Any:
        return self._look_up(self._values, stored)

    def _look_up(self, table: dict[Any, Any], key: object) -> Any:
        try:
            return table[type(key), key]
        except (KeyError, TypeError):
            for cls, _ in table:
                if cls is not type(key) and cls.__name__ == type(key).__name__:
                    raise Misfit(
                        "expected {}, got {}".format(*told_apart(cls, type(key)))
                    ) from None
            choices = ", ".join(repr(choice) for _, choice in table)
            raise Misfit(f"expected one of {choices}, got {reprlib.repr(key)}") from None

    def comparable(self, stored: Json) -> Any:
        return stored

    def describe(self, records: Records) -> Json:
        return {"choice": list(self._stored.values())}

    def schema(self, records: Records) -> Json:
        return {"enum": list(self._stored.values())}
