"""What a callable's annotations say, be it a function, a method, a partial or an object."""

import functools
import inspect
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, get_args, get_origin

from typing_extensions import is_protocol

from stepwell.errors import InvalidArgument
from stepwell.values.annotations import unwrapped
from stepwell.values.hints import read_signature

_NAMES = re.compile(r"_?(ctx|context)")
_OUR_CONTEXT = re.compile(r"(?<![\w.])(stepwell\.|sw\.)?Context\b")


class NodeContext:
    """The base of `Context`, by which this layer knows that class in an annotation."""

    __slots__ = ()


def _innermost(function: Any) -> tuple[Any, type | None]:
    """The function that was written for a callable, and the class that it is a method of."""
    owner = None
    while True:
        function = inspect.unwrap(function)
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function):
            bound = function.__self__
            function, owner = function.__func__, bound if isinstance(bound, type) else type(bound)
        elif isinstance(function, type) and inspect.isfunction(function.__init__):  # type: ignore[misc]
            function, owner = function.__init__, function  # type: ignore[misc]
        elif inspect.isfunction(call := type(function).__call__):
            function, owner = call, type(function)
        else:
            return function, owner


def module_of(function: Callable[..., Any]) -> str | None:
    return getattr(_innermost(function)[0], "__module__", None)


def names_for(function: Callable[..., Any], local: Mapping[str, Any]) -> dict[str, Any]:
    """What the string annotations of `function` may name, with the `local` names of its flow."""
    written, owner = _innermost(function)
    module = sys.modules.get(module_of(function) or "")
    names = {**local, **getattr(written, "__globals__", vars(module) if module else {})}
    for cls in reversed(owner.__mro__) if owner else ():
        names |= {name: value for name, value in vars(cls).items() if isinstance(value, type)}
    for generic in (owner, written):
        names |= {p.__name__: p for p in getattr(generic, "__type_params__", ())}
    return names


def place_of(function: Callable[..., Any]) -> tuple[str, int, str]:
    """Where a callable was written: file, line and name. A module's name is no part of that."""
    written, _ = _innermost(function)
    if (code := getattr(written, "__code__", None)) is None:
        return "", 0, getattr(written, "__qualname__", type(written).__qualname__)
    return os.path.realpath(code.co_filename), code.co_firstlineno, code.co_qualname


def asks_for_context(function: Callable[..., Any], local: Mapping[str, Any]) -> bool | None:
    """What the second parameter says of being our context, or None if it says nothing.

    Its annotation decides. Its name does if any object would suit that.
    """
    parameters = list(read_signature(function).parameters.values())
    if len(parameters) < 2:
        return None
    second = parameters[1]
    is_named = bool(_NAMES.fullmatch(second.name))
    found = _members(second.annotation, names_for(function, local))
    texts = [member for member in found if isinstance(member, str)]
    classes = [member for member in found if isinstance(member, type)]
    if any(issubclass(cls, NodeContext) for cls in classes) or any(map(_OUR_CONTEXT.search, texts)):
        return True
    if texts and is_named and second.default is not second.empty:
        raise InvalidArgument(
            f"its parameter {second.name!r} may or may not be Stepwell's context, since "
            f"{texts[0]!r} is not defined at run time; import that, or drop the default"
        )
    is_open = any(cls in (Any, object, second.empty) or is_protocol(cls) for cls in classes)
    if is_open or not classes or len(classes) < len(found):
        return is_named or None
    return False


def _members(annotation: Any, names: dict[str, Any], depth: int = 0) -> list[Any]:
    """The types that an annotation allows, but for None. One that cannot be resolved stays text."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if depth > 20 or annotation is None or annotation is type(None):
        return []
    try:
        is_text = isinstance(annotation, str)
        inner = eval(annotation, names) if is_text else unwrapped(annotation)
    except Exception:  # It names something that only type checkers see.
        return [str(annotation)]
    if inner is not annotation:
        return _members(inner, names, depth + 1)
    if get_origin(annotation) in (typing.Union, types.UnionType):
        return [m for arg in get_args(annotation) for m in _members(arg, names, depth + 1)]
    return [get_origin(annotation) or annotation]
