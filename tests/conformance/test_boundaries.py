"""Recovery at eleven boundaries.

At each, a real process gets SIGKILL. A proxy times it: before the database has a request, or after
it has committed and before the process hears so. The client is pinned to its scope, the worker has
a role of its own, and row-level security is forced.
"""

import signal

import pytest

from stepwell import errors
from stepwell.events import Resumed
from tests.conformance import reference
from tests.conformance.reference import CALLS, FLOWS, Order, charge, order
from tests.support.flows import events, result
from tests.support.processes import spawn, spawn_worker
from tests.support.proxy import Proxy
from tests.support.waiting import DEADLINE, reaching, until

APPROVED = Order(receipt="receipt", approved=True)


class Stage:
    def __init__(self, db, roles, ledger):
        self.db, self.roles, self.ledger = db, roles, ledger
        self.client = db.client(roles.acme, scope="acme")
        self.run = self.client.run(order, "1")

    def start(self, **input):
        self.client.start(order, Order(**input), id="1")

    def kill(self, victim, *, before=None, after=None):
        """Run a worker, or a client that makes the call `victim`, up to a request with a marker."""
        role = self.roles.worker if victim == "worker" else self.roles.acme
        with Proxy(role) as proxy:
            proxy.swallow = before and (lambda data: before in data)
            proxy.lose_reply_to = after and (lambda data: after in data)
            proxy.on_loss = lambda: process.kill()
            if victim == "worker":
                process = self.worker_process(proxy.url)
            else:
                process = spawn(
                    self.db, "-m", reference.__name__, proxy.url, self.db.schema, victim
                )
            assert process.wait(DEADLINE) == -signal.SIGKILL

    def kill_worker_in(self, node):
        process = self.worker_process(self.roles.worker)
        until(lambda: self.ledger.entries(node))
        process.kill()
        assert process.wait(DEADLINE) == -signal.SIGKILL
        self.ledger.open("gate")

    def worker_process(self, url):
        return spawn_worker(self.db, reference.__name__, self.ledger, url, lease=1)

    def worker(self):
        return self.db.worker(FLOWS, self.roles.worker, resources=self.ledger, poll=0.1)

    def park_at_review(self, **input):
        self.start(**input)
        with self.worker():
            return until(lambda: [w for w in self.run.describe().waits if w.node == "review"])[0]

    def finish(self, *, approve=True):
        with self.worker():
            if approve:
                CALLS["signal"](self.client)
            return result(self.run)

    def effects(self):
        return [len(self.ledger.entries(node)) for node in ("pay", "charge", "last")]


@pytest.fixture
def stage(secured, roles, ledger):
    return Stage(secured, roles, ledger)


def test_01_before_the_start_commits(stage):
    stage.kill("start", before=b"start_runs")
    assert (
        stage.db.value("select (select count(*) from runs) + (select count(*) from moments)") == 0
    )
    assert CALLS["start"](stage.client).created
    assert (stage.finish(), stage.effects()) == (APPROVED, [1, 1, 1])


def test_02_after_the_start_commits(stage):
    stage.kill("start", after=b"start_runs")
    stored = stage.run.describe()
    assert (stored.status, stored.revision) == ("ready", 1)
    assert not CALLS["start"](stage.client).created
    assert (stage.finish(), stage.effects()) == (APPROVED, [1, 1, 1])


def test_03_while_the_calling_node_runs(stage):
    stage.start(gated="pay")
    stage.kill_worker_in("pay")
    assert stage.run.children() == []
    assert reaching(stage.run, "ready").revision == 1
    assert (stage.finish().receipt, stage.effects()) == ("receipt", [2, 1, 1])
    first_key, second_key = stage.ledger.entries("pay")
    assert first_key == second_key


