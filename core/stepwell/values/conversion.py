"""Converts stored values from one version of a type to another, where that loses nothing.

JSON alone cannot tell that: the text "5" is also a valid decimal, and a date that joins a union
with `str` needs a tag. So a conversion reads both shapes. It calls no user code.
"""

import functools
from collections.abc import Sequence

import attrs

from stepwell.values.containers import ANY, Entries, Fixed, Items, Members, as_dict, as_list
from stepwell.values.custom import Opaque
from stepwell.values.records import Record
from stepwell.values.scalars import FLOAT, INT, NONE, SCALARS, STR, Choice
from stepwell.values.shape import Convert, Json, Misfit, Records, Shape, each
from stepwell.values.text import canonical, same
from stepwell.values.unions import Nullable, OneOf, without_none

_PLAIN = (STR, INT, FLOAT, NONE, SCALARS[bool])
"""The scalars whose stored form is the value itself."""
_BLANKS: list[Json] = [None, "", [], {}]
_RETYPED = "has another type"


@attrs.frozen
class Risk:
    """A change for which some values, or all, do not convert."""

    path: tuple[str, ...]
    change: str

    def __str__(self) -> str:
        return f"field {'.'.join(self.path)!r} {self.change}"


@attrs.define
class Conversion:
    convert: Convert
    """Raises `Misfit` for a value that would lose something. It leaves added fields out."""
    risks: Sequence[Risk] = ()
    differs: bool = True
    """Whether the types differ by more than added fields that have defaults."""


UNCHANGED = Conversion(lambda stored: stored, differs=False)


@functools.lru_cache(maxsize=1024)
def conversion(old: Shape, new: Shape) -> Conversion:
    """Both shapes are rebuilt from descriptors, as those of a `Graph` are."""
    return _Planner().plan(old, new)


def _refuse(stored: Json) -> Json:
    raise Misfit("it has another type in the run's version of the flow")


def _risky(convert: Convert) -> Conversion:
    return Conversion(convert, [Risk((), _RETYPED)])


def _of_parts(convert: Convert, parts: Sequence[Conversion], *, differs: bool) -> Conversion:
    risks = list(dict.fromkeys(risk for part in parts for risk in part.risks))
    return Conversion(convert, risks, differs or any(part.differs for part in parts))


def _descriptor(shape: Shape) -> str:
    records = Records()
    return canonical([shape.describe(records), records.entries])


def _shape_of(stored: Json) -> Shape:
    """What an `Any` holds."""
    return _UNTYPED.get(type(stored)) or SCALARS[type(stored)]


_UNTYPED: dict[type, Shape] = {list: Items(list, ANY), dict: Entries(STR, ANY), type(None): NONE}


