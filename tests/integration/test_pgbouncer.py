"""Through a real PgBouncer in transaction mode."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from stepwell import Ask, Wait
from stepwell_postgres import migrate
from tests.support.database import Database
from tests.support.flows import F, State, line, result
from tests.support.waiting import parked, until


@pytest.fixture
def bouncer(server_url):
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
            "pool_mode = transaction\ndefault_pool_size = 2\n"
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


def test_200_runs_on_two_server_connections_with_default_options(server_url, bouncer):
    flow = line(
        lambda state: Wait("go"),
        lambda state: {"total": state.n},
        lambda state: Ask("?", into=F.flag, id="q"),
    )
    flow.signal("go", into=F.n)
    with Database(server_url, migrated=False) as db:
        migrate(bouncer, schema=db.schema)
        db.serve([flow], bouncer)
        client = db.client(bouncer)
        runs = [client.start(flow, State()) for _ in range(200)]
        for n, run in enumerate(runs):
            run.signal("go", n)
        for run in runs:
            parked(run)
            run.answer("q", True)
        assert [result(run) for run in runs] == [State(n, flag=True, total=n) for n in range(200)]
