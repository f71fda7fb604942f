"""Deployment, deduplication and operators' commands, under forced row-level security."""

import uuid

import pytest

from stepwell import errors
from stepwell_postgres import StoreOptions, migrate
from stepwell_postgres.errors import (
    AccessDenied,
    SchemaMissing,
    ScopeDisabled,
    StaleEpoch,
    WrongStore,
)
from tests.conformance.reference import FLOWS, Order, approval, order
from tests.support.database import Database
from tests.support.flows import result
from tests.support.waiting import reaching, until


def at_review(client, id="1"):
    run = client.start(order, Order(), id=id)
    until(lambda: [wait for wait in run.describe().waits if wait.node == "review"])
    return run


@pytest.fixture
def worker(secured, roles, ledger):
    return lambda: secured.worker(FLOWS, roles.worker, resources=ledger)


def test_only_the_owner_deploys_the_schema(roles):
    with Database(roles.owner, migrated=False) as db:
        with pytest.raises(AccessDenied):
            migrate(roles.worker, schema=db.schema)
        with pytest.raises(SchemaMissing):
            db.client(roles.acme)
        assert migrate(roles.owner, schema=db.schema, force_rls=True)
        with pytest.raises(AccessDenied):
            db.client(roles.acme)
        roles.grant(db.admin())
        assert migrate(roles.owner, schema=db.schema) == []
        assert db.client(roles.acme, scope="acme").start(order, Order()).created

        scoped = (
            "select relrowsecurity, relforcerowsecurity from pg_class c join pg_attribute a on "
            "attrelid = c.oid where attname = 'scope' and relkind = 'r' "
            "and relnamespace = '{schema}'::regnamespace and relname <> 'flows'"
        )
        assert set(db.sql(scoped)) == {(True, True)}
        migrate(roles.owner, schema=db.schema, force_rls=False)
        assert set(db.sql(scoped)) == {(True, False)}


def test_duplicate_and_conflicting_starts_and_signals(secured, roles, worker, ledger):
    client = secured.client(roles.acme, scope="acme")
    run = client.start(order, Order(), id="1")
    assert not client.start(order, Order(), id="1").created
    with pytest.raises(errors.StartConflict):
        client.start(order, Order(patience=1), id="1")
    assert (
        secured.client(roles.globex, scope="globex").start(order, Order(patience=1), id="1").created
    )
    assert [run.signal(approval, True, id="mail") for _ in range(2)] == [True, False]
    with pytest.raises(errors.SignalConflict):
        run.signal(approval, False, id="mail")
    with worker():
        assert result(run).approved


def test_a_rotation_shuts_out_the_old_epoch_and_holds_runs_until_released(secured, roles, worker):
    admin, old = secured.admin(), secured.client(roles.app, scope="acme")
    before = admin.status()
    stale = worker().__enter__()
    runs = [at_review(old), at_review(old, "2"), at_review(old.scoped("globex"))]
    runs[1].suspend("audit")

    epoch = admin.rotate_epoch("restored", actor="ann")
    status = admin.status()
    assert (status.epoch, status.store_id, status.suspended) == (epoch, before.store_id, 3)
    assert epoch != before.epoch
    for call in (
        runs[0].describe,
        runs[0].cancel,
        runs[0].release,
        lambda: old.start(order, Order()),
    ):
        with pytest.raises(StaleEpoch):
            call()
    assert stale._stop.wait(30)
    with pytest.raises(StaleEpoch):
        stale.__exit__()
    with pytest.raises(StaleEpoch):
        secured.client(roles.app, options=StoreOptions(epoch=before.epoch))
    with pytest.raises(WrongStore):
        secured.serve(FLOWS, roles.worker, options=StoreOptions(store_id=uuid.uuid4()))

    pins = StoreOptions(store_id=str(before.store_id), epoch=epoch)
    new = secured.client(roles.app, options=pins)
    first, audited, other = [new.scoped(run.scope).run(order, run.id) for run in runs]
    with worker():
        for run in (first, audited, other):
            run.signal(approval, True)
        held = first.describe().suspension
        assert (held.code, held.reason, held.actor) == ("epoch_rotated", "restored", "ann")
        assert held.earlier_status == "waiting"
        assert first.release()
        assert result(first).approved
        assert other.describe().status == "suspended"
        assert admin.release() == 2
        assert result(other).approved
        assert audited.describe().suspension.reason == "audit"
        assert audited.release()
        assert result(audited).approved


def test_a_disabled_scope_is_suspended_and_refuses_commands_but_can_be_read(secured, roles, worker):
    admin, client = secured.admin(), secured.client(roles.acme, scope="acme")
    with worker():
        run, neighbour = at_review(client), at_review(secured.client(roles.globex, scope="globex"))
        assert (admin.disable_scope("acme", "unpaid"), admin.disable_scope("acme")) == (1, 0)
        assert reaching(run, "suspended").suspension.code == "scope_disabled"
        assert run.children()[0].result() == "receipt"
        commands = [run.cancel, run.terminate, run.release, lambda: run.signal(approval, True)]
        for command in [*commands, lambda: client.start(order, Order())]:
            with pytest.raises(ScopeDisabled):
                command()
        assert admin.release("scope_disabled") == 0
        neighbour.signal(approval, True)
        assert result(neighbour).approved

        admin.enable_scope("acme")
        run.signal(approval, True)
        assert admin.release("scope_disabled", scope="acme") == 1
        assert result(run).approved
