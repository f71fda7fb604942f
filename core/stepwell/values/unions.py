"""Optional values and unions.

A union's member is stored as it is where its JSON type says which member it is. Otherwise it is
stored as `{"$type": tag, "value": ...}`. A tag only picks among the annotation's own members.
"""

from collections.abc import Hashable, Iterable
from typing import Any

from stepwell.values.records import Record
from stepwell.values.scalars import Choice
from stepwell.values.shape import Json, Misfit, Records, Shape, Step, type_name
from stepwell.values.text import same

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

    def comparable(self, stored: Json) -> Hashable:
        return None if stored is None else self.inner.comparable(stored)

    def part(self, step: Step) -> Shape | None:
        return self.inner.part(step)

    def pick(self, stored: Json, step: Step) -> Json:
        return None if stored is None else self.inner.pick(stored, step)

    def describe(self, records: Records) -> Json:
        return {"optional": self.inner.describe(records)}

    def schema(self, records: Records) -> Json:
        return {"anyOf": [self.inner.schema(records), {"type": "null"}]}

    def parts(self) -> Iterable[Shape]:
        return [self.inner]


def without_none(shape: Shape) -> Shape:
    return shape.inner if isinstance(shape, Nullable) else shape


def alike(one: Shape, other: Shape) -> bool:
    """Whether the shapes store their values in the same way, None aside."""
    records = Records()
    return same(without_none(one).describe(records), without_none(other).describe(records))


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

    def wrap(self, tag: str, stored: Json) -> Json:
        if self._owners.get(type(stored)) == tag and not (type(stored) is dict and _TAG in stored):
            return stored
        return {_TAG: tag, "value": stored}

    def untagged(self, kinds: frozenset[type]) -> list[Shape]:
        """The members that JSON of these kinds can be taken for without a tag."""
        owners = {self._owners[kind] for kind in kinds if kind in self._owners}
        return [member for tag, member in self.members.items() if tag in owners or not owners]

    def unwrap(self, stored: Json) -> tuple[str, Json]:
        if type(stored) is dict and _TAG in stored:
            tag = stored[_TAG]
            if type(tag) is not str or tag not in self.members or stored.keys() != {_TAG, "value"}:
                raise Misfit(f'expected {{"{_TAG}": ..., "value": ...}} with one of {self.name}')
            return tag, stored["value"]
        if owner := self._owners.get(type(stored)):
            return owner, stored
        # A sender of JSON may leave the tag out where only one member fits.
        tags = [
            tag
            for tag, member in self.members.items()
            if type(stored) in member.kinds and _has_choices(member, "decode", stored)
        ]
        if len(tags) > 1:
            tags = [tag for tag in tags if _has_keys(self.members[tag], stored)]
        if len(tags) > 1:
            tags = [tag for tag in tags if _fits(self.members[tag], "check", stored)]
        if len(tags) == 1:
            return tags[0], stored
        problem = f"fits {' and '.join(tags)}" if tags else f"fits none of {self.name}"
        raise Misfit(
            f'this {type_name(stored)} {problem}; {{"{_TAG}": ..., "value": ...}} names the type'
        )

    def encode(self, value: Any) -> Json:
        misfits: list[Misfit] = []
        for tag, member in self.members.items():
            try:
                if _has_choices(member, "encode", value):
                    return self.wrap(tag, member.encode(value))
            except Misfit as misfit:
                says_more = misfit.path or misfit.problem != member.misfit(value).problem
                if says_more or member.is_namesake(value):
                    misfits.insert(0, misfit)
        raise max([*misfits, self.misfit(value)], key=lambda misfit: len(misfit.path))

    def decode(self, stored: Json) -> Any:
        tag, inner = self.unwrap(stored)
        return self.members[tag].decode(inner)

    def check(self, stored: Json) -> Json:
        tag, inner = self.unwrap(stored)
        return self.wrap(tag, self.members[tag].check(inner))

    def comparable(self, stored: Json) -> Hashable:
        tag, inner = self.unwrap(stored)
        member = self.members[tag]
        value = member.comparable(inner)
        # Numbers of different types can be equal. Records of different types cannot.
        return value if member.order or inner is stored else (tag, value)

    def part(self, step: Step) -> Shape | None:
        """The members that have the part must agree on its type, or all give it choices."""
        parts = [without_none(p) for member in self.members.values() if (p := member.part(step))]
        choices = [part for part in parts if isinstance(part, Choice)]
        if parts and len(choices) == len(parts):
            return Choice(choices[0].name, [value for part in choices for value in part.values])
        return parts[0] if parts and all(alike(parts[0], part) for part in parts[1:]) else None

    def pick(self, stored: Json, step: Step) -> Json:
        tag, inner = self.unwrap(stored)
        member = self.members[tag]
        return member.pick(inner, step) if member.part(step) else None

    def describe(self, records: Records) -> Json:
        return {"union": {tag: member.describe(records) for tag, member in self.members.items()}}

    def schema(self, records: Records) -> Json:
        forms = []
        for tag, member in self.members.items():
            schema = member.schema(records)
            if tag not in self._owners.values():
                properties = {_TAG: {"const": tag}, "value": schema}
                schema = {"type": "object", "properties": properties, "required": list(properties)}
                schema["additionalProperties"] = False
            forms.append(schema)
        return {"anyOf": forms}

    def parts(self) -> Iterable[Shape]:
        return self.members.values()


def _has_choices(member: Shape, method: str, given: Any) -> bool:
    """Whether a dict has the literals of a record, as in a discriminated union.

    Looking at them first finds the member without trying the rest, which in a recursive union
    would take exponential time.
    """
    if type(given) is not dict or not isinstance(member, Record):
        return True
    return all(
        _fits(shape, method, given[name])
        for name, shape in member.fields.items()
        if isinstance(shape, Choice) and name in given
    )


def _has_keys(member: Shape, given: Json) -> bool:
    return not isinstance(member, Record) or member.open or given.keys() <= member.fields.keys()


def _fits(shape: Shape, method: str, given: Any) -> bool:
    try:
        getattr(shape, method)(given)
    except Misfit:
        return False
    return True
