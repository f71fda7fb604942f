"""`at=`, `deadline=`, `priority=` and `labels=`, and finding runs."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from stepwell import START, Call, Flow, Map, RunCancelled, Sleep, Wait, activity, errors
from stepwell.testing import Runner
from tests.support.flows import State, boom, failure, line, marks, result
from tests.support.waiting import parked, until


def waiting(name="waiting"):
    flow = line(lambda state: Wait("go"), name=name)
    flow.signal("go")
    return flow


def test_a_delayed_start_runs_no_node_early_and_keeps_early_signals(world):
    times = []
    flow = line(lambda state, ctx: times.append((ctx.now, ctx.scheduled_at)) or Wait("go"))
    flow.signal("go")
    client = world.open(flow)
    with world.paused():
        run = client.start(flow, State(), at=0.4)
        run.signal("go")
    [wait] = until(lambda: run.describe().waits or times)
    result(run)
    [(now, at)] = times
    assert now >= at == run.describe().started_at + timedelta(seconds=0.4)
    assert wait in times or (wait.kind, wait.until) == ("start", at)


def test_a_delayed_start_can_be_found_repeated_and_cancelled(world):
    flow = line(boom)
    client = world.open(flow)
    run = client.start(flow, State(), id="r", at=timedelta(days=1))
    assert not client.start(flow, State(), id="r", at=timedelta(days=2)).created
    assert (run.describe().status, run.describe().waits[0].kind) == ("waiting", "start")
    assert [found.id for found in client.runs(status="waiting")] == ["r"]
    run.cancel()
    assert failure(run).code == "cancelled"


def test_a_start_in_the_past_runs_at_once(world):
    flow = line(lambda state: {"n": 1})
    assert result(world.open(flow).start(flow, State(), at=datetime(1900, 1, 1, tzinfo=UTC))).n == 1


def test_a_deadline_cancels_a_parked_run_with_its_children_and_undoes(world):
    undone, child = [], waiting()
    flow = Flow("flow", State)
    flow.node(lambda state: {"n": 1}, name="book", undo=lambda state: undone.append(state.n))
    flow.node(lambda state: Call(child, State()), name="call")
    flow.chain(START, "book", "call")
    run = world.open(flow, child).start(flow, State(), deadline=1)
    with pytest.raises(RunCancelled) as caught:
        result(run)
    assert (caught.value.failure.code, undone) == ("deadline_passed", [1])
    assert [failure(child).code for child in run.children()] == ["cancelled"]
    assert run.history()[-1].at >= run.describe().deadline


def test_a_deadline_interrupts_a_running_node(db):
    async def hang(state):
        await asyncio.Event().wait()

    flow = line(hang)
    db.serve([flow], poll=600)
    assert failure(db.client().start(flow, State(), deadline=0.3)).code == "deadline_passed"


def test_no_node_starts_after_the_deadline(world):
    ran = []
    flow = line(ran.append)
    client = world.open(flow)
    with world.paused():
        run = client.start(flow, State(), deadline=0.05)
        world.reach(run.describe().deadline)
    assert (failure(run).code, ran) == ("deadline_passed", [])


def test_a_deadline_counts_from_the_delayed_start_and_waits_out_a_suspension():
    flow = line(lambda state: Sleep(50))
    runner = Runner([flow])
    prompt, held = (runner.start(flow, State(), at=100, deadline=60) for _ in range(2))
    held.suspend("look")
    runner.advance(1000)
    assert (prompt.describe().status, held.describe().status) == ("completed", "suspended")
    held.release()
    assert failure(held).code == "deadline_passed"


def test_higher_priorities_go_first_then_runs_under_way_across_flows(world):
    order = []

    @activity
    async def step(n: int) -> None:
        order.append(f"child {n}")

    async def call(state):
        order.append(f"parent {state.n}")
        return Call(step, state.n)

    flow = line(call)
    client = world.open(flow, step, concurrency=1)
    with world.paused():
        runs = [client.start(flow, State(n), priority=p) for n, p in enumerate([0, -1, 0, 5])]
    for run in runs:
        result(run)
    assert order == [f"{who} {n}" for n in (3, 0, 2, 1) for who in ("parent", "child")]
    assert runs[3].children()[0].describe().priority == 5


@pytest.mark.parametrize(
    "options",
    [
        {"at": datetime(2030, 1, 1)},
        {"at": "tomorrow"},
        {"at": 10, "deadline": -1},
        {"priority": 1001},
        {"priority": "high"},
        {"labels": ["a"]},
        {"labels": {"a": 1}},
        {"labels": {"a\0": "b"}},
        {"labels": {str(n): "x" for n in range(21)}},
        {"delay": 5},
    ],
)
def test_a_bad_option_starts_nothing(options):
    flow = line(boom)
    runner = Runner([flow])
    with pytest.raises((errors.InvalidArgument, errors.TooLarge)):
        runner.start(flow, State(), **options)
    assert runner.runs() == []


def test_runs_are_found_by_every_filter(world):
    @activity
    def leaf(n: int) -> None: ...

    parent, failing, parks = line(lambda s: Map(leaf, [1, 2])), line(boom, name="bad"), waiting()
    client = world.open(parent, failing, parks, leaf)
    odd = {"who": "50% o'brien \\ é", "tier": "gold"}
    result(client.start(parent, State(), id="it's 100%", labels=odd))
    failure(client.start(failing, State(), id="f", labels={"tier": "gold"}))
    parked(client.start(parks, State(), id="w", labels={"tier": "free"}))
    client.scoped("other").start(parks, State(), id="elsewhere", labels=odd)

    def ids(*flow, **filters):
        return sorted("~" if r.parent else r.id for r in client.runs(*flow, **filters))

    assert ids() == ["f", "it's 100%", "w", "~", "~"]
    assert ids(top_level=True) == ["f", "it's 100%", "w"]
    assert ids(leaf) == ids("leaf") == ids(parent="it's 100%") == ["~", "~"]
    assert ids(status="failed") == ["f"]
    assert ids(status=["failed", "waiting"]) == ["f", "w"]
    assert ids(labels={"tier": "gold"}) == ["f", "it's 100%"]
    assert ids(labels=odd) == ids(labels={"tier": "gold"}, status="completed") == ["it's 100%"]
    assert ids(parent="it's 100%", status="completed", labels={}) == ["~", "~"]
    nothing = [{"parent": "gone"}, {"labels": {"tier": "none"}}, {"status": []}, {"flow": "no"}]
    assert [client.runs(**filters) for filters in nothing] == [[]] * 4

    [found] = client.runs(labels=odd)
    assert (found.flow, found.status, found.labels) == ("flow", "completed", odd)
    assert found.revision == client.run(parent, found.id).describe().revision
    assert found.started_at <= found.ended_at
    assert found in client.runs(since=found.started_at)
    assert found not in client.runs(until=found.started_at)
    assert found not in client.runs(since=found.started_at + timedelta(microseconds=1))


def test_pages_give_each_run_once_newest_first_while_more_start(world):
    flow = Flow("flow", State)
    marks(flow, "a")
    flow.edge(START, "a")
    client = world.open(flow)
    for batch in range(3):
        client.start_many(flow, [State()] * 7, ids=[f"{batch}-{n}" for n in range(7)])
    seen, after = [], None
    while page := client.runs(after=after, limit=4):
        seen += [run.id for run in page]
        after = page[-1].cursor
        client.start(flow, State(), id=f"late-{len(seen)}")
    assert seen == [f"{batch}-{n}" for batch in (2, 1, 0) for n in reversed(range(7))]


@pytest.mark.parametrize(
    "filters",
    [{"status": "done"}, {"after": "x"}, {"limit": 0}, {"limit": 10**6}, {"since": "today"}],
)
def test_a_bad_filter_is_refused(filters):
    with pytest.raises((errors.InvalidArgument, errors.TooLarge)):
        Runner([]).runs(**filters)
