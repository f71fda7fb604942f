"""Instances of the user's classes, by their attributes. No `__init__` runs when one is rebuilt."""

import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from stepwell.values.records import is_named_tuple
from stepwell.values.shape import Unstorable
from stepwell.workflows.frames.forms import Form, Parts, flat, named

_CACHED_HASH = "_attrs_cached_hash"
_WRITTEN_IN_PYTHON = 1 << 9
_UNCHANGEABLE = 1 << 8


def instance_form(name: str, cls: type[Any]) -> Form | None:
    """None for a class that may have state outside its attributes, as one written in C does."""
    if is_named_tuple(cls):
        return _named_tuple_form(name, cls)
    if cls is not types.SimpleNamespace and not all(map(_is_plain, cls.__mro__[:-1])):
        return None
    slots, defaults = slots_of(cls), dict(_defaults(cls))

    def fill(value: Any, parts: Parts) -> None:
        given = named(parts)
        # The class may have gained fields since.
        for field in defaults.keys() - given.keys():
            if (default := defaults[field]) is None:
                raise Unstorable(f"{name}.{field} is new and has no default")
            given[field] = default(value)
        set_attributes(value, slots, given)

    return Form(
        name,
        lambda value, _: flat(attributes(value, slots).items()),
        None,
        lambda: _empty(cls),
        fill,
    )


def _named_tuple_form(name: str, cls: type[Any]) -> Form:
    def fields(value: Any, _: Parts) -> Parts:
        return flat([*zip(cls._fields, value, strict=True), *attributes(value, {}).items()])

    def build(parts: Parts) -> Any:
        given = getattr(cls, "_field_defaults", {}) | named(parts)
        if lacking := [field for field in cls._fields if field not in given]:
            raise Unstorable(f"{name}.{lacking[0]} is new and has no default")
        # A subclass's own `__new__` has converted the fields once already.
        value = tuple.__new__(cls, [given.pop(field) for field in cls._fields])
        set_attributes(value, {}, given)
        return value

    return Form(name, fields, build, is_mutable=bool(cls.__dictoffset__))


def _empty(cls: type[Any]) -> Any:
    return cls() if cls is types.SimpleNamespace else object.__new__(cls)


def _is_plain(cls: type) -> bool:
    is_marker = cls.__basicsize__ == object.__basicsize__  # Such as `Generic`.
    is_python = cls.__flags__ & (_WRITTEN_IN_PYTHON | _UNCHANGEABLE) == _WRITTEN_IN_PYTHON
    return is_marker or (
        is_python and not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    )


def slots_of(cls: type) -> dict[str, Any]:
    return {
        name: slot
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


def attributes(value: Any, slots: dict[str, Any]) -> dict[str, Any]:
    found = dict(vars(value)) if type(value).__dictoffset__ else {}
    found.pop("__orig_class__", None)
    for name, slot in slots.items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue
    if _CACHED_HASH in found:  # It differs from process to process.
        found[_CACHED_HASH] = None
    return found


def set_attributes(value: Any, slots: dict[str, Any], given: dict[str, Any]) -> None:
    for name, item in given.items():
        if name in slots:
            slots[name].__set__(value, item)
        elif type(value).__dictoffset__:
            vars(value)[name] = item
        else:
            raise Unstorable(f"{type(value).__name__}.{name} is gone")


def field_names(cls: type) -> list[str]:
    return sorted(
        getattr(cls, "_fields", ())
        if is_named_tuple(cls)
        else dict(_defaults(cls), **_derived(cls))
    )


def _derived(cls: type) -> dict[str, None]:
    return {f.name: None for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}


def _defaults(cls: Any) -> Iterator[tuple[str, Callable[[Any], Any] | None]]:
    """Each field that every instance has, with what makes its default for one."""

    def maker(default: Any, factory: Any, missing: object) -> Callable[[Any], Any] | None:
        if factory not in (None, missing):
            return lambda _: factory()
        return None if default is missing else lambda _: default

    if attrs.has(cls):
        for field in (field for field in attrs.fields(cls) if field.init):
            factory = getattr(field.default, "factory", None)
            takes_self = getattr(field.default, "takes_self", False)
            yield (
                field.name,
                factory if takes_self else maker(field.default, factory, attrs.NOTHING),
            )
    elif dataclasses.is_dataclass(cls):
        for own in (own for own in dataclasses.fields(cls) if own.init):
            yield own.name, maker(own.default, own.default_factory, dataclasses.MISSING)
    elif isinstance(getattr(cls, "__pydantic_fields__", None), dict):
        for name, info in cls.__pydantic_fields__.items():
            default = info.get_default(call_default_factory=False)
            yield (
                name,
                None if info.is_required() else maker(default, info.default_factory, attrs.NOTHING),
            )
