"""`migrate`, which changes a schema beside live work, and the ways to see what it would do."""

import contextlib
import itertools
import math
import random
import time
from collections.abc import Iterator
from typing import Any, TypeAlias

import psycopg

from stepwell.errors import InvalidArgument
from stepwell.logs import log
from stepwell_postgres.errors import WorkersRunning
from stepwell_postgres.schema.files import Migration, migrations
from stepwell_postgres.schema.ledger import Changes, read_pending
from stepwell_postgres.schema.scripts import LOCK, SHORT_WAITS, script
from stepwell_postgres.transport.address import DEFAULT_SCHEMA, LONGEST_CONNECT, Address, Url
from stepwell_postgres.transport.connection import Connection
from stepwell_postgres.transport.refusals import reaching
from stepwell_postgres.transport.requests import Query, call, perform

_Connection: TypeAlias = psycopg.Connection[Any]
_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6)
"""Seconds between tries. The last repeats, so a long wait pauses the store 6% of the time."""


def pending_migrations(url: Url, *, schema: str = DEFAULT_SCHEMA) -> list[str]:
    """The names of what `migrate` would apply. It changes nothing."""
    address = Address(url, schema)
    with _connected(address) as connection:
        return _pending(connection, address).names


def migration_sql(first: str | None = None, *, schema: str = DEFAULT_SCHEMA) -> str:
    """The migrations and the functions as a script of one transaction: all, or from `first` on.

    Unlike `migrate`, the script checks neither the server nor what has been applied, builds indexes
    under a lock, and fails if it cannot get a table at once.
    """
    names = Changes(migrations(), True).names
    if first not in (None, *names):
        raise InvalidArgument(f"there is no migration {first!r}; they are {', '.join(names)}")
    changes = Changes(migrations()[names.index(first) if first else 0 :], True)
    return f"begin;\n{LOCK};\n{SHORT_WAITS};\n{script(Address('', schema), changes)}commit;\n"


def migrate(url: Url, *, schema: str = DEFAULT_SCHEMA, force_rls: bool | None = None) -> list[str]:
    """Create or upgrade the schema, and return the names of what this applied.

    Any number of processes may call it at once, while clients and workers go on. If a dump or a
    long transaction holds a table, it keeps trying, and holds nothing up between. `force_rls` says
    whether row-level security binds the owner too; by default that stays as it is.
    """
    address, applied, failures = Address(url, schema), [], 0
    with _connected(address) as connection:
        _check_server(connection)
        while True:
            try:
                with connection.transaction():
                    names, is_last = _take_step(connection, address, force_rls)
            except (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected):
                if (failures := failures + 1) == len(_PAUSES):
                    log.warning(
                        "migrate is waiting for a dump, a vacuum, a transaction or a migrate"
                    )
                time.sleep(_PAUSES[min(failures, len(_PAUSES)) - 1] * random.uniform(0.75, 1.25))
                continue
            applied += names
            if is_last:
                return applied


@contextlib.contextmanager
def _connected(address: Address) -> Iterator[_Connection]:
    with reaching(), Connection.to(address, LONGEST_CONNECT, math.inf) as connection:
        yield connection


def _rows(connection: _Connection, address: Address, query: Query) -> Any:
    return connection.execute(address.sql(query.sql).encode(), query.params).fetchall()


def _pending(connection: _Connection, address: Address) -> Changes:
    return perform(read_pending(address.schema), lambda query: _rows(connection, address, query))


def _check_server(connection: _Connection) -> None:
    encoding = connection.info.parameter_status("server_encoding")
    if connection.info.server_version < 150000 or encoding != "UTF8":
        found = f"{connection.info.server_version // 10000} in {encoding}"
        raise InvalidArgument(f"Stepwell needs PostgreSQL 15 or later in UTF8, not {found}")


def _take_step(
    connection: _Connection, address: Address, force_rls: bool | None
) -> tuple[list[str], bool]:
    """Apply what one transaction can. Returns the names, and whether that was all."""
    # The wait for another migrate is short too: an index that it builds waits for our snapshot.
    connection.execute(f"set local synchronous_commit = on; {SHORT_WAITS}; {LOCK}".encode())
    changes = _pending(connection, address)
    breaking = [migration.name for migration in changes.migrations if migration.is_breaking]
    if breaking and not changes.creates_the_schema:
        _check_no_workers(connection, address, breaking[0])
    if not breaking:  # Otherwise nothing is running, and one transaction does it all.
        plain = list(itertools.takewhile(lambda m: not m.index, changes.migrations))
        if len(plain) < len(changes.migrations):
            built = None if plain else _build_index(connection, address, changes.migrations[0])
            _execute(connection, address, script(address, Changes(plain, False), built=built))
            return [migration.name for migration in ([built] if built else plain)], False
    if changes.names:
        _execute(connection, address, script(address, changes))
    if force_rls is not None:
        _rows(connection, address, call("force_row_security", bool(force_rls)))
    return changes.names, True


def _check_no_workers(connection: _Connection, address: Address, migration: str) -> None:
    query = Query("select name from {schema}.workers where expires_at > clock_timestamp()")
    if workers := [name for (name,) in _rows(connection, address, query)]:
        raise WorkersRunning(
            f"{migration} breaks earlier releases, and {len(workers)} of their workers are live, "
            f"such as {workers[0]!r}; stop them first. A killed one is live until its lease ends"
        )


def _execute(connection: _Connection, address: Address, statements: str) -> None:
    try:
        connection.execute(statements.encode())
    except (psycopg.errors.DuplicateTable, psycopg.errors.DuplicateFunction) as error:
        raise InvalidArgument(
            f"schema {address.schema!r} is in use ({error.diag.message_primary}); "
            "choose another with schema="
        ) from None


def _build_index(guard: _Connection, address: Address, migration: Migration) -> Migration:
    """Build it on a second connection, while the transaction of `guard` keeps others out."""
    index = f"{address.quoted_schema}.{migration.index}"
    query = Query("select indisvalid from pg_index where indexrelid = to_regclass(%s)", (index,))
    found = _rows(guard, address, query)
    # Running this statement also releases our snapshot, which the build would wait for.
    guard.execute("set local idle_in_transaction_session_timeout = 0")
    if found != [(True,)]:
        with _connected(address) as builder:
            # A build that was interrupted leaves an invalid index behind.
            builder.execute(f"drop index concurrently if exists {index}".encode())
            builder.execute(migration.for_no_transaction(address.quoted_schema).encode())
    return migration
