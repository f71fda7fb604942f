"""What a worker or a waiter learns without asking the database must be what it would have read."""

import threading

import pytest

from stepwell import START, Flow, Wait
from stepwell_postgres.store import hints
from tests.support.flows import F, State, line, result
from tests.support.waiting import DEADLINE, parked, until


def collecting(count):
    flow = Flow("collect", State)
    note = flow.signal("note", into=F.trail)
    flow.chain(START, *[flow.node(lambda state: Wait(note), name=f"n{n}") for n in range(count)])
    return flow


@pytest.mark.parametrize(("count", "size"), [(1, 1), (4, 1), (9, 1), (11, 1), (2, 400), (2, 9000)])
def test_mail_arrives_whole_and_in_order_whether_or_not_it_fits_into_a_claim(db, count, size):
    run = db.client().start(flow := collecting(count), State())
    notes = [f"\x00{n}" * size for n in range(count)]
    for number, note in enumerate(notes):
        run.signal("note", [note], id=str(number))
    db.serve([flow])
    assert result(run).trail == tuple(notes)


def test_a_parked_run_that_has_moved_on_elsewhere_is_not_taken_from_memory(db):
    db.serve([flow := collecting(2)])
    run = db.client().start(flow, State())
    parked(run)
    run.suspend("a moment that the worker has not seen")
    run.release()
    for note in "ab":
        run.signal("note", [note])
    assert result(run).trail == ("a", "b")


def test_a_small_run_goes_on_without_a_load(db, proxy):
    sent = []
    proxy.lose_reply_to = sent.append
    db.serve([flow := collecting(1)], proxy.url)
    run = db.client().start(flow, State())
    parked(run)
    run.signal("note", ["a"])
    assert result(run).trail == ("a",)
    assert any(b"commit_moments" in data for data in sent)
    assert not any(b"load_runs" in data for data in sent)


def test_a_result_handed_over_in_process_goes_only_to_its_own_run(db, monkeypatch):
    monkeypatch.setattr(hints, "run_key", lambda scope, id: "one for all")
    gates, found = [threading.Event(), threading.Event()], {}
    flow = line(lambda state: {"flag": gates[state.n].wait(DEADLINE)})
    client = db.client()
    db.serve([flow])
    for n, run in enumerate(client.start_many(flow, [State(n=0), State(n=1)])):
        threading.Thread(target=lambda n=n, run=run: found.update({n: result(run).n})).start()
    session = client._session
    until(lambda: session.watcher and sum(map(len, [*session.watcher._waiters.values()])) == 2)
    for n, gate in enumerate(gates):
        gate.set()
        until(lambda n=n: n in found)
    assert found == {0: 0, 1: 1}
