"""Starting and finding runs, for any store."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from datetime import datetime
from typing import Any, ClassVar, Self, Unpack, overload

from typing_extensions import TypeVar

from stepwell.client.feed import FeedEntry, FeedSource
from stepwell.client.handles import AsyncHandle, Handle
from stepwell.client.handles.base import BaseHandle
from stepwell.client.ops import Op, awaiting, blocking
from stepwell.client.options import StartArguments, options_of
from stepwell.client.receivers import AsyncReceiver, Receiver
from stepwell.client.schedules import (
    AsyncScheduleHandle,
    ScheduleDescription,
    ScheduleHandle,
    description_of,
)
from stepwell.client.search import RunSummary, search_of
from stepwell.client.starts import NO_INPUT, create, flow_and_input, version_of
from stepwell.client.store import Store, existing
from stepwell.client.streams import AsyncStream, Stream
from stepwell.errors import InvalidArgument
from stepwell.execution.inputs import check_own_id, first_state
from stepwell.graph.flow import Definition
from stepwell.graph.returns import Call
from stepwell.limits import check_id
from stepwell.machine import Run, decide
from stepwell.machine.model.commands import Start
from stepwell.machine.model.run import NO_OPTIONS
from stepwell.machine.status import Status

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

    def _handle(self, flow: Definition[Any, Any] | str, id: str) -> Any:
        known = flow.compile() if isinstance(flow, Definition) else check_id("a flow's name", flow)
        id = check_id("a run's id", id)
        return self._handle_class(self._store, self._drive, self.scope, id, known)

    def _lookup(self, id: str) -> Op[Any]:
        header = yield from self._store.header(self.scope, check_id("a run's id", id))
        return self._handle(existing(header, self.scope, id).flow, id)

    def _start(
        self, flow: object, input: object, id: str | None, conn: Any, options: StartArguments
    ) -> Op[Any]:
        ids, (flow, input) = None if id is None else [id], flow_and_input(flow, input)
        return (yield from self._start_all(flow, [input], ids, conn, options))[0]

    def _start_many(
        self,
        flow: Any,
        inputs: Iterable[object],
        ids: Iterable[str] | None,
        conn: Any,
        options: StartArguments,
    ) -> Op[list[Any]]:
        if inputs is NO_INPUT and isinstance(flow, Iterable) and not isinstance(flow, str):
            return self._start_calls(flow, ids, conn, options)
        if (
            isinstance(inputs, Mapping | str)
            or not isinstance(inputs, Iterable)
            or isinstance(ids, str)
        ):
            raise InvalidArgument("start_many takes a list of inputs and a list of ids")
        return self._start_all(flow, inputs, ids, conn, options)

    def _start_calls(
        self, calls: Iterable[object], ids: Iterable[str] | None, conn: Any, options: StartArguments
    ) -> Op[list[Any]]:
        pairs = [flow_and_input(call, NO_INPUT) for call in calls]
        chosen = None if ids is None else list(ids)
        if isinstance(ids, str) or (chosen is not None and len(chosen) != len(pairs)):
            raise InvalidArgument(f"there are {len(pairs)} calls, so ids= takes a list of as many")
        places: dict[object, list[int]] = {}
        for place, (flow, _) in enumerate(pairs):
            places.setdefault(flow, []).append(place)
        for flow, input in pairs if len(places) > 1 else ():  # An invalid input stops them all.
            first_state(flow.compile().graph, flow.compile(), input, "input")
        handles: list[Any] = [None] * len(pairs)
        for flow, own in places.items():
            inputs, own_ids = [pairs[n][1] for n in own], chosen and [chosen[n] for n in own]
            started = yield from self._start_all(flow, inputs, own_ids, conn, options)
            for place, handle in zip(own, started, strict=True):
                handles[place] = handle
        return handles

    def _start_all(
        self,
        flow: Any,
        inputs: Iterable[object],
        ids: Iterable[str] | None,
        conn: Any,
        options: StartArguments,
    ) -> Op[list[Any]]:
        store = self._store
        graph, program = yield from version_of(store, flow)
        states = [first_state(graph, program, input, "input")[0] for input in inputs]
        if ids is None:
            ids = [store.new_id() for _ in states]
        else:
            ids = [check_own_id("a run's id", id) for id in ids]
        if len(ids) != len(states):
            raise InvalidArgument(f"there are {len(states)} inputs but {len(ids)} ids")

        if program:
            yield from store.register(graph)
        is_timed = options.get("at") is not None or options.get("deadline") is not None
        now, telemetry = (
            (yield from store.now() if is_timed else store.recent_time()),
            store.telemetry,
        )
        checked = options_of(options, now) if options else NO_OPTIONS
        with (
            telemetry.starting(self.scope, graph.name, ids) if telemetry else nullcontext() as trace
        ):
            moments = [
                decide(graph, Run(self.scope, id), Start(state, trace, checked), now)
                for id, state in zip(ids, states, strict=True)
            ]
            created = yield from store.within(conn, create(store, graph, moments))
        known = program or graph.name
        return [
            self._handle_class(store, self._drive, self.scope, id, known, created=made)
            for id, made in zip(ids, created, strict=True)
        ]


def runs(
    self: BaseClient,
    flow: Definition[Any, Any] | str | None = None,
    *,
    status: Status | Collection[Status] | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    parent: str | None = None,
    top_level: bool = False,
    asking: bool = False,
    labels: Mapping[str, str] | None = None,
    after: str | None = None,
    limit: int = 100,
) -> Op[list[RunSummary]]:
    """A page of this scope's runs that pass every filter, newest first.

    `since` and `until` bound the time of the start. `parent` gives one run's children,
    `top_level` leaves all children out, and `asking` keeps the runs that have an open question of
    their own. For the next page, give the last run's `cursor` as `after`.
    """
    search = search_of(flow, status, since, until, parent, top_level, asking, labels, after, limit)
    return self._store.find(self.scope, search)


def schedules(self: BaseClient) -> Op[list[ScheduleDescription]]:
    """This scope's schedules, by name."""
    found = []
    for stored in (yield from self._store.schedules(self.scope, None)):
        found.append((yield from description_of(self._store, stored.schedule)))
    return found


