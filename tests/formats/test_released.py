"""What each release stored still opens, reads as it did then, and runs to the same ends."""

import gzip
import json
import subprocess

import pytest

from stepwell.testing import Runner, assert_compatible, record_release
from stepwell_postgres import Admin, Client, Worker, migrate
from tests.formats import deployed, flows, reading
from tests.formats.rewriting import FIXTURES
from tests.support.roles import Roles


@pytest.fixture(params=FIXTURES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def recorded(folder, name):
    return json.loads((folder / name).read_text())


@pytest.fixture
def restored(folder, own_server):
    """The roles of a server that has the fixture's store, as that release left it."""
    roles = Roles(own_server.url)
    psql = [own_server.bin / "psql", "--quiet", "--set=ON_ERROR_STOP=1", roles.owner]
    dump = gzip.decompress((folder / "store.sql.gz").read_bytes())
    subprocess.run(psql, input=dump, check=True, stdout=subprocess.DEVNULL)
    return roles


def test_the_store_migrates_reads_as_it_did_and_its_runs_end_as_they_did(folder, restored, ledger):
    migrate(restored.owner)
    with Admin(restored.owner) as admin:
        assert admin.confirm_move()
    # As the roles that the release granted, under forced row-level security.
    with Client(restored.app, poll=0.1) as client, Admin(restored.owner) as admin:
        assert reading.read_store(client) == recorded(folder, "contents.json")
        reading.prepare_to_finish(client, admin, ledger)
        with Worker(restored.worker, deployed.FLOWS, resources=ledger, poll=0.1):
            assert reading.finish(client) == recorded(folder, "endings.json")


def test_the_export_loads_is_exported_alike_and_ends_as_it_did(folder, ledger):
    runner = Runner(deployed.FLOWS, resources=ledger, auto=False)
    run = runner.load(flows.family, folder / "export.json")
    assert json.loads(run.export()) == recorded(folder, "export.json")
    while runner.advance() or run.describe().status != "completed":
        [child, *_] = (c for c in run.children() if c.describe().status == "waiting")
        child.signal("go")
    _, state, _ = recorded(folder, "endings.json")[f"default/{run.id}"]
    assert runner.run("family", run.id).result() == state


def test_the_flows_have_the_documents_and_fingerprints_that_were_recorded(folder, tmp_path):
    record_release(deployed.ALL_VERSIONS, tmp_path)
    for path in (folder / "releases").iterdir():
        assert (tmp_path / path.name).read_text() == path.read_text()
    assert_compatible(deployed.FLOWS, folder / "releases")
    with pytest.raises(AssertionError, match="field 'cents' is gone"):
        assert_compatible(deployed.bill, folder / "releases")
