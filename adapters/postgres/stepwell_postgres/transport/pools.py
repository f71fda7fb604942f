"""The transports: one that blocks, and one for asyncio.

Neither holds a connection between requests, and neither sets anything on a session, so both work
through PgBouncer in transaction mode.

A request that finds no idle connection makes one itself. psycopg's pool would do that on threads,
which do not survive a fork, and would report a timeout in place of the reason for a failure.
"""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, TypeVar

import psycopg
from psycopg.pq import TransactionStatus

from stepwell.client.ops import Op
from stepwell.errors import InvalidArgument
from stepwell_postgres.transport.address import Address
from stepwell_postgres.transport.connection import Connection
from stepwell_postgres.transport.direct import check_loop, cut, execute
from stepwell_postgres.transport.forks import PerProcess, this_process
from stepwell_postgres.transport.local_hints import Announcement
from stepwell_postgres.transport.loop_thread import on_thread
from stepwell_postgres.transport.refusals import reaching
from stepwell_postgres.transport.requests import Batch, Query, Transaction, perform, perform_async
from stepwell_postgres.transport.retries import READ_ONLY, Retries

T = TypeVar("T")

_LONGEST_LIFE = 3600
_LONGEST_IDLE = 600


class _Idle:
    """The connections that no request is using. Threads may share it."""

    def __init__(self) -> None:
        self._connections = deque[Connection]()
        self.closed = False

    def take(self) -> Connection | None:
        """The one used last, so that those which only a burst needed grow old and are closed."""
        try:
            return self._connections.pop()
        except IndexError:
            return None

    def put(self, connection: Connection) -> None:
        now = connection.used_at = time.monotonic()
        is_idle = connection.pgconn.transaction_status == TransactionStatus.IDLE
        if not is_idle or now - connection.opened_at > _LONGEST_LIFE:
            connection.close()
            return
        self._connections.append(connection)
        try:
            if now - self._connections[0].used_at > _LONGEST_IDLE:
                self._connections.popleft().close()
        except IndexError:  # Another thread has taken them.
            pass
        if self.closed:
            self.clear()

    def failed(self, connection: Connection, error: psycopg.Error) -> None:
        """What ended one connection has probably ended all, and each would be slow to show it."""
        # After a failover, a new connection finds the new primary.
        if connection.closed or error.sqlstate == READ_ONLY:
            connection.close()
            self.clear()

    def clear(self) -> None:
        while connection := self.take():
            connection.close()

    def close(self) -> None:
        self.closed = True
        self.clear()


class _BaseTransport:
    def __init__(
        self, address: Address, connections: int, patience: float | None, silence: float | None
    ) -> None:
        self.address, self._size, self._patience = address, connections, patience
        # A third of the patience leaves time to ask the server, and then to try again.
        self._silence = silence or (min(max(patience / 3, 0.25), 10) if patience else 3)
        self._closed = False

    def _connect(self, retries: Retries) -> Connection:
        if self._closed:
            raise psycopg.OperationalError("the transport is closed")
        patience = self._patience or 6 * self._silence
        return Connection.to(self.address, retries.time_to_connect, patience)

    def _all_busy(self) -> psycopg.Error:
        return psycopg.OperationalError(f"all {self._size} of this client's connections are busy")

    def _pause(self, retries: Retries, error: psycopg.Error) -> float:
        if self._closed:
            raise InvalidArgument("this client or worker has been closed") from None
        return retries.pause_after(error)


class _BlockingPool(_Idle):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.slots, self._queue = threading.Semaphore(size), threading.Lock()

    def take_slot(self, timeout: float) -> bool:
        # Without the queue, a thread that gives a slot back would take it again ahead of all.
        end = time.monotonic() + timeout
        if not self._queue.acquire(timeout=timeout):
            return False
        try:
            return self.slots.acquire(timeout=max(end - time.monotonic(), 0))
        finally:
            self._queue.release()


class Transport(_BaseTransport):
    """Threads may share it. A forked child gets connections of its own."""

    def __init__(self, address: Address, connections: int, patience: float | None) -> None:
        super().__init__(address, connections, patience, None)
        self._pools = PerProcess(lambda: _BlockingPool(connections))

    def first_contact(self, op: Op[T]) -> T:
        """`run`, but it does not wait for a database that cannot be reached."""
        with _first_contact(self._pools.get()):
            return perform(op, lambda request: self.reply_to(request, is_first=True))

    def close(self) -> None:
        self._closed = True
        self._pools.get().close()

    def run(self, op: Op[T]) -> T:
        return perform(op, self.reply_to)

    def reply_to(self, request: Query | Transaction | Batch, *, is_first: bool = False) -> Any:
        if isinstance(request, Batch):
            return self.run(request.op(request.items))
        if isinstance(request, Announcement):
            request = request.told_locally(self.address)
        retries = Retries(self._patience, self._silence, is_first)
        while True:
            try:
                return self._try(request, retries)
            except psycopg.Error as error:
                if _is_optional(request):
                    return []
                time.sleep(self._pause(retries, error))

    def _try(self, request: Query | Transaction, retries: Retries) -> Any:
        pool, connection = self._pools.get(), None
        if not pool.take_slot(_wait_for_slot(request, retries)):
            raise self._all_busy()
        try:
            connection = pool.take() or self._connect(retries)
            connection.silence = retries.silence
            if isinstance(request, Query) and not connection.needs_begin:
                return self._execute(connection, request)
            with connection.transaction():
                return perform(_queries(request), lambda query: self._execute(connection, query))
        except psycopg.Error as error:
            if connection:
                pool.failed(connection, error)
            raise
        finally:
            if connection:
                pool.put(connection)
            pool.slots.release()

    def _execute(self, connection: Connection, query: Query) -> Any:
        return connection.execute(self.address.sql(query.sql).encode(), query.params).fetchall()


