"""Statements and notifications on an async connection, through psycopg's wrapper of libpq.

A cursor takes longer to set up and wait for than the server takes to commit a step, and every step
of a run that is alone waits for that.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any

import psycopg
from psycopg import AsyncConnection, errors, pq
from psycopg.adapt import Transformer

from stepwell_postgres.transport.requests import Rows

_FINE = (pq.ExecStatus.TUPLES_OK, pq.ExecStatus.COMMAND_OK)


async def execute(
    connection: AsyncConnection[Any],
    sql: bytes,
    params: tuple[Any, ...],
    *,
    listening: bool = False,
) -> Rows:
    """`sql` has numbered parameters. If this is cancelled, the connection is closed."""
    pgconn, loop = connection.pgconn, asyncio.get_running_loop()
    socket, results = pgconn.socket, []
    try:
        pgconn.send_query_params(sql, [None if p is None else str(p).encode() for p in params])
        while pgconn.flush():
            await _ready(loop, socket, loop.add_writer, loop.remove_writer)
        while True:
            while pgconn.is_busy():
                await _ready(loop, socket, loop.add_reader, loop.remove_reader)
                pgconn.consume_input()
            if (result := pgconn.get_result()) is None:
                break
            results.append(result)
    except asyncio.CancelledError:
        pgconn.finish()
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


async def receive(connection: AsyncConnection[Any], hear: Callable[[bytes], None]) -> None:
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


async def _ready(loop: asyncio.AbstractEventLoop, socket: int, add: Any, remove: Any) -> None:
    future = loop.create_future()
    add(socket, lambda: None if future.done() else future.set_result(None))
    try:
        await future
    finally:
        remove(socket)


def cut(connection: AsyncConnection[Any]) -> None:
    """Fail whatever waits on `connection`. Cancelling it would wait for the server instead."""
    with (
        contextlib.suppress(OSError, psycopg.Error),
        socket.socket(fileno=os.dup(connection.fileno())) as duplicate,
    ):
        duplicate.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def cut_after(seconds: float, connection: AsyncConnection[Any]) -> Iterator[None]:
    timer = asyncio.get_running_loop().call_later(seconds, cut, connection)
    try:
        yield
    finally:
        timer.cancel()
