"""`state_at`, `fork`, `retry`, and `export` into a `Runner`."""

import collections
import threading
from datetime import timedelta

import pytest

from stepwell import (
    END,
    START,
    All,
    Ask,
    Call,
    Flow,
    Map,
    Replace,
    Retry,
    Route,
    RunFailed,
    Sleep,
    Wait,
    activity,
    errors,
    events,
)
from stepwell.testing import Runner
from tests.support.flows import F, State, boom, failure, line, result
from tests.support.waiting import parked, reaching, until


class Calls(collections.Counter):
    """Makes nodes that count their calls, note their keys and fail while they are broken."""

    def __init__(self, *broken):
        super().__init__()
        self.broken, self.keys_of = set(broken), collections.defaultdict(set)

    def hit(self, name, ctx):
        self[name] += 1
        self.keys_of[name].add(ctx.key)
        if name in self.broken:
            raise ValueError(f"{name} is broken")

    def node(self, name):
        return lambda state, ctx: self.hit(name, ctx) or {"trail": [name]}

    def line(self, *names, **options):
        return line(*map(self.node, names), **options)


def revision_with(run, kind):
    return next(e.revision for e in run.history() if any(isinstance(x, kind) for x in e.events))


def test_the_state_at_every_revision(world):
    flow = Calls().line("a", "b")
    run = world.open(flow).start(flow, State(n=7))
    result(run)
    assert [run.state_at(n) for n in (1, 2, 3)] == [
        State(7, trail=trail) for trail in [(), ("a",), ("a", "b")]
    ]
    for revision in (0, 4, "1"):
        with pytest.raises(errors.InvalidArgument):
            run.state_at(revision)


def test_a_fork_goes_on_with_its_writes_and_keys_of_its_own(world):
    calls = Calls()
    flow = calls.line("a", "b")
    client = world.open(flow)
    run = client.start(flow, State(), id="r", labels={"k": "v"}, priority=2)
    result(run)
    fork = run.fork(2, writes={F.n: 5, "trail": ["!"]}, id="f")
    assert result(fork) == State(5, trail=("a", "!", "b"))
    assert (calls["a"], len(calls.keys_of["b"]), result(run).n) == (1, 2, 0)
    seen = fork.describe()
    assert (seen.origin.run_id, seen.origin.revision, seen.priority) == ("r", 2, 2)
    assert {found.id for found in client.runs(labels={"k": "v"})} == {"r", "f"}
    assert result(run.fork(2, writes={"trail": Replace(())})).trail == ("b",)

    assert fork.created
    assert not run.fork(2, writes={F.n: 5, "trail": ["!"]}, id="f").created
    for again in [lambda: run.fork(1, id="r"), lambda: run.fork(2, id="f")]:
        with pytest.raises(errors.StartConflict):
            again()
    with pytest.raises(errors.CannotFork):
        run.fork(3)
    with pytest.raises(errors.InvalidValue):
        run.fork(2, writes={"n": "five"})


def test_a_fork_asks_again_and_is_answered_apart(world):
    flow = line(lambda state: Ask("?", into=F.n, id="q"))
    run = world.open(flow).start(flow, State())
    revision = parked(run).revision
    run.answer("q", 1)
    fork = run.fork(revision)
    assert [question.id for question in fork.questions()] == ["q"]
    assert (fork.answer("q", 2), fork.answer("q", 2)) == (True, False)
    assert (result(run).n, result(fork).n) == (1, 2)


def test_a_fork_has_the_time_left_that_its_source_had():
    runner = Runner([flow := line(lambda state: Sleep(100))])
    run = runner.start(flow, State())
    runner.advance(1000)
    assert run.fork(2).describe().waits[0].until == runner.now + timedelta(seconds=100)


def test_a_fork_starts_only_the_children_that_had_not_ended(world):
    child = line(lambda state: Wait("go") if state.n % 2 == 0 else None, name="child")
    child.signal("go")
    flow = line(lambda state: Map(child, [State(n) for n in range(5)], into=F.anything, limit=2))
    run = world.open(flow, child).start(flow, State())
    until(lambda: len(run.children()) == 3)
    fork = run.fork(parked(run).revision)

    def finish_children():
        for found in fork.children():
            found.describe().status == "waiting" and found.signal("go", id="once")
        return fork.describe().status == "completed"

    until(finish_children)
    assert [found.state_at(1)["n"] for found in fork.children()] == [0, 2, 3, 4]
    assert [state["n"] for state in result(fork).anything] == [0, 1, 2, 3, 4]
    assert run.describe().status == "waiting"


def test_a_fork_undoes_only_what_it_did(world):
    undone = []
    flow = line(
        lambda s: None, lambda s: Wait("go"), lambda s: None, boom,
        undo=lambda state, ctx: undone.append(ctx.node),
    )  # fmt: skip
    flow.signal("go")
    run = world.open(flow).start(flow, State())
    fork = run.fork(parked(run).revision)
    fork.signal("go")
    failure(fork)
    assert undone == ["n3"]