class _Planner:
    def __init__(self) -> None:
        self._records: dict[tuple[Shape, Shape], Conversion] = {}

    def plan(self, old: Shape, new: Shape) -> Conversion:
        if _descriptor(old) == _descriptor(new):
            return UNCHANGED
        match old, new:
            case _ if old is ANY:
                return _risky(lambda stored: conversion(_shape_of(stored), new).convert(stored))
            case _ if old is NONE:
                return Conversion(new.check) if type(None) in new.kinds else _risky(_refuse)
            case (Nullable(), _) | (_, Nullable()):
                return self._optional(old, new)
            case (OneOf(), _) | (_, OneOf()):
                return self._union(old, new)
            case Record(), Record():
                return self._record(old, new)
            case Opaque(), Opaque():
                return self.plan(old.stored, new.stored)
            case (Items() | Fixed(), _):
                return self._sequence(old, _UNTYPED[list] if new is ANY else new, new is ANY)
            case Entries(), _:
                return self._entries(old, _UNTYPED[dict] if new is ANY else new, new is ANY)
        return _scalar(old, new)

    def _optional(self, old: Shape, new: Shape) -> Conversion:
        inner = self.plan(without_none(old), without_none(new))
        parts = [inner, self.plan(NONE, new)] if isinstance(old, Nullable) else [inner]
        is_same = isinstance(old, Nullable) and isinstance(new, Nullable)
        found = _of_parts(
            lambda v: (parts[-1] if v is None else inner).convert(v), parts, differs=True
        )
        found.differs = inner.differs or not is_same
        return found

    def _union(self, old: Shape, new: Shape) -> Conversion:
        sources = old.members if isinstance(old, OneOf) else {"": old}
        targets = new.members if isinstance(new, OneOf) else {"": new}
        plans = {tag: self._member(tag, sources, targets) for tag in sources}

        def convert(stored: Json) -> Json:
            tag, inner = old.unwrap(stored) if isinstance(old, OneOf) else ("", stored)
            target, plan = plans[tag]
            converted = plan.convert(inner)
            return new.wrap(target, converted) if isinstance(new, OneOf) else converted

        parts = [plan for _, plan in plans.values()]
        return _of_parts(convert, parts, differs=sources.keys() != targets.keys())

    def _member(
        self, tag: str, sources: dict[str, Shape], targets: dict[str, Shape]
    ) -> tuple[str, Conversion]:
        """The one member that takes the values of another. A guess could change a value's class."""
        source = sources[tag]
        if tag in targets:
            return tag, self.plan(source, targets[tag])
        if tag and isinstance(source, Record | Opaque):
            # Only its tag names its class, and a type that is no union has no tag.
            is_alone = sum(type(other) is type(source) for other in sources.values()) == 1
            targets = targets if is_alone and "" in targets else {}
        plans = {
            name: self.plan(source, target)
            for name, target in targets.items()
            if not (name in sources and isinstance(target, Choice))
        }
        best = (
            [name for name, plan in plans.items() if plan is UNCHANGED]
            or [name for name, plan in plans.items() if not plan.risks]
            or [name for name, plan in plans.items() if plan.convert is not _refuse]
        )
        return (best[0], plans[best[0]]) if len(best) == 1 else ("", _risky(_refuse))

    def _sequence(self, old: Items | Fixed, new: Shape, differs: bool) -> Conversion:
        differs |= type(old) is not type(new)
        if isinstance(new, Members) and not isinstance(old, Members):
            return _risky(lambda stored: _refuse(stored) if stored else stored)
        if isinstance(old, Items) and isinstance(new, Items):
            item = self.plan(old.item, new.item)
            return _of_parts(lambda v: each(item.convert, as_list(old, v)), [item], differs=differs)
        if not isinstance(new, Items | Fixed):
            return _risky(_refuse)
        length = len(old.items if isinstance(old, Fixed) else new.items)  # type: ignore[union-attr]
        sides = [s.items if isinstance(s, Fixed) else [s.item] * length for s in (old, new)]
        if len(sides[0]) != len(sides[1]):
            return _risky(_refuse)
        plans = [self.plan(*pair) for pair in zip(*sides, strict=True)]

        def convert(stored: Json) -> Json:
            if len(as_list(old, stored)) != length:
                _refuse(stored)
            return [plan.convert(item) for plan, item in zip(plans, stored, strict=True)]

        lengths = [] if isinstance(old, Fixed) else [_risky(_refuse)]
        return _of_parts(convert, plans + lengths, differs=differs)

    def _entries(self, old: Entries, new: Shape, differs: bool) -> Conversion:
        if not isinstance(new, Entries):
            return _risky(_refuse)
        key, value = self.plan(old.key, new.key), self.plan(old.value, new.value)

        def convert(stored: Json) -> Json:
            return {
                new.spell_key(key.convert(old.parse_key(text))): value.convert(item)
                for text, item in as_dict(old, stored).items()
            }

        return _of_parts(convert, [key, value], differs=differs)

    def _record(self, old: Record, new: Record) -> Conversion:
        if known := self._records.get((old, new)):
            return known
        plans: dict[str, Conversion] = {}
        added, gone = (
            sorted(a.fields.keys() - b.fields.keys()) for a, b in [(new, old), (old, new)]
        )
        required = new.fields.keys() - new.optional - new.defaulted

        def may_drop(name: str, value: Json) -> bool:
            # Beside an added field, a default may be that of a field that has been renamed.
            is_default = not added and name in old.defaults and same(value, old.defaults[name])
            return is_default or value in _BLANKS

        def convert(stored: Json) -> Json:
            converted = {}
            for name, value in as_dict(old, stored).items():
                if name in plans:
                    converted[name] = plans[name].convert(value)
                elif name not in old.fields and (new.open or name in new.fields):
                    converted[name] = conversion(ANY, new.fields.get(name, ANY)).convert(value)
                elif not may_drop(name, value):
                    _refuse(stored)
            return converted if required <= converted.keys() else _refuse(stored)

        # A field may refer back to this record, and then adds nothing to what is known of it.
        found = self._records[old, new] = Conversion(convert, differs=False)
        risks = [Risk((name,), "is gone") for name in gone]
        risks += [Risk((name,), "is new and has no default") for name in added if name in required]
        risks += [Risk((), _RETYPED)] * (old.open and not new.open)
        for name in sorted(old.fields.keys() & new.fields.keys()):
            plan = plans[name] = self.plan(old.fields[name], new.fields[name])
            risks += [Risk((name, *risk.path), risk.change) for risk in plan.risks]
            risks += [Risk((name,), "is now required")] * (name in old.optional & required)
        is_regrouped = old.open != new.open or old.optional != new.optional - {*added}
        found.differs = bool(risks) or is_regrouped or any(p.differs for p in plans.values())
        found.risks = risks
        return found


def _scalar(old: Shape, new: Shape) -> Conversion:
    if not (old in _PLAIN or isinstance(old, Choice)):
        return _risky(_refuse)
    if not (new in _PLAIN or new is ANY or isinstance(new, Choice)) or not old.kinds & new.kinds:
        return _risky(_refuse)

    def convert(stored: Json) -> Json:
        value = old.decode(stored)
        return new.encode(value)

    if isinstance(old, Choice):
        try:
            each(new.encode, old.values)
        except Misfit:
            return _risky(convert)
        return Conversion(convert)
    is_wider = new is ANY or (old, new) == (INT, FLOAT)
    return Conversion(convert) if is_wider else _risky(convert)
