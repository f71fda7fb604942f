"""From annotations to shapes. Types come from here, never from stored data."""

import enum
import operator
import types
import typing
from collections import Counter, OrderedDict, abc, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from functools import partial, reduce
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import (
    Annotated,
    Any,
    Final,
    Literal,
    LiteralString,
    NotRequired,
    Required,
    Self,
    TypeVar,
    get_args,
    get_origin,
)
from uuid import UUID

import attrs
import typing_extensions
from typing_extensions import ReadOnly, is_typeddict

from stepwell.values import constraints, models
from stepwell.values.constraints import Constraint
from stepwell.values.containers import ANY, DICTS, Anything, Entries, Fixed, Items, Members
from stepwell.values.custom import REGISTRATIONS, Custom, Registration
from stepwell.values.equipped import DefaultDict, Deque
from stepwell.values.hints import read_hints
from stepwell.values.records import Instance, Record, is_class_with_fields, is_named_tuple
from stepwell.values.scalars import INT, NONE, PATH, SCALARS, STR, Choice
from stepwell.values.shape import Shape, Unstorable
from stepwell.values.unions import Nullable, OneOf, without_none

_Bindings = dict[Any, Shape]
_WRAPPERS = (Annotated, Final, Required, NotRequired, ReadOnly)
_UNIONS = (typing.Union, types.UnionType)
_ALIASES = (typing_extensions.TypeAliasType, getattr(typing, "TypeAliasType", ()))
_STORED_ALIKE_BY_PYDANTIC = (type(None), bool, int, float, str, Decimal, UUID, date, datetime)
# The TypedDicts of API clients use these, and their users cannot edit them.
_CONCRETE: dict[type, type] = {
    **dict.fromkeys([abc.Iterable, abc.Collection, abc.Sequence, abc.MutableSequence], list),
    **dict.fromkeys([abc.Mapping, abc.MutableMapping], dict),
    Path: PATH.cls,
}
_LITERAL = "Literal"


def unwrapped(annotation: Any) -> Any:
    """What an alias, a `NewType` or a qualifier stands for, one layer down; else `annotation`."""
    origin = get_origin(annotation)
    if origin in _WRAPPERS:
        return get_args(annotation)[0]
    if isinstance(annotation, typing.NewType):
        return annotation.__supertype__
    return annotation.__value__ if isinstance(origin or annotation, _ALIASES) else annotation


