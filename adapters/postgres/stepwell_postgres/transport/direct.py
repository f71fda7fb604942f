"""Statements and notifications on an event loop, through psycopg's wrapper of libpq.

A cursor takes longer to set up and wait for than the server takes to commit a step, and every step
of a run that is alone waits for that.
"""

import asyncio
import contextlib
import os
import socket
import time
from asyncio.proactor_events import BaseProactorEventLoop
from collections.abc import Callable
from typing import Any

import psycopg
from psycopg import errors, pq
from psycopg.adapt import Transformer

from stepwell.errors import InvalidArgument
from stepwell_postgres.transport.connection import Connection, Silent
from stepwell_postgres.transport.loop_thread import on_thread
from stepwell_postgres.transport.requests import Rows

_FINE = (pq.ExecStatus.TUPLES_OK, pq.ExecStatus.COMMAND_OK)


def check_loop() -> None:
    if isinstance(asyncio.get_running_loop(), BaseProactorEventLoop):
        raise InvalidArgument(
            "psycopg cannot use a ProactorEventLoop, the default on Windows; run this under "
            "asyncio.Runner(loop_factory=asyncio.SelectorEventLoop), or use the blocking forms"
        )


async def execute(
    connection: Connection,
    sql: bytes,
    params: tuple[Any, ...] = (),
    *,
    listening: bool = False,
) -> Rows:
    """`sql` has numbered parameters. If this is cancelled, the connection is closed."""
    pgconn, loop = connection.pgconn, asyncio.get_running_loop()
    results = []
    try:
        pgconn.send_query_params(sql, [None if p is None else str(p).encode() for p in params])
        while pgconn.flush():
            await _ready(loop, connection, loop.add_writer, loop.remove_writer)
        while True:
            while pgconn.is_busy():
                await _ready(loop, connection, loop.add_reader, loop.remove_reader)
                pgconn.consume_input()
            if (result := pgconn.get_result()) is None:
                break
            results.append(result)
    except (asyncio.CancelledError, Silent):
        connection.close()
        raise
    # PgBouncer may hand us a server that another client left listening.
    while not listening and pgconn.notifies():
        pass
    for result in results:
        if result.status not in _FINE:
            error = errors.error_from_result(result)
            if error.sqlstate is None:  # It is libpq's own: the connection is lost.
                error = errors.OperationalError(str(error))
            raise error
    if not results[0].ntuples:
        return []
    loader = Transformer(connection)
    loader.set_pgresult(results[0])
    return loader.load_rows(0, results[0].ntuples, tuple)


async def receive(connection: Connection, hear: Callable[[bytes], None]) -> None:
    """Call `hear` with the payload of each notification, until the connection is lost."""
    pgconn, loop = connection.pgconn, asyncio.get_running_loop()
    socket, lost = pgconn.socket, loop.create_future()

    def read() -> None:
        try:
            pgconn.consume_input()
            while notification := pgconn.notifies():
                hear(notification.extra)
        except Exception as error:
            # At once: libpq has closed the socket, and its number may be given to another.
            reading.close()
            if not lost.done():
                lost.set_exception(error)

    with contextlib.ExitStack() as reading:
        loop.add_reader(socket, read)
        reading.callback(loop.remove_reader, socket)
        read()
        await lost


async def _ready(
    loop: asyncio.AbstractEventLoop, connection: Connection, add: Any, remove: Any
) -> None:
    socket, future = connection.pgconn.socket, loop.create_future()
    watch: asyncio.Handle | asyncio.Task[None]

    def begin_to_doubt() -> None:
        nonlocal watch
        watch = loop.create_task(_fail_if_silent(connection, future))

    add(socket, lambda: None if future.done() else future.set_result(None))
    watch = loop.call_later(connection.silence, begin_to_doubt)
    try:
        await future
    finally:
        watch.cancel()
        remove(socket)


async def _fail_if_silent(connection: Connection, waiting: asyncio.Future[None]) -> None:
    began = time.monotonic() - connection.silence
    with contextlib.suppress(psycopg.Error):
        while await on_thread(lambda: connection.may_yet_answer(time.monotonic() - began)):
            await asyncio.sleep(connection.silence)
    await asyncio.sleep(0.1)  # The server may have finished just as we asked.
    if not waiting.done():
        waiting.set_exception(Silent.after(time.monotonic() - began))


def cut(connection: Connection) -> None:
    """Fail whatever waits on `connection`. Closing it would leave the waiter waiting."""
    with (
        contextlib.suppress(OSError, psycopg.Error),
        socket.socket(fileno=os.dup(connection.fileno())) as duplicate,
    ):
        duplicate.shutdown(socket.SHUT_RDWR)
