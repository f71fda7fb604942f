"""`Flow`: where a user declares nodes, edges and signals."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, overload

from stepwell import limits
from stepwell.errors import InvalidArgument, TooLarge
from stepwell.graph.compiler import Program, compile_parts
from stepwell.graph.mermaid import draw
from stepwell.graph.parts import Edge, Endpoint, Node, Parts, Signal
from stepwell.graph.retry import Retry
from stepwell.limits import check_count, check_id
from stepwell.times import Duration, seconds
from stepwell.values.containers import ANY

S = TypeVar("S")
O = TypeVar("O")  # noqa: E741
Function = TypeVar("Function", bound=Callable[..., Any])


class Flow(Generic[S, O]):
    """A graph of functions over one state, which is an attrs class or a dataclass.

    A run's result is its last state, or the one field that `output` names. `version` is part of
    the fingerprint. A run fails after `max_steps` supersteps without a real wait. `max_bytes`
    bounds one value and the writes of one superstep; `max_unread` bounds a run's unread signals.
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
    ) -> None: ...
    def __init__(
        self,
        name: str,
        state: type[S],
        *,
        output: object = None,
        version: str | None = None,
        max_steps: int = limits.MAX_STEPS,
        max_bytes: int = limits.MAX_BYTES,
        max_unread: int = limits.MAX_UNREAD,
    ) -> None:
        if check_count("max_bytes", max_bytes) > limits.MAX_BYTES_CEILING:
            raise TooLarge(f"max_bytes may be at most {limits.MAX_BYTES_CEILING:,}")
        # String annotations may name classes that only the calling function can see.
        caller = sys._getframe(1)
        namespace = {} if caller.f_locals is caller.f_globals else dict(caller.f_locals)
        self.name = check_id("a flow's name", name)
        self._parts = Parts(
            name=self.name,
            state=state,
            namespace=namespace,
            output=output,
            version=None if version is None else check_id("a flow's version", version),
            max_steps=check_count("max_steps", max_steps),
            max_bytes=max_bytes,
            max_unread=check_count("max_unread", max_unread),
        )
        self._program: Program | None = None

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
    ) -> Any:
        """Add a node, as a decorator or by a call. `timeout` bounds each attempt.

        One function can be several nodes, each with its own `name` and its `config`, which it
        finds in `ctx.config`. What such a call returns stands for that one node in edges.
        """
        if not isinstance(retry, Retry | None):
            raise InvalidArgument(f"retry= takes Retry(attempts=...), not {retry!r}")
        limit = None if timeout is None else seconds("a node's timeout", timeout)

        def add(function: Any, *, distinct: bool = False) -> Any:
            if not callable(function):
                raise InvalidArgument(f"a node is a function, not {function!r}; a name is name=")
            chosen = getattr(function, "__name__", None) if name is None else name
            if chosen in (None, "<lambda>"):
                raise InvalidArgument(f"{function!r} has no name: give the node one with name=")
            alias = functools.wraps(function)(functools.partial(function)) if distinct else function
            node = Node(check_id("a node's name", chosen), function, alias, config, retry, limit)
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

    def signal(self, name: str, *, into: object = None, keep: bool = True) -> Signal:
        """Declare a signal. Its value is written to the field `into`; without one it has none.

        A signal that comes before its wait is kept for it, unless `keep` is false.
        """
        signal = Signal(check_id("a signal's name", name), into, keep, self.name)
        self._changing().signals.append(signal)
        return signal

    def compile(self) -> Program:
        """Check the flow, and raise `InvalidFlow` with all of its faults. First use does this."""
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

    def mermaid(self) -> str:
        """The graph as a Mermaid flowchart."""
        return draw(self.compile().graph.document)

    def _changing(self) -> Parts:
        self._program = None
        return self._parts


def _several(given: Endpoint | Sequence[Endpoint]) -> tuple[Any, ...]:
    if not isinstance(given, list | tuple | set):
        return (given,)
    if not given:
        raise InvalidArgument("an edge needs at least one source and one target")
    return tuple(given)


def programs(flows: Sequence[Flow[Any, Any]]) -> dict[str, Program]:
    """The compiled flows that a driver serves, by fingerprint."""
    if isinstance(flows, Flow) or not all(isinstance(flow, Flow) for flow in flows):
        raise InvalidArgument(f"expected a list of flows, not {flows!r}")
    served: dict[str, Program] = {}
    for flow in flows:
        if served.setdefault(flow.fingerprint, flow.compile()) is not flow.compile():
            raise InvalidArgument(
                f"two flows named {flow.name!r} have the same graph: give one a version="
            )
    return served
