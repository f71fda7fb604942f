"""Reads a class's annotations as a type checker would."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, get_args, get_origin

from typing_extensions import Format, get_annotations, get_type_hints, is_typeddict

from stepwell.values.shape import Unstorable


def read_signature(function: Callable[..., Any]) -> inspect.Signature:
    """A deferred annotation that cannot be evaluated yet is left as a `ForwardRef`."""
    if sys.version_info >= (3, 14):
        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def _annotations(cls: type) -> Mapping[str, Any]:
    return get_annotations(cls, format=Format.FORWARDREF)


def read_hints(cls: type, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The annotations of `cls`: strings resolved, `Annotated` kept, generic bases filled in."""
    # A class of the same function hides one of the module. Other names are added only when they
    # are missed, since the function that they come from need not be the one that defined `cls`.
    scope = cls.__qualname__.rpartition(".")[0]
    local = {
        name: value
        for name, value in {**namespace, cls.__name__: cls}.items()
        if "<locals>" in scope
        and isinstance(value, type)
        and value.__qualname__ == f"{scope}.{name}"
    }
    while True:
        try:
            hints = get_type_hints(cls, None, local or None, True)
            return {name: _inherited(cls, name, hint) for name, hint in hints.items()}
        except NameError as error:
            known = {**namespace, **_class_names(cls)}
            if error.name in local or error.name not in known:
                raise Unstorable(
                    f"an annotation of {cls.__name__} names {error.name!r}, which is not defined "
                    "at run time in its module, or in the function that calls Flow()"
                ) from None
            local[error.name] = known[error.name]
        except Exception as error:
            raise Unstorable(f"an annotation of {cls.__name__} is invalid: {error}") from None


def _class_names(cls: type) -> dict[str, Any]:
    """What the bodies of `cls` and its bases can name. A field's default is not a type."""
    names: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        fields = _annotations(base)
        names |= {name: value for name, value in vars(base).items() if name not in fields}
        names |= {variable.__name__: variable for variable in getattr(base, "__parameters__", ())}
        names[base.__name__] = base
    return names


def _declares(cls: Any, name: str) -> bool:
    return any(name in _annotations(base) for base in getattr(cls, "__mro__", ()))


def _inherited(cls: type, name: str, hint: Any) -> Any:
    """`hint` in the type variables of `cls`. A base may use the same ones for other things."""
    # A TypedDict lists the annotations of its bases as its own.
    if name in _annotations(cls) and not is_typeddict(cls):
        return hint
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        origin = get_origin(base) or base
        if _declares(origin, name):
            given = dict(zip(getattr(origin, "__parameters__", ()), get_args(base), strict=False))
            hint = _inherited(origin, name, hint)
            if isinstance(hint, TypeVar):
                return given.get(hint, hint)
            variables = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
            return hint[tuple(given.get(v, v) for v in variables)] if variables else hint
    return hint