class AsyncTransport(_BaseTransport):
    """It serves one process. After `silence` seconds without a reply, it asks the server why."""

    def __init__(
        self,
        address: Address,
        connections: int,
        patience: float | None,
        silence: float | None = None,
    ) -> None:
        super().__init__(address, connections, patience, silence)
        self._idle, self._in_use = _Idle(), set[Connection]()
        self._slots = asyncio.Semaphore(connections)
        self._process = this_process()

    async def first_contact(self, op: Op[T]) -> T:
        """`run`, but it does not wait for a database that cannot be reached."""
        with _first_contact(self._idle):
            return await perform_async(op, lambda request: self.reply_to(request, is_first=True))

    async def close(self) -> None:
        """Requests under way fail at once, even if the server does not answer."""
        self._closed = True
        if self._process == this_process():
            for connection in self._in_use:
                cut(connection)
            self._idle.close()

    async def run(self, op: Op[T], *, blockable: bool = True) -> T:
        """Unless it is `blockable`, a lock that it cannot get raises `LockNotAvailable`."""
        return await perform_async(op, lambda request: self.reply_to(request, blockable))

    async def reply_to(
        self,
        request: Query | Transaction | Batch,
        blockable: bool = True,
        *,
        is_first: bool = False,
    ) -> Any:
        if self._process != this_process():
            raise InvalidArgument("this call or worker belongs to the process that forked this one")
        if isinstance(request, Batch):
            return await self.run(request.op(request.items))
        if isinstance(request, Announcement):
            request = request.told_locally(self.address)
        retries = Retries(self._patience, self._silence, is_first)
        while True:
            try:
                return await self._try(request, retries)
            except psycopg.Error as error:
                if _is_optional(request):
                    return []
                if not blockable and isinstance(error, psycopg.errors.LockNotAvailable):
                    raise
                await asyncio.sleep(self._pause(retries, error))

    async def _try(self, request: Query | Transaction, retries: Retries) -> Any:
        if self._slots.locked():
            try:
                async with asyncio.timeout(_wait_for_slot(request, retries)):
                    await self._slots.acquire()
            except TimeoutError:
                raise self._all_busy() from None
        else:
            await self._slots.acquire()  # A timer would take longer than all the rest.
        connection = None
        try:
            connection = self._idle.take() or await self._connection(retries)
            connection.silence = retries.silence
            self._in_use.add(connection)
            if isinstance(request, Query) and not connection.needs_begin:
                return await self._execute(connection, request)
            return await self._in_transaction(connection, _queries(request))
        except psycopg.Error as error:
            if connection:
                self._idle.failed(connection, error)
            raise
        finally:
            if connection:
                self._in_use.discard(connection)
                self._idle.put(connection)
            self._slots.release()

    async def _connection(self, retries: Retries) -> Connection:
        check_loop()
        connection = await on_thread(lambda: self._connect(retries))
        if self._closed:
            cut(connection)
        return connection

    async def _in_transaction(self, connection: Connection, op: Op[T]) -> T:
        await execute(connection, b"begin isolation level read committed")
        try:
            result = await perform_async(op, lambda query: self._execute(connection, query))
        except Exception:
            with contextlib.suppress(psycopg.Error):
                await execute(connection, b"rollback")
            raise
        await execute(connection, b"commit")
        return result

    async def _execute(self, connection: Connection, query: Query) -> Any:
        return await execute(connection, self.address.numbered(query.sql), query.params)


@contextlib.contextmanager
def _first_contact(idle: _Idle) -> Iterator[None]:
    """Nobody closes a client that failed to open, so it must be left with no connection."""
    try:
        with reaching():
            yield
    except BaseException:
        idle.clear()
        raise


def _is_optional(request: Query | Transaction) -> bool:
    return isinstance(request, Query) and request.best_effort


def _wait_for_slot(request: Query | Transaction, retries: Retries) -> float:
    return 1 if _is_optional(request) else min(max(retries.left, 1), 10)


def _queries(request: Query | Transaction) -> Op[Any]:
    if isinstance(request, Query):
        return (yield request)
    return (yield from request.op())
