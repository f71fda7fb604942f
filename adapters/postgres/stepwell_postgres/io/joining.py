"""Runs an operation on the caller's connection, in the caller's transaction.

Nothing is retried there: whether a failed transaction is repeated is for its owner to say.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import psycopg
from psycopg import AsyncConnection, AsyncCursor, Connection, Cursor
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from stepwell.errors import InvalidArgument
from stepwell.runtime.store import Op
from stepwell_postgres.errors import SchemaMissing
from stepwell_postgres.io.address import Address, refusal
from stepwell_postgres.io.driver import perform, perform_async
from stepwell_postgres.io.requests import Batch, Joined, Query

T = TypeVar("T")

# The schema's functions see `joined`, and then lock no row that another could need.
_ENTER = "select current_setting('stepwell.scope', true), set_config('stepwell.joined', 'on', true)"
_LEAVE = "select set_config('stepwell.scope', %s, true), set_config('stepwell.joined', '', true)"


def join(address: Address, request: Joined) -> Any:
    connection = _checked(request.connection, Connection)

    def reply_to(query: Query | Batch) -> Any:
        if isinstance(query, Batch):
            return perform(query.op(query.items), reply_to)
        # A cursor of our own, whatever factories the caller has set.
        with _translating(address), Cursor(connection, row_factory=tuple_row) as cursor:
            cursor.execute(address.sql(query.sql).encode(), query.params, prepare=False)
            return cursor.fetchall() if cursor.description else []

    return perform(_sheltered(connection, request.op), reply_to)


async def join_async(address: Address, request: Joined) -> Any:
    connection = _checked(request.connection, AsyncConnection)

    async def reply_to(query: Query | Batch) -> Any:
        if isinstance(query, Batch):
            return await perform_async(query.op(query.items), reply_to)
        with _translating(address):
            async with AsyncCursor(connection, row_factory=tuple_row) as cursor:
                await cursor.execute(address.sql(query.sql).encode(), query.params, prepare=False)
                return await cursor.fetchall() if cursor.description else []

    return await perform_async(_sheltered(connection, request.op), reply_to)


def _checked(connection: object, cls: type[T]) -> T:
    if not isinstance(connection, cls):
        raise InvalidArgument(
            f"conn= takes a psycopg.{cls.__name__} here, not a {type(connection).__name__}; "
            "a SQLAlchemy connection has one in .connection.driver_connection"
        )
    return connection


def _sheltered(connection: Connection[Any] | AsyncConnection[Any], op: Op[T]) -> Op[T]:
    """A refusal leaves the transaction usable, and either way its settings stay as they were."""
    if connection.autocommit and connection.info.transaction_status == TransactionStatus.IDLE:
        return (yield from op)
    # Not `connection.transaction()`, which would commit a transaction that it had to begin.
    yield Query("savepoint stepwell")
    try:
        [(scope, _)] = yield Query(_ENTER)
        result = yield from op
    except Exception:
        if not connection.closed:
            yield Query("rollback to savepoint stepwell")
            yield Query("release savepoint stepwell")
        raise
    yield Query(_LEAVE, (scope or "",))
    yield Query("release savepoint stepwell")
    return result


@contextlib.contextmanager
def _translating(address: Address) -> Iterator[None]:
    try:
        yield
    except psycopg.errors.InvalidSchemaName:
        problem = f"conn= is connected to a database with no schema {address.schema!r}"
        raise SchemaMissing(problem) from None
    except psycopg.Error as error:
        if ours := refusal(error):
            raise ours from None
        raise
