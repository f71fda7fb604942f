"""A function's arguments as one storable record, and the way from a call to that and back."""

import types
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from stepwell.errors import InvalidArgument
from stepwell.graph.signatures import NodeContext, module_of, names_for
from stepwell.values.annotations import Shapes
from stepwell.values.hints import read_hints, read_signature
from stepwell.values.records import Record
from stepwell.values.scalars import SCALARS
from stepwell.values.shape import Json, Misfit, Unstorable

RETURN = "return"
_PLAIN = [SCALARS[cls] for cls in (int, str, bool)]
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Parameters:
    """Arguments are a dict by parameter. Those that have their default are left out."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        try:
            self.signature = read_signature(function)
        except (TypeError, ValueError):
            raise InvalidArgument(f"{function!r} is not a function") from None
        self._function, self._name = function, name
        parameters = self.signature.parameters.values()
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        kinds = {p.kind: p.name for p in parameters}
        self.rest, self.extra = (
            kinds.get(Parameter.VAR_POSITIONAL),
            kinds.get(Parameter.VAR_KEYWORD),
        )
        self._positional = [p.name for p in parameters if p.kind in _POSITIONAL]
        self._are_all_positional = len(self._positional) == len(parameters)
        self._are_all_named = not (self.rest or self.extra or Parameter.POSITIONAL_ONLY in kinds)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Raises `TypeError`, as a call of the function would."""
        if self._are_all_positional and not kwargs and len(args) == len(self._positional):
            given = dict(zip(self._positional, args, strict=True))
        else:
            try:
                given = dict(self.signature.bind(*args, **kwargs).arguments)
            except TypeError as error:
                raise TypeError(f"{self._name}(): {error}") from None
        for name, default in self.defaults.items():
            if given.get(name, default) is default:
                given.pop(name, None)
        return given

    def complete(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A value for every parameter."""
        empty: dict[str | None, Any] = {self.rest: (), self.extra: {}}
        return {k: v for k, v in empty.items() if k} | self.defaults | dict(given)

    def call(self, function: Callable[..., Any], given: Mapping[str, Any], *first: Any) -> Any:
        """Call the function, or one that takes `first` and then the same arguments."""
        if self._are_all_named and not first and function is self._function:
            return function(**given)
        named = self.complete(given)
        args = [*map(named.pop, self._positional), *named.pop(self.rest or "", ())]
        extra = named.pop(self.extra or "", {})
        return function(*first, *args, **named, **extra)

    def hints(self, namespace: Mapping[str, Any]) -> dict[str, Any]:
        """The type of each argument, and under `RETURN` that of the result."""
        given = {name: p.annotation for name, p in self.signature.parameters.items()}
        given[RETURN] = self.signature.return_annotation
        written = {name: Any if hint is Parameter.empty else hint for name, hint in given.items()}
        body = {"__annotations__": written, "__module__": module_of(self._function)}
        hints = read_hints(type(self._name, (), body), names_for(self._function, namespace))
        for name, hint in hints.items():
            if isinstance(cls := getattr(hint, "__origin__", hint), type) and issubclass(
                cls, NodeContext
            ):
                raise Unstorable(f"its parameter {name!r} is a Context: call context() instead")
        if self.rest:
            hints[self.rest] = types.GenericAlias(tuple, (hints[self.rest], ...))
        if self.extra:
            hints[self.extra] = types.GenericAlias(dict, (str, hints[self.extra]))
        return hints


class Arguments(Record):
    def __init__(self, parameters: Parameters, hints: Mapping[str, Any], shapes: Shapes) -> None:
        super().__init__("arguments")
        self._parameters = parameters
        self.optional = {*parameters.complete({})}
        for name in parameters.signature.parameters:
            try:
                self.fields[name] = shapes.of(hints[name])
                self.constrain(name, shapes.constraint(hints[name]))
            except Unstorable as error:
                raise Unstorable(f"its parameter {name!r}: {error}") from None

        self.are_plain = all(shape in _PLAIN for shape in self.fields.values())
        """Whether the stored form of each is the value itself, which cannot be changed."""

    def _constant_defaults(self) -> dict[str, Any]:
        return self._parameters.complete({})

    def encode(self, value: Any) -> Json:
        """Defaults are stored too, so that a limit's key and a repeated start see them."""
        if type(value) is not dict:
            raise Misfit("expected the arguments by name, in a dict; or call the function itself")
        stored = super().encode(value)
        return stored | {name: v for name, v in self.defaults.items() if name not in stored}
