"""Constraints in `Annotated`, from Pydantic, annotated-types or msgspec.

They are checks on Python values, like a class's validators. So they are no part of a descriptor,
and adding one changes no fingerprint. None of those libraries is imported here.
"""

import inspect
import math
import operator
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from decimal import Decimal
from functools import partial
from typing import Any, TypeAlias

from stepwell.values.hints import read_signature
from stepwell.values.shape import Json, Misfit, Shape, Unstorable, calling

Constraint: TypeAlias = Callable[[Any], object]
"""Raises a `Misfit` for a value that breaks it."""

READING_BACK = ContextVar("reading_back", default=False)
"""Set while a client decodes. What was stored before a constraint applied must still open."""

_LIBRARIES = {"annotated_types", "pydantic", "msgspec"}


class Constrained(Shape):
    """Converts as `inner` does, under a constraint. It is never a part of another shape."""

    def __init__(self, inner: Shape, constraint: Constraint) -> None:
        self.inner, self.constraint = inner, constraint
        self.name, self.kinds = inner.name, inner.kinds

    def encode(self, value: Any) -> Json:
        stored = self.inner.encode(value)
        self.constraint(value)
        return stored

    def decode(self, stored: Json) -> Any:
        value = self.inner.decode(stored)
        if not READING_BACK.get():
            self.constraint(value)
        return value

    def check(self, stored: Json) -> Json:
        return self.inner.check(stored)

    def parts(self) -> Iterable[Shape]:
        return [self.inner]


def _is_multiple(value: Any, step: Any) -> bool:
    if type(value) is Decimal:
        return not value % Decimal(str(step))
    if float in (type(value), type(step)):
        return math.isclose(math.remainder(value, step), 0, abs_tol=1e-9 * abs(step))
    return not value % step


def _digits(value: Decimal) -> tuple[int, int]:
    """How many are before the point and after it, without trailing zeros."""
    _, digits, exponent = value.as_tuple()
    if not (significant := "".join(map(str, digits)).rstrip("0")):
        return 0, 0
    whole = len(digits) + int(exponent)
    return max(whole, 0), max(len(significant) - whole, 0)


def _has_zone(value: Any, zone: object) -> bool:
    if zone is ... or zone is True or zone is False:
        return (value.tzinfo is not None) == bool(zone)
    return str(value.tzinfo) == str(zone)


_TESTS: dict[str, Callable[[Any, Any], object]] = {
    "gt": operator.gt,
    "ge": operator.ge,
    "lt": operator.lt,
    "le": operator.le,
    "multiple_of": _is_multiple,
    "min_length": lambda value, length: len(value) >= length,
    "max_length": lambda value, length: len(value) <= length,
    "pattern": lambda value, pattern: re.search(pattern, value),
    "allow_inf_nan": lambda value, allowed: allowed or Decimal(value).is_finite(),
    "max_digits": lambda value, most: sum(_digits(value)) <= most,
    "decimal_places": lambda value, most: _digits(value)[1] <= most,
    "uuid_version": lambda value, version: value.version == version,
    "tz": _has_zone,
}
"""By the attribute that holds the bound. The libraries agree on these names."""


def _requiring(what: str, test: Callable[[Any], object]) -> Constraint:
    def constraint(value: Any) -> None:
        if value is not None and not calling(test, value):
            raise Misfit(f"{reprlib.repr(value)} breaks the constraint {what}")

    return constraint


def _bounded(name: str, bound: Any) -> Constraint:
    if name == "pattern":
        try:
            re.compile(bound)
        except re.error as error:
            raise Unstorable(f"Python's re cannot check the pattern {bound!r}: {error}") from None
    return _requiring(f"{name}={bound!r}", lambda value: _TESTS[name](value, bound))


def constraints_in(extra: Any) -> Iterator[Constraint]:
    """Those that one item of an `Annotated`'s metadata states."""
    classes = type(extra).__mro__
    if not any(cls.__module__.partition(".")[0] in _LIBRARIES for cls in classes):
        return
    names = {cls.__name__ for cls in classes}
    if "FieldInfo" in names or hasattr(extra, "__is_annotated_types_grouped_metadata__"):
        for inner in extra.metadata if "FieldInfo" in names else extra:
            yield from constraints_in(inner)
    elif "Predicate" in names:
        yield _requiring(getattr(extra.func, "__name__", repr(extra.func)), extra.func)
    elif "AfterValidator" in names:
        if _needs_two(extra.func):
            raise Unstorable("a validator that takes Pydantic's info can only run in a model")
        yield partial(calling, extra.func)
    elif "Timezone" in names and extra.tz is None:
        yield _bounded("tz", False)
    else:
        for name in _TESTS:
            if (bound := getattr(extra, name, None)) is not None:
                yield _bounded(name, bound)


def _needs_two(function: Callable[..., Any]) -> bool:
    try:
        parameters = read_signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return False
    positional = [p for p in parameters if p.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
    return sum(p.default is p.empty for p in positional) > 1


def all_of(constraints: Iterable[Constraint | None]) -> Constraint | None:
    given = [constraint for constraint in constraints if constraint]
    if len(given) < 2:
        return given[0] if given else None
    return lambda value: [constraint(value) for constraint in given]


def unless_none(constraint: Constraint) -> Constraint:
    return lambda value: value is None or constraint(value)


def on_parts(parts: Callable[[Any], Iterable[tuple[Any, Any]]], inner: Constraint) -> Constraint:
    """`inner` on each part of a value. `parts` gives each with its key or position."""

    def constraint(value: Any) -> None:
        for step, part in parts(value):
            try:
                inner(part)
            except Misfit as misfit:
                raise misfit.at_key(step) from misfit.__cause__

    return constraint


def at_position(position: int, inner: Constraint) -> Constraint:
    return on_parts(lambda value: [(position, value[position])], inner)


def on_members(members: list[tuple[Shape, Constraint | None]]) -> Constraint:
    """A union's value must keep the constraint of some member whose type it has."""

    def constraint(value: Any) -> None:
        broken = None
        for shape, inner in members:
            try:
                shape.encode(value)
            except Misfit:
                continue
            try:
                if inner:
                    inner(value)
                return
            except Misfit as misfit:
                broken = misfit
        if broken:
            raise broken

    return constraint
