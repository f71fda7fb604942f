"""Sleeps, signals and the mailbox."""

from datetime import timedelta

import pytest

from stepwell import END, START, Flow, Retry, Sleep, Wait, errors
from stepwell.events import Dropped
from tests.support.flows import F, State, boom, events, failure, line, marks, result
from tests.support.waiting import parked

DAY = timedelta(days=1)


def approval(timeout=DAY, **signal):
    flow = line(lambda state: Wait("go", timeout=timeout, writes={"total": 1}))
    flow.signal("go", into=F.n, **signal)
    marks(flow, "approved", "expired")
    flow.edge("n1", "approved")
    flow.edge("n1", "expired", on="timeout")
    return flow


def test_a_sleep_parks_and_the_node_is_not_run_again(world):
    times = []

    def nap(state, ctx):
        times.append(ctx.now)
        return Sleep(0.1) if state.flag else Sleep(ctx.now + timedelta(seconds=0.1))

    flow = line(nap, lambda state, ctx: times.append(ctx.now))
    client = world.open(flow)
    for flag in (True, False):
        times.clear()
        result(client.start(flow, State(flag=flag)))
        before, after = times
        assert after - before >= timedelta(seconds=0.095)


def test_a_signal_ends_a_wait_after_a_restart(world):
    flow = approval()
    run = world.open(flow).start(flow, State())
    description = parked(run)
    assert (description.status, description.state) == ("waiting", State(total=1))
    [wait] = description.waits
    assert (wait.node, wait.kind, wait.signals) == ("n1", "signal", ("go",))
    assert abs(wait.until - run.history()[-1].at - DAY) < timedelta(seconds=10)
    with pytest.raises(errors.ResultTimeout, match="still waiting; 'n1' waits for its signal"):
        run.result(timeout=0.01)

    with world.paused():
        assert run.signal("go", 5) is True
        assert run.describe().status == "ready"
    assert result(run) == State(n=5, total=1, trail=("approved",))


def test_a_timeout_takes_its_own_edges(world):
    flow = approval(timeout=0.05)
    assert result(world.open(flow).start(flow, State())).trail == ("expired",)


def test_a_timeout_with_no_edge_fails_the_run_and_closes_its_other_waits(world):
    flow = line(lambda state: Sleep(DAY, timeout=0.05))
    flow.edge(START, flow.node(lambda state: Sleep(DAY), name="other"))
    run = world.open(flow).start(flow, State())
    assert "'n1' finished with the outcome 'timeout'" in failure(run).message
    assert run.describe().waits == ()


def test_the_stamp_decides_between_signal_and_timeout_however_late_the_worker(world):
    flow = approval(timeout=2)
    early, late = world.open(flow).start_many(flow, [State(), State()])
    deadline = max(parked(run).waits[0].until for run in (early, late))
    with world.paused():
        early.signal("go", 1)
        world.reach(deadline)
        late.signal("go", 1)
    assert result(early).trail == ("approved",)
    assert result(late) == State(total=1, trail=("expired",))


def inbox_loop(laps, **limits):
    flow = line(
        lambda state: Wait("item"),
        lambda state: {"trail": [state.text], "total": 1},
        settings=limits,
    )
    flow.signal("item", into=F.text)
    flow.edge("n2", "n1", when=F.total < laps)
    flow.edge("n2", END, otherwise=True)
    return flow


def test_early_signals_are_kept_in_order_and_each_taken_once(world):
    flow = inbox_loop(3, max_steps=2)
    client = world.open(flow)
    with world.paused():
        run = client.start(flow, State())
        for text in "abcd":
            run.signal("item", text)
    assert result(run).trail == ("a", "b", "c")
    assert run.describe().unread == 1


def test_an_early_signal_beats_a_wait_with_no_time(world):
    flow = approval(timeout=0)
    client = world.open(flow)
    with world.paused():
        run = client.start(flow, State())
        run.signal("go", 1)
    assert result(run).trail == ("approved",)


def test_an_unkept_signal_is_dropped_on_the_record_unless_its_wait_is_open(world):
    flow = approval(keep=False)
    client = world.open(flow)
    with world.paused():
        run = client.start(flow, State())
        run.signal("go", 1)
    assert parked(run).status == "waiting"
    assert len(events(run, Dropped)) == 1
    run.signal("go", 2)
    assert result(run).n == 2


def test_signal_ids_deduplicate_also_after_the_end(world):
    flow = inbox_loop(2)
    run = world.open(flow).start(flow, State())
    assert run.signal("item", "a", id="1") is True
    assert run.signal("item", "a", id="1") is False
    with pytest.raises(errors.SignalConflict):
        run.signal("item", "b", id="1")
    run.signal("item", "b", id="2")
    assert result(run).trail == ("a", "b")
    assert run.signal("item", "b", id="2") is False
    with pytest.raises(errors.AlreadyTerminal):
        run.signal("item", "c", id="3")


