"""Recovery at eleven boundaries, for a graph and for a workflow.

At each, a real process gets SIGKILL. A proxy times it: before the database has a request, or after
it has committed and before the process hears so. The client is pinned to its scope, the worker has
a role of its own, and row-level security is forced.
"""

import signal

import pytest

from stepwell import errors
from stepwell.events import Resumed
from tests.conformance import reference
from tests.conformance.reference import CALLS, KINDS, Order, charge
from tests.support.flows import events, result
from tests.support.processes import Ledger, spawn, spawn_worker
from tests.support.proxy import Proxy
from tests.support.waiting import DEADLINE, reaching, until

APPROVED = Order(receipt="receipt", approved=True)


class Stage:
    def __init__(self, db, roles, ledger, kind):
        self.db, self.roles, self.ledger, self.kind = db, roles, ledger, kind
        self.flow, self.is_workflow = KINDS[kind], kind == "workflow"
        self.client = db.client(roles.acme, scope="acme")
        self.run = self.client.run(self.flow, self.flow.name)

    def start(self, **input):
        reference.start(self.client, self.flow, **input)

    def call(self, name):
        return CALLS[name](self.client, self.flow)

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
                    self.db, "-m", reference.__name__, proxy.url, self.db.schema, victim, self.kind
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
        return self.db.worker(
            [self.flow, charge], self.roles.worker, resources=self.ledger, poll=0.1
        )

    def park_at_review(self, **input):
        self.start(**input)
        with self.worker():
            return until(lambda: [w for w in self.run.describe().waits if w.node == "review"])[0]

    def finish(self, *, approve=True):
        with self.worker():
            if approve:
                self.call("signal")
            return result(self.run)

    def effects(self):
        return [len(self.ledger.entries(node)) for node in ("pay", "charge", "last")]


@pytest.fixture(params=KINDS)
def stage(request, secured, roles, ledger):
    return Stage(secured, roles, ledger, request.param)


@pytest.fixture
def stages(secured, roles, tmp_path_factory):
    """Both kinds side by side, so that they sit out their timeouts together."""
    return [Stage(secured, roles, Ledger(tmp_path_factory.mktemp(kind)), kind) for kind in KINDS]


only_a_graph = pytest.mark.parametrize("stage", ["graph"], indirect=True)
only_a_workflow = pytest.mark.parametrize("stage", ["workflow"], indirect=True)


def test_01_before_the_start_commits(stage):
    stage.kill("start", before=b"start_runs")
    assert (
        stage.db.value("select (select count(*) from runs) + (select count(*) from moments)") == 0
    )
    assert stage.call("start").created
    assert (stage.finish(), stage.effects()) == (APPROVED, [1, 1, 1])


def test_02_after_the_start_commits(stage):
    stage.kill("start", after=b"start_runs")
    stored = stage.run.describe()
    assert (stored.status, stored.revision) == ("ready", 1)
    assert not stage.call("start").created
    assert (stage.finish(), stage.effects()) == (APPROVED, [1, 1, 1])


def test_03_while_the_calling_node_runs(stage):
    stage.start(gated="pay")
    stage.kill_worker_in("pay")
    assert stage.run.children() == []
    # A workflow commits the arguments of its first step before that begins.
    assert reaching(stage.run, "ready").revision == 1 + stage.is_workflow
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


@only_a_graph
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


@only_a_workflow
def test_05_after_the_permit_of_a_step_in_the_run_itself(stage):
    """A child's permit is the same whatever its parent is."""
    stage.start(gated="wire")
    stage.kill_worker_in("wire")
    with stage.worker():
        held = reaching(stage.run, "suspended").suspension
    assert (held.code, held.node) == ("effect_unknown", "wire")
    stage.run.resolve(result=None)
    assert (stage.finish().receipt, stage.effects()) == ("receipt", [1, 1, 1])
    assert len(stage.ledger.entries("wire")) == 1


