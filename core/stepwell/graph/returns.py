"""What a node can return, besides `None` and a mapping of writes, and what a workflow awaits."""

import builtins
from collections.abc import Generator, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypedDict, Unpack, overload

import attrs
from typing_extensions import TypeForm, TypeVar

from stepwell.graph.awaiting import SEGMENT, await_elsewhere
from stepwell.graph.flow import Definition
from stepwell.graph.parts import Signal
from stepwell.times import Duration

T_co = TypeVar("T_co", covariant=True, default=Any)
V = TypeVar("V")
W = TypeVar("W")
X = TypeVar("X")
I_contra = TypeVar("I_contra", contravariant=True)
R_co = TypeVar("R_co", covariant=True)

Writes: TypeAlias = Mapping[Any, Any]
"""From a field, as a name or a reference, to the value written."""


@attrs.frozen
class Replace:
    """A write that sets its field to `value`, bypassing the reducer."""

    value: Any


@attrs.frozen
class Route:
    """Finish with the outcome `label`, which edges pick with `on=`."""

    label: str
    writes: Writes | None = None


class _Options(TypedDict, total=False):
    writes: Writes | None
    timeout: Duration | datetime | None
    unless: Sequence[Signal | str] | Signal | str


class _AskOptions(_Options, total=False):
    into: object
    id: str | None
    data: Any


class _CallOptions(_Options, total=False):
    into: object


class _ManyOptions(_CallOptions, total=False):
    limit: int | None
    errors: object


@attrs.frozen(kw_only=True)
class Parking(Generic[T_co]):
    """What every parking form takes. A workflow awaits one, and gets a `T_co`.

    `writes` apply when the wait opens. At `timeout`, a duration or an aware datetime, the wait
    ends with the outcome `"timeout"`, or in a workflow raises `WaitTimeout`. A signal in `unless`
    ends it with that signal's outcome.
    """

    writes: Writes | None = None
    timeout: Duration | datetime | None = None
    unless: Sequence[Signal | str] | Signal | str = ()

    def _with(self, **changes: Any) -> Any:
        return attrs.evolve(self, **changes)

    def __await__(self) -> Generator[Any, Any, T_co]:
        target = getattr(self, "target", None) if type(self) is Call else None
        return await_elsewhere(self, f"{getattr(target, 'name', type(self).__name__)}(...)")


@attrs.frozen
class Sleep(Parking[None]):
    """Park for a duration, or until an aware datetime."""

    until: Duration | datetime


@attrs.frozen(init=False)
class Wait(Parking[T_co]):
    """Park until the first of `signals` arrives. Its value goes to its field, or to the await."""

    signals: tuple[Signal | str, ...]

    @overload
    def __init__(self: "Wait[V]", signal: Signal[V], /, **options: Unpack[_Options]) -> None: ...
    @overload
    def __init__(
        self: "Wait[V | W]", one: Signal[V], other: Signal[W], /, **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self: "Wait[V | W | X]",
        a: Signal[V],
        b: Signal[W],
        c: Signal[X],
        /,
        **options: Unpack[_Options],
    ) -> None: ...
    # None of the rest may take what those above do, or mypy falls back on it and hides a mistake.
    @overload
    def __init__(
        self: "Wait[Any]", a: str, /, *rest: Signal | str, **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self: "Wait[Any]", a: Signal, b: str, /, *rest: Signal | str, **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self: "Wait[Any]", a: Signal, b: Signal, c: str, /, **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self: "Wait[Any]",
        a: Signal,
        b: Signal,
        c: Signal | str,
        d: Signal | str,
        /,
        *rest: Signal | str,
        **options: Unpack[_Options],
    ) -> None: ...
    def __init__(self, *signals: Signal | str, **options: Any) -> None:
        self.__attrs_init__(signals, **options)


@attrs.frozen(init=False)
class Ask(Parking[T_co]):
    """Park until someone answers. A node names the field `into`, and a workflow the `type`.

    `id` names the question; by default it is made from the node and the visit. `data` is JSON
    for whoever answers.
    """

    prompt: str
    type: Any = None
    into: object = attrs.field(default=None, kw_only=True)
    id: str | None = attrs.field(default=None, kw_only=True)
    data: Any = attrs.field(default=None, kw_only=True)

    @overload
    def __init__(self: "Ask[str]", prompt: str, **options: Unpack[_AskOptions]) -> None: ...
    @overload
    def __init__(
        self: "Ask[V]", prompt: str, type: builtins.type[V], **options: Unpack[_AskOptions]
    ) -> None: ...
    @overload
    def __init__(
        self: "Ask[V]", prompt: str, type: TypeForm[V], **options: Unpack[_AskOptions]
    ) -> None: ...
    def __init__(self, prompt: str, type: Any = None, **options: Any) -> None:
        self.__attrs_init__(prompt, type, **options)


