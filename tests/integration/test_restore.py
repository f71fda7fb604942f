"""A backup, restored into a new cluster."""

import subprocess
from functools import partial
from itertools import islice

import pytest

from stepwell_postgres import Admin, Client, StoreOptions, Worker, local_database, migrate
from stepwell_postgres.errors import StaleEpoch, StoreRestored
from stepwell_postgres.local.server import Server
from tests.conformance.reference import FLOWS, Order, approval, order
from tests.support.flows import State, line, result
from tests.support.receiving import receive
from tests.support.roles import Roles
from tests.support.waiting import DEADLINE, until


@pytest.mark.parametrize("forced", [False, True])
def test_after_a_restore_a_rotation_and_a_bulk_release_finish_every_run(
    own_server, tmp_path, ledger, forced
):
    old = Roles(own_server.url)
    migrate(old.owner, force_rls=forced)
    with Admin(old.owner) as admin:
        old.grant(admin)
        before = admin.status()
    with Client(old.acme, scope="acme") as client:
        with Worker(old.worker, FLOWS, resources=ledger, grace=0):
            done, *parked = client.start_many(order, [Order(patience=0)] + [Order()] * 20)
            result(done)
            until(lambda: all(run.describe().state.receipt for run in parked))
            cursor = receive(client.feed(), 50)[-1].cursor
            running = client.start(order, Order(gated="pay"))
            until(lambda: len(ledger.entries("pay")) == 22)
            # The owner's plain dump, with one run under a live claim.
            flags = ["--enable-row-security"] * forced
            dump = subprocess.check_output([own_server.bin / "pg_dump", *flags, old.owner])
        ready = parked.pop()
        ready.cancel()  # Lost: it is not in the backup.
    ledger.open("gate")

    server = Server(tmp_path / "new")
    server.start()
    try:
        new = Roles(server.url)
        psql = [server.bin / "psql", "--quiet", "--set=ON_ERROR_STOP=1", new.owner]
        subprocess.run(psql, input=dump, check=True, stdout=subprocess.DEVNULL)
        with Admin(new.owner) as admin:
            with Client(new.acme, scope="acme") as early:
                assert early.run(order, running.id).describe().status in ("ready", "running")
                for work in (early.run(order, running.id).cancel, Worker(new.worker, FLOWS).step):
                    with pytest.raises(StoreRestored, match="rotate_epoch"):
                        work()
            admin.rotate_epoch("restored from a backup")
            status = admin.status()
            assert (status.store_id, status.workers, status.suspended) == (before.store_id, (), 21)
            with (
                pytest.raises(StaleEpoch),
                Client(new.acme, options=StoreOptions(epoch=before.epoch)),
            ):
                pass
            with (
                Client(new.acme, scope="acme") as client,
                Worker(new.worker, FLOWS, resources=ledger),
            ):
                runs = [client.run(order, run.id) for run in (*parked, ready, running)]
                for run in runs:
                    run.signal(approval, True)
                assert {run.describe().status for run in runs} == {"suspended"}
                assert admin.release() == 21
                assert all(run.result(timeout=10).approved for run in runs)
                # The new cluster's transaction ids are lower than the old one's.
                revisions = [entry.revision for entry in runs[-1].history()]
                fed = iter(partial(client.feed(cursor).recv, DEADLINE), None)
                own = (entry.revision for entry in fed if entry.run_id == running.id)
                assert list(islice(own, len(revisions))) == revisions
                assert client.run(order, done.id).describe().status == "completed"
    finally:
        server.stop("immediate")
    assert len(ledger.entries("charge")) == len(ledger.entries("last")) == 22


def test_a_store_that_is_moved_twice_with_nothing_lost_goes_on_and_its_feed_skips_nothing(
    own_server, tmp_path
):
    def move(source, target):
        dump = subprocess.check_output([own_server.bin / "pg_dump", source])
        psql = [own_server.bin / "psql", "--quiet", "--set=ON_ERROR_STOP=1", target]
        subprocess.run(psql, input=dump, check=True, stdout=subprocess.DEVNULL)
        with Admin(target) as admin:
            assert (admin.confirm_move(), admin.confirm_move()) == (True, False)

    flow = line(lambda state: None)
    migrate(own_server.url)
    with local_database(tmp_path / "second") as second, local_database(tmp_path / "third") as third:
        move(own_server.url, second)
        with Client(second) as client:
            for _ in range(200):  # This server's transaction ids get ahead of the next one's.
                client.start(flow, State())
            cursor = receive(client.feed(), 200)[-1].cursor
        move(second, third)
        with Client(third) as client, Worker(third, [flow]):
            run = client.start(flow, State(), id="after")
            result(run)
            fed = iter(partial(client.feed(cursor).recv, DEADLINE), None)
            assert next(entry for entry in fed if entry.run_id == "after").revision == 1