class BlockingClient(BaseClient):
    _handle_class = Handle
    runs = blocking(runs)
    schedules = blocking(schedules)

    def schedule(self, name: str) -> ScheduleHandle:
        """A handle on a schedule of this scope. Its `set` creates it."""
        return ScheduleHandle(self._store, self._drive, self.scope, name)

    @overload
    def start(
        self,
        flow: Call[O],
        /,
        *,
        id: str | None = None,
        conn: Any = None,
        **options: Unpack[StartArguments],
    ) -> Handle[dict[str, Any], O]: ...
    @overload
    def start(
        self,
        flow: Definition[S, O] | str,
        input: S | dict[str, Any],
        *,
        id: str | None = None,
        conn: Any = None,
        **options: Unpack[StartArguments],
    ) -> Handle[S, O]: ...
    def start(
        self,
        flow: Any,
        input: Any = NO_INPUT,
        *,
        id: str | None = None,
        conn: Any = None,
        **options: Unpack[StartArguments],
    ) -> Handle[Any, Any]:
        """Start a call, or a flow with its `input`. The run is stored when this returns.

        With an `id`, the same flow and input give the existing run, and anything else raises
        `StartConflict`. Given a flow's name, the input and the handle's values are JSON. With
        `conn`, a psycopg connection, the run is stored when the caller commits.

        The options are `at`, `deadline`, `priority` and `labels`. A repeat does not change them.
        """
        return self._drive(self._start(flow, input, id, conn, options))  # type: ignore[no-any-return]

    @overload
    def start_many(
        self,
        flow: Iterable[Call[O]],
        /,
        *,
        ids: Iterable[str] | None = None,
        conn: Any = None,
        **options: Unpack[StartArguments],
    ) -> list[Handle[dict[str, Any], O]]: ...
    @overload
    def start_many(
        self,
        flow: Definition[S, O] | str,
        inputs: Iterable[S | dict[str, Any]],
        *,
        ids: Iterable[str] | None = None,
        conn: Any = None,
        **options: Unpack[StartArguments],
    ) -> list[Handle[S, O]]: ...
    def start_many(
        self,
        flow: Any,
        inputs: Any = NO_INPUT,
        *,
        ids: Iterable[str] | None = None,
        conn: Any = None,
        **options: Unpack[StartArguments],
    ) -> list[Handle[Any, Any]]:
        """`start` for each call, or for each input, in few round trips.

        An invalid input stops them all. A `StartConflict` is raised after the rest have started.
        """
        return self._drive(self._start_many(flow, inputs, ids, conn, options))  # type: ignore[no-any-return]

    def run(self, flow: Definition[S, O] | str, id: str) -> Handle[S, O]:
        """A handle on an existing run. Nothing is looked up until it is used."""
        return self._handle(flow, id)  # type: ignore[no-any-return]

    def lookup(self, id: str) -> Handle[Any, Any]:
        """A handle, which uses JSON, on the run of any flow that has this id."""
        return self._drive(self._lookup(id))  # type: ignore[no-any-return]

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
    runs = awaiting(runs)
    schedules = awaiting(schedules)

    def schedule(self, name: str) -> AsyncScheduleHandle:
        """A handle on a schedule of this scope. It looks nothing up, so it is not awaited."""
        return AsyncScheduleHandle(self._store, self._drive, self.scope, name)

    @overload
    async def start(
        self,
        flow: Call[O],
        /,
        *,
        id: str | None = None,
        conn: Any = None,
        **options: Unpack[StartArguments],
    ) -> AsyncHandle[dict[str, Any], O]: ...
    @overload
    async def start(
        self,
        flow: Definition[S, O] | str,
        input: S | dict[str, Any],
        *,
        id: str | None = None,
        conn: Any = None,
        **options: Unpack[StartArguments],
    ) -> AsyncHandle[S, O]: ...
    async def start(
        self,
        flow: Any,
        input: Any = NO_INPUT,
        *,
        id: str | None = None,
        conn: Any = None,
        **options: Unpack[StartArguments],
    ) -> AsyncHandle[Any, Any]:
        """`Client.start`, awaited."""
        return await self._drive(self._start(flow, input, id, conn, options))  # type: ignore[no-any-return]

    @overload
    async def start_many(
        self,
        flow: Iterable[Call[O]],
        /,
        *,
        ids: Iterable[str] | None = None,
        conn: Any = None,
        **options: Unpack[StartArguments],
    ) -> list[AsyncHandle[dict[str, Any], O]]: ...
    @overload
    async def start_many(
        self,
        flow: Definition[S, O] | str,
        inputs: Iterable[S | dict[str, Any]],
        *,
        ids: Iterable[str] | None = None,
        conn: Any = None,
        **options: Unpack[StartArguments],
    ) -> list[AsyncHandle[S, O]]: ...
    async def start_many(
        self,
        flow: Any,
        inputs: Any = NO_INPUT,
        *,
        ids: Iterable[str] | None = None,
        conn: Any = None,
        **options: Unpack[StartArguments],
    ) -> list[AsyncHandle[Any, Any]]:
        """`Client.start_many`, awaited."""
        return await self._drive(self._start_many(flow, inputs, ids, conn, options))  # type: ignore[no-any-return]

    def run(self, flow: Definition[S, O] | str, id: str) -> AsyncHandle[S, O]:
        """A handle on an existing run. It looks nothing up, so it is not awaited."""
        return self._handle(flow, id)  # type: ignore[no-any-return]

    async def lookup(self, id: str) -> AsyncHandle[Any, Any]:
        """`Client.lookup`, awaited."""
        return await self._drive(self._lookup(id))  # type: ignore[no-any-return]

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
