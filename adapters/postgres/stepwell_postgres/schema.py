"""Migrations, and the check that a schema is what they made."""

import functools
import hashlib
import importlib.resources
from typing import Any

import attrs
import psycopg
from psycopg.types.json import Json

from stepwell.errors import InvalidArgument
from stepwell.runtime.store import Op
from stepwell_postgres.errors import SchemaAltered, SchemaMissing, SchemaOutdated, SchemaTooNew
from stepwell_postgres.io.address import CONNECT, DEFAULT_SCHEMA, Address, reaching
from stepwell_postgres.io.driver import perform
from stepwell_postgres.io.requests import Query, call

_LEDGER = """
create table stepwell_migrations (
    name text primary key,
    checksum text not null,
    -- Stepwell's columns, indexes, policies and functions after this migration, each with a digest.
    objects json not null,
    applied_at timestamptz not null default clock_timestamp()
)
"""
# Only what survives a dump and restore, on any version.
_OBJECTS = """
with space as (select oid from pg_catalog.pg_namespace where nspname = %s)
select 'column ' || c.relname || '.' || a.attname, a.atttypid::text
from pg_catalog.pg_class c join pg_catalog.pg_attribute a on a.attrelid = c.oid
where c.relnamespace = (table space) and c.relkind = 'r' and a.attnum > 0 and not a.attisdropped
union all
select 'index ' || relname, '' from pg_catalog.pg_class
where relnamespace = (table space) and relkind = 'i'
union all
select 'policy ' || p.polname || ' on ' || c.relname, c.relrowsecurity::text
from pg_catalog.pg_policy p join pg_catalog.pg_class c on c.oid = p.polrelid
where c.relnamespace = (table space)
union all
select 'function ' || proname || '(' || proargtypes::text || ')',
    encode(substr(sha256(convert_to(prosrc, 'UTF8')), 1, 8), 'hex')
from pg_catalog.pg_proc where pronamespace = (table space)
"""
_LOCK = 0x5374657077656C6C


@attrs.frozen
class Migration:
    name: str
    sql: str

    @property
    def checksum(self) -> str:
        return hashlib.sha256(self.sql.encode()).hexdigest()


@functools.cache
def migrations() -> list[Migration]:
    files = importlib.resources.files("stepwell_postgres").joinpath("migrations").iterdir()
    found = [Migration(f.name, f.read_text("utf-8")) for f in files if f.name.endswith(".sql")]
    return sorted(found, key=lambda migration: migration.name)


def _applied(schema: str) -> Op[tuple[int, dict[str, str]] | None]:
    """How many migrations are applied, and their objects. Raises if they are not ours."""
    objects = dict((yield Query(_OBJECTS, (schema,))))
    if "column stepwell_migrations.name" not in objects:
        return None
    rows = yield Query("select name, checksum, objects from {schema}.stepwell_migrations")
    rows.sort(key=lambda row: row[0])
    for (name, checksum, _), known in zip(rows, migrations(), strict=False):
        if (name, checksum) != (known.name, known.checksum):
            raise SchemaAltered(
                f"schema {schema!r} was made by another {name} than this version of Stepwell has; "
                "install the version that made it"
            )
    if len(rows) > len(migrations()):
        raise SchemaTooNew(f"schema {schema!r} is at {rows[-1][0]}; upgrade Stepwell")
    made: dict[str, str] = rows[-1][2] if rows else {}
    if made.items() - objects.items():
        # Read again: a migration may have committed between the two queries.
        objects = dict((yield Query(_OBJECTS, (schema,))))
    if changed := sorted(name for name, _ in made.items() - objects.items()):
        raise SchemaAltered(
            f"schema {schema!r} has been changed by hand; restore its {', '.join(changed[:5])}"
        )
    return len(rows), made


def check(schema: str) -> Op[None]:
    """Raise unless the schema is exactly what this version's migrations make."""
    applied = yield from _applied(schema)
    if applied is None:
        raise SchemaMissing(f"the database has no Stepwell schema {schema!r}; run migrate(url)")
    if pending := migrations()[applied[0] :]:
        raise SchemaOutdated(f"schema {schema!r} lacks {pending[0].name}; run migrate(url)")


def migrate(url: str, *, schema: str = DEFAULT_SCHEMA, force_rls: bool | None = None) -> list[str]:
    """Create or upgrade the schema, and return the names of the migrations that this applied.

    It is one transaction, and any number of processes may call it at once. `force_rls` says
    whether row-level security binds the owner too; by default that stays as it is.
    """
    address = Address(url, schema)
    with reaching(), psycopg.connect(address.conninfo, **CONNECT) as connection:
        connection.set_isolation_level(psycopg.IsolationLevel.READ_COMMITTED)
        with connection.transaction():
            applied = _migrate(connection, address)
            if force_rls is not None:
                query = call("force_row_security", bool(force_rls))
                connection.execute(address.sql(query.sql).encode(), query.params)
            return applied


def _migrate(connection: psycopg.Connection[Any], address: Address) -> list[str]:
    def rows(query: Query) -> Any:
        return connection.execute(address.sql(query.sql).encode(), query.params).fetchall()

    encoding = connection.info.parameter_status("server_encoding")
    if connection.info.server_version < 150000 or encoding != "UTF8":
        found = f"{connection.info.server_version // 10000} in {encoding}"
        raise InvalidArgument(f"Stepwell needs PostgreSQL 15 or later in UTF8, not {found}")
    rows(Query("select pg_advisory_xact_lock(%s)", (_LOCK,)))
    applied = perform(_applied(address.schema), rows)
    count, made = applied or (0, {})
    pending = migrations()[count:]
    if not pending:
        return []

    # `create schema if not exists` needs a right on the database even if the schema exists.
    if not rows(Query("select from pg_namespace where nspname = %s", (address.schema,))):
        connection.execute(f"create schema {address.quoted_schema}".encode())
    connection.execute(f"set local search_path = {address.quoted_schema}, pg_temp".encode())
    foreign = dict(rows(Query(_OBJECTS, (address.schema,)))).keys() - made.keys()
    try:
        if applied is None:
            connection.execute(_LEDGER)
        for migration in pending:
            connection.execute(migration.sql.encode())
            made = {k: v for k, v in rows(Query(_OBJECTS, (address.schema,))) if k not in foreign}
            connection.execute(
                "insert into stepwell_migrations values (%s, %s, %s)",
                (migration.name, migration.checksum, Json(made)),
            )
    except (psycopg.errors.DuplicateTable, psycopg.errors.DuplicateFunction) as error:
        raise InvalidArgument(
            f"schema {address.schema!r} is in use ({error.diag.message_primary}); "
            "choose another with schema="
        ) from None
    return [migration.name for migration in pending]
