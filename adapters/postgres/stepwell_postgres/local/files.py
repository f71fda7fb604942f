"""Private directories, files and locks."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from stepwell_postgres.errors import LocalDatabaseError


@contextmanager
def reporting(action: str) -> Iterator[None]:
    """Report what the operating system refuses as a `LocalDatabaseError`."""
    try:
        yield
    except OSError as error:
        raise LocalDatabaseError(
            f"Cannot {action}: {error}. Check that the path is a directory "
            "that this user can write to, on a local disk with free space."
        ) from error


def own_directory(path: Path, mode: int) -> None:
    """Make a directory of that mode, refusing one that somebody else has put there."""
    path.mkdir(mode, parents=True, exist_ok=True)
    found = path.lstat()
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
        raise LocalDatabaseError(
            f"{path} is a link or belongs to another user (uid {found.st_uid}). "
            "Run as its owner, or move it away."
        )
    path.chmod(mode)


def open_private(path: Path, mode: str = "a") -> IO[str]:
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def write_private(path: Path, text: str) -> None:
    """Replace a file whole, so that a crash leaves the old text or the new."""
    draft = path.with_suffix(".new")
    with open_private(draft, "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Exclude other threads as well as processes: a flock belongs to one opening of a file."""
    with open_private(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing would not release it if another thread has forked meanwhile.
            fcntl.flock(file, fcntl.LOCK_UN)
