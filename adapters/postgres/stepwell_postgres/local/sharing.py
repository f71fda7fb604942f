"""One server for many users: the first in starts it, and the last out stops it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from stepwell_postgres.local.files import locked, open_private, reporting, try_lock
from stepwell_postgres.local.server import Server


@contextmanager
def shared(server: Server) -> Iterator[str]:
    """Yield the server's URL. Users are counted by a shared lock, which a killed one loses."""
    door = server.directory / "setup.lock"
    action = f"lock {server.directory}"
    joined_by = None
    with reporting(action):
        users = open_private(server.directory / "users.lock", "a+")
    with users:
        try:
            with reporting(action), locked(door):
                fcntl.flock(users, fcntl.LOCK_SH)
                joined_by = os.getpid()
                server.start()
            yield server.url
        finally:
            # A forked child that leaves the block holds its parent's lock, not one of its own.
            if joined_by == os.getpid():
                with reporting(action), locked(door):
                    try:
                        if try_lock(users):
                            server.stop()
                    finally:
                        fcntl.flock(users, fcntl.LOCK_UN)
