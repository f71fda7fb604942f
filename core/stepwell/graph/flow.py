"""`Flow`: where a user declares nodes, edges and signals."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

import attrs

from stepwell.errors import InvalidArgument, TooLarge
from stepwell.graph.compiler import Program, compile_parts
from stepwell.graph.limit import Limit, check_limits
from stepwell.graph.outline import Outline, outline_of
from stepwell.graph.parts import Edge, Endpoint, Node, Parts, Signal, former_names
from stepwell.graph.retry import Retry, exception_classes
from stepwell.graph.upgrades import Upgrade, check_upgrade
from stepwell.limits import (
    MAX_BYTES,
    MAX_BYTES_CEILING,
    MAX_STEPS,
    MAX_UNREAD,
    check_count,
    check_id,
)
from stepwell.times import Duration, seconds
from stepwell.values.containers import ANY

S = TypeVar("S")
O = TypeVar("O")  # noqa: E741
Function = TypeVar("Function", bound=Callable[..., Any])


def caller_names() -> dict[str, Any]:
    """String annotations may name classes that only our caller's caller can see."""
    frame = sys._getframe(2)
    return {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)


def _top_level() -> tuple[object, object]:
    """The top-level code that is running, such as a module or a notebook's cell, and its module."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        frame = frame.f_back
    return frame.f_code, frame.f_globals.get("__name__")


class Definition(Generic[S, O]):
    """A flow or an activity: what a run runs. It takes an `S` and gives an `O`."""

    if TYPE_CHECKING:

        def _result_for(self, input: S | dict[str, Any], /) -> O:
            """Tells type checkers what an item of a `Map` must be."""

    def __init__(self, parts: Parts) -> None:
        self.name, self._parts = parts.name, parts
        self._program: Program | None = None

    def compile(self) -> Program:
        """Check the flow, and raise `InvalidFlow` with all of its faults. First use does this.

        What it returns is for the engine's own use.
        """
        if self._program is None:
            self._program = compile_parts(self._parts)
        return self._program

    @property
    def document(self) -> dict[str, Any]:
        """The flow as JSON: all that is in its fingerprint."""
        copy: dict[str, Any] = ANY.decode(self.compile().graph.document)
        return copy

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of `document`."""
        return self.compile().graph.fingerprint

    @property
    def outline(self) -> Outline:
        """Its nodes, edges and signals, for drawing it."""
        return outline_of(self.compile().graph)


