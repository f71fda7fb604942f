"""The core's `Store` on PostgreSQL: operations that yield queries and read their replies."""
