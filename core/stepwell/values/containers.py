"""Lists, tuples, sets, dicts, and the untyped JSON of an `Any`."""

import json
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from stepwell.values.scalars import INT, STR
from stepwell.values.shape import (
    Convert,
    Json,
    Misfit,
    Records,
    Shape,
    Step,
    calling,
    each,
    type_name,
)
from stepwell.values.text import canonical


def as_list(shape: Shape, stored: Json) -> list[Json]:
    if type(stored) is not list:
        raise Misfit(f"expected a JSON array for {shape.name}, got {type_name(stored)}")
    return stored


def as_dict(shape: Shape, stored: Json) -> dict[str, Json]:
    if type(stored) is not dict:
        raise Misfit(f"expected a JSON object for {shape.name}, got {type_name(stored)}")
    return stored


class Items(Shape):
    """A list, or a tuple of any length. Both are stored and described alike."""

    kinds = frozenset([list])

    def __init__(self, cls: type[Any], item: Shape) -> None:
        self.cls, self.item = cls, item
        self.name = f"{cls.__name__}[{item.name}{', ...' * (cls is tuple)}]"
        self.frozen = cls in (tuple, frozenset)

    def encode(self, value: Any) -> Json:
        if type(value) is not self.cls:
            raise self.misfit(value)
        return each(self.item.encode, value)

    def decode(self, stored: Json) -> Any:
        return calling(self.cls, each(self.item.decode, as_list(self, stored)))

    def check(self, stored: Json) -> Json:
        return each(self.item.check, as_list(self, stored))

    def comparable(self, stored: Json) -> Hashable:
        return tuple(map(self.item.comparable, as_list(self, stored)))

    def part(self, step: Step) -> Shape | None:
        return self.item if type(step) is int else None

    def describe(self, records: Records) -> Json:
        return {"list": self.item.describe(records)}

    def schema(self, records: Records) -> Json:
        return {"type": "array", "items": self.item.schema(records)}

    def parts(self) -> Iterable[Shape]:
        return [self.item]


class Members(Items):
    """A set or a frozenset. It is stored sorted, so that hash seeds do not show."""

    def encode(self, value: Any) -> Json:
        stored = _sorted_once(super().encode(value))
        if len(stored) < len(value):
            raise Misfit("two members would become one")
        return stored

    def check(self, stored: Json) -> Json:
        items = super().check(stored)
        if self.item is ANY:
            calling(set, items)
        return _sorted_once(items)

    def comparable(self, stored: Json) -> Hashable:
        return frozenset(map(self.item.comparable, as_list(self, stored)))

    def part(self, step: Step) -> Shape | None:
        return None

    def describe(self, records: Records) -> Json:
        return {"set": self.item.describe(records)}

    def schema(self, records: Records) -> Json:
        return super().schema(records) | {"uniqueItems": True}


def _sorted_once(items: list[Json]) -> list[Json]:
    return [item for _, item in sorted({canonical(item): item for item in items}.items())]


class Fixed(Shape):
    """A tuple with a type for each position."""

    kinds = frozenset([list])
    cls = tuple

    def __init__(self, *items: Shape) -> None:
        self.items = items
        self.name = f"tuple[{', '.join(item.name for item in items)}]"

    def _each(self, method: str, values: Sequence[Any]) -> list[Any]:
        if len(values) != len(self.items):
            raise Misfit(f"expected {len(self.items)} items for {self.name}, got {len(values)}")
        return each(
            lambda pair: getattr(pair[0], method)(pair[1]), zip(self.items, values, strict=True)
        )

    def encode(self, value: Any) -> Json:
        if type(value) is not self.cls:
            raise self.misfit(value)
        return self._each("encode", value)

    def decode(self, stored: Json) -> Any:
        return tuple(self._each("decode", as_list(self, stored)))

    def check(self, stored: Json) -> Json:
        return self._each("check", as_list(self, stored))

    def comparable(self, stored: Json) -> Hashable:
        return tuple(self._each("comparable", as_list(self, stored)))

    def part(self, step: Step) -> Shape | None:
        is_position = type(step) is int and -len(self.items) <= step < len(self.items)
        return self.items[int(step)] if is_position else None

    def describe(self, records: Records) -> Json:
        return {"tuple": [item.describe(records) for item in self.items]}

    def schema(self, records: Records) -> Json:
        items = [item.schema(records) for item in self.items]
        positions = {"prefixItems": items, "minItems": len(items)} if items else {}
        return {"type": "array", **positions, "items": False}

    def parts(self) -> Iterable[Shape]:
        return self.items


DICTS = (dict, Counter, OrderedDict, defaultdict)
"""The classes that an `Entries` may have."""


