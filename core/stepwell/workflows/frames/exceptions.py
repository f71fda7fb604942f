"""Exceptions, by their classes, their message and those of their attributes that can be stored."""

import asyncio
import builtins
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stepwell import errors
from stepwell.values.shape import Unstorable
from stepwell.workflows.frames.forms import Form, Parts, flat, named
from stepwell.workflows.frames.instances import attributes, set_attributes, slots_of

_LINEAGE = "_stepwell_classes"
_MESSAGE = "_stepwell_message"
"""The attribute that has the message of a rebuilt exception whose class would give another."""
_OS_ERROR_FIELDS = ("filename", "filename2")


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


ALWAYS_KNOWN: Mapping[str, type[BaseException]] = {
    full_name(cls): cls
    for cls in [*vars(builtins).values(), *vars(errors).values(), asyncio.CancelledError]
    if isinstance(cls, type) and issubclass(cls, BaseException)
}


def lineage(cls: type) -> str:
    """The names of a class and its bases."""
    own = (full_name(base) for base in cls.__mro__ if issubclass(base, BaseException))
    return vars(cls).get(_LINEAGE) or " ".join(own)


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def exception_form(
    known: Mapping[str, type[BaseException]], can_store: Callable[[Any], bool]
) -> Form:
    def parts(error: BaseException, _: Parts) -> Parts:
        found = attributes(error, slots_of(type(error)))
        if isinstance(error, OSError):
            found |= {
                n: getattr(error, n) for n in _OS_ERROR_FIELDS if getattr(error, n) is not None
            }
        cause = error.__cause__ if _has_end(error) else None
        message, kept = message_of(error), [(k, v) for k, v in found.items() if can_store(v)]
        args = error.args if can_store(error.args) else None
        return [
            "(classes)",
            lineage(type(error)),
            "(message)",
            message,
            "(args)",
            args,
            "(cause)",
            cause,
            *flat(kept),
        ]

    def build(parts: Parts) -> BaseException:
        classes, message, args, cause = parts[1:8:2]
        error = rebuild(known, classes, message, args, named(parts[8:]))
        if cause is not None:
            error.__cause__ = cause
        return error

    return Form("exception", parts, build)


def _has_end(error: BaseException | None) -> bool:
    for _ in range(50):
        error = error and error.__cause__
    return error is None


def rebuild(
    known: Mapping[str, type[BaseException]],
    classes: str,
    message: str,
    args: Iterable[Any] | None = None,
    given: Mapping[str, Any] | None = None,
) -> BaseException:
    """An exception of a class that is not `known` gets a stand-in, with the bases that are."""
    names = classes.split()
    bases: Any = tuple(known[name] for name in names if name in known)
    is_exact = names[0] in known
    try:
        cls = bases[0] if is_exact else _stand_in(classes, bases)
        error = _make(cls, (message,) if args is None else tuple(args), given or {})
        if message_of(error) != message:
            error = _make(_stand_in(classes, bases), error.args, given or {})
            vars(error)[_MESSAGE] = message
    except (TypeError, IndexError):
        raise Unstorable(
            f"a {names[0]} cannot be rebuilt; catch it where it is raised, and raise your own"
        ) from None
    return error


def _make(
    cls: type[BaseException], args: tuple[Any, ...], given: Mapping[str, Any]
) -> BaseException:
    """The class's own `__init__` may take other arguments than the `args` that it leaves."""
    base: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: BaseException = base.__new__(cls, *args)
    try:
        base.__init__(error, *args)
    except TypeError:
        error.args = args
    fields = {n: vars(OSError)[n] for n in _OS_ERROR_FIELDS} if isinstance(error, OSError) else {}
    set_attributes(error, slots_of(cls) | fields, dict(given))
    return error


@functools.lru_cache(maxsize=256)
def _stand_in(classes: str, bases: Any) -> type[BaseException]:
    def text(self: BaseException) -> str:
        return str(vars(self)[_MESSAGE] if _MESSAGE in vars(self) else bases[0].__str__(self))

    module, _, name = classes.split()[0].rpartition(".")
    return type(name, bases, {_LINEAGE: classes, "__str__": text, "__module__": module})
