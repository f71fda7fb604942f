"""Outages, blocked loops, held GILs and crash suspects stop no more than they must."""

import asyncio
import ctypes
import threading

from stepwell import activity
from stepwell.events import Crashed
from stepwell.format import dump_events
from stepwell_postgres.worker import renewer
from tests.support.flows import State, events, line, result
from tests.support.proxy import Proxy
from tests.support.waiting import DEADLINE, until


def test_after_an_outage_the_first_worker_back_leaves_its_peers_their_runs(db):
    began, may_return = threading.Event(), threading.Event()
    flow = line(lambda state: began.set() or (may_return.wait(DEADLINE) and None), effect="once")
    early, late = (db.enter_context(Proxy(db.url)) for _ in range(2))
    client, options = db.client(), {"lease": 4, "poll": 0.05}
    db.serve([flow], late.url, **options)
    run = client.start(flow, State())
    assert began.wait(DEADLINE)
    db.serve([flow, quick], early.url, **options)
    for proxy in (early, late):
        proxy.go_down()
    may_return.set()
    # As an outage longer than the lease leaves them.
    db.sql("update workers set (renewed_at, expires_at) = (now() - '9 s'::interval, now())")
    db.sql("update runs set wake_at = now()")
    early.refusing = False
    assert result(client.start(quick, 1)) == 1
    late.refusing = False
    assert (result(run), events(run, Crashed)) == (State(), [])


@activity
async def quick(n: int) -> int:
    return n


def test_a_worker_whose_loop_is_blocked_says_where_and_gives_its_runs_up(db, caplog, monkeypatch):
    monkeypatch.setattr(renewer, "_LEAST_PATIENCE", 0)
    began, unblock, client = threading.Event(), threading.Event(), db.client()

    async def innocent(state, ctx):
        began.set()
        await asyncio.sleep(ctx.resources)

    async def blocks_the_loop(state):
        unblock.wait(DEADLINE)

    waiting, blocking = line(innocent, name="innocent"), line(blocks_the_loop, name="blocking")
    db.serve([waiting, blocking, quick], lease=0.5, resources=DEADLINE)
    db.callback(unblock.set)
    run = client.start(waiting, State())
    assert began.wait(DEADLINE)
    client.start(blocking, State())
    until(lambda: "in blocks_the_loop" in caplog.text)
    until(lambda: not db.admin().status().workers)
    db.serve([waiting], resources=0, poll=0.05)
    assert result(run) == State()
    unblock.set()
    assert result(client.start(quick, 1)) == 1
    until(lambda: len(db.admin().status().workers) == 2)


def test_a_node_that_holds_the_gil_past_the_lease_is_named(db, caplog):
    flow = line(
        lambda state: ctypes.PyDLL(None).usleep(900_000) or None,
        lambda state: until(lambda: "GIL" in caplog.text) and None,
    )
    db.serve([flow], lease=0.4)
    result(db.client().start(flow, State()))
    assert "one of these nodes held the GIL in one long call: 'flow.n" in caplog.text


def test_many_crash_suspects_take_only_a_share_of_a_worker(db):
    begun, client = [], db.client()

    async def long_job(state):
        begun.append(1)
        await asyncio.sleep(600)

    flow = line(long_job)
    client.start_many(flow, [State()] * 60)
    for revision in (2, 3):
        db.sql(
            "insert into moments select scope, id, %s, now(), 0, %s, %s from runs",
            *(revision, *dump_events([Crashed(revision)])),
        )
    db.sql("update runs set revision = 3")
    db.serve([flow, quick], lease=1, grace=0)
    until(lambda: begun)
    # With a pause for each suspect, these would wait for two minutes.
    assert [result(client.start(quick, n)) for n in range(20)] == list(range(20))
    until(lambda: len(begun) == 60)
