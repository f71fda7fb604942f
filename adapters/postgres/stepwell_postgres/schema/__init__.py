"""Creating, upgrading and checking the schema: its tables by migrations, its functions as a set."""

from stepwell_postgres.schema.ledger import check
from stepwell_postgres.schema.migrating import migrate, migration_sql, pending_migrations

__all__ = ["check", "migrate", "migration_sql", "pending_migrations"]
