"""The pytest plugin, in a project of its own."""

import os
import subprocess
import sys

import psycopg

TESTS = """
import pytest
from stepwell import activity

@activity
def greet(name: str, ctx) -> str:
    return f"{ctx.resources} {name}"

@pytest.fixture
def stepwell_flows():
    return [greet]

@pytest.fixture
def stepwell_resources():
    return "hello"

def test_runner(stepwell_runner):
    assert stepwell_runner.start(greet, "ann").result() == "hello ann"

@pytest.mark.parametrize("name", ["ann", "bob"])
def test_each_has_an_empty_database(stepwell_client, name):
    assert stepwell_client.start(greet, name, id="same").result(30) == f"hello {name}"
"""


def test_its_fixtures_work_and_leave_nothing_behind(own_server, tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    for url in (own_server.url, ""):
        environment = os.environ | {"STEPWELL_TEST_DATABASE_URL": url}
        command = [sys.executable, "-m", "pytest", "-q", "test_it.py"]
        ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert "3 passed" in ran.stdout, ran.stdout
    with psycopg.connect(own_server.url) as connection:
        left = "select from pg_database where datname like 'stepwell_test%'"
        assert connection.execute(left).fetchall() == []
