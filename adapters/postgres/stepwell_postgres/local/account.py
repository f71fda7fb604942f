"""The account that PostgreSQL's programs run as, since they refuse to run as root."""

import os
import pwd
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from stepwell_postgres.errors import LocalDatabaseError


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int

    @classmethod
    def owning(cls, directory: Path) -> Self:
        """The account that owns a directory, which is first given away if it is root's."""
        if directory.stat().st_uid == 0:
            user = _unprivileged()
            try:
                # A copy made by root has contents. The top goes last, as it marks the job done.
                for path in [*directory.rglob("*"), directory]:
                    os.lchown(path, user.pw_uid, user.pw_gid)
            except OSError as error:
                raise LocalDatabaseError(
                    f"PostgreSQL will not run as root, and its directory cannot be given to "
                    f"{user.pw_name}: {error}. Run as an ordinary user, or use another disk."
                ) from error
        found = directory.stat()
        return cls(found.st_uid, found.st_gid)

    def run(
        self,
        *command: str | Path,
        env: Mapping[str, str] = {},
        fds: Sequence[int] = (),
        stdin: IO[str] | int = subprocess.DEVNULL,
        stdout: IO[str] | int = subprocess.PIPE,
    ) -> subprocess.CompletedProcess[str]:
        root = os.geteuid() == 0
        # The caller's PG* settings and secrets are not meant for the server.
        kept = {name: os.environ[name] for name in os.environ.keys() & {"PATH", "LD_LIBRARY_PATH"}}
        return subprocess.run(
            command,
            stdin=stdin,
            stdout=stdout,
            stderr=subprocess.STDOUT,
            errors="replace",
            env={**kept, "LC_ALL": "C", **env},
            cwd="/",  # The account may be unable to enter ours.
            pass_fds=fds,
            start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
            user=self.uid if root else None,
            group=self.gid if root else None,
            extra_groups=[] if root else None,
            umask=0o077,
        )


def _unprivileged() -> pwd.struct_passwd:
    # Other daemons may run as nobody, so it comes last.
    for name in ("postgres", "_postgres", "nobody"):
        try:
            return pwd.getpwnam(name)
        except KeyError:
            continue
    raise LocalDatabaseError(
        "PostgreSQL will not run as root, and there is no account named postgres or nobody. "
        "Create one, or run as an ordinary user."
    )