def test_a_wrong_signal_is_refused_to_its_sender_with_or_without_the_code(world):
    flow = approval()
    flow.signal("bare")
    client = world.open(flow)
    run = client.start(flow, State())
    revision = parked(run).revision
    for handle in (run, client.run("flow", run.id)):
        with pytest.raises(errors.UnknownSignal, match=r"no signal 'og'; it has \['bare', 'go'\]"):
            handle.signal("og", 1)
        with pytest.raises(errors.UnknownSignal, match="belongs to flow 'other'"):
            handle.signal(Flow("other", State).signal("go", into=F.n), 1)
        with pytest.raises(errors.InvalidValue, match="signal 'go': expected int, got str"):
            handle.signal("go", "1")
        with pytest.raises(errors.InvalidValue, match="takes no value"):
            handle.signal("bare", 1)
    assert parked(run).revision == revision


def test_unread_signals_have_a_limit(world):
    flow = inbox_loop(1, max_unread=3)
    flow.signal("noise")
    run = world.open(flow).start(flow, State())
    run.signal("noise")
    parked(run)
    with world.paused():
        run.signal("noise", id="n")
        run.signal("noise")
        with pytest.raises(errors.TooLarge, match="3 unread signals"):
            run.signal("noise")
        assert run.signal("noise", id="n") is False


def test_edges_on_a_signal_are_taken_if_there_are_any(world):
    flow = Flow("flow", State)
    yes, no = flow.signal("yes"), flow.signal("no")
    flow.edge(START, flow.node(lambda state: Wait(yes, no), name="wait"))
    marks(flow, "ok", "refused")
    flow.edge("wait", "ok")
    flow.edge("wait", "refused", on=no)
    client = world.open(flow)
    for signal, trail in [(yes, ("ok",)), (no, ("refused",))]:
        run = client.start(flow, State())
        run.signal(signal)
        assert result(run).trail == trail


@pytest.mark.parametrize("has_edge", [True, False])
def test_unless_ends_a_wait_and_never_as_ok(world, has_edge):
    flow = line(lambda state: Sleep(DAY, unless=["stop"]), lambda state: {"flag": True})
    stop = flow.signal("stop", into=F.text)
    if has_edge:
        flow.edge("n1", END, on=stop)
    run = world.open(flow).start(flow, State())
    run.signal(stop, "why")
    if has_edge:
        assert result(run) == State(text="why")
    else:
        assert failure(run).code == "unhandled_outcome"


def test_a_parked_node_holds_up_no_branch_and_joins_when_its_wait_ends(world):
    flow = line(lambda state: Wait("go"))
    flow.signal("go")
    marks(flow, "a", "b", "joined")
    flow.chain(START, "a", "b")
    flow.edge(["n1", "b"], "joined")
    run = world.open(flow).start(flow, State())
    assert parked(run).state.trail == ("a", "b")
    run.signal("go")
    assert result(run).trail == ("a", "b", "joined")


def test_a_late_worker_shows_each_waits_value_to_its_successor(world):
    flow = Flow("flow", State)
    flow.signal("item", into=F.text)
    flow.node(lambda state: Wait("item"), name="wait")
    flow.node(lambda state: {"trail": [state.text]}, name="handle")
    flow.node(lambda state: None, name="later")
    flow.chain(START, "wait", "handle")
    flow.chain(START, "later", "wait")
    run = world.open(flow).start(flow, State())
    assert [wait.node for wait in parked(run).waits] == ["wait", "wait"]
    with world.paused():
        run.signal("item", "a")
        run.signal("item", "b")
    assert result(run).trail == ("a", "b")


def test_the_oldest_wait_takes_a_signal(world):
    flow = Flow("flow", State)
    flow.signal("go")
    for name in ("old", "young"):
        flow.node(lambda state: Wait("go"), name=name)
    marks(flow, "before")
    flow.edge(START, "old")
    flow.chain(START, "before", "young")
    run = world.open(flow).start(flow, State())
    parked(run)
    run.signal("go")
    assert [wait.node for wait in parked(run).waits] == ["young"]


def test_a_wait_does_not_end_under_a_retrying_node(world):
    def flaky(state, ctx):
        return {"trail": [f"saw {state.n}"]} if ctx.attempt == 2 else boom(state)

    flow = approval()
    marks(flow, "first")
    flow.chain(START, "first", flow.node(flaky, retry=Retry(2, delay=1.5, jitter=0)))
    run = world.open(flow).start(flow, State())
    parked(run)
    run.signal("go", 9)
    assert parked(run).state.n == 0
    assert result(run).trail == ("first", "saw 0", "approved")


def test_500_runs_each_wake_once_with_their_own_value(world):
    flow = approval()
    client = world.open(flow)
    with world.paused():
        before = client.start_many(flow, [State()] * 150)
        for n, run in enumerate(before):
            run.signal("go", n)
    during = []
    for n in range(150, 350):
        during.append(client.start(flow, State()))
        during[-1].signal("go", n)
    after = client.start_many(flow, [State()] * 150)
    for n, run in enumerate(after, start=350):
        parked(run)
        run.signal("go", n)
    finals = [result(run) for run in before + during + after]
    assert finals == [State(n=n, total=1, trail=("approved",)) for n in range(500)]
