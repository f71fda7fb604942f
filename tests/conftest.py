"""Where the tests get their PostgreSQL."""

import contextlib
import os
from pathlib import Path

import pytest
from hypothesis import settings

from stepwell_postgres import local_database, migrate
from stepwell_postgres.local.server import Server
from tests.support.bouncer import pgbouncer
from tests.support.database import Database
from tests.support.examples import examples
from tests.support.processes import Ledger
from tests.support.proxy import Proxy
from tests.support.roles import Roles

settings.register_profile("seeded", examples(100))
settings.load_profile("seeded")


def _docker_answers():
    import docker

    try:
        return docker.from_env(timeout=5).ping()
    except (docker.errors.DockerException, OSError):
        return False


@pytest.fixture(scope="session")
def server_url():
    with contextlib.ExitStack() as stack:
        if url := os.environ.get("STEPWELL_TEST_DATABASE_URL"):
            yield url
        elif _docker_answers():
            from testcontainers.postgres import PostgresContainer

            container = PostgresContainer("postgres:18", driver=None)
            yield stack.enter_context(container).get_connection_url()
        else:
            yield stack.enter_context(local_database(Path(__file__).parents[1] / ".stepwell/tests"))


def pytest_addoption(parser):
    parser.addoption("--pgbouncer", action="store_true", help="put PgBouncer before the db fixture")


@pytest.fixture(scope="session")
def pooled_url(request, server_url):
    wanted = request.config.getoption("--pgbouncer")
    with pgbouncer(server_url, connections=20) if wanted else contextlib.nullcontext() as url:
        yield url


@pytest.fixture
def db(server_url, pooled_url):
    """A freshly migrated schema of its own."""
    with Database(server_url, pooled=pooled_url) as database:
        yield database


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path)


@pytest.fixture
def proxy(db):
    return db.enter_context(Proxy(db.url))


@pytest.fixture
def own_server(tmp_path):
    """A server that the test may stop or reconfigure."""
    server = Server(tmp_path / "server")
    server.start()
    yield server
    server.stop("immediate")


@pytest.fixture(scope="session")
def roles(tmp_path_factory):
    """A server with a database, its owner who is no superuser, and some roles with no rights."""
    with local_database(tmp_path_factory.mktemp("roles")) as url:
        yield Roles(url)


@pytest.fixture
def secured(roles):
    """A schema under forced row-level security, whose roles have their grants."""
    with Database(roles.owner, migrated=False) as database:
        migrate(roles.owner, schema=database.schema, force_rls=True)
        roles.grant(database.admin())
        yield database


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"a skipped test is a failure under CI=true: {report.longrepr}"
    return report
