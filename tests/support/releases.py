"""Made-up later releases of the schema, in this process."""

import contextlib
import secrets
from unittest import mock

from stepwell_postgres import sql
from stepwell_postgres.schema.files import Migration, migrations
from stepwell_postgres.transport import requests

COLUMN = Migration("9001_column.sql", "alter table runs add column extra integer;\n")
INDEX = Migration("9002_index.sql", "create index concurrently runs_extra on runs (extra);\n")
BREAKING = Migration("9003_breaking.sql", "-- stepwell: breaks earlier releases\nselect 1;\n")


def _forget_version():
    sql.version.cache_clear()
    requests._call_sql.cache_clear()


@contextlib.contextmanager
def release(*added):
    """Inside, Stepwell has these migrations too, and a new version of its functions."""
    text, count = f"-- {secrets.token_hex(4)}\n{sql._text()}", len(migrations())
    migrations().extend(added)
    try:
        with mock.patch.object(sql, "_text", return_value=text):
            _forget_version()
            yield sql.version()
    finally:
        del migrations()[count:]
        _forget_version()
