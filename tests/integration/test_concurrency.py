"""Many runs, callers and workers at once."""

import asyncio
import gc
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from stepwell import END, START, Ask, Flow, Retry, Sleep, errors
from stepwell.machine import Run
from stepwell_postgres import Client
from tests.support.flows import F, State, boom, failure, line, result
from tests.support.processes import Ledger, spawn
from tests.support.waiting import DEADLINE, parked, until

ASKING = line(lambda state: Ask("?", into=F.n, id="q"))


def race(db, ledger, action, count):
    """What `count` processes got from doing `action` at the same moment."""
    arguments = ["-m", __name__, db.url, db.schema, ledger.directory, action]
    processes = [spawn(db, *arguments, number) for number in range(1, count + 1)]
    until(lambda: len(ledger.entries("ready")) == count, deadline=90)
    ledger.open("go")
    assert [process.wait(DEADLINE) for process in processes] == [0] * count
    return {int(number): got for number, got in ledger.entries("got")}


def racer(url, schema, directory, action, number):
    ledger = Ledger(directory)
    with Client(url, schema=schema) as client:
        ledger.record("ready")
        ledger.wait("go")
        try:
            if action == "start":
                got = client.start(ASKING, State(), id="one").created
            else:
                got = client.run("flow", "one").answer("q", int(number))
        except errors.AnswerConflict as error:
            got = error.code
    ledger.record("got", number, got)


def test_ten_processes_start_one_id(db, ledger):
    assert Counter(race(db, ledger, "start", 10).values()) == {"True": 1, "False": 9}
    assert len(db.client().run(ASKING, "one").history()) == 1


def test_two_processes_answer_one_question(db, ledger):
    db.serve([ASKING])
    run = db.client().start(ASKING, State(), id="one")
    parked(run)
    got = race(db, ledger, "answer", 2)
    assert sorted(got.values()) == ["True", "answer_conflict"]
    assert got[result(run).n] == "True"


def test_concurrent_async_starts_share_round_trips_and_keep_their_own_verdicts(db):
    async def start_all():
        async with db.async_client() as client:
            starts = [client.start(ASKING, State(n=n % 3), id=f"{n // 4}") for n in range(400)]
            return await asyncio.gather(*starts, return_exceptions=True)

    got = Counter(getattr(run, "created", type(run)) for run in asyncio.run(start_all()))
    assert got == {True: 100, False: 100, errors.StartConflict: 200}
    assert db.value("select count(distinct xmin::text) from moments") < 10


def test_moments_of_many_runs_share_a_commit_and_each_is_durable_before_the_next(db):
    stored = []

    async def last(state, ctx):
        if ctx.run_id == "7":
            stored.append(db.value("select count(*) from moments where run_id = '7'"))

    async def nothing(state):
        pass

    flow = line(nothing, nothing, last)
    runs = db.client().start_many(flow, [State()] * 200, ids=map(str, range(200)))
    db.serve([flow], concurrency=200)
    assert [result(run) for run in runs] == [State()] * 200
    assert db.value("select count(distinct xmin::text) from moments") < 60
    assert stored == [3]


def test_1000_runs_on_two_threads_and_two_connections_from_inside_an_event_loop(db):
    flow = line(lambda state: {"total": state.n}, lambda state: {"total": 1}, timeout=DEADLINE)

    async def main():
        client = db.client(connections=2)
        runs = client.start_many(flow, [State(n=n) for n in range(1000)])
        with ThreadPoolExecutor(2) as two, db.worker([flow], executor=two, connections=2):
            return [result(run).total for run in runs]

    assert asyncio.run(main()) == list(range(1, 1001))


def test_time_in_an_executors_queue_is_not_the_nodes(db):
    flow = line(lambda state: {"n": 1}, timeout=0.5)
    with ThreadPoolExecutor(1) as one, db.worker([flow], executor=one):
        one.submit(db.reach, db.value("select clock_timestamp() + interval '1.5 s'"))
        assert result(db.client().start(flow, State())).n == 1


def test_three_workers_run_each_node_once(db):
    calls = []
    flow = line(*[lambda state, ctx: calls.append(ctx.key) or Sleep(0.001)] * 3)
    for _ in range(3):
        db.serve([flow], concurrency=10)
    for run in db.client().start_many(flow, [State()] * 200):
        result(run)
    assert len(calls) == len(set(calls)) == 600


