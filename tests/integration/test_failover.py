"""A real standby is promoted, with all commits or without the last."""

import collections
import threading

import pytest

from stepwell import START, Flow, Sleep, Wait
from stepwell.errors import HistoryLost, ReceiveTimeout
from tests.support.cluster import Cluster
from tests.support.database import Database
from tests.support.flows import F, State, line, result
from tests.support.processes import spawn_worker
from tests.support.waiting import DEADLINE, parked, reaching, until

QUICK = {"lease": 2, "poll": 0.1}


def record(state, ctx):
    ctx.resources.record(ctx.node, ctx.run_id)
    return {"trail": [ctx.node]}


order = Flow("order", State)
order.signal("go", into=F.n)
order.node(lambda state: Wait("go"), name="wait")
for name in ("charge", "mail"):
    order.node(record, name=name, effect="once")
order.chain(START, "wait", "charge", "mail")
FLOWS = [order]


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def db(cluster):
    with Database(cluster.url) as db:
        yield db


def calls(ledger, node):
    return collections.Counter(id for [id] in ledger.entries(node))


def waiting(client, *ids):
    runs = client.start_many(order, [State()] * len(ids), ids=ids)
    until(lambda: all(run.describe().status == "waiting" for run in runs))
    return runs


def test_a_lossless_failover_needs_no_operator_even_in_the_middle_of_an_effect(cluster, db, ledger):
    began, may_return = threading.Event(), threading.Event()
    slow = line(lambda s: began.set() or (may_return.wait(DEADLINE) and None), effect="once")
    cluster.add_standby(synchronous=True)
    for _ in range(2):
        db.serve([order, slow], resources=ledger, **QUICK)
    client = db.client(poll=0.1)
    before, after = waiting(client, "before", "after")
    before.signal("go", 1)
    result(before)
    running = client.start(slow, State())
    assert began.wait(DEADLINE)
    cluster.fail_over()
    after.signal("go", 1)
    result(after)
    may_return.set()
    assert (result(running), calls(ledger, "charge")) == (State(), {"before": 1, "after": 1})


def test_only_runs_whose_permits_were_lost_are_suspended(cluster, db, ledger):
    cluster.add_standby(synchronous=False)
    db.serve([order], resources=ledger, **QUICK)
    client = db.client(poll=0.1)
    done, redone, spared = waiting(client, "done", "redone", "spared")
    cluster.lag()
    [unborn] = waiting(client, "unborn")
    for run in (done, redone, unborn):
        run.signal("go", 1)
        result(run)
    cluster.fail_over()

    assert client.start(order, State(), id="unborn").created
    for run in (done, redone, spared, unborn):
        run.signal("go", 2)
    assert result(spared).n == 2
    for run in (done, redone, unborn):
        held = reaching(run, "suspended").suspension
        assert (held.code, held.node) == ("history_lost", "charge")
    assert set(calls(ledger, "charge").values()) == {1}

    # It did happen, so the next effect is in doubt too.
    done.resolve(result={"trail": ["by hand"]})
    until(lambda: (held := done.describe().suspension) and held.node == "mail")
    done.resolve(result=None)
    redone.release("the charge has been refunded")
    until(lambda: (held := redone.describe().suspension) and held.node == "mail")
    redone.release("a second mail does no harm")
    assert (result(done).trail, result(redone).trail) == (("by hand",), ("charge", "mail"))
    assert (calls(ledger, "mail")["done"], calls(ledger, "mail")["redone"]) == (1, 2)


def test_if_a_worker_never_comes_back_every_older_run_is_in_doubt(cluster, db, ledger):
    cluster.add_standby(synchronous=False)
    worker, client = (
        spawn_worker(db, "tests.integration.test_failover", ledger, **QUICK),
        db.client(poll=0.1),
    )
    charged, unsure, later = waiting(client, "charged", "unsure", "later")
    cluster.lag()
    charged.signal("go", 1)
    result(charged)
    worker.kill()
    cluster.fail_over()

    db.serve([order], resources=ledger, **QUICK)
    [new] = waiting(client, "new")
    for run in (charged, unsure, new):
        run.signal("go", 2)
    assert result(new).n == 2
    assert {reaching(r, "suspended").suspension.code for r in (charged, unsure)} == {"history_lost"}
    charged.terminate()
    assert db.admin().release("history_lost") == 1
    later.signal("go", 2)
    assert (result(unsure).n, result(later).n, max(calls(ledger, "charge").values())) == (2, 2, 1)


def test_a_permit_whose_reply_was_lost_is_reported_too(cluster, db, ledger):
    cluster.add_standby(synchronous=False)
    front, client, losses = cluster.front(), db.client(poll=0.1), iter([True])
    db.serve([order], front.url, resources=ledger, **QUICK)
    [run] = waiting(client, "run")
    cluster.lag()
    front.lose_reply_to = lambda data: b'"permits"' in data and next(losses, False)
    run.signal("go", 1)
    result(run)
    cluster.fail_over()
    run.signal("go", 1)
    assert (reaching(run, "suspended").suspension.node, list(losses)) == ("charge", [])


