"""Starting and finding runs, for any store."""

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, ClassVar, Self, overload

from typing_extensions import TypeVar

from stepwell.errors import InvalidArgument, StartConflict, UnknownFlow
from stepwell.graph.flow import Definition
from stepwell.graph.graph import Graph
from stepwell.limits import check_id
from stepwell.machine import Moment, Run, decide
from stepwell.machine.commands import Start
from stepwell.machine.decide import repeats_start
from stepwell.machine.events import Started
from stepwell.machine.stored import load_events
from stepwell.runtime.feed import FeedEntry, FeedSource
from stepwell.runtime.handles import AsyncHandle, Handle
from stepwell.runtime.handles.base import BaseHandle
from stepwell.runtime.inputs import check_own_id, first_state
from stepwell.runtime.receivers import AsyncReceiver, Receiver
from stepwell.runtime.store import Op, Store
from stepwell.runtime.streams import AsyncStream, Stream
from stepwell.values.shape import Json

V = TypeVar("V")
# The defaults apply when a flow is given by name.
S = TypeVar("S", default=Any)
O = TypeVar("O", default=Any)  # noqa: E741
DEFAULT_SCOPE = "default"


class BaseClient:
    _handle_class: ClassVar[type[BaseHandle[Any, Any]]]

    def __init__(self, store: Store, drive: Callable[[Op[Any]], Any], scope: str) -> None:
        self._store, self._drive = store, drive
        self.scope = check_id("a scope", scope)

    def scoped(self, scope: str) -> Self:
        """This client for another scope. They share everything else, and close together."""
        other = copy.copy(self)
        other.scope = check_id("a scope", scope)
        return other

    def _handle(self, flow: Definition[Any, Any] | str, id: str, created: bool = False) -> Any:
        known = flow.compile() if isinstance(flow, Definition) else check_id("a flow's name", flow)
        id = check_id("a run's id", id)
        return self._handle_class(self._store, self._drive, self.scope, id, known, created=created)

    def _start(
        self, flow: Definition[Any, Any] | str, input: object, id: str | None, conn: Any
    ) -> Op[Any]:
        return (yield from self._start_many(flow, [input], None if id is None else [id], conn))[0]

    def _start_many(
        self,
        flow: Definition[Any, Any] | str,
        inputs: Iterable[object],
        ids: Iterable[str] | None,
        conn: Any,
    ) -> Op[list[Any]]:
        store = self._store
        if (
            isinstance(inputs, Mapping | str)
            or not isinstance(inputs, Iterable)
            or isinstance(ids, str)
        ):
            raise InvalidArgument("start_many takes a list of inputs and a list of ids")
        program = flow.compile() if isinstance(flow, Definition) else None
        graph = program.graph if program else (yield from self._latest_graph(flow))
        states = [first_state(graph, program, input, "input")[0] for input in inputs]
        if ids is None:
            ids = [store.new_id() for _ in states]
        ids = [check_own_id("a run's id", id) for id in ids]
        if len(ids) != len(states):
            raise InvalidArgument(f"there are {len(states)} inputs but {len(ids)} ids")

        if program:
            yield from store.register(graph)
        telemetry = store.telemetry
        with (
            telemetry.starting(self.scope, graph.name, ids) if telemetry else nullcontext() as trace
        ):
            return (yield from store.within(conn, self._create(flow, graph, states, ids, trace)))

    def _create(
        self,
        flow: Definition[Any, Any] | str,
        graph: Graph,
        states: list[Json],
        ids: list[str],
        trace: str | None,
    ) -> Op[list[Any]]:
        store = self._store
        now = yield from store.now()
        moments: dict[str, Moment] = {}
        for id, state in zip(ids, states, strict=True):
            if id not in moments:
                moments[id] = decide(graph, Run(self.scope, id), Start(state, trace), now)
        earlier = yield from store.create(graph, list(moments.values()))
        found = dict(zip(moments, earlier, strict=True))
        fresh = {id for id in found if found[id] is None}
        handles = []
        for id, state in zip(ids, states, strict=True):
            stored = found[id]
            first = (load_events(stored.format, stored.events) if stored else moments[id].events)[0]
            assert isinstance(first, Started)
            if not repeats_start(graph, first, state):
                raise StartConflict(
                    f"run {id!r} exists with another "
                    f"{'input' if first.flow == graph.name else 'flow'}; use a new id"
                )
            handles.append(self._handle(flow, id, id in fresh))
            fresh.discard(id)
        return handles

    def _latest_graph(self, flow: object) -> Op[Graph]:
        graph = yield from self._store.latest_graph(check_id("a flow's name", flow))
        if graph is None:
            raise UnknownFlow(f"no flow {flow!r} is known; a worker stores its flows when it opens")
        return graph


