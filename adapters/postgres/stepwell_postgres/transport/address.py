"""Where a store is, and how to connect to it."""

import functools
from typing import Any

import attrs
import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from stepwell.errors import InvalidArgument
from stepwell.limits import check_id
from stepwell_postgres import sql

DEFAULT_SCHEMA = "stepwell"
APPLICATION = "stepwell"
"""Connections are named by it and their functions' version, so `migrate` sees what is in use."""

CONNECT: dict[str, Any] = {
    "autocommit": True,
    # Through PgBouncer, one client can run another's prepared statement.
    "prepare_threshold": None,
}
_DEFAULTS: dict[str, Any] = {
    "connect_timeout": 10,
    # Notice a dead peer in about half a minute, not in hours.
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
_MALFORMED = (
    "the database URL is malformed: it looks like postgresql://user:password@host:5432/name, "
    "with no driver after `postgresql`, and with any @ / or % in the password percent-encoded"
)


def to_conninfo(url: str) -> str:
    # libpq's own messages quote the URL, or the part of a password that it took for a host.
    try:
        given: dict[str, Any] = conninfo_to_dict(url)
    except (psycopg.Error, TypeError, AttributeError, ValueError):
        raise InvalidArgument(_MALFORMED) from None
    misread = "@" in given.get("host", "")[1:] + given.get("dbname", "")
    if "://" in url and (misread or given.get("port", "").strip("0123456789,")):
        raise InvalidArgument(_MALFORMED)
    name = {"fallback_application_name": f"{APPLICATION} {sql.version()}"}
    return make_conninfo("", **(_DEFAULTS | name | given | {"client_encoding": "UTF8"}))


def check_identifier(what: str, name: str) -> str:
    """PostgreSQL would cut a longer name short, and so take it for another."""
    if len(check_id(what, name).encode()) > 63:
        raise InvalidArgument(f"{what} {name!r} is longer than PostgreSQL's 63 bytes")
    return name


def _check_schema(schema: str) -> str:
    check_identifier("the schema's name", schema)
    if schema.startswith("pg_"):
        raise InvalidArgument(f"the schema's name {schema!r} starts with pg_, which is reserved")
    return schema


@attrs.frozen
class Address:
    conninfo: str = attrs.field(converter=to_conninfo, repr=False)
    schema: str = attrs.field(converter=_check_schema)

    @functools.cached_property
    def quoted_schema(self) -> str:
        return psycopg.sql.Identifier(self.schema).as_string()

    def sql(self, template: str) -> str:
        """A statement for a call with parameters, where a literal % is doubled."""
        return template.replace("{schema}", self.quoted_schema.replace("%", "%%"))

    def numbered(self, template: str) -> bytes:
        """The same with $1, $2 and so on, for libpq itself."""
        return _numbered(template, self.quoted_schema)


@functools.lru_cache(maxsize=1024)
def _numbered(template: str, schema: str) -> bytes:
    marks = tuple(f"${n + 1}" for n in range(template.count("%s")))
    return (template % marks).replace("{schema}", schema).encode()
