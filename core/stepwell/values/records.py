"""Values with named fields: TypedDicts, attrs classes, dataclasses and named tuples."""

import dataclasses
import reprlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn_from_attrs, make_dict_unstructure_fn_from_attrs

from stepwell.errors import NOT_A_VALUE, Failure
from stepwell.values.constraints import Constrained, Constraint
from stepwell.values.containers import ANY, as_dict
from stepwell.values.hints import read_signature
from stepwell.values.shape import Convert, Json, Misfit, Records, Shape, Step, Unstorable, calling

EMPTY_BUILT_INS = (list, dict, set, frozenset, tuple, str, bytes, int, float, bool)
"""The factories that a `defaultdict` may have. Its descriptor lists them, so they cannot change."""
EMPTY_FACTORIES = (*EMPTY_BUILT_INS, Counter, OrderedDict, defaultdict, deque)
"""Default factories that are known to give the same value every time."""

READING_NEWER = ContextVar("reading_newer", default=False)
"""Set for one decoding, since the hooks that cattrs generates pass no options down."""

_CONVERTER = cattrs.Converter(detailed_validation=False)


class Record(Shape):
    """A TypedDict, and any record whose class this process does not have."""

    kinds = frozenset([dict])
    frozen = False

    def __init__(self, name: str) -> None:
        # Filled in afterwards, since a field may refer back to its record.
        self.name = name
        self.fields: dict[str, Shape] = {}
        self.optional: set[str] = set()
        """Keys that may be absent from the stored form."""
        self.defaulted: set[str] = set()
        """Fields whose class has a default for them, constant or not."""
        self.open = False
        """Whether other keys are kept."""
        self.constrained: dict[str, Constrained] = {}
        """For a field with a constraint: what converts its values, in place of its shape."""

    def constrain(self, name: str, constraint: Constraint | None) -> None:
        if constraint:
            self.constrained[name] = Constrained(self.fields[name], constraint)

    @cached_property
    def defaults(self) -> dict[str, Json]:
        """The stored form of each constant default."""
        stored = {}
        for name, value in self._constant_defaults().items():
            try:
                stored[name] = self._encode_default(name, value)
            except Misfit:
                continue  # Such a field must be given; the start says so if it is not.
        return stored

    def _constant_defaults(self) -> dict[str, Any]:
        return {}

    def _encode_default(self, name: str, value: Any) -> Json:
        return self.fields[name].encode(value)

    def check_keys(self, given: dict[Any, Any], may_lack: Iterable[str]) -> None:
        if given.keys() == self.fields.keys():
            return
        for key in () if READING_NEWER.get() else given:
            if key not in self.fields and not (self.open and type(key) is str):
                known = ", ".join(self.fields)
                raise Misfit(f"there is no field {reprlib.repr(key)}; the fields are {known}")
        if missing := sorted(self.fields.keys() - given.keys() - set(may_lack)):
            raise Misfit("a value is required").within(f".{missing[0]}")

    def _each_field(self, method: str, given: dict[str, Any]) -> dict[str, Any]:
        self.check_keys(given, self.optional)
        fields = self.fields | self.constrained if self.constrained else self.fields
        return {
            name: _located(name, getattr(fields.get(name, ANY), method))(value)
            for name, value in given.items()
        }

    def encode(self, value: Any) -> Json:
        if type(value) is not dict:
            raise self.misfit(value)
        return self._each_field("encode", value)

    def decode(self, stored: Json) -> Any:
        return self._each_field("decode", as_dict(self, stored))

    def check(self, stored: Json) -> Json:
        given = as_dict(self, stored)
        absent = {name: value for name, value in self.defaults.items() if name not in given}
        return self._each_field("check", given | absent)

    def comparable(self, stored: Json) -> Hashable:
        return frozenset(
            (name, self.fields.get(name, ANY).comparable(value))
            for name, value in as_dict(self, stored).items()
        )

    def part(self, step: Step) -> Shape | None:
        return self.fields.get(step) if isinstance(step, str) else None

    def _number(self, records: Records, entry: Callable[[], Json]) -> int:
        if self not in records.numbers:
            number = records.numbers[self] = len(records.entries)
            records.entries.append(None)
            records.defaults.append(self.defaults)
            records.defaulted.append(sorted(self.defaulted))
            records.declared.append(list(self.fields))
            records.entries[number] = entry()
        return records.numbers[self]

    def describe(self, records: Records) -> Json:
        def entry() -> Json:
            # Sorted, so that the numbering does not depend on the order of declaration.
            fields = {name: self.fields[name].describe(records) for name in sorted(self.fields)}
            return {"fields": fields, "optional": sorted(self.optional), "open": self.open}

        return {"record": self._number(records, entry)}

    def schema(self, records: Records) -> Json:
        def entry() -> Json:
            properties = {name: shape.schema(records) for name, shape in self.fields.items()}
            for name, default in self.defaults.items():
                properties[name]["default"] = default
            may_lack = self.optional | self.defaults.keys()
            return {
                "type": "object",
                "properties": properties,
                "required": [name for name in self.fields if name not in may_lack],
                "additionalProperties": self.open,
            }

        return {"$ref": f"#/$defs/{self._number(records, entry)}"}

    def parts(self) -> Iterable[Shape]:
        return self.fields.values()


