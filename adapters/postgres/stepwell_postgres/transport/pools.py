"""The transports: one for blocking connections, one for async ones.

Neither holds a connection between requests, and neither sets anything on a session, so both work
through PgBouncer in transaction mode.
"""

import asyncio
import atexit
import time
import weakref
from typing import Any, TypeVar

import psycopg
from psycopg import AsyncConnection, Connection, IsolationLevel
from psycopg.pq import TransactionStatus
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from stepwell.client.ops import Op
from stepwell.errors import InvalidArgument
from stepwell_postgres.transport.address import CONNECT, Address
from stepwell_postgres.transport.direct import cut, cut_after, execute
from stepwell_postgres.transport.local_hints import Announcement
from stepwell_postgres.transport.refusals import reaching
from stepwell_postgres.transport.requests import Batch, Query, Transaction, perform, perform_async
from stepwell_postgres.transport.retries import READ_ONLY, Retries

T = TypeVar("T")

_POOL: dict[str, Any] = {
    "kwargs": CONNECT,
    "min_size": 1,
    "open": False,
    # Both short, so that `Retries` sets the pace and not the pool's own slow backoff.
    "timeout": 1.0,
    "reconnect_timeout": 1.0,
}
_ISOLATION = "select current_setting('transaction_isolation') <> 'read committed'"


def ignore_notifications(connection: Connection[Any]) -> None:
    # PgBouncer may hand us a server that another client left listening. Unread, they pile up.
    connection.add_notify_handler(lambda _: None)


class _BaseTransport:
    def __init__(self, address: Address, patience: float | None) -> None:
        self.address, self._patience = address, patience
        self._closed = False
        self._needs_begin = False
        """The library's work needs READ COMMITTED. If the default is another, say so each time."""

    def _pause(self, retries: Retries, error: psycopg.Error) -> float:
        if self._closed:
            raise InvalidArgument("this client or worker has been closed") from None
        return retries.pause_after(error)


class Transport(_BaseTransport):
    def __init__(self, address: Address, connections: int, patience: float | None) -> None:
        super().__init__(address, patience)
        self._pool = ConnectionPool(
            address.conninfo, max_size=connections, configure=self._configure, **_POOL
        )
        _BLOCKING_TRANSPORTS.add(self)

    def _configure(self, connection: Connection[Any]) -> None:
        ignore_notifications(connection)
        connection.set_isolation_level(IsolationLevel.READ_COMMITTED)
        self._needs_begin = connection.execute(_ISOLATION).fetchall()[0][0]

    def first_contact(self, op: Op[T]) -> T:
        """Run `op` on a connection of its own, since the pool hides why it cannot connect."""
        with reaching(), Connection.connect(self.address.conninfo, **CONNECT) as connection:
            return perform(op, lambda query: self._execute(connection, query))

    def close(self) -> None:
        self._closed = True
        self._pool.close(timeout=0.1)

    def run(self, op: Op[T]) -> T:
        return perform(op, self.reply_to)

    def reply_to(self, request: Query | Transaction | Batch) -> Any:
        if isinstance(request, Batch):
            return self.run(request.op(request.items))
        if isinstance(request, Announcement):
            request = request.told_locally(self.address.conninfo)
        retries = Retries(self._patience)
        while True:
            try:
                return self._try(request)
            except psycopg.Error as error:
                if isinstance(request, Query) and request.best_effort:
                    return []
                time.sleep(self._pause(retries, error))

    def _try(self, request: Query | Transaction) -> Any:
        if self._pool.closed and not self._closed:
            self._pool.open()
        connection = self._pool.getconn()
        try:
            if isinstance(request, Query) and not self._needs_begin:
                return self._execute(connection, request)
            with connection.transaction():
                return perform(_queries(request), lambda query: self._execute(connection, query))
        except psycopg.Error as error:
            if error.sqlstate == READ_ONLY:
                connection.close()  # After a failover, a new connection finds the new primary.
            raise
        finally:
            self._pool.putconn(connection)

    def _execute(self, connection: Connection[Any], query: Query) -> Any:
        return connection.execute(self.address.sql(query.sql).encode(), query.params).fetchall()


