"""Choosing the PostgreSQL programs to run."""

import os
import re
import shutil
from glob import glob
from pathlib import Path

from stepwell_postgres.errors import LocalDatabaseError
from stepwell_postgres.local.account import Account
from stepwell_postgres.local.fetch import fetch

OLDEST = 15
OVERRIDE = "STEPWELL_POSTGRES_BIN"
# Packagers keep the server off the PATH, so that several versions can be installed.
PLACES = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/usr/libexec/postgresql*",
    "/usr/local/pgsql/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/Applications/Postgres.app/Contents/Versions/*/bin",
)


def find_binaries(account: Account, major: int | None) -> Path:
    """A bin directory that the account can run: of that major version, if one is given."""
    wanted = f"PostgreSQL {major}" if major else f"PostgreSQL {OLDEST} or later"

    def suits(directory: Path) -> bool:
        version = _version(directory, account)
        return version == major if major else version >= OLDEST

    if override := os.environ.get(OVERRIDE):
        directory = Path(override).resolve()
        if suits(directory):
            return directory
        raise LocalDatabaseError(
            f"{OVERRIDE} names {directory}, but this database needs postgres, initdb and pg_ctl "
            f"of {wanted} that uid {account.uid} can run. Correct the variable, or unset it."
        )
    for directory in _installed():
        if suits(directory):
            return directory
    directory = fetch(major, OLDEST)
    if suits(directory):
        return directory
    raise LocalDatabaseError(
        f"The PostgreSQL in {directory} does not run as uid {account.uid}. Delete "
        f"{directory.parent} to fetch it again, or install {wanted} and set {OVERRIDE}."
    )


def _installed() -> list[Path]:
    """What the PATH selects, and then the packagers' directories, newest first."""
    on_path = [Path(found).resolve().parent] if (found := shutil.which("postgres")) else []
    return on_path + [Path(name) for place in PLACES for name in sorted(glob(place), reverse=True)]


def _version(directory: Path, account: Account) -> int:
    """The major version, or 0 if the programs are missing or out of the account's reach."""
    if not all(os.access(directory / name, os.X_OK) for name in ("initdb", "pg_ctl")):
        return 0
    try:
        output = account.run(directory / "postgres", "--version").stdout
    except OSError:
        return 0
    match = re.search(r"\(PostgreSQL\) (\d+)", output)
    return int(match[1]) if match else 0
