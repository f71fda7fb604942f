"""The closed set of what one workflow's locals may be. Nothing is pickled or imported by name."""

import collections
import contextlib
import enum
import fractions
import logging
import math
import re
import sys
import types
import typing
import zoneinfo
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from stepwell.errors import StepwellError
from stepwell.graph.flow import Definition
from stepwell.graph.parts import Signal
from stepwell.graph.signatures import NodeContext
from stepwell.values.annotations import Shapes, unwrapped
from stepwell.values.custom import REGISTRATIONS
from stepwell.values.hints import read_hints
from stepwell.values.scalars import SCALARS
from stepwell.values.shape import Json, Misfit, Unstorable, type_name
from stepwell.workflows.frames import exceptions, forms, instances, iterators
from stepwell.workflows.frames.forms import Form, Parts

CONSTANT = "@"
LONGEST_INLINE = 64
NOT_INLINE: Any = object()
_DEEPEST_SEARCH = 3
_SMALL: dict[type, tuple[Callable[[Any], Json], Callable[[Json], Any]]] = {
    range: (lambda r: [r.start, r.stop, r.step], lambda stored: range(*stored)),
    complex: (repr, complex),
    fractions.Fraction: (lambda f: [f.numerator, f.denominator], lambda s: fractions.Fraction(*s)),
    re.Pattern: (lambda p: [SCALARS[str].encode(p.pattern), p.flags], lambda s: re.compile(*s)),
    zoneinfo.ZoneInfo: (lambda zone: SCALARS[str].encode(zone.key), zoneinfo.ZoneInfo),
}
_TAGGED: dict[str, tuple[type, Any, Any]] = {
    shape.name: (shape.cls, shape.encode, shape.decode) for shape in SCALARS.values()
}
_TAGGED |= {cls.__name__: (cls, *functions) for cls, functions in _SMALL.items()}


def _logger_name(logger: logging.Logger) -> str:
    if logging.getLogger(logger.name) is not logger:
        raise Unstorable("a logger can be stored only if it is from logging.getLogger()")
    return logger.name


_TAGGED |= {
    cls.__name__: (cls, _logger_name, logging.getLogger)
    for cls in (logging.Logger, logging.RootLogger)
}
_BUILT_IN = {**forms.BY_CLASS, **iterators.BY_CLASS}


@attrs.frozen
class Literal:
    """A part that is JSON already. It has changed only if it is not equal."""

    stored: Json