class Shapes:
    """Builds the shapes of one flow. `namespace` resolves names that a function defined.

    One type has one shape, however it is spelt, so `is` compares types.
    """

    def __init__(self, namespace: Mapping[str, Any] | None = None) -> None:
        self._namespace = dict(namespace or {})
        self._known: dict[Any, Shape] = {}

    def of(self, annotation: Any) -> Shape:
        try:
            return self._shape(annotation, {})
        except RecursionError:
            raise Unstorable(
                "only a class or a TypedDict may refer to itself; for any JSON, use Any"
            ) from None

    def hints(self, cls: type) -> dict[str, Any]:
        """The annotations of `cls`, with strings resolved and `Annotated` kept."""
        return read_hints(cls, self._namespace)

    def constraint(
        self, annotation: Any, bound: Mapping[Any, Constraint | None] | None = None
    ) -> Constraint | None:
        """What the metadata in a storable annotation asks of a value. A record checks its own."""
        origin, args = get_origin(annotation), get_args(annotation)
        inner = partial(self.constraint, bound=bound)
        if origin is Annotated:
            stated = [found for extra in args[1:] for found in constraints.constraints_in(extra)]
            return constraints.all_of([inner(args[0]), *stated])
        if isinstance(annotation, TypeVar):
            return bound.get(annotation) if bound else None
        if isinstance(alias := origin or annotation, _ALIASES):
            given = dict(zip(alias.__type_params__, map(inner, args), strict=False))
            return self.constraint(unwrapped(annotation), given)
        if (plain := unwrapped(annotation)) is not annotation:
            return inner(plain)
        found = [] if origin is Literal else [inner(arg) for arg in args]
        if not any(found):
            return None
        if origin in _UNIONS:
            if len(args) == 2 and type(None) in args:
                return constraints.unless_none(next(filter(None, found)))
            return constraints.on_members([*zip(map(self.of, args), found, strict=True)])
        cls = _CONCRETE.get(origin, origin)
        if cls in DICTS:
            keys, values = (found[0], None) if cls is Counter else found
            return constraints.all_of(
                [
                    keys
                    and constraints.on_parts(lambda value: zip(value, value, strict=True), keys),
                    values and constraints.on_parts(dict.items, values),
                ]
            )
        if cls is tuple and args[1:] != (...,):
            return constraints.all_of(
                constraints.at_position(n, c) for n, c in enumerate(found) if c
            )
        if cls in (list, tuple, set, frozenset, deque) and found[0]:
            return constraints.on_parts(enumerate, found[0])
        raise Unstorable(
            f"a constraint in a type argument of {cls.__name__} cannot be enforced: "
            "put it on a field"
        )

    def _once(self, make: Callable[..., Shape], *args: Any) -> Shape:
        if (make, *args) not in self._known:
            self._known[make, *args] = make(*args)
        return self._known[make, *args]

    def _shape(self, annotation: Any, bound: _Bindings) -> Shape:
        origin, args = get_origin(annotation), get_args(annotation)
        cls = origin or annotation
        shape = partial(self._shape, bound=bound)
        if annotation is None or isinstance(annotation, Shape):
            return annotation or NONE
        if annotation is LiteralString:
            return STR
        if annotation is Any or annotation is object:
            return ANY
        if origin is Literal:
            return self._union([self._literal(args)] + [NONE] * (None in args))
        if origin in _UNIONS:
            return self._union([shape(arg) for arg in args])
        if isinstance(annotation, TypeVar):
            return bound.get(annotation) or shape(_unbound(annotation))
        if annotation is Self and Self in bound:
            return bound[Self]
        if isinstance(cls, _ALIASES):
            alias: Any = cls
            given = dict(zip(alias.__type_params__, map(shape, args), strict=False))
            return self._shape(alias.__value__, given)
        if (inner := unwrapped(annotation)) is not annotation:
            return shape(inner)
        if isinstance(annotation, str | typing.ForwardRef):
            raise Unstorable(
                f"{annotation!r} cannot be resolved: only a class or a TypedDict may refer to "
                "itself, and only in its fields; for any JSON, use Any"
            )
        if origin is abc.Callable or not isinstance(cls, type):
            raise Unstorable(f"{annotation!r} is not a type that can be stored")
        if cls in REGISTRATIONS:
            return self._once(self._registered, cls)
        if cls is tuple and annotation not in (tuple, typing.Tuple) and args[1:] != (...,):  # noqa: UP006
            return self._once(Fixed, *map(shape, args))
        return self._class(_CONCRETE.get(cls, cls), [shape(arg) for arg in args if arg is not ...])

    def _registered(self, cls: type) -> Shape:
        registration = REGISTRATIONS[cls]
        stored, decode = self._shape(registration.stored_as, {}), registration.decode
        if constraint := self.constraint(registration.stored_as):

            def checked(value: Any) -> Any:
                if not constraints.READING_BACK.get():
                    constraint(value)
                return decode(value)

            registration = attrs.evolve(registration, decode=checked)
        return Custom(registration, stored)

    def _class(self, cls: type, args: list[Shape]) -> Shape:
        if cls in SCALARS:
            return SCALARS[cls]
        if cls in (list, tuple):
            return self._once(Items, cls, args[0] if args else ANY)
        if cls in (set, frozenset):
            return self._once(Members, cls, args[0] if args else ANY)
        if cls is dict and len(args) in (0, 2):
            return self._once(Entries, *(args or (STR, ANY)))
        if cls is OrderedDict and len(args) in (0, 2):
            return self._once(Entries, *(args or (STR, ANY)), cls)
        if cls is Counter and len(args) < 2:
            return self._once(Entries, args[0] if args else STR, INT, cls)
        if cls is defaultdict and len(args) in (0, 2):
            return self._once(DefaultDict, *(args or (STR, ANY)))
        if cls is deque:
            return self._once(Deque, args[0] if args else ANY)
        if cls is PurePath:  # No value has just this class, so each must say which it has.
            return self._union([self.of(kind) for kind in (Path, PurePosixPath, PureWindowsPath)])
        if issubclass(cls, enum.Flag):
            return self._once(_flag, cls)
        if issubclass(cls, enum.Enum):
            return self._once(Choice, cls.__name__, cls)
        models.check_version(cls)
        if models.is_model(cls):
            return self._model(cls)
        if is_typeddict(cls) or is_class_with_fields(cls) or is_named_tuple(cls):
            return self._record(cls, args)
        remedy = "use set or frozenset" if cls is abc.Set else "see stepwell.register_type"
        raise Unstorable(f"{cls.__name__} cannot be stored: {remedy}")

    def _literal(self, values: Sequence[object]) -> Shape:
        choice = Choice(_LITERAL, [value for value in values if value is not None])
        return self._known.setdefault(frozenset((type(v), v) for v in choice.values), choice)

    def _union(self, shapes: list[Shape]) -> Shape:
        if anything := [shape for shape in shapes if isinstance(shape, Anything)]:
            return anything[0]
        members: dict[str, Shape] = {}
        literals: list[object] = []
        for shape in map(without_none, shapes):
            for member in shape.parts() if isinstance(shape, OneOf) else [shape]:
                if isinstance(member, Choice) and member.name == _LITERAL:
                    literals += member.values
                elif members.setdefault(member.name, member) is not member:
                    raise Unstorable(f"a union has two members named {member.name}")
        # In `Literal["auto"] | str`, "auto" must have one stored form, whoever gives it.
        covered = {cls for cls, scalar in SCALARS.items() if scalar in members.values()}
        covered |= {
            type(m.values[0]) for m in members.values() if isinstance(m, Choice) and m.values
        }
        members[_LITERAL] = self._literal([v for v in literals if type(v) not in covered])
        members = {tag: m for tag, m in members.items() if m is not NONE and m.kinds}
        if not members:
            return NONE
        inner = next(iter(members.values()))
        if len(members) > 1:
            inner = self._known.setdefault(frozenset(members.values()), OneOf(members))
        optional = any(type(None) in shape.kinds for shape in shapes)
        return self._once(Nullable, inner) if optional else inner

    def _record(self, cls: Any, args: list[Shape]) -> Shape:
        key = (cls, *args)
        if key in self._known:
            return self._known[key]
        hints = self.hints(cls)
        record: Record
        if is_typeddict(cls):
            record, names = Record(cls.__name__), list(hints)
            record.optional = {name for name in names if _may_be_absent(cls, name, hints[name])}
        else:
            record = instance = Instance(cls)
            names = [field.name for field in instance.attributes]
        record.name = _generic_name(cls, args)
        bound = dict(zip(getattr(cls, "__parameters__", ()), args, strict=False))
        bound[Self] = self._known[key] = record
        for name in names:
            try:
                if name not in hints and not is_named_tuple(cls):
                    raise Unstorable("it has no annotation")
                record.fields[name] = self._shape(hints.get(name, Any), bound)
                if not hasattr(cls, "__pydantic_validator__"):  # That checks them itself.
                    record.constrain(name, self.constraint(hints.get(name)))
            except Unstorable as error:
                del self._known[key]
                raise Unstorable(f"{cls.__name__}.{name}: {error}") from None
        return record

    def _model(self, cls: Any) -> Shape:
        if cls in self._known:
            return self._known[cls]
        models.complete(cls, self._namespace)
        # Pydantic's own name for a generic model changes with the spelling and with Python.
        generic = cls.__pydantic_generic_metadata__
        name = _generic_name(generic["origin"] or cls, [*map(self._model_field, generic["args"])])
        if models.has_own_form(cls):
            return self._known.setdefault(cls, models.in_own_form(cls, name))
        model = models.Model(cls, name)
        if self._known.setdefault(cls, model) is model:
            for name, field in cls.model_fields.items():
                own = models.has_own_field_form(cls, name)
                model.fields[name] = models.UNKNOWN if own else self._model_field(field.annotation)
        return self._known[cls]

    def _model_field(self, annotation: Any) -> Shape:
        """The field's shape where Pydantic stores it as Stepwell would."""
        origin, args = get_origin(annotation), get_args(annotation)
        if origin is list and args:
            return self._once(Items, list, self._model_field(args[0]))
        if origin is dict and args and args[0] is str:
            return self._once(Entries, STR, self._model_field(args[1]))
        if origin in _UNIONS and len(args) == 2 and type(None) in args:
            return self._union([self._model_field(arg) for arg in args])
        if annotation is Any:
            return ANY
        if annotation in _STORED_ALIKE_BY_PYDANTIC:
            return SCALARS[annotation]
        is_enum = isinstance(annotation, enum.EnumType) and not issubclass(annotation, enum.Flag)
        values = [member.value for member in annotation] if is_enum else args
        if (is_enum or origin is Literal) and all(type(v) in (str, int) for v in values):
            return self._class(annotation, []) if is_enum else self._literal(values)
        return self._model(annotation) if models.is_model(annotation) else models.UNKNOWN