def test_06_after_the_child_completes(stage):
    stage.start()
    stage.kill("worker", after=b'"kind":"child"')
    [child] = stage.run.children(charge)
    assert child.result(timeout=0) == "receipt"
    state = reaching(stage.run, "ready").state
    assert (state.get("receipt") if stage.is_workflow else state.receipt) is None
    assert (stage.finish(), stage.effects()) == (APPROVED, [1, 1, 1])


def test_07_before_a_signal_commits(stage):
    wait = stage.park_at_review()
    stage.kill("signal", before=b"send_message")
    stored = stage.run.describe()
    assert (stored.status, stored.waits, stored.unread) == ("waiting", (wait,), 0)
    assert stage.call("signal") is True
    assert (stage.finish(approve=False), stage.effects()) == (APPROVED, [1, 1, 1])


def test_08_after_a_signal_commits(stages):
    deadlines = {}
    for stage in stages:
        wait = stage.park_at_review(patience=5)
        stage.kill("signal", after=b"send_message")
        assert stage.run.describe().status == "ready"
        assert stage.call("signal") is False
        deadlines[stage] = wait.until
    for stage, deadline in deadlines.items():
        stage.db.reach(deadline)
        assert (stage.finish(approve=False).approved, stage.effects()) == (True, [1, 1, 1])
        assert [event.outcome for event in events(stage.run, Resumed)] == ["ok", "ok"]


def test_09_after_the_timers_moment(stage):
    stage.start(patience=0.1)
    stage.kill("worker", after=b'"outcome":"timeout"')
    assert reaching(stage.run, "ready").waits == ()
    assert stage.effects() == [1, 1, 0]
    assert stage.call("signal") is True
    assert (stage.finish(approve=False).approved, stage.effects()) == (False, [1, 1, 1])


def test_10_after_a_suspension(stages):
    deadlines = {}
    for stage in stages:
        wait = stage.park_at_review(patience=5)
        stage.kill("suspend", before=b"pg_notify")
        stored = stage.run.describe()
        assert (stored.status, stored.waits) == ("suspended", (wait,))
        assert (stored.suspension.reason, stored.suspension.earlier_status) == ("audit", "waiting")
        stage.run.release()
        assert stage.run.describe().waits == (wait,)
        deadlines[stage] = wait.until
    for stage, deadline in deadlines.items():
        assert (stage.finish(approve=False).approved, stage.effects()) == (False, [1, 1, 1])
        assert stage.run.history()[-1].at >= deadline


def test_11_after_the_last_moment(stage):
    stage.park_at_review()
    stage.call("signal")
    stage.kill("worker", after=b'"completed"')
    stored = stage.run.describe()
    assert (stored.status, stage.run.result(0)) == ("completed", APPROVED)
    for command in (stage.run.cancel, stage.run.terminate, lambda: stage.call("suspend")):
        with pytest.raises(errors.AlreadyTerminal):
            command()
    with pytest.raises(errors.AlreadyTerminal):
        stage.run.signal("approval", True)
    assert stage.worker().step() == 0
    assert (stage.run.describe().revision, stage.effects()) == (stored.revision, [1, 1, 1])


@only_a_workflow
@pytest.mark.parametrize("gated", ["last", "refund"], ids=["in its finally", "in its undo"])
def test_while_a_cancelled_workflow_winds_up(stage, gated):
    stage.park_at_review(gated=gated)
    stage.run.cancel()
    stage.kill_worker_in(gated)
    assert stage.run.describe().closing == "cancelled"
    assert len(stage.ledger.entries("refund")) == (gated == "refund")
    with pytest.raises(errors.RunCancelled):
        stage.finish(approve=False)
    assert stage.effects() == [1, 1, 1 + (gated == "last")]
    assert len(stage.ledger.entries("refund")) == 1 + (gated == "refund")
    first_key, second_key = stage.ledger.entries(gated)
    assert first_key == second_key