class Flow(Definition[S, O]):
    """A graph of functions over one state, which is an attrs class or a dataclass.

    A run's result is its last state, or the one field that `output` names. `version` is part of
    the fingerprint. A run fails after `max_steps` supersteps without a real wait. `max_bytes`
    bounds one value and the writes of one superstep; `max_unread` bounds a run's unread signals.
    `limits` hold its runs back, across all workers.

    `upgrade` converts the state of a run of an older version. It maps each `version` to a function
    that takes a state of that one, as JSON, and returns the next one's. A plain function takes the
    state of every older version.
    """

    @overload
    def __init__(
        self: "Flow[S, S]",
        name: str,
        state: type[S],
        *,
        version: str | None = ...,
        max_steps: int = ...,
        max_bytes: int = ...,
        max_unread: int = ...,
        upgrade: Upgrade | None = ...,
        limits: Limit | Sequence[Limit] = ...,
    ) -> None: ...
    @overload
    def __init__(
        self,
        name: str,
        state: type[S],
        *,
        output: O,
        version: str | None = ...,
        max_steps: int = ...,
        max_bytes: int = ...,
        max_unread: int = ...,
        upgrade: Upgrade | None = ...,
        limits: Limit | Sequence[Limit] = ...,
    ) -> None: ...
    def __init__(
        self,
        name: str,
        state: type[S],
        *,
        output: object = None,
        version: str | None = None,
        max_steps: int = MAX_STEPS,
        max_bytes: int = MAX_BYTES,
        max_unread: int = MAX_UNREAD,
        upgrade: Upgrade | None = None,
        limits: Limit | Sequence[Limit] = (),
    ) -> None:
        if check_count("max_bytes", max_bytes) > MAX_BYTES_CEILING:
            raise TooLarge(f"max_bytes may be at most {MAX_BYTES_CEILING:,}")
        version = None if version is None else check_id("a flow's version", version)
        parts = Parts(
            name=check_id("a flow's name", name),
            state=state,
            namespace=caller_names(),
            output=output,
            version=version,
            max_steps=check_count("max_steps", max_steps),
            max_bytes=max_bytes,
            max_unread=check_count("max_unread", max_unread),
            upgrades=check_upgrade(upgrade, version),
            limits=check_limits(limits),
        )
        super().__init__(parts)
        self._declared_by: dict[tuple[str, str], tuple[object, object]] = {}

    def __repr__(self) -> str:
        return f"Flow({self.name!r})"

    @overload
    def node(
        self,
        function: Function,
        /,
        *,
        name: str | None = ...,
        config: Any = ...,
        retry: Retry | None = ...,
        timeout: Duration | None = ...,
        effect: Literal["once"] | None = ...,
        safe_errors: Sequence[type[BaseException]] | type[BaseException] = ...,
        undo: Callable[..., object] | None = ...,
        undo_retry: Retry | None = ...,
        undo_on_failure: bool = ...,
        was: str | Sequence[str] = ...,
    ) -> Function: ...
    @overload
    def node(
        self,
        /,
        *,
        name: str | None = ...,
        config: Any = ...,
        retry: Retry | None = ...,
        timeout: Duration | None = ...,
        effect: Literal["once"] | None = ...,
        safe_errors: Sequence[type[BaseException]] | type[BaseException] = ...,
        undo: Callable[..., object] | None = ...,
        undo_retry: Retry | None = ...,
        undo_on_failure: bool = ...,
        was: str | Sequence[str] = ...,
    ) -> Callable[[Function], Function]: ...
    def node(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        config: Any = None,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        effect: Literal["once"] | None = None,
        safe_errors: Sequence[type[BaseException]] | type[BaseException] = (),
        undo: Callable[..., object] | None = None,
        undo_retry: Retry | None = None,
        undo_on_failure: bool = False,
        was: str | Sequence[str] = (),
    ) -> Any:
        """Add a node, as a decorator or by a call. `timeout` bounds each attempt.

        One function can be several nodes, each with its own `name` and its `config`, which it
        finds in `ctx.config`. What such a call returns stands for that one node in edges.

        With `effect="once"` the node is never run again on a guess: unless it returns, or raises
        `Fail` or one of `safe_errors`, the run is suspended until it is resolved. `undo` is called
        like a node if the run later fails or is cancelled, under `undo_retry`, or else `retry`,
        or else `Retry()`. With `undo_on_failure` it is also called for a visit that failed but may
        have had its effect, since some attempt did not end in `Fail` or one of `safe_errors`.

        `was` gives its earlier names, so that runs of older versions keep their place at it.
        """
        for given in (retry, undo_retry):
            if not isinstance(given, Retry | None):
                raise InvalidArgument(f"expected Retry(attempts=...), not {given!r}")
        safe = _check_effect(effect, safe_errors, has_undo=undo is not None)
        if undo_retry and undo is None:
            raise InvalidArgument("undo_retry= needs undo=")
        if undo_on_failure and undo is None:
            raise InvalidArgument("undo_on_failure= needs undo=")
        undo_retry = (undo_retry or retry or Retry()) if undo else None
        options = (effect == "once", safe, undo, undo_retry, former_names(was), undo_on_failure)
        limit = None if timeout is None else seconds("a node's timeout", timeout)

        def add(function: Any, *, distinct: bool = False) -> Any:
            if not callable(function):
                raise InvalidArgument(f"a node is a function, not {function!r}; a name is name=")
            chosen = getattr(function, "__name__", None) if name is None else name
            if chosen in (None, "<lambda>"):
                raise InvalidArgument(f"{function!r} has no name: give the node one with name=")
            alias = functools.wraps(function)(functools.partial(function)) if distinct else function
            node = Node(
                check_id("a node's name", chosen), function, alias, config, retry, limit, *options
            )
            if self._declare("node", node.name):
                [old] = [found for found in self._parts.nodes if found.name == node.name]
                self._parts.nodes.remove(old)
                node = attrs.evolve(node, earlier=(*old.earlier, old.function, old.alias))
            self._changing().nodes.append(node)
            return alias

        return add if function is None else add(function, distinct=name is not None)

    def edge(
        self,
        source: Endpoint | Sequence[Endpoint],
        target: Endpoint | Sequence[Endpoint],
        *,
        on: str | Signal = "ok",
        when: object = None,
        otherwise: bool = False,
    ) -> None:
        """Run `target` after `source` finishes with the outcome `on`, if the guard `when` holds.

        An edge with `otherwise` fires when no other edge of that outcome did. Several sources are
        a join, which waits for them all. Several targets are one edge each.
        """
        sources = _several(source)
        self._changing().edges += [
            Edge(sources, to, on, when, otherwise) for to in _several(target)
        ]

    def chain(self, *stages: Endpoint | Sequence[Endpoint]) -> None:
        """Add an edge from each stage to the next. A list runs in parallel and is then joined."""
        for source, target in itertools.pairwise(stages):
            self.edge(source, target)

    def signal(
        self, name: str, *, into: object = None, keep: bool = True, was: str | Sequence[str] = ()
    ) -> Signal:
        """Declare a signal. Its value is written to the field `into`; without one it has none.

        A signal that comes before its wait is kept for it, unless `keep` is false. `was` gives its
        earlier names, which older runs may wait for and older clients may send.
        """
        signal = Signal._of_flow(self.name, name, into, keep, was)
        if self._declare("signal", signal.name):
            [old] = [found for found in self._parts.signals if found.name == signal.name]
            self._parts.signals.remove(old)
            self._parts.earlier_signals.append(old)
        self._changing().signals.append(signal)
        return signal

    def _declare(self, kind: str, name: str) -> bool:
        """Take a name, and return whether this replaces an earlier declaration.

        It does when a module runs new code, as a notebook does for each cell. Any other repeat is a
        mistake, and is refused before it has changed the flow.
        """
        code, module = _top_level()
        earlier = self._declared_by.get((kind, name))
        if earlier and (earlier[0] is code or earlier[1] != module):
            raise InvalidArgument(
                f"flow {self.name!r} has a {kind} {name!r} already; give this one another name"
            )
        self._declared_by[kind, name] = code, module
        return earlier is not None

    def _changing(self) -> Parts:
        self._program = None
        return self._parts