def test_a_locked_or_refused_run_does_not_hold_up_its_batch(db):
    gate, arrived = threading.Event(), []

    def node(state):
        arrived.append(1)
        assert gate.wait(DEADLINE)
        return {"text": f"run {state.n}"}

    flow = line(node)
    db.sql("alter table moments add check (events::text not like '%run 1\"%')")
    db.serve([flow])
    locked, refused, *others = db.client().start_many(flow, [State(n=n) for n in range(20)])
    until(lambda: len(arrived) == 20)
    with db.connect() as locker:
        locker.execute("select from runs where id = %s for update", [locked.id])
        gate.set()
        assert [result(run).n for run in others] == list(range(2, 20))
        assert "the database refused its result" in failure(refused).message
        assert locked.describe().revision == 1
    assert result(locked).text == "run 0"
    assert len(arrived) == 20


def test_an_answer_under_a_running_node_costs_no_second_attempt(db):
    gate, calls = threading.Event(), []
    flow = line(lambda state: None, lambda state: calls.append(state.n) or (gate.wait() and None))
    flow.edge(START, flow.node(lambda state: Ask("?", into=F.n, id="q"), name="ask"))
    run = db.client().start(flow, State())
    with ThreadPoolExecutor(1) as thread:
        # By hand there is no hint, so the worker finds out from the revision fence.
        stepping = thread.submit(db.worker([flow]).step)
        until(lambda: calls)
        run.answer("q", 5)
        gate.set()
        assert stepping.result() == 1
    assert (result(run).n, calls) == (5, [0])


def test_a_sibling_is_retried_while_another_still_runs(db):
    retried = threading.Event()
    flow = Flow("flow", State)
    flow.node(lambda state: {"flag": retried.wait(DEADLINE)}, name="slow")
    flow.node(
        lambda state, ctx: retried.set() if ctx.attempt == 2 else boom(state),
        name="flaky",
        retry=Retry(delay=0.05),
    )
    flow.edge(START, ["slow", "flaky"])
    db.serve([flow])
    assert result(db.client().start(flow, State())).flag


def test_a_once_effect_gets_its_permit_while_its_sibling_runs(db):
    ran, flow = threading.Event(), Flow("flow", State)
    flow.edge(START, flow.node(lambda state: {"flag": ran.wait(DEADLINE / 2)}, name="plain"))
    flow.edge(START, flow.node(lambda state: ran.set(), name="once", effect="once"))
    db.serve([flow])
    assert result(db.client().start(flow, State())).flag


def test_a_node_that_blocks_the_loop_keeps_its_claim(db):
    calls = []

    async def blocking(state):
        calls.append(1)
        db.reach(db.value("select clock_timestamp() + interval '3 s'"))

    flow = line(blocking)
    db.serve([flow], lease=1)
    run = db.client().start(flow, State())
    until(lambda: calls)
    db.serve([flow], poll=0.05)
    result(run)
    assert calls == [1]


def test_an_endless_run_makes_room_for_others(db):
    done = threading.Event()
    flow = line(
        lambda state: done.set() if state.n else {"flag": done.is_set()},
        settings={"max_steps": 10**9},
    )
    flow.edge("n1", "n1", when=~F.flag & (F.n == 0))
    flow.edge("n1", END, otherwise=True)
    db.serve([flow], concurrency=1)
    client = db.client()
    endless = client.start(flow, State())
    until(lambda: endless.describe().revision > 2)
    assert result(client.start(flow, State(n=1))).n == 1
    assert result(endless).flag


def test_parked_runs_cost_no_thread_and_no_memory(db):
    async def nap(state):
        return Sleep(timedelta(days=1))

    flow = line(nap, name="napping")
    db.serve([flow])
    client = db.client()
    parked(client.start(flow, State()))
    threads = threading.active_count()
    client.start_many(flow, [State()] * 2000)
    until(lambda: db.value("select count(*) from runs where status = 'waiting'") == 2001)
    gc.collect()
    # The last batches are still in local variables.
    assert sum(type(o) is Run and o.flow == "napping" for o in gc.get_objects()) < 500
    assert threading.active_count() <= threads


def test_step_makes_one_pass_and_nothing_runs_without_a_worker(db):
    flow = line(lambda state: {"n": 1}, lambda state: Ask("?", into=F.n, id="q"))
    run, worker = db.client().start(flow, State()), db.worker([flow])
    assert run.describe().status == "ready"
    assert (worker.step(), worker.step()) == (1, 0)
    assert run.describe().status == "waiting"
    run.answer("q", 2)
    assert worker.step() == 1
    assert run.result(timeout=0).n == 2


def test_closing_a_client_ends_its_waits(db):
    client = db.client()
    run = client.start(ASKING, State())
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(run.result)
        until(lambda: client._session.watcher and client._session.watcher._waiters)
        client.close()
        with pytest.raises(errors.InvalidArgument, match="closed"):
            waiting.result(DEADLINE)
    with pytest.raises(errors.InvalidArgument, match="closed"):
        run.describe()


if __name__ == "__main__":
    import sys

    racer(*sys.argv[1:])
