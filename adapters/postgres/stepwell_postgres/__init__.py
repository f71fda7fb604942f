"""Stepwell on PostgreSQL. It needs the `postgres` extra."""

try:
    import psycopg as _  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "stepwell_postgres needs psycopg: install Stepwell with the extra [postgres] or [all]"
    ) from error

from stepwell_postgres import errors
from stepwell_postgres.admin import Admin, LiveWorker, StoreStatus
from stepwell_postgres.client import AsyncClient, Client
from stepwell_postgres.local import local_database
from stepwell_postgres.schema import migrate, migration_sql, pending_migrations
from stepwell_postgres.store.identity import StoreOptions
from stepwell_postgres.store.retention import Pruned, Retention
from stepwell_postgres.worker import Worker

__all__ = [
    "Admin",
    "AsyncClient",
    "Client",
    "LiveWorker",
    "Pruned",
    "Retention",
    "StoreOptions",
    "StoreStatus",
    "Worker",
    "errors",
    "local_database",
    "migrate",
    "migration_sql",
    "pending_migrations",
]
