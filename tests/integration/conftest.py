import pytest

from stepwell_postgres.local.server import Server
from tests.support.processes import Ledger
from tests.support.proxy import Proxy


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
