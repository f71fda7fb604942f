import contextlib
import secrets

import psycopg

from stepwell_postgres import Admin, AsyncClient, Client, Worker, migrate
from stepwell_postgres.sql import versioned
from tests.support.waiting import until


class Database(contextlib.ExitStack):
    """A schema for one test, and whatever the test opens on it."""

    def __init__(self, url, *, migrated=True, pooled=None):
        """Clients and workers connect through `pooled`, if given, and listen directly."""
        super().__init__()
        self.url, self.schema = url, f"test_{secrets.token_hex(6)}"
        self.pooled = pooled
        self.callback(self.sql, "drop schema if exists {schema} cascade")
        if migrated:
            migrate(pooled or url, schema=self.schema)

    def connect(self, **options):
        return psycopg.connect(self.url, options=f"-c search_path={self.schema}", **options)

    def sql(self, statement, *params):
        with self.connect(autocommit=True) as connection:
            cursor = connection.execute(
                versioned(statement).replace("{schema}", self.schema), params or None
            )
            return cursor.fetchall() if cursor.description is not None else None

    def value(self, statement, *params):
        [(value,)] = self.sql(statement, *params)
        return value

    def reach(self, time):
        """Wait until the database's clock has passed `time`."""
        until(lambda: self.value("select clock_timestamp() > %s", time))

    def address(self, url=None):
        if url or not self.pooled:
            return {"url": url or self.url, "schema": self.schema}
        return {"url": self.pooled, "schema": self.schema, "listen_url": self.url}

    def client(self, url=None, **options):
        return self.enter_context(Client(**self.address(url) | options))

    def admin(self, url=None, **options):
        return self.enter_context(Admin(self.address(url)["url"], schema=self.schema, **options))

    def async_client(self, url=None, **options):
        return AsyncClient(**self.address(url) | options)

    def worker(self, flows, url=None, **options):
        """Not yet open."""
        return Worker(flows=flows, **self.address(url) | {"grace": 5} | options)

    def serve(self, flows, url=None, **options):
        return self.enter_context(self.worker(flows, url, **options))