class BlockingClient(BaseClient):
    _handle_class = Handle

    def start(
        self,
        flow: Definition[S, O] | str,
        input: S | dict[str, Any],
        *,
        id: str | None = None,
        conn: Any = None,
    ) -> Handle[S, O]:
        """Start a run, whose first state is `input`. It is stored when this returns.

        With an `id`, the same flow and input give the existing run, and anything else raises
        `StartConflict`. Given a flow's name, the input and the handle's values are JSON. With
        `conn`, a psycopg connection, the run is stored when the caller commits.
        """
        return self._drive(self._start(flow, input, id, conn))  # type: ignore[no-any-return]

    def start_many(
        self,
        flow: Definition[S, O] | str,
        inputs: Iterable[S | dict[str, Any]],
        *,
        ids: Iterable[str] | None = None,
        conn: Any = None,
    ) -> list[Handle[S, O]]:
        """`start` for each input, in few round trips.

        An invalid input stops them all. A `StartConflict` is raised after the rest have started.
        """
        return self._drive(self._start_many(flow, inputs, ids, conn))  # type: ignore[no-any-return]

    def run(self, flow: Definition[S, O] | str, id: str) -> Handle[S, O]:
        """A handle on an existing run. Nothing is looked up until it is used."""
        return self._handle(flow, id)  # type: ignore[no-any-return]

    @overload
    def stream(self, name: str, type: type[V]) -> Stream[V]: ...
    @overload
    def stream(self, name: str, type: Any = Any) -> Stream[Any]: ...
    def stream(self, name: str, type: Any = Any) -> Stream[Any]:
        """A named stream of this scope, whose values are JSON or of the storable `type`."""
        return Stream(self._store, self._drive, self.scope, name, type)

    def feed(self, cursor: str | None = None) -> Receiver[FeedEntry]:
        """This scope's committed moments, each run's in order, after an entry's cursor."""
        return Receiver(self._store, self._drive, FeedSource(self._store, self.scope, cursor))


class AwaitingClient(BaseClient):
    _handle_class = AsyncHandle

    async def start(
        self,
        flow: Definition[S, O] | str,
        input: S | dict[str, Any],
        *,
        id: str | None = None,
        conn: Any = None,
    ) -> AsyncHandle[S, O]:
        """`Client.start`, awaited."""
        return await self._drive(self._start(flow, input, id, conn))  # type: ignore[no-any-return]

    async def start_many(
        self,
        flow: Definition[S, O] | str,
        inputs: Iterable[S | dict[str, Any]],
        *,
        ids: Iterable[str] | None = None,
        conn: Any = None,
    ) -> list[AsyncHandle[S, O]]:
        """`Client.start_many`, awaited."""
        return await self._drive(self._start_many(flow, inputs, ids, conn))  # type: ignore[no-any-return]

    def run(self, flow: Definition[S, O] | str, id: str) -> AsyncHandle[S, O]:
        """A handle on an existing run. It looks nothing up, so it is not awaited."""
        return self._handle(flow, id)  # type: ignore[no-any-return]

    @overload
    def stream(self, name: str, type: type[V]) -> AsyncStream[V]: ...
    @overload
    def stream(self, name: str, type: Any = Any) -> AsyncStream[Any]: ...
    def stream(self, name: str, type: Any = Any) -> AsyncStream[Any]:
        """A named stream of this scope, whose values are JSON or of the storable `type`."""
        return AsyncStream(self._store, self._drive, self.scope, name, type)

    def feed(self, cursor: str | None = None) -> AsyncReceiver[FeedEntry]:
        """This scope's committed moments, each run's in order, after an entry's cursor."""
        return AsyncReceiver(self._store, self._drive, FeedSource(self._store, self.scope, cursor))
