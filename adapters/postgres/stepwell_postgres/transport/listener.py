"""Hears hints on a connection of its own, and makes another when that is lost."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Sequence

import psycopg
from psycopg import AsyncConnection

from stepwell_postgres.transport.address import CONNECT
from stepwell_postgres.transport.direct import cut, cut_after, execute, receive
from stepwell_postgres.transport.local_hints import LISTENERS, NO_FINDINGS, Findings, signature
from stepwell_postgres.transport.loop_thread import end_tasks
from stepwell_postgres.transport.refusals import unavailable

log = logging.getLogger("stepwell")


class Listener:
    """Calls `hear` with the hints of each notification, and with None when some may be lost."""

    def __init__(
        self,
        conninfo: str,
        home: str,
        channel: str,
        poll: float,
        hear: Callable[[Sequence[str] | None, Findings], None],
    ) -> None:
        """It listens at `conninfo`. Its owner's other connections go to `home`."""
        self._loop, self._signature = asyncio.get_running_loop(), signature(home).encode()
        self._thread = threading.get_ident()
        LISTENERS[self.hear_locally] = home, channel
        self._conninfo, self._channel, self._hear = conninfo, channel, hear
        self._poll, self._interval = poll, max(2 * poll, 1.0)
        self._connection: AsyncConnection[object] | None = None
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
                self._connection = await AsyncConnection.connect(self._conninfo, **CONNECT)
                warned = False
                await self._listen(self._connection)
            except psycopg.Error as error:
                if not warned and not self._closed:
                    log.warning("polling until the listener is back; %s", unavailable(error))
                warned = True
            finally:
                connection, self._connection = self._connection, None
                if connection:
                    await connection.close()
            if not self._closed:
                await asyncio.sleep(self._poll)

    async def _listen(self, connection: AsyncConnection[object]) -> None:
        listen = f'listen "{self._channel}"'.encode()
        is_new = True
        while True:
            # Only a round trip shows that a quiet connection has not been black-holed.
            with cut_after(self._interval, connection):
                await execute(connection, listen, (), listening=True)
            if is_new:
                is_new = False
                self._hear(None, NO_FINDINGS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._interval):
                    await receive(connection, self._notified)

    def _notified(self, payload: bytes) -> None:
        if not payload.startswith(self._signature):
            self._hear(payload.decode(errors="replace").split(), NO_FINDINGS)
