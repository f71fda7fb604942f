"""The parts of a flow, as they were declared. Compiling checks them."""

import builtins
import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeAlias, overload

import attrs
from typing_extensions import TypeForm, TypeVar

from stepwell.errors import InvalidArgument
from stepwell.graph.limit import Limit
from stepwell.graph.retry import Retry
from stepwell.graph.signatures import asks_for_context
from stepwell.graph.upgrades import Step
from stepwell.limits import check_id
from stepwell.values.hints import read_signature


class Terminal(enum.Enum):
    """The type of `START` and `END`."""

    START = "__start__"
    END = "__end__"


START = Terminal.START
"""The source of the edges that fire when a run starts."""
END = Terminal.END
"""The target of an edge that ends its branch on purpose."""

Endpoint: TypeAlias = Callable[..., Any] | str | Terminal
Names: TypeAlias = str | Sequence[str]


T = TypeVar("T", default=Any)


@attrs.frozen(eq=False, init=False)
class Signal(Generic[T]):
    """A signal that workflows wait for, whose value is of `type`. Without one it has no value.

    One that comes before its wait is kept for it, unless `keep` is false. `was` gives its earlier
    names. A graph declares its own with `Flow.signal`.
    """

    name: str
    type: Any
    keep: bool
    was: tuple[str, ...]
    into: object = None
    flow: str | None = None

    @overload
    def __init__(
        self: "Signal[None]", name: str, *, keep: bool = ..., was: Names = ...
    ) -> None: ...
    @overload
    def __init__(
        self, name: str, type: "builtins.type[T]", *, keep: bool = ..., was: Names = ...
    ) -> None: ...
    @overload
    def __init__(
        self, name: str, type: TypeForm[T], *, keep: bool = ..., was: Names = ...
    ) -> None: ...
    def __init__(self, name: str, type: Any = None, *, keep: bool = True, was: Names = ()) -> None:
        self.__attrs_init__(check_id("a signal's name", name), type, bool(keep), former_names(was))

    @classmethod
    def _of_flow(cls, flow: str, name: str, into: object, keep: bool, was: Names) -> "Signal[Any]":
        signal: Signal[Any] = Signal(name, keep=keep, was=was)
        object.__setattr__(signal, "into", into)
        object.__setattr__(signal, "flow", flow)
        return signal


def former_names(was: Names) -> tuple[str, ...]:
    names = was if isinstance(was, list | tuple) else [was]
    return tuple(check_id("a name in was=", name) for name in names)


def is_async(function: Callable[..., Any]) -> bool:
    """An adapter says so of the function that it calls."""
    told = getattr(function, "is_async", None) if isinstance(function, functools.partial) else None
    return bool(told) or any(map(inspect.iscoroutinefunction, [function, type(function).__call__]))


@attrs.frozen(eq=False)
class Body:
    """A function that a node runs, and how to call it."""

    function: Callable[..., Any]
    takes_context: bool
    is_async: bool

    @classmethod
    def of(cls, function: Callable[..., Any], local: Mapping[str, Any] | None = None) -> "Body":
        """`local` has the names, besides its module's, that its annotations may use."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidArgument("it is a generator; return the writes instead")
        try:
            signature = read_signature(function)
        except (TypeError, ValueError):
            raise InvalidArgument(f"{function!r} is not a function") from None
        # A second parameter with a default is left alone, as in `lambda state, n=n: ...`.
        asks = asks_for_context(function, local or {})
        takes_context = not _binds(signature, 1) if asks is None else asks
        if not _binds(signature, 1 + takes_context):
            raise InvalidArgument(f"it must take (state) or (state, ctx), not {signature}")
        return cls(function, takes_context, is_async(function))


def _binds(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


@attrs.frozen(eq=False)
class Node:
    name: str
    function: Callable[..., Any]
    alias: Callable[..., Any]
    """What `Flow.node` returned. It tells apart the nodes of one function."""
    config: Any
    retry: Retry | None
    timeout: float | None
    once: bool
    safe_errors: tuple[type[BaseException], ...]
    undo: Callable[..., Any] | None
    undo_retry: Retry | None
    was: tuple[str, ...]
    undo_on_failure: bool = False
    earlier: tuple[Callable[..., Any], ...] = ()
    """The functions that it had before it was defined again. Edges may still name them."""

    def matches(self, key: object) -> bool:
        """Whether `key` is its name or its function."""
        return key == self.name or identity(key) in map(identity, (self.function, self.alias))


@attrs.frozen(eq=False)
class Edge:
    sources: tuple[Endpoint, ...]
    target: Endpoint
    on: str | Signal
    when: object
    otherwise: bool


@attrs.define(eq=False)
class Parts:
    name: str
    state: type
    namespace: Mapping[str, Any]
    output: object
    version: str | None
    max_steps: int
    max_bytes: int
    max_unread: int
    upgrades: Mapping[str, Step | None]
    limits: tuple[Limit, ...]
    input: str | None = None
    """For an activity: the field that is its function's argument."""
    needed_result: str | None = None
    """For an activity whose result cannot be None: the name of its type."""
    nodes: list[Node] = attrs.Factory(list)
    edges: list[Edge] = attrs.Factory(list)
    signals: list[Signal] = attrs.Factory(list)
    earlier_signals: list[Signal] = attrs.Factory(list)
    """Those that have been declared again. Edges may still name them."""

    def all_signals(self) -> list[Signal]:
        return self.signals + self.earlier_signals


def identity(function: object) -> object:
    """A key for a function. Each look-up of a method makes a new, but equal, object."""
    return function if inspect.ismethod(function) or inspect.isbuiltin(function) else id(function)
