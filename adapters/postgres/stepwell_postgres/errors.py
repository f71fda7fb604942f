"""The errors that only a database can cause."""

from stepwell.errors import StepwellError


class DatabaseUnavailable(StepwellError):
    """The database cannot be reached, or takes no writes."""

    code = "database_unavailable"
    ids: tuple[str, ...] = ()
    """The ids, given or generated, of the runs, signal or item that may have been stored."""


class SchemaMissing(StepwellError):
    """The database has no Stepwell schema of that name."""

    code = "schema_missing"


class SchemaOutdated(StepwellError):
    """The schema lacks migrations or functions that this version needs."""

    code = "schema_outdated"


class SchemaTooNew(StepwellError):
    """A later version of Stepwell has changed the schema so that this one cannot work with it."""

    code = "schema_too_new"


class SchemaAltered(StepwellError):
    """The schema is not what its migrations made."""

    code = "schema_altered"


class StaleEpoch(StepwellError):
    """The store's epoch has changed since this client or worker opened."""

    code = "stale_epoch"


class WrongStore(StepwellError):
    """The database holds another store than the one that the options pin."""

    code = "wrong_store"


class ScopeDisabled(StepwellError):
    """The scope has been disabled, and takes no commands."""

    code = "scope_disabled"


class AccessDenied(StepwellError):
    """The database role lacks the right to do that, or to do it in that scope."""

    code = "access_denied"


class LocalDatabaseError(StepwellError):
    """The development database could not be set up, started or stopped."""

    code = "local_database"


class WorkersRunning(StepwellError):
    """A migration breaks earlier releases, and workers of one are still live."""

    code = "workers_running"


class StoreRestored(StepwellError):
    """The store was restored from a dump, and takes no work until an operator has said so."""

    code = "store_restored"
