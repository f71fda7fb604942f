"""The server that benchmarks use: the one in STEPWELL_TEST_DATABASE_URL, or else a local one."""

import contextlib
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from urllib.parse import urlsplit

import psycopg

from stepwell_postgres import local_database


@contextlib.contextmanager
def server() -> Iterator[str]:
    url = os.environ.get("STEPWELL_TEST_DATABASE_URL")
    with contextlib.nullcontext(url) if url else local_database(".stepwell/bench") as url:
        with psycopg.connect(url) as connection:
            names = ("server_version", "fsync", "synchronous_commit")
            version, *durability = (connection.execute(f"show {n}").fetchall()[0][0] for n in names)
            # Not every engine reads a URL's parameters.
            info = connection.info
            plain = f"postgresql://{info.user}@{info.host}:{info.port}/{info.dbname}"
            os.environ["PGPASSWORD"] = info.password
        if durability != ["on", "on"]:
            sys.exit("the server must have fsync and synchronous_commit on")
        print(f"PostgreSQL {version}, Python {sys.version.split()[0]}, {os.cpu_count()} cores")
        yield plain


@contextlib.contextmanager
def database(server: str, template: str | None = None) -> Iterator[str]:
    """A new one: empty, or a copy of that at the URL `template`."""
    name = f"stepwell_bench_{secrets.token_hex(4)}"
    source = urlsplit(template).path[1:] if template else "template0"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"create database {name} template {source}")
        try:
            yield urlsplit(server)._replace(path=f"/{name}").geturl()
        finally:
            connection.execute(f"drop database {name} with (force)")


@contextlib.contextmanager
def background(module: str, *arguments: object) -> Iterator[str]:
    """A process, from the first line that it prints, which this gives, until the end."""
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().strip()
        finally:
            process.kill()
