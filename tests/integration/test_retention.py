"""Pruning and compaction."""

import pytest

from stepwell import START, Ask, Call, Flow, Map, Wait, activity, errors, events
from stepwell.testing import Runner
from stepwell_postgres import Pruned, Retention
from stepwell_postgres.errors import AccessDenied
from tests.support import governed
from tests.support.flows import F, State, boom, failure, line, result
from tests.support.processes import spawn_worker
from tests.support.waiting import parked, reaching, until

TABLES = ["runs", "moments", "snapshots", "inbox", "receipts", "evidence", "stream_items", "labels"]


@activity
async def leaf(n: int, ctx) -> int:
    ctx.emit(n)
    return n


middle = line(lambda state: Map(leaf, range(state.n)), name="middle")
family = line(lambda state: Wait("go"), lambda state: Call(middle, state), name="family")
family.signal("go")

counter = Flow("counter", State)
counter.signal("add", into=F.total)
counter.node(lambda state: Wait("add"), name="wait")
counter.node(lambda state: Call(leaf, state.total, into=F.n), name="call")
counter.chain(START, "wait", "call", "wait")
FLOWS = [leaf, middle, family, counter]


def rows(db):
    return {table: db.value(f"select count(*) from {table}") for table in TABLES}


def finish(client, size=2, **options):
    run = client.start(family, State(size), **options)
    run.signal("go", id="s")
    result(run)
    return run


def count_to(run, total):
    for _ in range(total - run.describe().state.total):
        run.signal("add", 1)
    until(lambda: (d := run.describe()).state.n == total and d.status == "waiting")


def test_whole_families_go_and_nothing_else_does(db):
    client, admin = db.client(), db.admin()
    db.serve(FLOWS)
    parked(client.start(family, State(), id="waits", labels={"a": "b"}))
    before = rows(db)
    run = finish(client, id="r", labels={"a": "b", "c": "d"})
    moments = rows(db)["moments"] - before["moments"]
    assert admin.prune(runs=3600, items=0, history=0) == Pruned()
    assert admin.prune(runs=0, scope="other") == Pruned()
    assert admin.prune(runs=0, dry_run=True) == Pruned(4, moments)
    assert admin.prune(runs=0) == Pruned(4, moments)
    assert rows(db) == before
    with pytest.raises(errors.RunNotFound):
        run.result()
    assert finish(client, 1, id="r").created
    with pytest.raises(errors.InvalidArgument):
        admin.prune()


def test_a_large_family_goes_in_batches_with_its_root_last(db):
    db.serve(FLOWS)
    finish(db.client(), 1200, id="r")
    seen, admin = [], db.admin()

    def look(pruned):
        seen.append((pruned.runs, db.value("select count(*) from runs where id = 'r'")))

    assert admin.prune(runs=0, dry_run=True).runs == 1202
    assert admin.prune(runs=0, progress=look).runs == 1202
    assert sorted(set(seen)) == [(0, 1), (500, 1), (1000, 1), (1202, 0)]


def test_a_family_stays_while_a_member_is_unfinished(db):
    run = db.client().start(middle, State(1))
    db.worker([middle]).step()
    run.terminate()
    assert db.admin().prune(runs=0) == Pruned()
    db.worker([leaf]).step()
    assert db.admin().prune(runs=0).runs == 2


def test_a_signal_that_commits_after_its_run_was_pruned_reaches_no_later_run(db):
    client = db.client()
    run = client.start(family, State(), id="r")
    with db.connect() as conn:
        run.signal("go", id="s", conn=conn)
        run.terminate()
        db.admin().prune(runs=0)
    db.worker(FLOWS).step()
    assert set(rows(db).values()) == {0}


def test_items_go_once_old_and_acked_and_their_ids_later(db):
    client, admin = db.client(), db.admin()
    read, unread = client.stream("read"), client.stream("unread")
    for n in range(5):
        read.publish(n, id=str(n))
        unread.publish(n)
    receiver = read.subscribe(consumer="c")
    receiver.ack([receiver.recv() for _ in range(2)][-1])
    assert admin.prune(items=3600) == Pruned()
    assert admin.prune(items=0, dry_run=True) == admin.prune(items=0) == Pruned(items=7)
    assert ([item.offset for item in read.read()], unread.read()) == ([3, 4, 5], [])
    with pytest.raises(errors.OffsetExpired):
        read.read(after=1)
    read.unsubscribe("c")
    assert admin.prune(items=0) == Pruned(items=3)
    assert not read.publish(0, id="0")
    db.sql("update receipts set at = at - interval '2 hours'")
    admin.prune(items=0)
    assert read.publish(0, id="0")
    assert [item.offset for item in read.read()] == [6]


