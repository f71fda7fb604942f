"""Optional values and unions.

A union's member is stored as it is where its JSON type says which member it is. Otherwise it is
stored as `{"$type": tag, "value": ...}`. A tag only picks among the annotation's own members.
"""

from collections.abc import Iterable
from typing import Any

from stepwell.values.shape import Json, Misfit, Records, Shape, type_name

_TAG = "$type"


class Nullable(Shape):
    def __init__(self, inner: Shape) -> None:
        self.inner = inner
        self.name = f"{inner.name} | None"
        self.kinds = inner.kinds | {type(None)}
        self.order = inner.order

    def encode(self, value: Any) -> Json:
        return None if value is None else self.inner.encode(value)

    def decode(self, stored: Json) -> Any:
        return None if stored is None else self.inner.decode(stored)

    def check(self, stored: Json) -> Json:
        return None if stored is None else self.inner.check(stored)

    def comparable(self, stored: Json) -> Any:
        return None if stored is None else self.inner.comparable(stored)

    def describe(self, records: Records) -> Json:
        return {"optional": self.inner.describe(records)}

    def schema(self, records: Records) -> Json:
        return {"anyOf": [self.inner.schema(records), {"type": "null"}]}

    def parts(self) -> Iterable[Shape]:
        return [self.inner]


def without_none(shape: Shape) -> Shape:
    return shape.inner if isinstance(shape, Nullable) else shape


class OneOf(Shape):
    def __init__(self, members: dict[str, Shape]) -> None:
        # `float` takes ints too, so it is tried last.
        self.members = dict(sorted(members.items(), key=lambda m: (m[0] == "float", m[0])))
        self.name = " | ".join(self.members)
        kinds = frozenset().union(*(member.kinds for member in members.values()))
        self.kinds = kinds | {dict}
        orders = {member.order for member in members.values()}
        self.order = orders.pop() if len(orders) == 1 else None
        self._owners: dict[type, str] = {}
        for kind in kinds:
            tags = [tag for tag, member in members.items() if kind in member.kinds]
            if len(tags) == 1 or kind.__name__ in tags:
                self._owners[kind] = tags[0] if len(tags) == 1 else kind.__name__

    def _wrap(self, tag: str, stored: Json) -> Json:
        if self._owners.get(type(stored)) == tag and not (type(stored) is dict and _TAG in stored):
            return stored
        return {_TAG: tag, "value": stored}

    def _unwrap(self, stored: Json) -> tuple[str, Json]:
        if type(stored) is dict and _TAG in stored:
            tag = stored[_TAG]
            if type(tag) is not str or tag not in self.members or stored.keys() != {_TAG, "value"}:
                raise Misfit(f'expected {{"{_TAG}": ..., "value": ...}} with one of {self.name}')
            return tag, stored["value"]
        if owner := self._owners.get(type(stored)):
            return owner, stored
        # A sender of JSON may leave the tag out where only one member fits.
        fitting = [tag for tag, member in self.members.items() if _fits(member, stored)]
        if len(fitting) == 1:
            return fitting[0], stored
        problem = f"fits {' and '.join(fitting)}" if fitting else f"fits none of {self.name}"
        raise Misfit(
            f'this {type_name(stored)} {problem}; {{"{_TAG}": ..., "value": ...}} names the type'
        )

    def encode(self, value: Any) -> Json:
        closest = self.misfit(value)
        for tag, member in self.members.items():
            try:
                return self._wrap(tag, member.encode(value))
            except Misfit as misfit:
                if len(misfit.path) > len(closest.path):
                    closest = misfit
        raise closest

    def decode(self, stored: Json) -> Any:
        tag, inner = self._unwrap(stored)
        return self.members[tag].decode(inner)

    def check(self, stored: Json) -> Json:
        tag, inner = self._unwrap(stored)
        return self._wrap(tag, self.members[tag].check(inner))

    def comparable(self, stored: Json) -> Any:
        tag, inner = self._unwrap(stored)
        member = self.members[tag]
        value = member.comparable(inner)
        # Numbers of different types can be equal. Records of different types cannot.
        return value if member.order or inner is stored else (tag, value)

    def describe(self, records: Records) -> Json:
        return {"union": {tag: member.describe(records) for tag, member in self.members.items()}}

    def schema(self, records: Records) -> Json:
        forms = []
        for tag, member in self.members.items():
            schema = member.schema(records)
            if tag not in self._owners.values():
                properties = {_TAG: {"const": tag}, "value": schema}
                schema = {"type": "object", "properties": properties, "required": list(properties)}
            forms.append(schema)
        return {"anyOf": forms}

    def parts(self) -> Iterable[Shape]:
        return self.members.values()


def _fits(shape: Shape, stored: Json) -> bool:
    try:
        shape.check(stored)
    except Misfit:
        return False
    return True
