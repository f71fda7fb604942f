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
from stepwell_postgres.transport.address import DEFAULT_SCHEMA, Address, to_conninfo
from stepwell_postgres.transport.batching import Batcher
from stepwell_postgres.transport.caller_transaction import join, join_async
from stepwell_postgres.transport.loop_thread import LoopThread
from stepwell_postgres.transport.pools import AsyncTransport, Transport
from stepwell_postgres.transport.requests import Batch, InTransaction, Watch, perform, perform_async
from stepwell_postgres.transport.watcher import Watcher

T = TypeVar("T")


class _Session:
    """What a client shares with its `scoped` copies."""

    def __init__(
        self,
        address: Address,
        options: StoreOptions | None,
        listen: str,
        connections: int,
        poll: float,
        patience: float,
        telemetry: Telemetry | None,
    ) -> None:
        self.address, self.options, self.listen = address, options, listen
        self.connections, self.poll, self.patience = connections, poll, patience
        self.store = PostgresStore(telemetry)
        self.opened = self.closed = False
        self.watcher: Watcher | None = None

    def run(self, op: Op[Any]) -> Any:
        raise NotImplementedError

    def check_not_closed(self) -> None:
        if self.closed:
            raise InvalidArgument("this client has been closed; make a new one")

    def watcher_on(self, transport: AsyncTransport) -> Watcher:
        self.check_not_closed()
        if self.watcher is None:
            self.watcher = Watcher(transport, self.listen, self.store.identity.channel, self.poll)
        return self.watcher

    async def close_async(self, transport: AsyncTransport) -> None:
        await transport.close()
        if watcher := self.watcher:
            self.watcher = None
            await watcher.close()


class _BlockingSession(_Session):
    def __init__(self, *options: Any) -> None:
        super().__init__(*options)
        self._transport = Transport(self.address, self.connections, self.patience)
        self._lock = threading.Lock()
        self._background: tuple[LoopThread, AsyncTransport] | None = None

    def open(self) -> None:
        with self._lock:
            self.check_not_closed()
            if not self.opened:
                self.store.identity = self._transport.first_contact(
                    identify(self.address.schema, self.options)
                )
                self.opened = True

    def close(self) -> None:
        with self._lock:
            self.closed, self.opened = True, False
            background, self._background = self._background, None
        self._transport.close()
        if background:
            thread, transport = background
            thread.submit(self.close_async(transport)).result()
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
        with self._lock:
            self.check_not_closed()
            if self._background is None:
                transport = AsyncTransport(self.address, 1, self.patience)
                self._background = LoopThread("stepwell-watcher"), transport
            thread, transport = self._background
            watching = thread.submit(self._watch(transport, request))
        try:
            return watching.result()
        finally:
            watching.cancel()

    async def _watch(self, transport: AsyncTransport, request: Watch) -> Any:
        return await self.watcher_on(transport).watch(request)


class _AsyncSession(_Session):
    def __init__(self, *options: Any) -> None:
        super().__init__(*options)
        self._transport = AsyncTransport(self.address, self.connections, self.patience)
        self._batcher = Batcher(self._transport)
        self._lock = asyncio.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def open(self) -> None:
        if self._loop not in (None, asyncio.get_running_loop()):
            raise InvalidArgument("an AsyncClient serves only the event loop that opened it")
        async with self._lock:
            self.check_not_closed()
            if not self.opened:
                op = identify(self.address.schema, self.options)
                self.store.identity = await self._transport.first_contact(op)
                self.opened, self._loop = True, asyncio.get_running_loop()

    async def close(self) -> None:
        self.closed, self.opened = True, False
        await self.close_async(self._transport)

    async def run(self, op: Op[T]) -> T:
        if not self.opened or self._loop is not asyncio.get_running_loop():
            await self.open()
        return await perform_async(op, self._reply_to)

    def _reply_to(self, request: Any) -> Any:
        if isinstance(request, Batch):
            return self._batcher.submit(request)
        if isinstance(request, InTransaction):
            return join_async(self.address, self.patience, request)
        if isinstance(request, Watch):
            return self.watcher_on(self._transport).watch(request)
        return self._transport.reply_to(request)


class _PostgresClient(BaseClient):
    _session_class: type[_Session]
    _session: Any

    def __init__(
        self,
        url: str,
        *,
        scope: str = DEFAULT_SCOPE,
        schema: str = DEFAULT_SCHEMA,
        options: StoreOptions | None = None,
        connections: int = 10,
        poll: Duration = 1.0,
        patience: Duration = 10.0,
        listen_url: str | None = None,
        telemetry: Telemetry | None = None,
    ) -> None:
        """Connects on first use, with up to `connections` connections.

        A call keeps trying for `patience` while the database is unavailable. Receivers and waits
        for results share one more connection for hints, to `listen_url` if that is given, and look
        for themselves every `poll`.
        """
        self._session = self._session_class(
            Address(url, schema),
            options,
            to_conninfo(listen_url or url),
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
