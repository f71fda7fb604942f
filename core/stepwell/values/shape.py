"""A shape is one storable type: how it is stored, checked and described.

A shape built from an annotation can do all of that. One rebuilt from a descriptor, in a process
that lacks the user's code, can still `check` JSON, compare it and give its schema.
"""

import builtins
import reprlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property
from typing import Any, TypeAlias

Json: TypeAlias = Any
"""None, bool, int, finite float, str, or a list or a str-keyed dict of these. Never mutated."""

Convert: TypeAlias = Callable[[Any], Any]
Step: TypeAlias = str | int
"""A field's name, a key as it is stored, or a position."""


class Misfit(Exception):
    """A value does not fit a shape. Each container adds its step to `path` on the way out."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path = ""

    def within(self, step: str) -> "Misfit":
        self.path = step + self.path
        return self

    def at_key(self, key: object) -> "Misfit":
        return self.within(f"[{reprlib.repr(key)}]")


class Unstorable(Exception):
    """An annotation names a type that has no stored form."""


class Records:
    """Numbers the records that a description meets, so that recursive types stay finite."""

    def __init__(self) -> None:
        self.numbers: dict[Shape, int] = {}
        self.entries: list[Json] = []
        self.defaults: list[Json] = []
        self.defaulted: list[list[str]] = []
        self.declared: list[list[str]] = []
        """Each record's fields in their order, which a fingerprint must not depend on."""


class Shape:
    name: str
    """For messages, and the tag of a union's member."""
    kinds: frozenset[type]
    """The JSON types that values usually take."""
    frozen = True
    """Whether a value, apart from its parts, cannot be changed."""
    runs_code = False
    """Whether decoding calls code that may refuse or alter the value."""
    order: str | None = None
    """Shapes with the same `order` can be compared with `<`."""

    def encode(self, value: Any) -> Json:
        """The stored form of `value`, which shares nothing mutable with it."""
        raise NotImplementedError

    def decode(self, stored: Json) -> Any:
        """The value of `stored`, which shares nothing mutable with it."""
        raise NotImplementedError

    def check(self, stored: Json) -> Json:
        """JSON from outside in its one stored form, defaults filled in. Calls no user code."""
        return self.encode(self.decode(stored))

    def comparable(self, stored: Json) -> Hashable:
        """What guards and reducers compare: equal where the values are. Calls no user code."""
        raise NotImplementedError

    def part(self, step: Step) -> "Shape | None":
        """The shape of what `step` leads to, if a value can have such a part."""
        return None

    def pick(self, stored: Json, step: Step) -> Json:
        """The stored form of a part, or None if this value lacks it."""
        if type(stored) is list and type(step) is int:
            return stored[step] if -len(stored) <= step < len(stored) else None
        return stored.get(step) if type(stored) is dict else None

    def describe(self, records: Records) -> Json:
        """The descriptor: all that decides the stored form, and nothing else."""
        raise NotImplementedError

    def schema(self, records: Records) -> Json:
        """The JSON Schema of the stored form."""
        raise NotImplementedError

    def parts(self) -> Iterable["Shape"]:
        return ()

    @cached_property
    def immutable(self) -> bool:
        return all(shape.frozen for shape in self._reachable())

    @cached_property
    def needs_round_trip(self) -> bool:
        return any(shape.runs_code for shape in self._reachable())

    def _reachable(self) -> Iterator["Shape"]:
        seen, pending = {self}, [self]
        while pending:
            shape = pending.pop()
            yield shape
            fresh = set(shape.parts()) - seen
            seen |= fresh
            pending += fresh

    def is_namesake(self, value: object) -> bool:
        """Whether `value` is of another class that has the name of this shape's."""
        cls = getattr(self, "cls", type(value))
        return cls is not type(value) and cls.__name__ == type(value).__name__

    def misfit(self, value: object) -> Misfit:
        cls: Any = getattr(self, "cls", ())
        if self.is_namesake(value):
            return Misfit("expected {}, got {}".format(*told_apart(cls, type(value))))
        problem = f"expected {self.name}, got {type_name(value)}"
        if type(value) is not cls and isinstance(value, cls):
            problem += ", a subclass that would not come back: name it in the annotation"
        return Misfit(problem)


def type_name(value: object) -> str:
    cls = type(value)
    if cls.__module__ != "builtins" and hasattr(builtins, cls.__name__):  # Such as NumPy's bool.
        return _full_name(cls)
    return "None" if value is None else cls.__name__


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")


def told_apart(one: type, other: type) -> tuple[str, str]:
    """Names for two different classes, as short as still differ."""
    if one.__name__ != other.__name__:
        return one.__name__, other.__name__
    name, other_name = _full_name(one), _full_name(other)
    if name == other_name:
        other_name = f"another class named {name} (was it defined again, or its module reloaded?)"
    return name, other_name


def each(convert: Convert, items: Iterable[Any]) -> list[Any]:
    """Convert every item, naming the position of one that does not fit."""
    done: list[Any] = []
    try:
        for item in items:
            done.append(convert(item))
    except Misfit as misfit:
        raise misfit.at_key(len(done)) from misfit.__cause__
    return done


def calling(code: Convert, argument: Any) -> Any:
    """Call code that may refuse `argument` with any exception."""
    try:
        return code(argument)
    except (Misfit, RecursionError):
        raise
    except Exception as error:
        raise Misfit(f"{type(error).__name__}: {error}") from error