def test_a_retry_runs_only_the_failed_node_under_its_key_with_fresh_attempts(world):
    calls = Calls("c")
    flow = Flow("flow", State)
    for name in "abcd":
        flow.node(calls.node(name), name=name, retry=Retry(2, delay=0))
    flow.chain(START, "a", ["b", "c"], "d")
    client = world.open(flow)
    run = client.start(flow, State())
    failure(run)
    run.retry("still broken")
    until(lambda: calls["c"] == 4)
    failure(run)
    calls.broken.clear()
    run.retry(actor="ann")
    assert result(run).trail == ("a", "b", "c", "d")
    assert (calls, len(calls.keys_of["c"])) == ({"a": 1, "b": 1, "c": 5, "d": 1}, 1)
    assert [found.status for found in client.runs()] == ["completed"]
    with pytest.raises(errors.CannotRetry, match="completed"):
        run.retry()


def test_a_retry_goes_on_inside_failed_and_cancelled_children(world):
    calls = Calls("c2")
    child, other = (
        calls.line("c1", "c2", name="child"),
        line(calls.node("o1"), lambda state: Wait("go"), name="other"),
    )
    other.signal("go")
    flow = Flow("flow", State)
    flow.node(lambda state: Call(other, State()), name="slow")
    flow.node(lambda state: Wait("now"), name="pause")
    flow.node(lambda state: Call(child, State(), into=F.anything), name="call")
    flow.signal("now")
    flow.chain(START, "pause", "call")
    flow.edge(START, "slow")
    run = world.open(flow, child, other).start(flow, State())
    [slow] = until(lambda: run.children(other))
    reaching(slow, "waiting")
    run.signal("now")
    failure(run)
    assert failure(slow).code == "cancelled"
    with pytest.raises(errors.CannotRetry, match="is a child"):
        run.children(child)[0].retry()

    calls.broken.clear()
    run.retry()
    slow.signal("go")
    assert result(run).anything["trail"] == ["c1", "c2"]
    assert (calls, len(run.children())) == ({"c1": 1, "c2": 2, "o1": 1}, 2)


def test_a_retry_of_a_map_keeps_its_results_and_starts_the_rest(world):
    calls = Calls(2)

    @activity
    def square(n: int, ctx) -> int:
        return calls.hit(n, ctx) or n * n

    flow = line(lambda state: Map(square, range(6), into=F.anything, limit=1))
    run = world.open(flow, square).start(flow, State())
    failure(run)
    calls.broken.clear()
    run.retry()
    assert result(run).anything == [0, 1, 4, 9, 16, 25]
    assert calls == {0: 1, 1: 1, 2: 2, 3: 1, 4: 1, 5: 1}


def test_a_retry_is_refused_whole_if_any_member_has_undone_a_node(world):
    saga = line(lambda state: None, boom, name="saga", undo=lambda state: None)
    plain = line(boom, name="plain")
    flow = line(lambda state: All([Call(plain, State()), Call(saga, State())]))
    client = world.open(flow, saga, plain)
    for run in (client.start(saga, State()), client.start(flow, State())):
        failure(run)
        with pytest.raises(errors.CannotRetry, match="undone its node 'n1'"):
            run.retry()
    assert {found.status for found in client.runs()} == {"failed"}


def test_a_retried_run_still_undoes_and_can_be_cancelled_again(world):
    undone, calls = [], Calls("first")
    flow = Flow("flow", State)
    flow.node(calls.node("first"), name="first", undo=undone.append)
    flow.node(lambda state: Wait("never"), name="wait")
    flow.signal("never")
    flow.chain(START, "first", "wait")
    run = world.open(flow).start(flow, State())
    failure(run)
    calls.broken.clear()
    run.retry()
    reaching(run, "waiting")
    assert run.cancel()
    assert (failure(run).code, len(undone)) == ("cancelled", 1)
    with pytest.raises(errors.CannotRetry):
        run.retry()


def test_a_retry_after_an_unhandled_timeout_waits_anew():
    flow = line(lambda state: Wait("go", timeout=10))
    flow.signal("go", into=F.n)
    runner = Runner([flow])
    run = runner.start(flow, State(), deadline=500)
    assert failure(run).code == "unhandled_outcome"
    runner.advance(1000)
    run.retry()
    assert run.describe().waits[0].until == runner.now + timedelta(seconds=10)
    run.signal("go", 3)
    assert result(run).n == 3


@pytest.mark.parametrize(("effect", "count"), [(None, 2), ("once", 1)])
def test_a_node_whose_result_failed_the_run_runs_again_unless_it_is_a_once_effect(effect, count):
    calls = []
    flow = line(lambda state: calls.append(1) or Route("nowhere"), effect=effect)
    run = Runner([flow]).start(flow, State())
    run.retry()
    assert (failure(run).code, len(calls)) == ("unhandled_outcome", count)


