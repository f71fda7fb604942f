"""Exceptions, by their classes, their message and those of their attributes that can be stored."""

import asyncio
import builtins
import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from stepwell import errors
from stepwell.values.shape import Unstorable
from stepwell.workflows.frames import validation
from stepwell.workflows.frames.forms import Form, Parts, flat, named
from stepwell.workflows.frames.instances import attributes, set_attributes, slots_of

_LINEAGE = "_stepwell_classes"
_MESSAGE = "_stepwell_message"
"""The attribute that has the message of a rebuilt exception whose class would give another."""
_FIELDS: Mapping[type, tuple[str, ...]] = {
    OSError: ("errno", "strerror", "filename", "filename2"),
    ImportError: ("name", "path"),
    AttributeError: ("name",),
    NameError: ("name",),
}
"""What built-in exceptions keep in neither their `args` nor their `__dict__`."""


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


ALWAYS_KNOWN: Mapping[str, type[BaseException]] = {
    full_name(cls): cls
    for cls in [*vars(builtins).values(), *vars(errors).values(), asyncio.CancelledError]
    if isinstance(cls, type) and issubclass(cls, BaseException)
}


def named_by(helper: types.FunctionType, depth: int) -> Iterator[type[BaseException]]:
    """The exception classes that a plain function may test for, itself or through others."""
    codes, found = [helper.__code__], list[Any]()
    for code in codes:
        codes += [inner for inner in code.co_consts if type(inner) is types.CodeType]
    for cell in helper.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            found.append(cell.cell_contents)
    names, seen = {name for code in codes for name in code.co_names}, set()
    found += [helper.__globals__.get(name) for name in names]
    for value in found:
        if id(value) in seen:
            continue
        seen.add(id(value))
        # Not `isinstance`, which would wake a lazy proxy.
        if issubclass(kind := type(value), type) and issubclass(value, BaseException):
            yield value
        elif kind is tuple:
            found += value
        elif issubclass(kind, types.ModuleType):
            found += map(vars(value).get, names)
        elif kind is types.FunctionType and depth:
            yield from named_by(value, depth - 1)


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
        found = _attributes(error)
        if validation.is_validation_error(type(error)) and validation.DETAILS not in found:
            found[validation.DETAILS] = validation.details_of(error)
        cause = None if _leads_to(error.__cause__, error) else error.__cause__
        kept = [(k, v) for k, v in found.items() if can_store(v) and not _leads_to(v, error)]
        message, args = message_of(error), error.args if can_store(error.args) else None
        if isinstance(error, BaseExceptionGroup):  # Its `args` are whatever it was called with.
            args = error.message, list(error.exceptions)
        # If it cannot be made again, that must not come to light only at a restart.
        rebuild(known, lineage(type(error)), message, args, dict(kept))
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


def _fields(cls: type) -> dict[str, Any]:
    return {n: vars(base)[n] for base in cls.__mro__ for n in _FIELDS.get(base, ())}


def _attributes(error: BaseException) -> dict[str, Any]:
    fields = {name: field.__get__(error) for name, field in _fields(type(error)).items()}
    given = {name: value for name, value in fields.items() if value is not None}
    return given | attributes(error, slots_of(type(error)))


def _leads_to(part: object, error: BaseException) -> bool:
    """Exceptions and tuples are made from their parts, so they cannot hold each other."""
    pending, seen = [part], set()
    while pending:
        if (part := pending.pop()) is error:
            return True
        if id(part) not in seen:
            seen.add(id(part))
            if isinstance(part, BaseException):
                pending += [part.__cause__, *part.args, *_attributes(part).values()]
            elif isinstance(part, tuple):
                pending += part
    return False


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
    except Exception:  # A class's own hooks may raise anything.
        raise Unstorable(
            f"a {names[0]} cannot be rebuilt; catch it where it is raised, and raise your own"
        ) from None
    return error


def _make(
    cls: type[BaseException], args: tuple[Any, ...], given: Mapping[str, Any]
) -> BaseException:
    """The class's own `__init__` may take other arguments than the `args` that it leaves."""
    base: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    if validation.is_validation_error(cls):
        error = validation.from_details(cls, given.get(validation.DETAILS))
    else:
        error = base.__new__(cls, *args)
    try:
        base.__init__(error, *args)
    except TypeError:
        error.args = args
    set_attributes(error, _fields(cls) | slots_of(cls), dict(given))
    return error


@functools.lru_cache(maxsize=256)
def _stand_in(classes: str, bases: Any) -> type[BaseException]:
    def text(self: BaseException) -> str:
        return str(vars(self)[_MESSAGE] if _MESSAGE in vars(self) else bases[0].__str__(self))

    module, _, name = classes.split()[0].rpartition(".")
    return type(name, bases, {_LINEAGE: classes, "__str__": text, "__module__": module})