_BLOCKING_TRANSPORTS = weakref.WeakSet[Transport]()


@atexit.register
def _close_forgotten() -> None:
    """Close pools early in the exit. Later their threads cannot end, and each is waited for."""
    for transport in list(_BLOCKING_TRANSPORTS):
        transport.close()


class AsyncTransport(_BaseTransport):
    """A request with no reply within `silence` seconds loses its connection and is repeated."""

    def __init__(
        self, address: Address, connections: int, patience: float | None, silence: float = 30
    ) -> None:
        super().__init__(address, patience)
        self._silence = silence
        self._in_use: set[AsyncConnection[Any]] = set()
        self._spare: AsyncConnection[Any] | None = None
        """The last connection used. It skips the pool, which takes longer than a step does."""
        self._queued = 0
        self._pool = AsyncConnectionPool(
            address.conninfo, max_size=connections, configure=self._configure, **_POOL
        )

    async def _configure(self, connection: AsyncConnection[Any]) -> None:
        await connection.set_isolation_level(IsolationLevel.READ_COMMITTED)
        with cut_after(self._silence, connection):
            self._needs_begin = (await (await connection.execute(_ISOLATION)).fetchall())[0][0]

    async def first_contact(self, op: Op[T]) -> T:
        with reaching():
            async with await AsyncConnection.connect(
                self.address.conninfo, **CONNECT
            ) as connection:
                return await perform_async(op, lambda query: self._execute(connection, query))

    async def close(self) -> None:
        """Requests under way fail at once, even if the server does not answer."""
        self._closed = True
        for connection in self._in_use:
            cut(connection)
        if spare := self._spare:
            self._spare = None
            await spare.close()
        await self._pool.close(timeout=0.1)

    async def run(self, op: Op[T], *, blockable: bool = True) -> T:
        """Unless it is `blockable`, a lock that it cannot get raises `LockNotAvailable`."""
        return await perform_async(op, lambda request: self.reply_to(request, blockable))

    async def reply_to(self, request: Query | Transaction | Batch, blockable: bool = True) -> Any:
        if isinstance(request, Batch):
            return await self.run(request.op(request.items))
        if isinstance(request, Announcement):
            request = request.told_locally(self.address.conninfo)
        retries, silence = Retries(self._patience), self._silence
        while True:
            began = time.monotonic()
            try:
                return await self._try(request, silence)
            except psycopg.Error as error:
                if isinstance(request, Query) and request.best_effort:
                    return []
                if not blockable and isinstance(error, psycopg.errors.LockNotAvailable):
                    raise
                if time.monotonic() - began >= silence:
                    silence *= 2  # It may only be slow.
                await asyncio.sleep(self._pause(retries, error))

    async def _try(self, request: Query | Transaction, silence: float) -> Any:
        connection, self._spare = self._spare, None
        connection = connection or await self._connection()
        self._in_use.add(connection)
        try:
            with cut_after(silence, connection):
                if isinstance(request, Query) and not self._needs_begin:
                    return await self._execute(connection, request)
                async with connection.transaction():
                    op = _queries(request)
                    return await perform_async(op, lambda q: self._execute(connection, q))
        except psycopg.Error as error:
            if error.sqlstate == READ_ONLY:
                await connection.close()
            raise
        finally:
            self._in_use.discard(connection)
            is_idle = connection.pgconn.transaction_status == TransactionStatus.IDLE
            if is_idle and not (self._spare or self._queued or self._closed):
                self._spare = connection
            else:
                await self._pool.putconn(connection)

    async def _connection(self) -> AsyncConnection[Any]:
        self._queued += 1
        try:
            if self._pool.closed and not self._closed:
                await self._pool.open()
            connection: AsyncConnection[Any] = await self._pool.getconn()
            return connection
        finally:
            self._queued -= 1

    async def _execute(self, connection: AsyncConnection[Any], query: Query) -> Any:
        return await execute(connection, self.address.numbered(query.sql), query.params)


def _queries(request: Query | Transaction) -> Op[Any]:
    if isinstance(request, Query):
        return (yield request)
    return (yield from request.op())
