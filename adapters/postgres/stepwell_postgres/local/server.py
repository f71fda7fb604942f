"""Creating, starting and stopping one PostgreSQL server."""

import errno
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Literal
from urllib.parse import quote

from psycopg import pq

from stepwell_postgres.errors import LocalDatabaseError
from stepwell_postgres.local.account import Account
from stepwell_postgres.local.binaries import find_binaries
from stepwell_postgres.local.files import (
    open_private,
    own_directory,
    reporting,
    try_lock,
    write_private,
)

HOST = "127.0.0.1"
ROLE = "stepwell"
# Below the ports given to outgoing connections, which could take ours while the server is down.
PORTS = range(20000, 32768)
PATIENCE_SECONDS = 120
LINUX = sys.platform == "linux"


class Server:
    """The server kept in `path/stepwell-postgres`. Nothing else in `path` is touched.

    Every process of the server inherits a lock on `server.lock`. That lock, and not a process id
    that may have been reused, says whether any of them is alive.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        with reporting(f"keep a database in {path}"):
            self.directory = Path(path).resolve() / "stepwell-postgres"
            self._passfile = self.directory / "passfile"
            self._port_file = self.directory / "port"
            self._lock_file = self.directory / "server.lock"
            self._log = self.directory / "server.log"
            # The only part that belongs to the server's account.
            self._cluster = self.directory / "cluster"
            self._data = self._cluster / "data"
            # Without /proc, root's server has to walk through this directory to reach its own.
            own_directory(self.directory, 0o711 if os.geteuid() == 0 and not LINUX else 0o700)
            (self.directory / ".gitignore").write_text("*\n")
            self._cluster.mkdir(0o700, exist_ok=True)
            self._account = Account.owning(self._cluster)

    @cached_property
    def bin(self) -> Path:
        """The directory of the server's programs."""
        major = int((self._data / "PG_VERSION").read_text()) if self._data.exists() else None
        return find_binaries(self._account, major)

    @property
    def url(self) -> str:
        """Known once the server has been started."""
        # The last two keep PGSSLMODE and PGPASSWORD, set for some other server, from applying.
        return (
            f"postgresql://{ROLE}@{HOST}:{self._port_file.read_text()}/postgres"
            f"?passfile={quote(bytes(self._passfile))}&sslmode=disable&password="
        )

    def start(self) -> None:
        """Return once the server takes connections, creating or starting it if need be."""
        with reporting(f"start the database in {self.directory}"):
            if self._data.exists() and not self._passfile.exists():
                raise LocalDatabaseError(
                    f"The database's password file {self._passfile} is gone. "
                    f"Restore it, or delete {self.directory} to start with an empty database."
                )
            for _ in self._polling("start"):
                with open_private(self._lock_file) as lock:
                    if try_lock(lock):
                        if not self._data.exists():
                            self._create(lock)
                        self._launch(lock)
                if self._ready():
                    return

    def stop(self, mode: Literal["smart", "fast", "immediate"] = "fast") -> None:
        """Return once every process of the server has ended."""
        with reporting(f"stop the database in {self.directory}"):
            asked = False
            for _ in self._polling("stop"):
                with open_private(self._lock_file) as lock:
                    if try_lock(lock):
                        return
                    # Asking fails until a server that is just starting has written its pid file.
                    if not asked:
                        result = self._run(lock, "pg_ctl", "stop", "--no-wait", f"--mode={mode}")
                        asked = result.returncode == 0

    def _create(self, lock: IO[str]) -> None:
        # Built under another name, so that `data` is either whole or absent.
        draft = self._cluster / "draft"
        if draft.exists():
            shutil.rmtree(draft)
        password = secrets.token_urlsafe(32)
        write_private(self._passfile, f"{HOST}:*:*:{ROLE}:{password}\n")
        with tempfile.TemporaryFile("w+", dir=self.directory) as secret:
            secret.write(password)
            secret.seek(0)
            os.fchown(secret.fileno(), self._account.uid, -1)
            result = self._run(
                lock,
                "initdb",
                f"--username={ROLE}",
                "--pwfile=/dev/stdin",
                "--auth=scram-sha-256",
                "--encoding=UTF8",
                "--locale=C",
                data=draft.name,
                stdin=secret,
            )
        if result.returncode:
            raise self._failure("create", result.stdout)
        draft.rename(self._data)

    def _launch(self, lock: IO[str]) -> None:
        # We hold the lock, so this is stale. PostgreSQL would believe it if the id was reused.
        (self._data / "postmaster.pid").unlink(missing_ok=True)
        # A copy may have lost these modes, and libpq ignores a file that others can read.
        self._passfile.chmod(0o600)
        self._cluster.chmod(0o700)
        port = int(self._port_file.read_text()) if self._port_file.exists() else None
        while port is None or not _is_free(port):
            port = secrets.choice(PORTS)
        write_private(self._port_file, str(port))
        options = shlex.join(
            [
                f"--listen_addresses={HOST}",
                f"--port={port}",
                "--unix_socket_directories=",
                "--max_connections=200",
            ]
        )
        with open_private(self._log, "w") as log:
            result = self._run(
                lock, "pg_ctl", "start", f"--timeout={PATIENCE_SECONDS}", "-o", options, stdout=log
            )
        if result.returncode:
            output = self._log.read_text(errors="replace")
            # If somebody took the port just before the server could, the next round picks another.
            if "could not bind" not in output or _is_free(port):
                raise self._failure("start", output)

    def _ready(self) -> bool:
        try:
            lines = (self._data / "postmaster.pid").read_bytes().splitlines()
        except FileNotFoundError:
            return False
        # The file outlives a crash, and a ping alone could be answered by another server.
        return (
            b"ready" in map(bytes.strip, lines)
            and pq.PGconn.ping(f"{self.url}&connect_timeout=5".encode()) == pq.Ping.OK
        )

    def _run(
        self,
        lock: IO[str],
        program: str,
        *arguments: str,
        data: str = "data",
        stdin: IO[str] | int = subprocess.DEVNULL,
        stdout: IO[str] | int = subprocess.PIPE,
    ) -> subprocess.CompletedProcess[str]:
        fd = os.open(self._cluster, os.O_RDONLY)
        try:
            # A descriptor gets past parents that the account may not enter, and past long paths.
            cluster = f"/proc/self/fd/{fd}" if LINUX else self._cluster
            return self._account.run(
                self.bin / program,
                *arguments,
                env={"PGDATA": f"{cluster}/{data}"},  # pg_ctl would put -D through a shell.
                fds=(fd, lock.fileno()),
                stdin=stdin,
                stdout=stdout,
            )
        finally:
            os.close(fd)

    def _polling(self, verb: str) -> Iterator[None]:
        yield  # The first round may include a download, which has no deadline.
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.02)
            yield
        raise LocalDatabaseError(
            f"The database did not {verb} within {PATIENCE_SECONDS} s. See {self._log}, "
            f"and end the processes that have {self._lock_file} open."
        )

    def _failure(self, verb: str, output: str) -> LocalDatabaseError:
        return LocalDatabaseError(
            f"{self.bin} could not {verb} the database:\n{output[-2000:].strip()}\n"
            f"Correct that, or delete {self.directory} to start with an empty database."
        )


def _is_free(port: int) -> bool:
    try:
        # Like PostgreSQL, this sets SO_REUSEADDR and so ignores lately closed connections.
        socket.create_server((HOST, port)).close()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True
