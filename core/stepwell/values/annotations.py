"""From annotations to shapes. Types come from here, never from stored data."""

import enum
import types
import typing
from collections.abc import Mapping, Sequence, Set
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from typing import (
    Annotated,
    Any,
    Final,
    Literal,
    NotRequired,
    Required,
    TypeVar,
    get_args,
    get_origin,
)
from uuid import UUID

import typing_extensions
from typing_extensions import ReadOnly, is_typeddict

from stepwell.values import models
from stepwell.values.containers import ANY, Entries, Fixed, Items, Members
from stepwell.values.custom import REGISTRATIONS, Custom, Registration
from stepwell.values.records import Instance, Record, is_class_with_fields
from stepwell.values.scalars import INT, NONE, SCALARS, STR, Choice
from stepwell.values.shape import Shape, Unstorable
from stepwell.values.unions import Nullable, OneOf, without_none

_Bindings = dict[Any, Shape]
_WRAPPERS = (Annotated, Final, Required, NotRequired, ReadOnly)
_UNIONS = (typing.Union, types.UnionType)
_ALIASES = (typing_extensions.TypeAliasType, getattr(typing, "TypeAliasType", ()))
_STORED_ALIKE_BY_PYDANTIC = (type(None), bool, int, float, str, Decimal, UUID, date, datetime)