class Catalog:
    def __init__(self, namespace: Mapping[str, Any] | None = None) -> None:
        self.flows: dict[str, Definition[Any, Any]] = {}
        self.signals: dict[str, Signal[Any]] = {}
        self.exceptions = dict(exceptions.ALWAYS_KNOWN)
        self.faults: list[str] = []
        self._namespace, self._shapes = namespace or {}, Shapes(namespace)
        self._constants: dict[str, Any] = {}
        self._constant_names: dict[int, str] = {}
        self._classes: dict[type, str] = {}
        self._tagged = dict(_TAGGED)
        self._encoders = {cls: (name, encode) for name, (cls, encode, _) in _TAGGED.items()}
        self._forms = dict(_BUILT_IN)
        self._named = {f.name: f for f in [*_BUILT_IN.values(), *forms.BY_FACTORY.values()]}
        self._named["exception"] = exceptions.exception_form(self.exceptions, self._can_store)
        self._add_form(bytes, self._whole("long bytes", bytes, is_mutable=False))
        self._add_class(types.SimpleNamespace)

    @classmethod
    def of(
        cls, function: Any, mentioned: Mapping[str, Any], namespace: Mapping[str, Any]
    ) -> "Catalog":
        """For a step or a workflow, and all that it names."""
        catalog = cls(namespace)
        catalog._add_annotations_of(function)
        for name, value in sorted(mentioned.items(), key=lambda named: named[0]):
            catalog._add(name, value, 0)
        return catalog

    def _add(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, Definition):
            name = f"flow {value.name}"
            self._add_unique(self.flows, value, "steps or flows")
            self._add_annotations_of(value)
        elif isinstance(value, Signal):
            name = f"signal {value.name}"
            self._add_unique(self.signals, value, "signals")
        elif type(value) in (dict, list, tuple, set, frozenset) and depth < _DEEPEST_SEARCH:
            is_dict = type(value) is dict
            for key, item in list(value.items() if is_dict else enumerate(value)):
                if type(item) not in SCALARS:
                    self._add(
                        f"{name}[{key!r}]" if type(key) in (str, int) else name, item, depth + 1
                    )
        elif isinstance(value, type) or typing.get_origin(value):
            self.add_annotation(value)
        elif type(value) is types.FunctionType:
            # In `if is_transient(error)`, a stand-in would fail the helper's `isinstance`.
            for cls in exceptions.named_by(value, depth=2):
                self.exceptions.setdefault(exceptions.full_name(cls), cls)
        # A value is stored as such. So is all data inside a container, which a deploy may change.
        is_value = type(value) in (*SCALARS, *_SMALL, tuple, frozenset) or isinstance(
            value, enum.Enum
        )
        if not is_value and (not depth or callable(value) or isinstance(value, Signal)):
            self._constants.setdefault(name, value)
            if self._constants[name] is value:
                self._constant_names.setdefault(id(value), name)

    def _add_unique(self, table: dict[str, Any], value: Any, kinds: str) -> None:
        if table.setdefault(value.name, value) is not value:
            self.faults.append(f"it names two {kinds} called {value.name!r}; give one another name")

    def _add_annotations_of(self, flow: Any) -> None:
        with contextlib.suppress(StepwellError):  # It says so itself when it compiles.
            hints = getattr(flow, "hints", None)
            if hints is None:
                flow.compile()
            for annotation in [flow._parts.state] if hints is None else hints.values():
                self.add_annotation(annotation)

    def add_annotation(self, annotation: Any, depth: int = 0) -> None:
        if depth > 50:  # An alias may name itself.
            return
        if (plain := unwrapped(annotation)) is not annotation:
            self.add_annotation(plain, depth + 1)
        for part in typing.get_args(annotation):
            self.add_annotation(type(part) if isinstance(part, enum.Enum) else part, depth + 1)
        if isinstance(cls := typing.get_origin(annotation) or annotation, type):
            self._add_class(cls)

    def _add_class(self, cls: type[Any]) -> None:
        if issubclass(cls, BaseException):
            self.exceptions[exceptions.full_name(cls)] = cls
        elif (
            issubclass(cls, NodeContext)
            or cls in self._classes
            or (cls not in REGISTRATIONS and (cls in SCALARS or cls in self._forms))
        ):
            return
        name = cls.__qualname__.rpartition("<locals>.")[2]
        while name in self._named or name in self._tagged or name in forms.SEQUENCES:
            name = f"{cls.__module__}.{name}"
        if cls in self._classes:
            return
        self._classes[cls] = name
        if cls in REGISTRATIONS:
            self._encoders.pop(cls, None)
            self._add_form(cls, self._whole(name, cls, is_mutable=not REGISTRATIONS[cls].immutable))
        elif issubclass(cls, enum.Enum):
            is_flag = issubclass(cls, enum.Flag)
            self._tagged[name] = (
                cls,
                lambda m: m.value if is_flag else m.name,
                cls if is_flag else cls.__getitem__,
            )
            self._encoders[cls] = name, self._tagged[name][1]
        elif cls.__module__.startswith("pydantic_core") and cls.__name__.endswith("Url"):
            self._tagged[name], self._encoders[cls] = (cls, _url_text, cls), (name, _url_text)
        elif not issubclass(cls, BaseException) and (form := instances.instance_form(name, cls)):
            self._add_form(cls, form)
        fields = getattr(cls, "__pydantic_fields__", None)
        with contextlib.suppress(Unstorable):
            hints = (
                {n: f.annotation for n, f in fields.items()}
                if fields
                else read_hints(cls, self._namespace)
            )
            for annotation in hints.values() if not isinstance(cls, enum.EnumType) else ():
                self.add_annotation(annotation)

    def _add_form(self, cls: type, form: Form) -> None:
        self._forms[cls] = self._named[form.name] = form

    def _whole(self, name: str, cls: type, *, is_mutable: bool) -> Form:
        """For a type that has a stored form of its own."""
        shape = self._shapes.of(cls)

        def parts(value: Any, _: Parts) -> Parts:
            try:
                return [Literal(shape.encode(value))]
            except Misfit as misfit:
                raise Unstorable(misfit.problem) from None

        return Form(name, parts, lambda parts: shape.decode(parts[0].stored), is_mutable=is_mutable)

    def describe(self) -> Json:
        """The classes that declare fields. A change to them is a new version of the workflow."""
        found = {name: instances.field_names(cls) for cls, name in self._classes.items()}
        enums = (cls for cls in self._classes if isinstance(cls, enum.EnumType))
        found |= {self._classes[cls]: sorted(cls.__members__) for cls in enums}
        own = {name for cls, name in self._classes.items() if _is_the_users(cls)}
        return {name: fields for name, fields in sorted(found.items()) if fields and name in own}

    def is_constant(self, value: object) -> bool:
        return id(value) in self._constant_names

    def inline(self, value: Any) -> Json:
        """The stored form of a value that needs no cell, or `NOT_INLINE`. Raises `Unstorable`."""
        cls = type(value)
        if name := self._constant_names.get(id(value)):
            return {CONSTANT: name}
        if cls is Literal:
            return {"": value.stored}
        if cls not in self._encoders or (cls in (str, bytes) and len(value) > LONGEST_INLINE):
            return NOT_INLINE
        name, encode = self._encoders[cls]
        try:
            stored = encode(value)
        except Misfit as misfit:
            raise Unstorable(misfit.problem) from None
        is_plain = cls in (str, int) or (cls is float and math.isfinite(value))
        return stored if is_plain else {name: stored}

    def from_inline(self, stored: dict[str, Json]) -> Any:
        [(name, value)] = stored.items()
        if name == CONSTANT and value not in self._constants:
            raise Unstorable(f"the workflow no longer names {value}")
        if name in (CONSTANT, ""):
            return self._constants[value] if name else Literal(value)
        if name not in self._tagged:
            raise Unstorable(f"the workflow no longer names the class {name}")
        return self._tagged[name][2](value)

    def form_of(self, value: Any) -> Form:
        if form := self._forms.get(cls := type(value)):
            return form
        if isinstance(value, BaseException):
            return self._named["exception"]
        if cls is collections.deque:
            return forms.deque_form(value.maxlen)
        if cls is collections.defaultdict and value.default_factory in forms.BY_FACTORY:
            return forms.BY_FACTORY[value.default_factory]
        raise Unstorable(self._why_not(value))

    def form_named(self, name: str) -> Form:
        if name.startswith("deque "):
            return forms.deque_form(None if name.endswith("None") else int(name[6:]))
        if name not in self._named:
            raise Unstorable(f"the workflow no longer names the class {name}")
        return self._named[name]

    def _why_not(self, value: Any) -> str:
        name, cls = type_name(value), type(value)
        if isinstance(value, Iterator | collections.abc.MappingView) and not hasattr(value, "read"):
            return f"a {name} cannot be stored; wrap it in list()"
        if isinstance(value, NodeContext):
            return "a context is for one attempt; call context() again after the await"
        if cls is collections.defaultdict:
            return "a defaultdict can be stored only if its factory is a built-in, such as list"
        if callable(value):
            return "a function or a class can be stored only if the workflow names it from outside"
        if cls not in self._classes and instances.instance_form("", cls):
            return (
                f"the class {name} is not one that the workflow knows; name it in the function, as "
                "in an annotation, or set the local to None once it has been used"
            )
        return f"a {name} cannot be stored; make it again after the await, or see register_type"

    def _can_store(self, value: Any) -> bool:
        pending, seen = [value], set()
        try:
            while pending:
                part = pending.pop()
                if part is None or id(part) in seen or type(part) is str:
                    continue
                if isinstance(part, BaseException):  # Whatever it holds, it can be stored.
                    continue
                if self.inline(part) is NOT_INLINE:
                    seen.add(id(part))
                    pending += self.form_of(part).parts(part, [])
        except Unstorable:
            return False
        return True


def _url_text(url: Any) -> str:
    """Pydantic's URL classes each hold one that has no attributes."""
    if str(type(url)(text := str(url))) != text:
        raise Unstorable("this URL would come back changed; keep it as a str")
    return text


def _is_the_users(cls: type) -> bool:
    """Those of Python and of Stepwell differ from version to version."""
    return cls.__module__.partition(".")[0] not in {
        *sys.stdlib_module_names,
        "stepwell",
        "pydantic",
    }