def test_a_feed_tells_of_moments_that_it_has_lost_but_not_of_those_it_had_read(db):
    client = db.client()
    db.serve(FLOWS)
    parked(client.start(family, State(), id="stays"))
    behind = client.feed().recv(10)
    run = finish(client, id="goes")
    last = run.describe().revision
    ahead = next(e for e in client.feed() if (e.run_id, e.revision) == ("goes", last))
    db.admin().prune(runs=0)
    with pytest.raises(errors.OffsetExpired):
        client.feed(behind.cursor).try_recv()
    assert client.feed(ahead.cursor).try_recv() is None
    assert client.feed(client.feed().recv(10).cursor).recv(10).revision == 2


def test_a_long_lived_run_stays_bounded(db):
    client, admin, sizes = db.client(), db.admin(), []
    db.serve(FLOWS)
    run = client.start(counter, State(), id="r")
    run.signal("add", 1, id="named")
    until(lambda: run.describe().state.n == 1)
    for total in (60, 120, 180):
        count_to(run, total)
        revision = run.describe().revision
        db.sql("update receipts set at = at - interval '2 hours'")
        planned = admin.prune(history=0, dry_run=True)
        assert (admin.prune(history=0), planned.compacted) == (planned, 1)
        sizes.append(rows(db) | {"snapshots": 0})
    assert sizes[0] == sizes[2]
    assert (sizes[0]["runs"], sizes[0]["moments"], sizes[0]["receipts"]) == (1, 2, 1)

    assert [type(entry.events[0]) for entry in run.history()] == [events.Started, events.Baseline]
    assert run.watch(after=5).recv(10).revision == run.describe().revision == revision
    assert (run.state_at(1).total, run.state_at(revision).total) == (0, 180)
    with pytest.raises(errors.Compacted):
        run.fork(5)
    assert not run.signal("add", 1, id="named")
    assert not client.start(counter, State(), id="r").created
    count_to(run.fork(revision), 181)
    count_to(Runner(FLOWS).load(counter, run.export()), 182)
    count_to(run, 183)


def test_compaction_keeps_what_open_waits_and_a_later_retry_need(db):
    broken = [True]
    child = line(lambda state: None if not broken or state.n else boom(state), name="child")
    flow = Flow("flow", State)
    flow.node(lambda state: {"total": 1}, name="spin")
    flow.node(lambda state: Map(child, [State(0), State(1)]), name="call")
    flow.node(lambda state: Ask("?", into=F.n, id="q"), name="ask")
    flow.edge(START, "spin")
    flow.edge("spin", "spin", when=F.total < 120)
    flow.edge("spin", ["call", "ask"], otherwise=True)
    run = db.client().start(flow, State())
    db.worker([flow]).step()
    db.worker([child]).step()
    pruned = db.admin().prune(history=0)
    assert (pruned.runs, pruned.compacted) == (0, 1)
    assert (run.answer("q", 1), run.answer("q", 1)) == (True, False)
    db.serve([flow, child])
    failure(run)
    broken.clear()
    run.retry()
    assert result(run) == State(n=1, total=120)


def test_workers_prune_on_a_policy_beside_live_work_and_may_die(db, ledger):
    client = db.client()
    db.serve(FLOWS, retention=Retention(runs=0, history=0, every=0.01))
    run = client.start(counter, State())
    other = spawn_worker(
        db, governed.__name__, ledger, lease=1, retention={"runs": 0, "every": 0.01}
    )
    client.start_many(governed.plain, [State()] * 1000)
    count_to(run, 100)
    until(lambda: ledger.entries("ran"))
    other.kill()
    db.serve([governed.plain], resources=ledger)
    until(lambda: len({id for _, id in ledger.entries("ran")}) == 1000)
    until(lambda: not client.runs(governed.plain) and len(run.history()) < 110)
    count_to(run, 120)


def test_pruning_needs_its_own_grant(secured, roles):
    db, policy = secured, Retention(runs=0, items=0, history=0, every=0.05)
    client = db.client(roles.acme, scope="acme")
    with pytest.raises(AccessDenied, match="prune=True"):
        db.serve(FLOWS, roles.worker, retention=policy)
    db.admin().grant("worker", worker=True, prune=True)
    db.serve(FLOWS, roles.worker, retention=policy)
    client.stream("s").publish(1)
    run = client.start(counter, State(), labels={"a": "b"})
    count_to(run, 60)
    until(lambda: len(run.history()) < 110)
    reaching(run, "waiting")
    run.cancel()
    until(lambda: not any(rows(db)[table] for table in TABLES if table != "receipts"))


def test_a_pinned_role_can_use_every_control(secured, roles):
    client = secured.client(roles.acme, scope="acme")
    flow = line(boom, settings={"limits": governed.Limit(concurrency=1, rate=2, per=1000)})
    secured.serve([flow], roles.worker)
    schedule = client.schedule("s")
    schedule.set(flow, State(), cron="@yearly")
    run = schedule.trigger()
    failure(run)
    run.retry()
    until(lambda: len(client.runs(labels={"schedule": "s"}, status="failed")) == 1)
    fork = run.fork(1)
    reaching(fork, "waiting")
    assert fork.terminate()
    schedule.delete()
    assert secured.client(roles.globex, scope="acme").runs() == []
