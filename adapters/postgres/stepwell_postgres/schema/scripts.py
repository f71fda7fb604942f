"""The SQL that applies changes and records them, to be run in one transaction."""

import psycopg

from stepwell_postgres import sql
from stepwell_postgres.schema.files import Migration
from stepwell_postgres.schema.ledger import OBJECTS, Changes
from stepwell_postgres.transport.address import APPLICATION, Address

LOCK = f"select pg_advisory_xact_lock({0x5374657077656C6C})"
"""Whoever changes a schema holds it."""
SHORT_WAITS = "set local lock_timeout = '100ms'"
"""Every statement of the store queues behind one that waits for a table, so that must be brief."""

_LEDGER = """
create table stepwell_migrations (
    name text primary key,
    checksum text not null,
    -- Stepwell's columns, indexes, policies and functions after this migration, each with a digest.
    objects json not null,
    applied_at timestamptz not null default clock_timestamp()
)
"""
_FOUND = f"({OBJECTS % 'current_schema'}) found (name, digest)"
# `create schema if not exists` needs a right on the database even if the schema exists.
_CREATE_SCHEMA = """
do $$ declare s text := current_setting('stepwell.schema'); begin
    if not exists (select from pg_catalog.pg_namespace where nspname = s) then
        execute format('create schema %I', s);
    end if;
end $$
"""
_DROP_FUNCTIONS = """
do $$ declare v_functions text; begin
    with gone as (delete from stepwell_functions f where {condition} returning objects)
    select string_agg(p.oid::regprocedure::text, ', ') into v_functions
    from gone, json_object_keys(gone.objects) key, pg_catalog.pg_proc p, pg_catalog.pg_namespace n
    where n.nspname = current_schema and p.pronamespace = n.oid
        and key = 'function ' || proname || '(' || proargtypes::text || ')';
    if v_functions is not null then
        execute 'drop function ' || v_functions;
    end if;
end $$
"""
# The latest two sets stay in any case: the previous release is one, even after a rollback.
_UNUSED = f"""
    version not in (select version from stepwell_functions order by installed_at desc limit 2)
    and not exists (
        select from workers where functions = f.version and expires_at > clock_timestamp()
    ) and not exists (
        select from pg_catalog.pg_stat_activity
        where datname = current_database() and application_name = '{APPLICATION} ' || f.version
    )
"""


def script(address: Address, changes: Changes, *, built: Migration | None = None) -> str:
    """`built` is a migration whose index has just been built, and which is only to be recorded."""
    parts = [f"set local stepwell.schema = {psycopg.sql.Literal(address.schema).as_string()}"]
    parts += [_CREATE_SCHEMA] * changes.creates_the_schema
    parts += [f"set local search_path = {address.quoted_schema}, pg_temp"]
    parts += [_note_others(changes, built)]
    if changes.creates_the_schema:
        parts.append(_LEDGER)
    elif changes.migrations:
        # Every call locks this table first, so that no other is in use once we have it.
        parts.append("lock table store")
    parts += [_record(built)] if built else []
    for migration in changes.migrations:
        parts.append(f"-- {migration.name}\n{migration.for_a_transaction()}")
        parts += [_DROP_FUNCTIONS.format(condition="true")] * migration.is_breaking
        parts.append(_record(migration))
    parts += _install_functions() if changes.functions else []
    return "".join(f"{part.strip().removesuffix(';')};\n\n" for part in parts)


def _note_others(changes: Changes, built: Migration | None) -> str:
    """Note what no migration has made, such as the user's own tables, to keep it off the ledger."""
    made = "(select objects from stepwell_migrations order by name desc limit 1)"
    made = "'{}'" if changes.creates_the_schema else made
    but = f" and name <> 'index {built.index}'" if built else ""
    return (
        "do $$ begin perform set_config('stepwell.others', coalesce(json_agg(name), '[]')::text, "
        f"true)\nfrom {_FOUND} where not {made}::jsonb ? name{but}; end $$"
    )


def _record(migration: Migration) -> str:
    flag = ", breaking" * migration.is_breaking
    return (
        f"insert into stepwell_migrations (name, checksum, objects{flag})\n"
        f"select '{migration.name}', '{migration.checksum}', json_object_agg(name, digest)"
        f"{', true' * migration.is_breaking}\n"
        f"from {_FOUND} where not current_setting('stepwell.others')::jsonb ? name"
    )


def _install_functions() -> list[str]:
    version = sql.version()
    return [
        _DROP_FUNCTIONS.format(condition=f"version <> '{version}' and {_UNUSED}"),
        f"-- functions_{version}\n"
        + sql.script().replace("\ncreate function ", "\ncreate or replace function "),
        "insert into stepwell_functions (version, objects)\n"
        f"select '{version}', json_object_agg(name, digest)\n"
        f"from {_FOUND} where strpos(name, '_{version}(') > 0\n"
        "on conflict do nothing",
        sql.versioned("do $$ begin perform secure_new_tables(); end $$"),
    ]