def test_04_after_the_child_is_accepted(stage):
    stage.start()
    stage.kill("worker", after=b'"children_started"')
    [child], parent = stage.run.children(), stage.run.describe()
    assert (parent.status, parent.waits[0].children.running) == ("waiting", 1)
    assert reaching(child, "ready").revision == 1
    assert (stage.finish(), stage.effects()) == (APPROVED, [1, 1, 1])
    assert len(stage.run.children()) == 1


@pytest.mark.parametrize("happened", [False, True], ids=["before the effect", "after the effect"])
def test_05_after_the_effect_permit(stage, happened):
    stage.start(gated="charge" * happened)
    stage.kill_worker_in("charge") if happened else stage.kill("worker", after=b'"permitted"')
    [child] = stage.run.children(charge)
    assert type(child.history()[-1].events[-1]).__name__ == "Permitted"
    assert stage.run.describe().status == "waiting"
    with stage.worker():
        assert reaching(child, "suspended").suspension.code == "effect_unknown"
    assert stage.effects() == [1, happened, 0]
    child.resolve(result="receipt") if happened else child.resolve(retry=True)
    assert (stage.finish().receipt, stage.effects()) == ("receipt", [1, 1, 1])


def test_06_after_the_child_completes(stage):
    stage.start()
    stage.kill("worker", after=b'"kind":"child"')
    [child] = stage.run.children(charge)
    assert child.result(timeout=0) == "receipt"
    assert reaching(stage.run, "ready").state.receipt is None
    assert (stage.finish(), stage.effects()) == (APPROVED, [1, 1, 1])


def test_07_before_a_signal_commits(stage):
    wait = stage.park_at_review()
    stage.kill("signal", before=b"send_message")
    stored = stage.run.describe()
    assert (stored.status, stored.waits, stored.unread) == ("waiting", (wait,), 0)
    assert CALLS["signal"](stage.client) is True
    assert (stage.finish(approve=False), stage.effects()) == (APPROVED, [1, 1, 1])


def test_08_after_a_signal_commits(stage):
    wait = stage.park_at_review(patience=5)
    stage.kill("signal", after=b"send_message")
    assert stage.run.describe().status == "ready"
    assert CALLS["signal"](stage.client) is False
    stage.db.reach(wait.until)
    assert (stage.finish(approve=False).approved, stage.effects()) == (True, [1, 1, 1])
    assert [event.outcome for event in events(stage.run, Resumed)] == ["ok", "ok"]


def test_09_after_the_timers_moment(stage):
    stage.start(patience=0.1)
    stage.kill("worker", after=b'"outcome":"timeout"')
    assert reaching(stage.run, "ready").waits == ()
    assert stage.effects() == [1, 1, 0]
    assert CALLS["signal"](stage.client) is True
    assert (stage.finish(approve=False).approved, stage.effects()) == (False, [1, 1, 1])


def test_10_after_a_suspension(stage):
    wait = stage.park_at_review(patience=5)
    stage.kill("suspend", before=b"pg_notify")
    stored = stage.run.describe()
    assert (stored.status, stored.waits) == ("suspended", (wait,))
    assert (stored.suspension.reason, stored.suspension.earlier_status) == ("audit", "waiting")
    stage.run.release()
    assert stage.run.describe().waits == (wait,)
    assert (stage.finish(approve=False).approved, stage.effects()) == (False, [1, 1, 1])
    assert stage.run.history()[-1].at >= wait.until


def test_11_after_the_last_moment(stage):
    stage.park_at_review()
    CALLS["signal"](stage.client)
    stage.kill("worker", after=b'"completed"')
    stored = stage.run.describe()
    assert (stored.status, stored.state) == ("completed", APPROVED)
    for command in (stage.run.cancel, stage.run.terminate, lambda: CALLS["suspend"](stage.client)):
        with pytest.raises(errors.AlreadyTerminal):
            command()
    with pytest.raises(errors.AlreadyTerminal):
        stage.run.signal("approval", True)
    assert stage.worker().step() == 0
    assert (stage.run.describe().revision, stage.effects()) == (stored.revision, [1, 1, 1])
