"""Where a store is, and how to connect to it."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from stepwell.errors import InvalidArgument
from stepwell.limits import check_id
from stepwell_postgres import sql

Url: TypeAlias = str | Callable[[], str]
"""A function is called for each new connection, on any thread, so its password may expire."""

DEFAULT_SCHEMA = "stepwell"
LONGEST_CONNECT = 10
APPLICATION = "stepwell"
"""Connections are named by it and their functions' version, so `migrate` sees what is in use."""

CONNECT: dict[str, Any] = {
    "autocommit": True,
    # Through PgBouncer, one client can run another's prepared statement.
    "prepare_threshold": None,
}
_DEFAULTS: dict[str, Any] = {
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


def to_conninfo(url: str, connect_timeout: int = LONGEST_CONNECT) -> str:
    # libpq's own messages quote the URL, or the part of a password that it took for a host.
    try:
        given: dict[str, Any] = conninfo_to_dict(url)
    except (psycopg.Error, TypeError, AttributeError, ValueError):
        raise InvalidArgument(_MALFORMED) from None
    misread = "@" in given.get("host", "")[1:] + given.get("dbname", "")
    if "://" in url and (misread or given.get("port", "").strip("0123456789,")):
        raise InvalidArgument(_MALFORMED)
    ours: dict[str, Any] = {
        "connect_timeout": connect_timeout,
        "fallback_application_name": f"{APPLICATION} {sql.version()}",
    }
    hosts = given.get("host", os.environ.get("PGHOST", "")) + given.get("hostaddr", "")
    if "," in hosts and "PGTARGETSESSIONATTRS" not in os.environ:
        ours["target_session_attrs"] = "read-write"  # libpq would settle for a standby.
    return make_conninfo("", **(_DEFAULTS | ours | given | {"client_encoding": "UTF8"}))


def _check_url(url: Url) -> Url:
    if not callable(url):
        to_conninfo(url)
    return url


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
    _url: Url = attrs.field(converter=_check_url, repr=False)
    schema: str = attrs.field(converter=_check_schema)

    @property
    def conninfo(self) -> str:
        """For one new connection."""
        return self.resolve(LONGEST_CONNECT)

    def resolve(self, connect_timeout: int) -> str:
        """A function that fails is like a server that is down: it may work on the next try."""
        if not callable(self._url):
            return to_conninfo(self._url, connect_timeout)
        try:
            url = self._url()
        except Exception as error:  # Its message may hold a secret.
            problem = f"the function that gives its URL raised {type(error).__name__}"
            raise psycopg.OperationalError(problem) from None
        try:
            return to_conninfo(url, connect_timeout)
        except InvalidArgument as error:
            raise psycopg.OperationalError(str(error)) from None

    @functools.cached_property
    def place(self) -> int:
        """Equal for addresses that are known to lead to the same database."""
        return id(self._url) if callable(self._url) else hash(self.conninfo)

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