def _generic_name(cls: type, args: list[Shape]) -> str:
    return f"{cls.__name__}[{', '.join(arg.name for arg in args)}]" if args else cls.__name__


def _unbound(variable: Any) -> Any:
    """What a type variable stands for in a generic class that is named without arguments."""
    if getattr(variable, "has_default", bool)():
        return variable.__default__
    if variable.__constraints__:
        return typing.Union[variable.__constraints__]  # noqa: UP007
    return variable.__bound__ or Any


def _flag(cls: type[enum.Flag]) -> Shape:
    """By its members' names, so that a sender without the class cannot give an unknown bit."""
    registration = Registration(
        cls,
        frozenset,
        lambda flag: frozenset(member.name for member in flag),
        lambda names: reduce(operator.or_, [cls[name] for name in names], cls(0)),
        immutable=True,
    )
    return Custom(registration, Members(frozenset, Choice(cls.__name__, [m.name for m in cls])))


def _may_be_absent(cls: Any, name: str, hint: Any) -> bool:
    # `__optional_keys__` misses the qualifiers inside string annotations.
    while (origin := get_origin(hint)) in _WRAPPERS:
        if origin in (Required, NotRequired):
            return origin is NotRequired
        hint = get_args(hint)[0]
    return name in cls.__optional_keys__
