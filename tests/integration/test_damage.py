"""Runs that cannot be read, or are large, stop no worker, no other run and no reader."""

import os
import threading

import pytest

from stepwell import Call, Wait, activity
from stepwell.errors import DecodeError, RunFailed
from stepwell_postgres.worker import claimer
from tests.support.database import Database
from tests.support.flows import State, failure, line, result
from tests.support.waiting import DEADLINE, parked, until


@activity
async def size(text: str) -> int:
    return len(text)


def suspended(client):
    return [found.id for found in until(lambda: client.runs(status="suspended"))]


def test_a_row_that_the_server_cannot_read_is_suspended_by_name_and_can_be_terminated(
    own_server, caplog
):
    with Database(own_server.url) as db:
        client = db.client()
        first = client.start(size, "x" * 1000)
        bad = client.start(size, os.urandom(10_000).hex(), id="bad")
        good = [first, *client.start_many(size, ["x" * 1000] * 20)]
        toast = db.value(
            "select reltoastrelid::regclass::text from pg_class where oid = 'moments'::regclass"
        )
        retype = f"update pg_class set relkind = %s where oid = '{toast}'::regclass"
        db.sql(retype, "r")
        db.sql(f"delete from {toast} where chunk_seq = 1")
        db.sql(retype, "t")

        db.serve([size])
        assert ({result(run) for run in good}, suspended(client)) == ({1000}, ["bad"])
        assert "run 'bad' in scope 'default' is suspended as damaged" in caplog.text
        with pytest.raises(DecodeError, match="run 'bad' is damaged"):
            bad.describe()
        assert (bad.terminate("it is lost"), bad.terminate()) == (True, False)
        assert failure(bad).code == "terminated"

        feed = client.feed()
        entries = [feed.recv(DEADLINE) for _ in range(db.value("select count(*) from moments"))]
        assert [(entry.run_id, entry.revision) for entry in entries if entry.damage] == [("bad", 1)]


def test_a_damaged_run_in_a_family_hides_no_other_and_tells_them_of_its_end(db):
    leaf = line(lambda state: Wait("go"), name="leaf")
    middle = line(lambda state: Call(leaf, State()), name="middle")
    root = line(lambda state: Call(middle, State()), name="root")
    for flow in (leaf, middle):
        flow.signal("go")
    client = db.client()
    with db.worker([root, middle, leaf]):
        run = client.start(root, State())
        until(lambda: len(client.runs(status="waiting")) == 3)
    [child] = run.children()
    db.sql("update moments set events = '[7]' where run_id = %s and revision = 2", child.id)
    child.signal("go")
    db.serve([root, middle, leaf])
    assert (suspended(client), parked(run).status) == ([child.id], "waiting")
    child.terminate()
    with pytest.raises(RunFailed, match="terminated"):
        result(run)
    until(lambda: len(client.runs(status="cancelled")) == 2)


def test_a_run_goes_on_once_it_has_been_repaired_and_released(db):
    flow, client = line(lambda state: {"n": 1}), db.client()
    run = client.start(flow, State())
    db.sql("update moments set format = 0")
    db.serve([flow])
    suspended(client)
    db.sql("update moments set format = 1 where revision = 1")
    assert (run.describe().suspension.code, run.release(), result(run).n) == ("damaged", True, 1)


def test_large_runs_are_claimed_within_a_budget_and_small_ones_pass_them(db, monkeypatch):
    monkeypatch.setattr(claimer, "_MOST_BYTES", 250_000)
    may_return, client = threading.Event(), db.client()
    flow = line(lambda state: state.text and may_return.wait(DEADLINE) and None)
    large = client.start_many(flow, [State(text="x" * 100_000)] * 10)
    db.serve([flow])
    assert result(client.start(flow, State())) == State()
    assert len(client.runs(status="running")) == 3
    may_return.set()
    assert {len(result(run).text) for run in large} == {100_000}
