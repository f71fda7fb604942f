"""What comes late, is unread, or depends on the server's settings and clock."""

import threading
from datetime import timedelta

import pytest

from stepwell import Sleep, Wait
from stepwell_postgres import migrate
from stepwell_postgres.errors import DatabaseUnavailable
from tests.support.database import Database
from tests.support.flows import State, line, result
from tests.support.waiting import DEADLINE, parked, until


def test_the_evidence_of_a_pruned_run_does_not_reach_a_new_run_of_its_id(db):
    began, may_return, client = threading.Event(), threading.Event(), db.client()
    flow = line(
        lambda s: (s.flag and (began.set() or may_return.wait(DEADLINE)) and None) or None,
        effect="once",
    )
    with db.worker([flow]) as worker:
        for id in ("pruned", "kept"):
            began.clear()
            run = client.start(flow, State(flag=True), id=id)
            assert began.wait(DEADLINE)
            run.terminate()
            if id == "pruned":
                until(lambda: db.admin().prune(runs=0).runs)
        new = client.start(flow, State(), id="pruned")
        result(new)
        until(lambda: not worker._engine._held)
        may_return.set()
        until(lambda: run.describe().evidence)
    assert new.describe().evidence == ()


def test_pruning_keeps_items_for_a_consumer_that_has_yet_to_ack_any(db):
    stream = db.client().stream("news")
    receiver = stream.subscribe(consumer="new")
    assert receiver.try_recv() is None
    stream.publish(1)
    stream.read()
    assert db.admin().prune(items=0).items == 0
    receiver.ack(receiver.recv(DEADLINE))
    assert db.admin().prune(items=0).items == 1


@pytest.mark.parametrize("function", [b"start_runs", b"send_message", b"publish_items"])
def test_an_unavailable_database_gives_the_generated_id_to_repeat(db, proxy, function):
    flow, client = line(lambda state: Wait("go")), db.client(proxy.url, patience=0)
    flow.signal("go")
    run = client.start(flow, State())
    write = {
        b"start_runs": lambda **id: client.start(flow, State(), **id).created,
        b"send_message": lambda **id: run.signal("go", **id),
        b"publish_items": lambda **id: client.stream("news").publish(1, **id),
    }[function]
    proxy.lose_reply_to = lambda data: function in data
    with pytest.raises(DatabaseUnavailable) as caught:
        write()
    proxy.lose_reply_to = None
    [id] = caught.value.ids
    assert (f"id={id!r}" in str(caught.value), write(id=id)) == (True, False)


@pytest.mark.parametrize("hours", [-1, 1])
def test_durations_count_from_the_databases_time_whatever_a_process_remembers(db, hours):
    def jump(clock):
        clock._offset += hours * 3600 * 10**6

    def is_soon(time):
        return abs(time - db.value("select now()") - timedelta(minutes=10)) < timedelta(minutes=1)

    flow, client = line(lambda state: Sleep(600)), db.client()
    clock = client._store.identity.clock
    jump(clock)
    assert is_soon(client.start(flow, State(), deadline=600).describe().deadline)
    jump(clock)
    assert is_soon(client.start(flow, State(), at=600).describe().waits[0].until)
    jump(clock)
    client.schedule("later").set(flow, State(), every=600)
    assert is_soon(client.schedule("later").describe().next_tick)

    def sleep_through_a_suspend(state):
        clock = worker._engine._identity.clock
        jump(clock)
        clock._wall -= 3600
        return Sleep(600)

    napping = line(sleep_through_a_suspend, name="napping")
    worker = db.serve([napping], poll=600)
    assert is_soon(parked(client.start(napping, State())).waits[0].until)


def test_our_writes_are_durable_whatever_the_databases_default(own_server):
    charges = []
    flow = line(lambda state: charges.append(1), effect="once")
    with Database(own_server.url) as db:
        db.sql("alter system set wal_writer_delay = '10s'")
        db.sql("alter system set synchronous_commit = off")
        own_server.stop()
        own_server.start()
        db.client().start(flow, State(), id="1")
        db.worker([flow]).step()
        own_server.stop("immediate")
        own_server.start()
        assert (db.client().run(flow, "1").describe().status, charges) == ("completed", [1])


def test_the_epoch_rotates_under_a_publication_of_all_tables(own_server):
    with Database(own_server.url, migrated=False) as db:
        db.sql("create publication everything for all tables")
        migrate(db.url, schema=db.schema)
        db.client().start(flow := line(lambda state: None), State(), id="1")
        db.admin().rotate_epoch("restored")
        assert db.admin().release() == 1
        db.serve([flow])
        assert result(db.client().run(flow, "1")) == State()
