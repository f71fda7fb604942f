"""`Client` and `AsyncClient`: the shared operations, each with its own way of waiting."""

import asyncio
import threading
from typing import Any, Self, TypeVar

from stepwell.client.clients import DEFAULT_SCOPE, AwaitingClient, BaseClient, BlockingClient
from stepwell.client.ops import Op
from stepwell.errors import InvalidArgument
from stepwell.execution.telemetry import Telemetry, check_telemetry
from stepwell.limits import check_count
from stepwell.times import Duration, seconds
from stepwell_postgres.store.identity import StoreOptions, identify
from stepwell_postgres.store.runs import PostgresStore
from stepwell_postgres.transport.address import DEFAULT_SCHEMA, Address, Url
from stepwell_postgres.transport.batching import Batcher
from stepwell_postgres.transport.caller_transaction import join, join_async
from stepwell_postgres.transport.forks import PerProcess
from stepwell_postgres.transport.loop_thread import LoopThread
from stepwell_postgres.transport.pools import AsyncTransport, Transport
from stepwell_postgres.transport.requests import Batch, InTransaction, Watch, perform, perform_async
from stepwell_postgres.transport.watcher import Watcher

T = TypeVar("T")


class _AsyncParts:
    """What a session has on an event loop, in one process."""

    def __init__(self, address: Address, connections: int, patience: float) -> None:
        self.transport = AsyncTransport(address, connections, patience)
        self.batcher = Batcher(self.transport)
        self.opening = asyncio.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.watcher: Watcher | None = None

    async def close(self) -> None:
        await self.transport.close()
        if watcher := self.watcher:
            self.watcher = None
            await watcher.close()


class _Background:
    """The thread on which a blocking session waits, in one process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.thread: LoopThread | None = None


class _Session:
    """What a client shares with its `scoped` copies.

    A forked child shares only what is known of the store, and so stays at its parent's epoch.
    """

    _parts: PerProcess[_AsyncParts]

    def __init__(
        self,
        address: Address,
        options: StoreOptions | None,
        listen: Address,
        connections: int,
        poll: float,
        patience: float,
        telemetry: Telemetry | None,
    ) -> None:
        self.address, self.options, self.listen = address, options, listen
        self.connections, self.poll, self.patience = connections, poll, patience
        self.store = PostgresStore(telemetry)
        self.opened = self.closed = False

    def run(self, op: Op[Any]) -> Any:
        raise NotImplementedError

    def check_not_closed(self) -> None:
        if self.closed:
            raise InvalidArgument("this client has been closed; make a new one")

    @property
    def watcher(self) -> Watcher | None:
        return self._parts.get().watcher

    async def watch(self, request: Watch) -> Any:
        self.check_not_closed()
        parts = self._parts.get()
        if parts.watcher is None:
            channel = self.store.identity.channel
            parts.watcher = Watcher(parts.transport, self.listen, channel, self.poll)
        return await parts.watcher.watch(request)


class _BlockingSession(_Session):
    def __init__(self, *options: Any) -> None:
        super().__init__(*options)
        self._transport = Transport(self.address, self.connections, self.patience)
        self._parts = PerProcess(lambda: _AsyncParts(self.address, 1, self.patience))
        self._background = PerProcess(_Background)

    def open(self) -> None:
        with self._background.get().lock:
            self.check_not_closed()
            if not self.opened:
                self.store.identity = self._transport.first_contact(
                    identify(self.address.schema, self.options)
                )
                self.opened = True

    def close(self) -> None:
        background = self._background.get()
        with background.lock:
            self.closed, self.opened = True, False
            thread, background.thread = background.thread, None
        self._transport.close()
        if thread:
            thread.submit(self._parts.get().close()).result()
            thread.close()

    def run(self, op: Op[T]) -> T:
        if not self.opened:
            self.open()
        return perform(op, self._reply_to)

    def _reply_to(self, request: Any) -> Any:
        if isinstance(request, InTransaction):
            return join(self.address, self.patience, request)
        if not isinstance(request, Watch):
            return self._transport.reply_to(request)
        # Often there is no need to wait, and so none for another thread.
        if ready := self._transport.run(request.probe([request.subject])):
            return ready[0]
        if request.timeout == 0:
            raise TimeoutError
        background = self._background.get()
        with background.lock:
            self.check_not_closed()
            if background.thread is None:
                background.thread = LoopThread("stepwell-watcher")
            watching = background.thread.submit(self.watch(request))
        try:
            return watching.result()
        finally:
            watching.cancel()


class _AsyncSession(_Session):
    def __init__(self, *options: Any) -> None:
        super().__init__(*options)
        self._parts = PerProcess(lambda: _AsyncParts(self.address, self.connections, self.patience))

    async def open(self) -> None:
        parts = self._parts.get()
        if parts.loop not in (None, asyncio.get_running_loop()):
            raise InvalidArgument("an AsyncClient serves only the event loop that opened it")
        async with parts.opening:
            self.check_not_closed()
            if not self.opened:
                op = identify(self.address.schema, self.options)
                self.store.identity = await parts.transport.first_contact(op)
            self.opened, parts.loop = True, asyncio.get_running_loop()

    async def close(self) -> None:
        self.closed, self.opened = True, False
        await self._parts.get().close()

    async def run(self, op: Op[T]) -> T:
        parts = self._parts.get()
        if not self.opened or parts.loop is not asyncio.get_running_loop():
            await self.open()
        return await perform_async(op, lambda request: self._reply_to(parts, request))

    def _reply_to(self, parts: _AsyncParts, request: Any) -> Any:
        if isinstance(request, Batch):
            return parts.batcher.submit(request)
        if isinstance(request, InTransaction):
            return join_async(self.address, self.patience, request)
        if isinstance(request, Watch):
            return self.watch(request)
        return parts.transport.reply_to(request)


class _PostgresClient(BaseClient):
    _session_class: type[_Session]
    _session: Any

    def __init__(
        self,
        url: Url,
        *,
        scope: str = DEFAULT_SCOPE,
        schema: str = DEFAULT_SCHEMA,
        options: StoreOptions | None = None,
        connections: int = 10,
        poll: Duration = 1.0,
        patience: Duration = 10.0,
        listen_url: Url | None = None,
        telemetry: Telemetry | None = None,
    ) -> None:
        """Connects on first use, with up to `connections` connections in each process.

        `url` may be a function that returns the URL. It is called for each new connection.

        A call keeps trying for `patience` while the database is unavailable. Receivers and waits
        for results share one more connection for hints, to `listen_url` if that is given, and look
        for themselves every `poll`.
        """
        self._session = self._session_class(
            Address(url, schema),
            options,
            Address(listen_url or url, schema),
            check_count("connections", connections),
            seconds("poll", poll),
            seconds("patience", patience, zero=True),
            check_telemetry(telemetry),
        )
        super().__init__(self._session.store, self._session.run, scope)


class Client(_PostgresClient, BlockingClient):
    """Starts, signals and reads runs. Threads may share one."""

    _session_class = _BlockingSession

    def __enter__(self) -> Self:
        self._session.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections, also for the clients that `scoped` made."""
        self._session.close()


class AsyncClient(_PostgresClient, AwaitingClient):
    """`Client` for asyncio. Concurrent starts share round trips."""

    _session_class = _AsyncSession

    async def __aenter__(self) -> Self:
        await self._session.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections, also for the clients that `scoped` made."""
        await self._session.close()
