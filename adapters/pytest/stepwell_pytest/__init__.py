"""Stepwell's pytest plugin. It imports nothing of Stepwell until a test asks for a fixture."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from stepwell import Definition
    from stepwell.testing import Runner
    from stepwell_postgres import Client


@pytest.fixture
def stepwell_flows() -> Sequence[Definition[Any, Any]]:
    """Override this to give the flows of `stepwell_runner` and `stepwell_client`."""
    pytest.fail("define a fixture stepwell_flows that returns your flows", pytrace=False)


@pytest.fixture
def stepwell_resources() -> object:
    """Override this to give their nodes `ctx.resources`."""
    return None


@pytest.fixture
def stepwell_runner(
    stepwell_flows: Sequence[Definition[Any, Any]], stepwell_resources: object
) -> Runner:
    """A new `Runner`."""
    from stepwell.testing import Runner

    return Runner(stepwell_flows, resources=stepwell_resources)


@pytest.fixture(scope="session")
def stepwell_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """The URL in STEPWELL_TEST_DATABASE_URL, or else that of a server for this session."""
    if url := os.environ.get("STEPWELL_TEST_DATABASE_URL"):
        yield url
        return
    from stepwell_postgres import local_database

    with local_database(tmp_path_factory.mktemp("stepwell")) as url:
        yield url


@pytest.fixture
def stepwell_url(stepwell_server: str) -> Iterator[str]:
    """A new, migrated database on that server, which is dropped after the test."""
    from stepwell_postgres import migrate

    with _database(stepwell_server) as url:
        migrate(url)
        yield url


@pytest.fixture
def stepwell_client(
    stepwell_url: str, stepwell_flows: Sequence[Definition[Any, Any]], stepwell_resources: object
) -> Iterator[Client]:
    """A `Client` of that database, with a worker running."""
    from stepwell_postgres import Client, Worker

    worker = Worker(stepwell_url, stepwell_flows, resources=stepwell_resources, grace=1)
    with worker, Client(stepwell_url) as client:
        yield client


@contextlib.contextmanager
def _database(server: str) -> Iterator[str]:
    import psycopg
    from psycopg.conninfo import make_conninfo

    from stepwell_postgres.transport.address import to_conninfo
    from stepwell_postgres.transport.refusals import reaching

    def execute(statement: str) -> None:
        __tracebackhide__ = True
        with reaching(), psycopg.connect(to_conninfo(server), autocommit=True) as connection:
            connection.execute(statement.encode())

    name = f"stepwell_test_{secrets.token_hex(8)}"
    execute(f"create database {name} template template0 encoding 'UTF8'")
    try:
        # A later parameter overrides the path, so a URL stays a URL.
        is_url = "://" in server
        yield (
            f"{server}{'&' if '?' in server else '?'}dbname={name}"
            if is_url
            else make_conninfo(server, dbname=name)
        )
    finally:
        execute(f"drop database {name} with (force)")
