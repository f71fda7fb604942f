"""Hears hints on a connection of its own, and makes another when that is lost."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Sequence

import psycopg

from stepwell.logs import log
from stepwell_postgres.transport.address import LONGEST_CONNECT, Address
from stepwell_postgres.transport.connection import Connection
from stepwell_postgres.transport.direct import cut, execute, receive
from stepwell_postgres.transport.local_hints import LISTENERS, NO_FINDINGS, Findings, signature
from stepwell_postgres.transport.loop_thread import end_tasks, on_thread
from stepwell_postgres.transport.refusals import unavailable


class Listener:
    """Calls `hear` with the hints of each notification, and with None when some may be lost."""

    def __init__(
        self,
        address: Address,
        home: Address,
        channel: str,
        poll: float,
        hear: Callable[[Sequence[str] | None, Findings], None],
    ) -> None:
        """It listens at `address`. Its owner's other connections go to `home`."""
        self._loop, self._signature = asyncio.get_running_loop(), signature(home).encode()
        self._thread = threading.get_ident()
        LISTENERS[self.hear_locally] = signature(home), channel
        self._address, self._channel, self._hear = address, channel, hear
        self._poll, self._interval = poll, max(2 * poll, 1.0)
        self._connection: Connection | None = None
        self._closed = False
        self._task = asyncio.create_task(self._keep_listening())

    def hear_locally(self, heard: Sequence[str], found: Findings) -> None:
        if threading.get_ident() == self._thread and self._loop.is_running():
            self._hear(heard, found)
            return
        try:
            self._loop.call_soon_threadsafe(self._hear, heard, found)
        except RuntimeError:  # Its loop has closed without it.
            LISTENERS.pop(self.hear_locally, None)

    async def close(self) -> None:
        self._closed = True
        LISTENERS.pop(self.hear_locally, None)
        if self._connection:
            cut(self._connection)
            await asyncio.wait([self._task], timeout=0.05)
        await end_tasks([self._task])

    async def _keep_listening(self) -> None:
        warned = False
        while not self._closed:
            try:
                self._connection = await on_thread(self._connect)
                if self._connection is None:
                    log.info("polling: hints cannot pass this pooler; give listen_url a direct URL")
                    return
                warned = False
                await self._listen(self._connection)
            except psycopg.Error as error:
                if not warned and not self._closed:
                    log.warning("polling until the listener is back; %s", unavailable(error))
                warned = True
            finally:
                connection, self._connection = self._connection, None
                if connection:
                    connection.close()
            if not self._closed:
                await asyncio.sleep(self._poll)

    def _connect(self) -> Connection | None:
        """None if a LISTEN would stay on a server connection that others are given next."""
        with contextlib.ExitStack() as unless_kept:
            connection = unless_kept.enter_context(Connection.to(self._address, LONGEST_CONNECT))
            if not connection.is_direct and _shares_backends(connection, self._address):
                return None
            unless_kept.pop_all()
        connection.silence = min(self._interval, LONGEST_CONNECT)
        return connection

    async def _listen(self, connection: Connection) -> None:
        listen = f'listen "{self._channel}"'.encode()
        is_new = True
        while True:
            # Only a round trip shows that a quiet connection has not been black-holed.
            await execute(connection, listen, listening=True)
            if is_new:
                is_new = False
                self._hear(None, NO_FINDINGS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._interval):
                    await receive(connection, self._notified)

    def _notified(self, payload: bytes) -> None:
        if not payload.startswith(self._signature):
            self._hear(payload.decode(errors="replace").split(), NO_FINDINGS)


def _shares_backends(ours: Connection, address: Address) -> bool:
    """Whether the pooler is in transaction mode. In session mode each client keeps one backend.

    One that reuses the latest backend gives ours to the other client. One that takes them in turn
    gives us two.
    """
    with Connection.to(address, LONGEST_CONNECT) as other:
        turns = [ours, ours, other] * 4
        pids = [turn.execute("select pg_backend_pid()").fetchall()[0][0] for turn in turns]
    return pids != pids[:3] * 4 or not pids[0] == pids[1] != pids[2]
