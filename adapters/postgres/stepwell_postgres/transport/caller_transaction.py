"""Runs an operation on the caller's connection, in the caller's transaction.

Nothing is retried there: whether a failed transaction is repeated is for its owner to say.
"""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import psycopg
from psycopg import AsyncConnection, AsyncCursor, BaseConnection, Connection, Cursor
from psycopg.rows import tuple_row

from stepwell.client.ops import Op
from stepwell.errors import InvalidArgument
from stepwell_postgres.errors import SchemaMissing
from stepwell_postgres.transport.address import Address
from stepwell_postgres.transport.local_hints import Announcement
from stepwell_postgres.transport.refusals import refusal, unavailable
from stepwell_postgres.transport.requests import Batch, InTransaction, Query, perform, perform_async

T = TypeVar("T")
C = TypeVar("C", bound=BaseConnection[Any])

# The schema's functions see `joined`, and then lock no row that another could need.
_SETTINGS = ("stepwell.scope", "stepwell.joined", "lock_timeout")
_GET = "select " + ", ".join(f"coalesce(current_setting('{name}', true), '')" for name in _SETTINGS)
_SET = "select " + ", ".join(f"set_config('{name}', %s, true)" for name in _SETTINGS)

# Calls on one connection take turns, or one's refusal would roll back another's write.
_TURNS = weakref.WeakKeyDictionary[object, Any]()


def join(address: Address, patience: float, request: InTransaction) -> Any:
    connection = _checked(request.connection, Connection)

    def reply_to(query: Query | Batch) -> Any:
        if isinstance(query, Batch):
            return perform(query.op(query.items), reply_to)
        # A cursor of our own, whatever factories the caller has set.
        with _translating(address), Cursor(connection, row_factory=tuple_row) as cursor:
            cursor.execute(_statement(address, query), query.params, prepare=False)
            return cursor.fetchall() if cursor.description else []

    # Only under autocommit: otherwise `transaction()` would commit one that it had to begin.
    transaction = connection.transaction() if connection.autocommit else contextlib.nullcontext()
    with _TURNS.setdefault(connection, threading.Lock()), transaction:
        return perform(_in_savepoint(connection, patience, request.op), reply_to)


async def join_async(address: Address, patience: float, request: InTransaction) -> Any:
    connection = _checked(request.connection, AsyncConnection)

    async def reply_to(query: Query | Batch) -> Any:
        if isinstance(query, Batch):
            return await perform_async(query.op(query.items), reply_to)
        with _translating(address):
            async with AsyncCursor(connection, row_factory=tuple_row) as cursor:
                await cursor.execute(_statement(address, query), query.params, prepare=False)
                return await cursor.fetchall() if cursor.description else []

    async def whole() -> Any:
        async with connection.transaction() if connection.autocommit else contextlib.nullcontext():
            return await perform_async(_in_savepoint(connection, patience, request.op), reply_to)

    async with _TURNS.setdefault(connection, asyncio.Lock()):
        # Cancelled half way, it would leave the transaction aborted or altered.
        task = asyncio.create_task(whole())
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            await asyncio.gather(task, return_exceptions=True)
            raise


def _statement(address: Address, query: Query) -> bytes:
    text = address.sql(query.sql)
    if isinstance(query, Announcement):
        # A transaction that has notified cannot be prepared, and nothing shows beforehand that
        # this one will be: a transaction manager may send PREPARE TRANSACTION as plain SQL.
        text += " where current_setting('max_prepared_transactions') = '0'"
    return text.encode()


def _checked(connection: object, cls: type[C]) -> C:
    if not isinstance(connection, cls):
        raise InvalidArgument(
            f"conn= takes a psycopg.{cls.__name__} here, not a {type(connection).__name__}; "
            "a SQLAlchemy connection has one in .connection.driver_connection"
        )
    if connection.closed or connection.pgconn.pipeline_status:
        raise InvalidArgument("conn= must be open, and not in pipeline mode")
    return connection


def _in_savepoint(connection: BaseConnection[Any], patience: float, op: Op[T]) -> Op[T]:
    """A refusal leaves the transaction usable, and either way its settings stay as they were."""
    yield Query("savepoint stepwell")
    try:
        [settings] = yield Query(_GET)
        yield Query(_SET, ("", "on", f"{min(max(patience, 0.1), 86_400) * 1000:.0f}ms"))
        result = yield from op
    except Exception:
        if not connection.closed:
            yield Query("rollback to savepoint stepwell")
            yield Query("release savepoint stepwell")
        raise
    yield Query(_SET, settings)
    yield Query("release savepoint stepwell")
    return result


@contextlib.contextmanager
def _translating(address: Address) -> Iterator[None]:
    try:
        yield
    except psycopg.errors.InvalidSchemaName:
        problem = f"conn= is connected to a database with no schema {address.schema!r}"
        raise SchemaMissing(problem) from None
    except psycopg.errors.LockNotAvailable as error:
        raise unavailable(error) from None
    except psycopg.Error as error:
        if ours := refusal(error):
            raise ours from None
        raise
