"""Pydantic models. They store themselves; Pydantic is imported only by the user."""

import dataclasses
import re
import sys
from collections.abc import Mapping
from datetime import datetime, time
from functools import partial
from typing import Any

from stepwell.values.containers import ANY, Anything, Entries, Items, as_dict, as_list
from stepwell.values.custom import Custom, Registration
from stepwell.values.records import EMPTY_FACTORIES, Record
from stepwell.values.shape import (
    Json,
    Misfit,
    Shape,
    Unstorable,
    calling,
    each,
    told_apart,
    type_name,
)
from stepwell.values.text import dumps
from stepwell.values.unions import Nullable

_OLDEST_PYDANTIC = (2, 11)

UNKNOWN = Anything()
"""A field whose JSON only Pydantic knows. Unlike in an `Any`, a string may stand for a number."""


def is_model(cls: object) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(cls, type) and issubclass(cls, pydantic.BaseModel)


def check_version(cls: type) -> None:
    """Refuse a model of a Pydantic that is too old to store and load it by field name."""
    roots = {base.__module__ for base in cls.__mro__ if base.__name__ == "BaseModel"}
    if "pydantic.v1.main" in roots:
        found = "pydantic.v1"
    elif is_model(cls):
        found = str(sys.modules["pydantic"].VERSION)
        if tuple(map(int, re.findall(r"\d+", found)[:2])) >= _OLDEST_PYDANTIC:
            return
    else:
        return
    needed = ".".join(map(str, _OLDEST_PYDANTIC))
    raise Unstorable(
        f"storing the model {cls.__name__} needs Pydantic {needed} or later, not {found}"
    )


def complete(cls: Any, namespace: Mapping[str, Any]) -> None:
    """Resolve the model's annotations now, or its shape would depend on whether it was used."""
    if cls is sys.modules["pydantic"].BaseModel:
        raise Unstorable("BaseModel does not say which model comes back: name a union of models")
    try:
        cls.model_rebuild(_types_namespace=namespace)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise Unstorable(f"{cls.__name__} is not fully defined: {reason}") from None


def has_own_form(cls: Any) -> bool:
    """Whether the model's JSON may be anything but an object of its fields."""
    return bool(cls.__pydantic_root_model__ or cls.__pydantic_decorators__.model_serializers)


def has_own_field_form(cls: Any, name: str) -> bool:
    """Whether the field's JSON may differ from what its annotation says."""
    config = cls.model_config
    if config.get("json_encoders") or config.get("ser_json_temporal", "iso8601") != "iso8601":
        return True
    serializers = cls.__pydantic_decorators__.field_serializers.values()
    return any({name, "*"} & set(serializer.info.fields) for serializer in serializers) or any(
        hasattr(extra, "__get_pydantic_core_schema__") for extra in cls.model_fields[name].metadata
    )


def _dump(model: Any) -> Json:
    return model.model_dump(mode="json", round_trip=True, by_alias=False, warnings="error")


def _load(cls: Any, stored: Json) -> Any:
    return cls.model_validate_json(dumps(stored), by_name=True, by_alias=False)


def in_own_form(cls: Any, name: str) -> Shape:
    """The shape of a model that `has_own_form`."""

    def dump(model: Any) -> Json:
        stored = ANY.encode(_dump(model))
        _compare(model, _load(cls, stored))
        return stored

    shape = Custom(Registration(cls, Any, dump, partial(_load, cls)), ANY)
    shape.name = name
    return shape


class Model(Record):
    """`fields` describes only what guards and senders can rely on; the rest of it is `UNKNOWN`."""

    def __init__(self, cls: Any, name: str) -> None:
        super().__init__(name)
        self.cls = cls
        self.open = cls.model_config.get("extra") == "allow"
        self.optional = {name for name, field in cls.model_fields.items() if field.exclude}
        self.defaulted = {name for name, f in cls.model_fields.items() if not f.is_required()}
        self.frozen = bool(cls.model_config.get("frozen")) and not (
            self.open or self.optional or cls.__private_attributes__
        )

    def _constant_defaults(self) -> dict[str, Any]:
        return {
            name: field.get_default(call_default_factory=True)
            for name, field in self.cls.model_fields.items()
            if not (field.is_required() or field.exclude)
            and field.default_factory in (None, *EMPTY_FACTORIES)
        }

    def _encode_default(self, name: str, value: Any) -> Json:
        is_empty = type(value) in (set, frozenset) and not value
        return self.fields[name].encode(list(value) if type(value) is tuple or is_empty else value)

    def encode(self, value: Any) -> Json:
        if type(value) is not self.cls:
            raise self.misfit(value)
        stored = self.check(calling(_dump, value))
        back = calling(partial(_load, self.cls), stored)
        calling(partial(_compare, value), back)
        return stored

    def decode(self, stored: Json) -> Any:
        _screen(self, stored)
        return calling(partial(_load, self.cls), stored)


def _screen(shape: Shape, stored: Json) -> None:
    """Refuse what Pydantic would coerce or ignore. It finds a missing field by itself."""
    if isinstance(shape, Model):
        shape.check_keys(as_dict(shape, stored), shape.fields)
        for name, value in stored.items():
            try:
                _screen(shape.fields.get(name, ANY), value)
            except Misfit as misfit:
                raise misfit.within(f".{name}") from None
    elif isinstance(shape, Items):
        each(partial(_screen, shape.item), as_list(shape, stored))
    elif isinstance(shape, Entries):
        each(partial(_screen, shape.value), as_dict(shape, stored).values())
    elif isinstance(shape, Nullable):
        if stored is not None:
            _screen(shape.inner, stored)
    elif not isinstance(shape, Anything | Custom):
        shape.decode(stored)


def _compare(value: Any, back: Any) -> None:
    """Raise a `Misfit` where they differ. `==` would miss an enum that became a string."""
    # Pydantic does not validate defaults, so a float field often holds an int.
    if type(back) is not type(value) and (type(value), type(back)) != (int, float):
        raise Misfit("this {} would come back as a {}".format(*told_apart(type(value), type(back))))
    parts, parts_back = _parts(value), _parts(back)
    if parts and parts.keys() == parts_back.keys():
        for step, part in parts.items():
            try:
                _compare(part, parts_back[step])
            except Misfit as misfit:
                raise misfit.within(step) from None
    elif back != value:
        raise Misfit(f"this {type_name(value)} would come back from Pydantic with another value")
    elif (zone := isinstance(value, datetime | time) and value.tzinfo) and zone.utcoffset(
        None
    ) is None:
        raise Misfit("Pydantic would keep the offset but lose the zone: convert it to UTC")


def _parts(value: Any) -> dict[str, Any]:
    """The parts of a value, by their steps in a path."""
    if type(value) in (str, int, float, bool):
        return {}
    if isinstance(value, dict):
        return {f"[{key!r}]": part for key, part in value.items()}
    if isinstance(value, list | tuple):
        return {f"[{position}]": part for position, part in enumerate(value)}
    if is_model(type(value)):
        named = {name: getattr(value, name) for name in type(value).model_fields}
        named |= (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
    elif dataclasses.is_dataclass(value):
        named = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return {}
    return {f".{name}": part for name, part in named.items()}
