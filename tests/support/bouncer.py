"""A real PgBouncer in transaction mode, in front of a server."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from tests.support.waiting import until


@contextlib.contextmanager
def pgbouncer(server_url, connections, **settings):
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        pytest.skip("PgBouncer is not installed")
    with psycopg.connect(server_url) as connection:
        info = connection.info
        server = f"host={info.host} port={info.port} dbname={info.dbname} user={info.user}"
        server += f" password='{info.password}'" if info.password else ""
        users = f'"test" "{(secret := os.urandom(8).hex())}"\n'
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "users").write_text(users)
        (directory / "ini").write_text(
            f"[databases]\ntest = {server}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = md5\nauth_file = users\n"
            f"pool_mode = transaction\ndefault_pool_size = {connections}\nmax_client_conn = 500\n"
            + "".join(f"{name} = {value}\n" for name, value in settings.items())
        )
        user = "nobody" if os.geteuid() == 0 else None
        if user:
            shutil.chown(directory, user)
        with subprocess.Popen([program, "-q", "ini"], cwd=directory, user=user) as process:
            url = f"postgresql://test:{secret}@127.0.0.1:{port}/test"
            try:
                until(lambda: psycopg.pq.PGconn.ping(url.encode()) == psycopg.pq.Ping.OK)
                yield url
            finally:
                process.kill()