class Shapes:
    """Builds the shapes of one flow. `namespace` resolves names that a function defined."""

    def __init__(self, namespace: Mapping[str, Any] | None = None) -> None:
        self._namespace = dict(namespace or {})
        self._records: dict[Any, Record] = {}

    def of(self, annotation: Any) -> Shape:
        try:
            return self._shape(annotation, {})
        except RecursionError:
            raise Unstorable("only a class or a TypedDict may refer to itself") from None

    def hints(self, cls: type) -> dict[str, Any]:
        """The annotations of `cls`, with strings resolved and `Annotated` kept."""
        local: dict[str, Any] = {}
        while True:
            try:
                return typing_extensions.get_type_hints(cls, None, local or None, True)
            except NameError as error:
                # One name at a time, so that none shadows a name of the class's own module.
                known = {cls.__name__: cls, **vars(cls), **self._namespace}
                if error.name in local or error.name not in known:
                    raise Unstorable(
                        f"an annotation of {cls.__name__} names {error.name!r}, "
                        "which is not defined at run time"
                    ) from None
                local[error.name] = known[error.name]
            except Exception as error:
                raise Unstorable(f"an annotation of {cls.__name__} is invalid: {error}") from None

    def _shape(self, annotation: Any, bound: _Bindings) -> Shape:
        origin, args = get_origin(annotation), get_args(annotation)
        cls = origin or annotation
        shape = partial(self._shape, bound=bound)
        if annotation is None:
            return NONE
        if annotation is Any or annotation is object:
            return ANY
        if origin in _WRAPPERS:
            return shape(args[0])
        if origin is Literal:
            return self._union([_literal(args)] + [NONE] * (None in args))
        if origin in _UNIONS:
            literals = [v for arg in args if get_origin(arg) is Literal for v in get_args(arg)]
            others = [shape(arg) for arg in args if get_origin(arg) is not Literal]
            return self._union(others + ([shape(Literal[*literals])] if literals else []))
        if isinstance(annotation, TypeVar) and annotation in bound:
            return bound[annotation]
        if isinstance(annotation, typing.NewType):
            return shape(annotation.__supertype__)
        if isinstance(cls, _ALIASES):
            alias: Any = cls
            given = dict(zip(alias.__type_params__, map(shape, args), strict=False))
            return self._shape(alias.__value__, given)
        if not isinstance(cls, type):
            raise Unstorable(f"{annotation!r} is not a type that can be stored")
        if cls in REGISTRATIONS:
            return Custom(REGISTRATIONS[cls], shape(REGISTRATIONS[cls].stored_as))
        if cls is tuple and annotation not in (tuple, typing.Tuple) and args[1:] != (...,):  # noqa: UP006
            return Fixed(tuple, [shape(arg) for arg in args])
        return self._class(cls, [shape(arg) for arg in args if arg is not ...])

    def _class(self, cls: type, args: list[Shape]) -> Shape:
        if cls in SCALARS:
            return SCALARS[cls]
        if cls in (list, tuple):
            return Items(cls, args[0] if args else ANY)
        if cls in (set, frozenset):
            return Members(cls, args[0] if args else ANY)
        if cls is dict and len(args) in (0, 2):
            return Entries(*(args or (STR, ANY)))
        if issubclass(cls, enum.Flag):
            return Custom(Registration(cls, int, lambda flag: flag.value, cls, True), INT)
        if issubclass(cls, enum.Enum):
            return Choice(cls.__name__, cls)
        if models.is_model(cls):
            return self._model(cls)
        if is_typeddict(cls) or is_class_with_fields(cls):
            return self._record(cls, args)
        if issubclass(cls, tuple) and hasattr(cls, "_fields"):
            hints, bound = self.hints(cls), self._bind(cls, args)
            return Fixed(cls, [self._shape(hints.get(name, Any), bound) for name in cls._fields])
        abstract = cls.__module__ == "collections.abc" and issubclass(cls, Sequence | Mapping | Set)
        remedy = "use list, tuple, set or dict" if abstract else "see stepwell.register_type"
        raise Unstorable(f"{cls.__name__} cannot be stored: {remedy}")

    def _union(self, shapes: list[Shape]) -> Shape:
        if ANY in shapes:
            return ANY
        members: dict[str, Shape] = {}
        for shape in map(without_none, shapes):
            for member in shape.parts() if isinstance(shape, OneOf) else [shape]:
                known = members.setdefault(member.name, member)
                if getattr(known, "cls", known) is not getattr(member, "cls", member):
                    raise Unstorable(f"a union has two members named {member.name}")
        optional = any(type(None) in shape.kinds for shape in shapes)
        members = {tag: m for tag, m in members.items() if m is not NONE and m.kinds}
        if not members:
            return NONE
        inner = OneOf(members) if len(members) > 1 else next(iter(members.values()))
        return Nullable(inner) if optional else inner

    def _bind(self, cls: type, args: list[Shape]) -> _Bindings:
        """The shapes of the type variables of `cls` and of its generic bases."""
        bound = dict(zip(getattr(cls, "__parameters__", ()), args, strict=False))
        for base in getattr(cls, "__orig_bases__", ()):
            origin = get_origin(base)
            if origin is not None and origin is not typing.Generic:
                given = [self._shape(arg, bound) for arg in get_args(base)]
                bound = self._bind(origin, given) | bound
        return bound

    def _record(self, cls: Any, args: list[Shape]) -> Record:
        key = (cls, *args)
        if key in self._records:
            return self._records[key]
        hints, bound = self.hints(cls), self._bind(cls, args)
        record: Record
        if is_typeddict(cls):
            record, names = Record(cls.__name__), list(hints)
            record.optional = {name for name in names if _may_be_absent(cls, name, hints[name])}
        else:
            record = instance = Instance(cls)
            names = [field.name for field in instance.attributes]
        if args:
            record.name += f"[{', '.join(arg.name for arg in args)}]"
        self._records[key] = record
        for name in names:
            try:
                if name not in hints:
                    raise Unstorable("it has no annotation")
                record.fields[name] = self._shape(hints[name], bound)
            except Unstorable as error:
                del self._records[key]
                raise Unstorable(f"{cls.__name__}.{name}: {error}") from None
        return record

    def _model(self, cls: Any) -> Shape:
        if models.has_own_form(cls):
            load = partial(models.load_model, cls)
            return Custom(Registration(cls, Any, models.dump_model, load), ANY)
        if cls not in self._records:
            record = self._records[cls] = models.Model(cls)
            for name, field in cls.model_fields.items():
                plain = not models.has_own_field_form(cls, name)
                record.fields[name] = self._model_field(field.annotation) if plain else ANY
        return self._records[cls]

    def _model_field(self, annotation: Any) -> Shape:
        """The field's shape where Pydantic stores it as Stepwell would, else `Any`."""
        origin, args = get_origin(annotation), get_args(annotation)
        if origin is list and args:
            return Items(list, self._model_field(args[0]))
        if origin in _UNIONS and len(args) == 2 and type(None) in args:
            return self._union([self._model_field(arg) for arg in args])
        if annotation in _STORED_ALIKE_BY_PYDANTIC:
            return SCALARS[annotation]
        is_enum = isinstance(annotation, enum.EnumType) and not issubclass(annotation, enum.Flag)
        values = [member.value for member in annotation] if is_enum else args
        if (is_enum or origin is Literal) and all(type(v) in (str, int) for v in values):
            return self.of(annotation)
        return self._model(annotation) if models.is_model(annotation) else ANY


def _literal(values: Sequence[object]) -> Choice:
    return Choice("Literal", [value for value in values if value is not None])


def _may_be_absent(cls: Any, name: str, hint: Any) -> bool:
    # `__optional_keys__` misses the qualifiers inside string annotations.
    while (origin := get_origin(hint)) in _WRAPPERS:
        if origin in (Required, NotRequired):
            return origin is NotRequired
        hint = get_args(hint)[0]
    return name in cls.__optional_keys__