@attrs.frozen(init=False)
class Call(Parking[T_co]):
    """A flow with its input. Calling a step or a workflow makes one.

    A node returns it to start a child run and park until that ends. Its result goes to the field
    `into`. If it fails, the outcome is `"error"`. To give options to a step's call, wrap it:
    `Call(charge(5), into=...)`.
    """

    target: Definition[Any, Any]
    input: Any = None
    into: object = attrs.field(default=None, kw_only=True)

    @overload
    def __init__(self: "Call[V]", target: "Call[V]", **options: Unpack[_CallOptions]) -> None: ...
    @overload
    def __init__(
        self: "Call[V]",
        target: Definition[Any, V],
        input: Any = None,
        **options: Unpack[_CallOptions],
    ) -> None: ...
    def __init__(self, target: Any, input: Any = None, **options: Any) -> None:
        if type(target) is Call:
            target, input = taken(target)
        self.__attrs_init__(target, input, **options)

    def __hash__(self) -> int:
        """`asyncio.gather` hashes what it is given, and must get as far as our refusal."""
        return hash(self.target)


def taken(call: Call) -> tuple[Definition[Any, Any], Any]:
    """The flow and the input of a call, which then need not be awaited any more."""
    if segment := SEGMENT.get():
        segment.used(call)
    return call.target, call.input


@attrs.frozen(init=False)
class All(Parking[T_co]):
    """Start many children, at most `limit` at a time, and park until they have ended.

    The list of their results goes to `into`, or to the await, in order. When one fails, no more are
    started, those that are running finish, and the outcome is `"error"`, or the await raises. The
    others go on instead if a node gives `errors`, a field that takes a list of `ChildFailure`, or a
    workflow `return_exceptions=True`, which puts each exception in its result's place.
    """

    calls: Iterable[Call]
    into: object = attrs.field(default=None, kw_only=True)
    limit: int | None = attrs.field(default=None, kw_only=True)
    errors: object = attrs.field(default=None, kw_only=True)
    return_exceptions: bool = attrs.field(default=False, kw_only=True)

    @overload
    def __init__(
        self: "All[list[V]]",
        calls: Iterable[Call[V]],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[_ManyOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "All[list[V | Exception]]",
        calls: Iterable[Call[V]],
        *,
        return_exceptions: bool,
        **options: Unpack[_ManyOptions],
    ) -> None: ...
    def __init__(self, calls: Iterable[Call], **options: Any) -> None:
        self.__attrs_init__(calls, **options)


class Mappable(Protocol[I_contra, R_co]):
    """A step or a workflow that can be called with one argument."""

    @property
    def parameters(self) -> Any: ...
    def __call__(self, input: I_contra, /) -> Call[R_co]: ...


class TakesInput(Protocol[I_contra, R_co]):
    """A flow or an activity."""

    def _result_for(self, input: I_contra, /) -> R_co: ...


@attrs.frozen(init=False)
class Map(Parking[T_co]):
    """`All`, with one call of `target` for each of `inputs`."""

    target: Definition[Any, Any]
    inputs: Iterable[Any]
    into: object = attrs.field(default=None, kw_only=True)
    limit: int | None = attrs.field(default=None, kw_only=True)
    errors: object = attrs.field(default=None, kw_only=True)
    return_exceptions: bool = attrs.field(default=False, kw_only=True)

    @overload
    def __init__(
        self: "Map[list[V]]",
        target: Mappable[W, V],
        inputs: Iterable[W],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[_ManyOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "Map[list[V]]",
        target: TakesInput[W, V],
        inputs: Iterable[W],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[_ManyOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "Map[list[V | Exception]]",
        target: Mappable[W, V],
        inputs: Iterable[W],
        *,
        return_exceptions: bool,
        **options: Unpack[_ManyOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "Map[list[V | Exception]]",
        target: TakesInput[W, V],
        inputs: Iterable[W],
        *,
        return_exceptions: bool,
        **options: Unpack[_ManyOptions],
    ) -> None: ...
    def __init__(self, target: Any, inputs: Iterable[Any], **options: Any) -> None:
        self.__attrs_init__(target, inputs, **options)


def labelled(label: str, awaited: V, /) -> V:
    """Name an await, as in `await labelled("cool off", Sleep(60))`, so that a deploy finds it."""
    return awaited
