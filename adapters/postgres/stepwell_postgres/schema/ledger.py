"""What has been applied to a schema, and the check that it is still what that made."""

import attrs

from stepwell.client.ops import Op
from stepwell_postgres import sql
from stepwell_postgres.errors import SchemaAltered, SchemaMissing, SchemaOutdated, SchemaTooNew
from stepwell_postgres.schema.files import Migration, migrations
from stepwell_postgres.transport.requests import Query

# A schema's objects, each with a digest of what a dump and restore keeps, on any version.
OBJECTS = """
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
_REMEDY = "migrate(url), or `stepwell migrate`"


@attrs.frozen
class Changes:
    """Some migrations, and whether this version's functions are installed after them."""

    migrations: list[Migration]
    functions: bool

    @property
    def names(self) -> list[str]:
        return [m.name for m in self.migrations] + [f"functions_{sql.version()}"] * self.functions

    @property
    def creates_the_schema(self) -> bool:
        return self.migrations[:1] == migrations()[:1]


def read_pending(schema: str) -> Op[Changes]:
    """What this version lacks in the schema. Raises if it cannot work with what is there."""
    objects = dict((yield Query(OBJECTS, (schema,))))
    if "column stepwell_migrations.name" not in objects:
        return Changes(migrations(), True)
    rows = yield Query("select name, checksum, objects from {schema}.stepwell_migrations")
    rows.sort(key=lambda row: row[0])
    for (name, checksum, _), known in zip(rows, migrations(), strict=False):
        if (name, checksum) != (known.name, known.checksum):
            raise SchemaAltered(
                f"schema {schema!r} was made by another {name} than this version of Stepwell has; "
                "install the version that made it"
            )
    if later := {name for name, *_ in rows[len(migrations()) :]}:
        breaking = yield Query("select name from {schema}.stepwell_migrations where breaking")
        if names := sorted(name for (name,) in breaking if name in later):
            raise SchemaTooNew(
                f"schema {schema!r} has had {names[0]}, which this version cannot work with; "
                "upgrade Stepwell"
            )
    made: dict[str, str] = rows[-1][2] if rows else {}
    pending, installed = migrations()[len(rows) :], []
    if "column stepwell_functions.version" in made:
        query = "select objects from {schema}.stepwell_functions where version = %s"
        installed = yield Query(query, (sql.version(),))
        made |= installed[0][0] if installed else {}
    if made.items() - objects.items():
        # Read again: a migration may have committed between the queries.
        objects = dict((yield Query(OBJECTS, (schema,))))
    if changed := sorted(name for name, _ in made.items() - objects.items()):
        raise SchemaAltered(
            f"schema {schema!r} has been changed by hand; restore its {', '.join(changed[:5])}"
        )
    # Even if the functions are there: installing them also secures any new table.
    return Changes(pending, bool(pending) or not installed)


def check(schema: str) -> Op[None]:
    """Raise unless the schema has all that this version needs."""
    pending = yield from read_pending(schema)
    if pending.creates_the_schema:
        raise SchemaMissing(f"the database has no Stepwell schema {schema!r}; run {_REMEDY}")
    if pending.names:
        raise SchemaOutdated(f"schema {schema!r} lacks {pending.names[0]}; run {_REMEDY}")