class Entries(Shape):
    """A dict, stored as an object. A key that is not stored as a string is its JSON text.

    A `Counter` and an `OrderedDict` are stored and described as a dict is.
    """

    kinds = frozenset([dict])
    frozen = False

    def __init__(self, key: Shape, value: Shape, cls: type[Any] = dict) -> None:
        self.key, self.value, self.cls = key, value, cls
        arguments = key.name if cls is Counter else f"{key.name}, {value.name}"
        self.name = f"{cls.__name__}[{arguments}]"
        self._plain_keys = key.kinds == {str}

    def encode_key(self, key: Any) -> str:
        return self.spell_key(self.key.encode(key))

    def comparable_key(self, text: str) -> Hashable:
        return self.key.comparable(self.parse_key(text))

    def spell_key(self, stored: Json) -> str:
        return stored if self._plain_keys else canonical(stored)

    def parse_key(self, text: Json) -> Json:
        return text if self._plain_keys else calling(json.loads, STR.decode(text))

    def encode(self, value: Any) -> Json:
        if type(value) is not self.cls:
            raise self.misfit(value)
        return _each_entry(self.encode_key, self.value.encode, value)

    def decode(self, stored: Json) -> Any:
        entries = _each_entry(
            lambda text: self.key.decode(self.parse_key(text)),
            self.value.decode,
            as_dict(self, stored),
        )
        return entries if self.cls is dict else self.holding(entries)

    def holding(self, entries: dict[Any, Any]) -> Any:
        """A value of this shape's class with these entries."""
        value = self.cls()
        value.update(entries)
        return value

    def check(self, stored: Json) -> Json:
        checked = _each_entry(
            lambda text: self.spell_key(self.key.check(self.parse_key(text))),
            self.value.check,
            as_dict(self, stored),
        )
        if self.key is not STR and len(set(map(self.comparable_key, checked))) < len(checked):
            raise Misfit("two keys would become one")
        return checked

    def comparable(self, stored: Json) -> Hashable:
        values = map(self.value.comparable, as_dict(self, stored).values())
        return frozenset(zip(map(self.comparable_key, stored), values, strict=True))

    def part(self, step: Step) -> Shape | None:
        return self.value if type(step) is str else None

    def describe(self, records: Records) -> Json:
        return {"dict": [self.key.describe(records), self.value.describe(records)]}

    def schema(self, records: Records) -> Json:
        schema = {"type": "object", "additionalProperties": self.value.schema(records)}
        if self.key is INT:
            schema["propertyNames"] = {"pattern": "^-?(0|[1-9][0-9]*)$"}
        elif self._plain_keys and self.key is not STR:
            schema["propertyNames"] = self.key.schema(records)
        return schema

    def parts(self) -> Iterable[Shape]:
        return [self.key, self.value]


def _each_entry(convert_key: Convert, convert: Convert, entries: dict[Any, Any]) -> dict[Any, Any]:
    done = {}
    for key, value in entries.items():
        try:
            converted = convert_key(key)
        except Misfit as misfit:
            raise Misfit(f"the key does not fit: {misfit.problem}").at_key(key) from None
        try:
            done[converted] = convert(value)
        except Misfit as misfit:
            raise misfit.at_key(key) from misfit.__cause__
        except TypeError as unhashable:
            raise Misfit(f"the key does not fit: {unhashable}").at_key(key) from None
    if len(done) < len(entries):
        raise Misfit("two keys would become one")
    return done


class Anything(Shape):
    """With no annotation to say what comes back, only JSON's own types are exact."""

    name = "Any"
    kinds = frozenset([type(None), bool, int, float, str, list, dict])
    frozen = False

    def encode(self, value: Any) -> Json:
        kind = type(value)
        if kind is str:
            return STR.encode(value)
        if kind is dict:
            return _each_entry(STR.encode, self.encode, value)
        if kind is list:
            return each(self.encode, value)
        if kind is int:
            return INT.encode(value)
        if value is None or kind is bool or (kind is float and math.isfinite(value)):
            return value
        what = repr(value) if kind is float else f"a {type_name(value)}"
        raise Misfit(f"{what} would not come back from an Any: declare its type")

    def decode(self, stored: Json) -> Any:
        return self.encode(stored)

    check = decode

    def comparable(self, stored: Json) -> Any:
        if type(stored) is dict:
            return frozenset((key, self.comparable(value)) for key, value in stored.items())
        return tuple(map(self.comparable, stored)) if type(stored) is list else stored

    def part(self, step: Step) -> Shape | None:
        return self

    def describe(self, records: Records) -> Json:
        return self.name

    def schema(self, records: Records) -> Json:
        return {}


ANY = Anything()