def _check_effect(
    effect: object, safe_errors: Any, *, has_undo: bool
) -> tuple[type[BaseException], ...]:
    if effect not in (None, "once"):
        raise InvalidArgument(f'effect= takes "once" or None, not {effect!r}')
    safe = exception_classes("safe_errors=", safe_errors)
    if safe and effect is None and not has_undo:
        raise InvalidArgument('safe_errors= needs effect="once", or on a node undo=')
    return safe


def _several(given: Endpoint | Sequence[Endpoint]) -> tuple[Any, ...]:
    if not isinstance(given, list | tuple | set):
        return (given,)
    if not given:
        raise InvalidArgument("an edge needs at least one source and one target")
    return tuple(given)


def name_of(flow: object) -> str:
    """The name of a flow that is given as itself or by its name."""
    return flow.name if isinstance(flow, Definition) else check_id("a flow's name", flow)


def programs(flows: Sequence[Definition[Any, Any]]) -> dict[str, Program]:
    """The compiled flows that a driver serves, by fingerprint, with all that its workflows name."""
    if isinstance(flows, Definition) or not all(isinstance(flow, Definition) for flow in flows):
        raise InvalidArgument(f"expected a list of flows and activities, not {flows!r}")
    served: dict[str, Program] = {}
    for flow in flows:
        if served.setdefault(flow.fingerprint, flow.compile()) is not flow.compile():
            raise InvalidArgument(
                f"two flows named {flow.name!r} have the same graph: give one a version="
            )
    pending = list(served.values())
    for program in pending:
        for callee in (flow.compile() for flow in program.callees):
            if callee not in pending:
                pending.append(callee)
                served.setdefault(callee.graph.fingerprint, callee)
    return served
