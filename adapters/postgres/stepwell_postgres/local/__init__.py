"""A private, persistent PostgreSQL for development."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from stepwell_postgres.errors import LocalDatabaseError

__all__ = ["local_database"]


@contextmanager
def local_database(path: str | os.PathLike[str]) -> Iterator[str]:
    """Run a PostgreSQL server whose data lives under `path`, and yield its URL.

    Any number of processes and threads may use one path at once. The first in starts the server
    and the last out stops it. The URL names a password file that only this user can read.
    """
    if sys.platform == "win32":
        raise LocalDatabaseError(
            "local_database() runs on Linux and macOS only. "
            "Use WSL, or install PostgreSQL and pass its URL."
        )
    # Imported late, because these need modules that Windows lacks.
    from stepwell_postgres.local.server import Server
    from stepwell_postgres.local.sharing import shared

    with shared(Server(path)) as url:
        yield url
