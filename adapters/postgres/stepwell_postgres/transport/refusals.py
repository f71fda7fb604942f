"""Turns the database's errors into Stepwell's."""

import contextlib
from collections.abc import Iterable, Iterator

import psycopg

from stepwell.errors import InvalidArgument, StepwellError, printable
from stepwell_postgres import sql
from stepwell_postgres.errors import (
    AccessDenied,
    DatabaseUnavailable,
    SchemaTooNew,
    ScopeDisabled,
    StaleEpoch,
    StoreRestored,
)


class TimelineChanged(StepwellError):
    """There has been a failover since the worker last looked. It never leaves the worker."""


def restored() -> StoreRestored:
    return StoreRestored(
        "this store was restored from a dump, and could repeat effects. If it is a backup, call "
        "Admin.rotate_epoch (`stepwell epoch rotate`); if it was moved and nothing is lost, "
        "Admin.confirm_move (`stepwell epoch keep`)"
    )


def unavailable(error: Exception) -> DatabaseUnavailable:
    if isinstance(error, psycopg.errors.LockNotAvailable):
        return DatabaseUnavailable("another transaction is still open and holds what this needs")
    cause = printable(" ".join(str(error).split()))
    return DatabaseUnavailable(f"the database is unavailable: {cause}")


def refusal(error: psycopg.Error) -> StepwellError | None:
    """Our own error for one that the schema's functions and grants raise on purpose."""
    match error.sqlstate:
        case "SW001":
            return StaleEpoch("the store's epoch has changed; open a new client or worker")
        case "SW002":
            return ScopeDisabled(f"scope {error.diag.message_detail!r} is disabled")
        case "SW003":
            return restored()
        case "SW004":
            return TimelineChanged()
        case "SW005":
            return InvalidArgument(
                "the role cannot be pinned to a scope: it has rights on Stepwell's tables through "
                "PUBLIC or another role; revoke those first"
            )
        case "42883" if f"_{sql.version()}(" in (error.diag.message_primary or ""):
            return SchemaTooNew(
                "a later version of Stepwell has removed this one's functions; upgrade this process"
            )
        case "42501":
            cause = printable(error.diag.message_primary or "")
            if "row-level security" in cause:
                return AccessDenied(
                    "this role has no grant for that scope; check the client's scope="
                )
            return AccessDenied(f"{cause}; see what Admin.grant has given this role")
    return None


@contextlib.contextmanager
def reaching() -> Iterator[None]:
    """For a first contact, where waiting would only hide a wrong URL."""
    try:
        yield
    except psycopg.OperationalError as error:
        raise unavailable(error) from None
    except psycopg.Error as error:
        raise refusal(error) or error from None


@contextlib.contextmanager
def naming(what: str, ids: Iterable[str]) -> Iterator[None]:
    """Have `DatabaseUnavailable` give the ids under which a write is safe to repeat."""
    try:
        yield
    except DatabaseUnavailable as error:
        if not (named := tuple(ids)):
            raise
        which = f"id={named[0]!r}" if len(named) == 1 else "the ids in this error's `ids`"
        # A new one, since all the callers of one batch get the same error.
        again = DatabaseUnavailable(f"{error}; the {what} may be stored, so repeat it with {which}")
        again.ids = named
        raise again from None