def _located(name: str, convert: Convert) -> Callable[..., Any]:
    def hook(value: Any, _annotation: object = None) -> Any:
        try:
            return convert(value)
        except Misfit as misfit:
            raise misfit.within(f".{name}") from misfit.__cause__

    return hook


def is_class_with_fields(cls: object) -> bool:
    return isinstance(cls, type) and (attrs.has(cls) or dataclasses.is_dataclass(cls))


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _attributes(cls: Any) -> list["attrs.Attribute[Any]"]:
    """The fields of any of these kinds of class, as cattrs takes them."""
    if attrs.has(cls):
        return [field for field in attrs.fields(cls) if NOT_A_VALUE not in field.metadata]

    def default(field: dataclasses.Field[Any]) -> Any:
        if field.default_factory is not dataclasses.MISSING:
            return attrs.Factory(field.default_factory)
        return attrs.NOTHING if field.default is dataclasses.MISSING else field.default

    if is_named_tuple(cls):
        defaults = {name: cls._field_defaults.get(name, attrs.NOTHING) for name in cls._fields}
    else:
        defaults = {field.name: default(field) for field in dataclasses.fields(cls)}
    twin = {name: attrs.field(default=value, alias=name) for name, value in defaults.items()}
    return list(attrs.fields(attrs.make_class("Twin", twin, kw_only=True)))


class Instance(Record):
    """A class with fields, converted by cattrs with a strict hook for every field.

    A named tuple is one too: stored by position, its fields could change places unnoticed.
    """

    def __init__(self, cls: type) -> None:
        super().__init__(cls.__name__)
        self.cls = cls
        # Without their types, which cattrs would try to resolve again.
        self.attributes = [field.evolve(type=None, kw_only=True) for field in _attributes(cls)]
        self.defaulted = {a.name for a in self.attributes if a.default is not attrs.NOTHING}
        try:
            if derived := [field.name for field in self.attributes if not field.init]:
                raise TypeError(f"{derived[0]!r} has init=False")
            read_signature(cls).bind(**{field.alias: None for field in self.attributes})
        except TypeError as error:
            raise Unstorable(
                f"{self.name} cannot be rebuilt from its fields ({error}); "
                "make a derived field a property, or use register_type"
            ) from None
        params = getattr(cls, "__dataclass_params__", None)
        self.frozen = params.frozen if params else is_named_tuple(cls) or _has_frozen_setattr(cls)
        self.runs_code = (
            any(field.validator or field.converter for field in self.attributes)
            or any(hasattr(cls, hook) for hook in _INIT_HOOKS)
            or any(_is_handwritten(getattr(cls, method)) for method in ("__new__", "__init__"))
        )

    def _constant_defaults(self) -> dict[str, Any]:
        constants = {}
        for field in self.attributes:
            factory = getattr(field.default, "factory", None)
            if type(field.default) is not attrs.Factory:
                if field.name in self.defaulted:
                    constants[field.name] = field.default
            elif factory is not None and factory in EMPTY_FACTORIES:
                constants[field.name] = factory()
        return constants

    def _generate(self, make: Callable[..., Convert], option: str, method: str) -> Convert:
        hooks = {
            name: cattrs.override(**{option: _located(name, getattr(shape, method))})  # type: ignore[arg-type]
            for name, shape in (self.fields | self.constrained).items()
        }
        type_variables = {p.__name__: object for p in getattr(self.cls, "__parameters__", ())}
        return make(self.attributes, self.cls, _CONVERTER, type_variables, **hooks)

    @cached_property
    def _unstructure(self) -> Convert:
        return self._generate(make_dict_unstructure_fn_from_attrs, "unstruct_hook", "encode")

    @cached_property
    def _structure(self) -> Convert:
        return self._generate(make_dict_structure_fn_from_attrs, "struct_hook", "decode")

    def encode(self, value: Any) -> Json:
        if type(value) is not self.cls:
            raise self.misfit(value)
        return calling(self._unstructure, value)

    def decode(self, stored: Json) -> Any:
        self.check_keys(as_dict(self, stored), self.defaulted)
        return calling(self._structure, stored)


_INIT_HOOKS = ("__post_init__", "__attrs_post_init__")


def _is_handwritten(method: object) -> bool:
    """A generated method has a made-up file name."""
    code = getattr(method, "__code__", None)
    return code is not None and not code.co_filename.startswith(("<string>", "<attrs"))


def _has_frozen_setattr(cls: Any) -> bool:
    """attrs gives every frozen class, such as `Failure`, the same `__setattr__`."""
    return cls.__setattr__ is Failure.__setattr__
