"""Through a real PgBouncer in transaction mode."""

import pytest

from stepwell import Ask, Wait
from stepwell_postgres import migrate
from tests.support.bouncer import pgbouncer
from tests.support.database import Database
from tests.support.flows import F, State, line, result
from tests.support.waiting import parked


@pytest.fixture
def bouncer(server_url):
    with pgbouncer(server_url, connections=2) as url:
        yield url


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
