"""Each race between a message and a commit, in the one order that a single guard has to catch."""

import asyncio
import contextlib

import psycopg
import pytest

from stepwell import Wait
from tests.property.stepped import SteppedWorker
from tests.support.flows import F, State, line
from tests.support.waiting import parked


def waiting(*more, **options):
    async def wait(state):
        return Wait("go", **options)

    flow = line(wait, *more)
    flow.signal("go", into=F.n)
    return flow


@pytest.fixture
def commit_after(db):
    """Has a worker come as far as its first commit, calls `meanwhile`, and then lets it commit."""

    def commit_after(flow, meanwhile):
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            worker = SteppedWorker(db.worker([flow]), loop)
            worker.claim()
            while True:
                while not worker.transport.pending:
                    loop.run_until_complete(asyncio.sleep(0))
                request = worker.transport.pending[0]
                if is_commit := "commit_moments" in request.query.sql:
                    meanwhile()
                request.execute()
                if is_commit:
                    worker.kill()
                    return request.reply
                request.deliver()

    return commit_after


def test_a_run_that_parks_over_an_unseen_signal_is_due_at_once(db, commit_after):
    run = db.client().start(flow := waiting(), State())
    assert commit_after(flow, lambda: run.signal("go", 1)) == [(1, "has_messages")]
    assert db.sql("select queued, claim from runs") == [(True, None)]


def test_a_signal_to_a_locked_run_is_left_for_the_sweep(db):
    run, worker = db.client().start(flow := waiting(), State()), db.worker([flow])
    worker.step()
    with db.connect() as connection:
        connection.execute("select from runs for no key update")
        run.signal("go", 1)
    assert (worker.step(), parked(run).state.n) == (1, 1)


def test_a_moment_that_has_not_seen_a_cancel_is_void(db, commit_after):
    run = db.client().start(flow := waiting(), State())
    assert commit_after(flow, run.cancel) == [(1, "inbox_changed")]
    assert run.describe().revision == 1


def test_a_moment_that_has_not_seen_a_clients_moment_is_void(db, commit_after):
    run = db.client().start(flow := waiting(), State())
    assert commit_after(flow, lambda: run.suspend("wait")) == [(1, "revision_changed")]
    assert (run.describe().revision, run.describe().status) == (2, "suspended")


def test_a_timeout_is_void_if_an_earlier_signal_has_committed_meanwhile(db, commit_after):
    run = db.client().start(flow := waiting(timeout=3600), State())
    with db.connect() as connection:
        run.signal("go", 1, conn=connection)
        short = waiting(timeout=0.01)
        db.worker([short]).step()
        db.reach(run.describe().waits[0].until)
        assert commit_after(short, connection.commit) == [(1, "inbox_changed")]
    db.sql("update runs set wake_at = now()")
    db.worker([flow]).step()
    assert run.result(0).n == 1


def test_a_claim_with_an_older_snapshot_cannot_take_a_run_without_its_cancel(db):
    run = db.client().start(waiting(), State())
    with db.connect() as claim:
        claim.execute("set transaction isolation level repeatable read")
        claim.execute("select from runs")
        run.cancel()
        with pytest.raises(psycopg.errors.SerializationFailure):
            claim.execute("select from runs for no key update skip locked")
