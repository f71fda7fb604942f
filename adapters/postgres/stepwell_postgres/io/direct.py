"""One statement on an async connection, through psycopg's wrapper of libpq.

A cursor takes longer to set up and wait for than the server takes to commit a step, and every step
of a run that is alone waits for that.
"""

import asyncio
from typing import Any

from psycopg import AsyncConnection, errors, pq
from psycopg.adapt import Transformer

from stepwell_postgres.io.requests import Rows

_FINE = (pq.ExecStatus.TUPLES_OK, pq.ExecStatus.COMMAND_OK)


async def execute(connection: AsyncConnection[Any], sql: bytes, params: tuple[Any, ...]) -> Rows:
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
    while pgconn.notifies():  # PgBouncer may hand us a server that another client left listening.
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


async def _ready(loop: asyncio.AbstractEventLoop, socket: int, add: Any, remove: Any) -> None:
    future = loop.create_future()
    add(socket, lambda: None if future.done() else future.set_result(None))
    try:
        await future
    finally:
        remove(socket)