def test_a_run_with_nothing_left_to_run_cannot_be_retried():
    flow = line(lambda state: None)
    flow.edge("n1", END, when=F.flag)
    with pytest.raises(errors.CannotRetry, match="dead_end"):
        Runner([flow]).start(flow, State()).retry()


def test_a_retry_meets_the_mended_flow_after_a_deploy(world):
    flow = line(lambda state: {"n": 1}, boom)
    run = world.open(flow).start(flow, State())
    failure(run)
    world.deploy(line(boom, lambda state: {"text": "mended"}))
    run.retry()
    assert result(run) == State(1, "mended")


def test_an_export_reproduces_a_failure_in_a_runner(world, tmp_path):
    calls = Calls("c2")
    child = calls.line("c1", "c2", name="child")
    flow = line(calls.node("a"), lambda state: Call(child, State(), into=F.anything))
    run = world.open(flow, child).scoped("acme").start(flow, State(), id="r")
    failed = failure(run)
    (file := tmp_path / "r.json").write_text(run.export(), "utf-8-sig")

    loaded = Runner([flow, child]).load(flow, file)
    assert (loaded.scope, loaded.id, failure(loaded)) == ("acme", "r", failed)
    assert [e.events for e in loaded.history()] == [e.events for e in run.history()]
    loaded.retry()
    with pytest.raises(RunFailed) as caught:
        loaded.result()
    assert isinstance(caught.value.__cause__, ValueError)
    assert (calls["c1"], calls["c2"], len(calls.keys_of["c2"])) == (1, 2, 1)

    calls.broken.clear()
    runner = Runner([flow, child], auto=False)
    earlier = runner.load(flow, run.export(), revision=revision_with(run, events.Parked))
    runner.restart()
    assert result(earlier).anything["trail"] == ["c1", "c2"]
    assert calls["a"] == 1


def test_a_family_that_is_exported_midway_goes_on_at_any_point():
    @activity
    def double(n: int) -> int:
        return 2 * n

    flow = line(lambda state: Map(double, [1, 2, 3], into=F.anything, limit=2))
    runner = Runner([flow, double], auto=False)
    run = runner.start(flow, State())
    while runner.step():
        assert result(Runner([flow, double]).load(flow, run.export())).anything == [2, 4, 6]


@pytest.mark.parametrize("text", ["", "history.json", "{}", "[1]", '{"format": 2}', b"\xff"])
def test_what_is_not_an_export_is_refused(text):
    with pytest.raises(errors.DecodeError):
        Runner([]).load("flow", text)


def test_a_fork_calls_a_failed_child_anew_unless_an_undo_would_reach_its_sources(world):
    calls = Calls(1)

    @activity
    def book(n: int, ctx) -> None:
        calls.hit(n, ctx)

    slow = line(lambda state: Wait("never"), name="slow")
    slow.signal("never")

    def node(state):
        return All([Call(slow, State()), Call(book, 0), Call(book, 1)])

    plain, saga = line(node), line(node, name="saga", undo=lambda state: None)
    client = world.open(plain, saga, book, slow)
    runs = [client.start(flow, State()) for flow in (plain, saga)]
    for run in runs:
        until(lambda run=run: [w.children.running for w in run.describe().waits] == [1])
    calls.broken.clear()
    fork = runs[0].fork(runs[0].describe().revision)
    until(lambda: [w.children.completed for w in fork.describe().waits] == [2])
    assert (calls[0], calls[1], fork.describe().waits[0].children.failed) == (2, 3, 0)
    with pytest.raises(errors.CannotFork, match="undo"):
        runs[1].fork(runs[1].describe().revision)


def test_a_fork_keeps_the_time_that_its_source_was_scheduled_for():
    runner = Runner([flow := line(lambda state, ctx: {"text": str(ctx.scheduled_at)})])
    run = runner.start(flow, State(), at=10)
    assert result(run) == result(run.fork(1))


def test_a_permit_does_not_come_along_into_a_runner(world):
    flow = line(lambda state: {"n": 1}, effect="once")
    run = world.open(flow).start(flow, State())
    result(run)
    revision = revision_with(run, events.Permitted)
    assert result(Runner([flow]).load(flow, run.export(), revision=revision)).n == 1


def test_evidence_from_before_and_after_a_retry_is_kept(db):
    receipts, gates = iter(["r1", "r2"]), threading.Semaphore(0)
    flow = line(lambda s: gates.acquire() and {"text": next(receipts)}, effect="once", timeout=0.05)
    db.serve([flow])
    run = db.client().start(flow, State())
    for count in (1, 2):
        reaching(run, "suspended")
        gates.release()
        until(lambda count=count: len(run.describe().evidence) == count)
        run.resolve(fail="no")
        failure(run)
        count == 1 and run.retry()
    assert [late.result["text"] for late in run.describe().evidence] == ["r1", "r2"]