def test_effects_of_one_superstep_are_all_named_and_resolved_each(cluster, db, ledger):
    both = Flow("both", State)
    both.signal("go")
    both.edge(START, both.node(lambda state: Wait("go"), name="wait"))
    for name in ("charge", "mail"):
        both.edge("wait", both.node(record, name=name, effect="once"))
    cluster.add_standby(synchronous=False)
    db.serve([both], resources=ledger, **QUICK)
    run = db.client(poll=0.1).start(both, State(), id="run")
    parked(run)
    cluster.lag()
    run.signal("go")
    result(run)
    cluster.fail_over()
    run.signal("go")
    assert "node 'charge' and node 'mail'" in reaching(run, "suspended").suspension.reason
    run.resolve(node="mail", result=None)
    assert "mail" not in reaching(run, "suspended").suspension.reason
    run.release()
    result(run)
    assert (calls(ledger, "charge"), calls(ledger, "mail")) == ({"run": 2}, {"run": 1})


def test_what_ended_before_a_lossless_failover_puts_no_run_in_doubt(cluster, db, ledger):
    """A worker that died long ago, and one that closes before it has noticed."""
    cluster.add_standby(synchronous=True)
    client = db.client(poll=0.1)
    dead = spawn_worker(db, __name__, ledger, **QUICK)
    runs = waiting(client, "first", "second")
    dead.kill()
    until(lambda: not db.value("select count(*) from workers where expires_at > now()"))
    with db.worker([order], resources=ledger, **QUICK):
        pass
    cluster.fail_over()
    cluster.primary.stop()  # It forgets what it replayed last.
    cluster.primary.start()
    with db.worker([order], resources=ledger, **QUICK):
        runs[0].signal("go", 1)
        result(runs[0])
    cluster.add_standby(synchronous=True)
    with db.worker([order], resources=ledger, lease=60, poll=60):
        cluster.fail_over()
    db.serve([order], resources=ledger, **QUICK)
    runs[1].signal("go", 1)
    assert result(runs[1]).trail == ("charge", "mail")


@pytest.mark.parametrize(("age", "lost"), [("1 day", 0), ("1 s", 1)])
def test_a_missing_permit_from_long_before_the_failover_was_pruned(db, age, lost):
    db.sql("update store set survived_to = now()")
    at = "micros(now() - %s::interval)"
    permit = f"json_build_object('scope', 's', 'root', 'r', 'node', 'n', 'at', {at})"
    report = f"select report_permits(epoch, json_build_array({permit})) from store"
    assert db.value(report, age) == lost


def test_a_worker_goes_on_from_no_state_that_the_new_primary_lacks(cluster, db):
    seen, may_return = [], threading.Event()

    def hold(state):
        seen.append(state.n)
        may_return.wait(DEADLINE)

    cached = line(lambda s: Wait("go"), lambda s: Wait("go"), lambda s: None, name="cached")
    held = line(lambda s: Wait("go"), hold, lambda s: {"total": s.n}, name="held")
    cached.signal("go", into=F.total)
    held.signal("go", into=F.n)
    cluster.add_standby(synchronous=False)
    db.serve([cached, held], **QUICK)
    client = db.client(poll=0.1)
    runs = [client.start(flow, State()) for flow in (cached, held)]
    list(map(parked, runs))
    cluster.lag()
    for run in runs:
        run.signal("go", 100)
    until(lambda: seen and runs[0].describe().state.total == 100)
    parked(runs[0])
    cluster.fail_over()
    for run in (*runs, runs[0]):
        run.signal("go", 1)
    may_return.set()
    assert [result(run).total for run in runs] == [2, 1]


def drain(receiver):
    found = []
    while True:
        try:
            found.append(receiver.recv(timeout=0))
        except ReceiveTimeout:
            return found


def test_readers_skip_nothing_or_are_told(cluster, db):
    flow = line(lambda state: Sleep(3600))
    cluster.add_standby(synchronous=False)
    client = db.client(poll=0.1)
    stream, run = client.stream("news"), client.start(flow, State(), id="kept")
    feed, watch = client.feed(), run.watch()
    items, consumer, untouched = (
        stream.subscribe(),
        stream.subscribe(consumer="c"),
        stream.subscribe(),
    )
    stream.publish("kept")
    for receiver in (watch, items, consumer, untouched):
        receiver.recv(DEADLINE)
    consumer.ack()
    cluster.lag()
    for n in range(20):  # Each takes a transaction's id, which the new primary will use again.
        client.start(line(lambda state: None, name="lost"), State(), id=f"lost {n}")
    stream.publish("lost")
    run.suspend("lost")
    for receiver in (watch, items, consumer):
        receiver.recv(DEADLINE)
    other = stream.subscribe(consumer="idle")
    other.ack(drain(other)[-1])
    idle = [stream.subscribe(after=2), stream.subscribe(consumer="idle")]
    assert [receiver.try_recv() for receiver in idle] == [None, None]
    while feed.recv(DEADLINE).revision != 2:
        pass
    cluster.fail_over()

    stream.publish("new")
    run.suspend("new")
    assert (feed.recv(DEADLINE).events[0].suspension.reason, untouched.recv(DEADLINE).value) == (
        "new",
        "new",
    )
    with pytest.raises(HistoryLost, match="lost item 2"):
        consumer.ack()
    for receiver in (watch, items, consumer):
        with pytest.raises(HistoryLost) as told:
            receiver.recv(DEADLINE)
        assert told.value.after == 1
    assert [item.value for item in drain(items) + drain(consumer)] == ["new", "new"]
    for receiver in idle:
        with pytest.raises(HistoryLost):
            receiver.recv(DEADLINE)
        assert [item.value for item in drain(receiver)] == ["kept", "new"]
    assert watch.recv(DEADLINE).events[0].suspension.reason == "new"

    # The client stores the flow again that it had stored in the lost history.
    client.start(line(lambda state: None, name="lost"), State())
    assert db.value("select count(*) from flows where name = 'lost'") == 1
