"""Where the tests get their PostgreSQL."""

import contextlib
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from stepwell_postgres import local_database
from tests.support.database import Database

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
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


@pytest.fixture
def db(server_url):
    """A freshly migrated schema of its own."""
    with Database(server_url) as database:
        yield database


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"a skipped test is a failure under CI=true: {report.longrepr}"
    return report
