"""Cancelling, terminating, and undoing what a run has done."""

import asyncio
from datetime import timedelta

import pytest

from stepwell import (
    END,
    START,
    Call,
    Map,
    Retry,
    Sleep,
    activity,
    errors,
)
from stepwell.events import Cancelled
from tests.support.flows import F, State, boom, events, failure, line, result
from tests.support.sagas import Saga, cancelled
from tests.support.waiting import DEADLINE, parked, reaching, until

DAY = timedelta(days=1)


def test_a_failure_undoes_finished_visits_newest_first_each_on_the_state_it_left(world):
    saga = Saga()
    lap = saga.step("lap", lambda state: {"total": 1, "trail": ["lap"]})
    saga.flow.chain(START, saga.step("a"), saga.step("plain", undo=None), lap)
    saga.flow.edge(lap, lap, when=F.total < 2)
    saga.flow.edge(lap, saga.step("broken", boom), otherwise=True)
    run = world.open(saga.flow).start(saga.flow, State())
    assert failure(run).message == "boom"
    assert saga.undone == [
        ("lap", State(text="plain", total=2, trail=("a", "plain", "lap", "lap"))),
        ("lap", State(text="plain", total=1, trail=("a", "plain", "lap"))),
        ("a", State(text="a", trail=("a",))),
    ]


def test_nothing_is_undone_after_success_or_a_handled_error(world):
    saga = Saga()
    saga.flow.chain(START, saga.step("a"), saga.step("broken", boom))
    saga.flow.edge("broken", END, on="error")
    result(world.open(saga.flow).start(saga.flow, State()))
    assert saga.undone == []


def test_a_node_that_succeeded_in_a_failed_superstep_is_undone_with_its_own_writes(world):
    saga = Saga()
    saga.flow.chain(START, saga.step("a"), [saga.step("b"), saga.step("c"), saga.step("x", boom)])
    run = world.open(saga.flow).start(saga.flow, State())
    failure(run)
    assert [state.trail for _, state in saga.undone] == [("a", "c"), ("a", "b"), ("a",)]
    assert run.describe().state.trail == ("a",)


def test_an_undo_has_its_own_key_and_durable_retries(world):
    seen = []

    def do(state, ctx):
        seen.append(ctx.key)

    async def undo(state, ctx):
        seen.append((ctx.attempt, ctx.key, ctx.undone_key, ctx.error.message))
        assert ctx.attempt == 2

    flow = line(do, undo=undo, undo_retry=Retry(2, delay=1.5, jitter=0))
    flow.edge("n1", flow.node(boom))
    run = world.open(flow).start(flow, State())
    until(lambda: run.describe().waits)
    assert (parked(run).status, parked(run).closing) == ("waiting", "failed")
    world.restart()
    failure(run)
    key, first, second = seen
    assert (first, second) == ((1, first[1], key, "boom"), (2, first[1], key, "boom"))
    assert first[1] != key


@pytest.mark.parametrize("mend", ["release", "resolve"])
def test_an_undo_that_fails_for_good_suspends_the_run(world, mend):
    saga, broken = Saga(), [True]

    def undo(state, ctx):
        assert not broken
        saga.undo(state, ctx)

    b = saga.step("b", undo=undo, undo_retry=Retry(1))
    saga.flow.chain(START, saga.step("a"), b, saga.step("x", boom))
    run = world.open(saga.flow).start(saga.flow, State())
    suspension = reaching(run, "suspended").suspension
    assert (suspension.code, suspension.node, saga.undone) == ("undo_failed", "b", [])
    broken.clear()
    run.release() if mend == "release" else run.resolve(result=None)
    assert failure(run).message == "boom"
    assert saga.order() == (["b", "a"] if mend == "release" else ["a"])


def test_cancel_undoes_children_before_their_parent(world):
    inner = Saga("inner")
    outer = Saga("outer", inner.undone)
    inner.flow.chain(START, inner.step("i1"), inner.step("nap", lambda s: Sleep(DAY), undo=None))
    call = outer.step("call", lambda state: Call(inner.flow, State()), undo=None)
    outer.flow.chain(START, outer.step("o1"), call, outer.step("never"))
    run = world.open(outer.flow, inner.flow).start(outer.flow, State())
    parked(until(run.children)[0])

    assert run.cancel("changed my mind", actor="ann") is True
    assert cancelled(run).message == "it was cancelled: changed my mind"
    assert outer.order() == ["i1", "o1"]
    assert [event.actor for event in events(run, Cancelled)] == ["ann"]
    assert run.cancel() is False
    for command in (run.terminate, run.release, lambda: run.suspend("x")):
        with pytest.raises(errors.AlreadyTerminal):
            command()


def test_a_run_that_is_cancelled_before_it_is_served_runs_nothing(world):
    saga = Saga()
    saga.flow.edge(START, saga.step("a", lambda state: saga.undone.append("ran")))
    client = world.open(saga.flow)
    with world.paused():
        run = client.start(saga.flow, State())
        run.cancel()
    cancelled(run)
    assert saga.undone == []


def test_a_finished_run_cannot_be_cancelled(world):
    flow = line(lambda state: None)
    run = world.open(flow).start(flow, State())
    result(run)
    with pytest.raises(errors.AlreadyTerminal):
        run.cancel()


def test_a_running_def_node_sees_the_cancel_and_what_it_did_is_undone(world):
    saga = Saga()

    def slow(state, ctx):
        client.run("flow", ctx.run_id).cancel()
        until(lambda: ctx.cancelled)
        return {"n": 1}

    saga.flow.chain(START, saga.step("slow", slow), saga.step("never"))
    client = world.open(saga.flow)
    run = client.start(saga.flow, State())
    cancelled(run)
    assert saga.undone == [("slow", State(n=1))]
    assert run.describe().state == State()


def test_a_running_async_node_is_cancelled(world):
    saga, seen = Saga(), []

    async def slow(state, ctx):
        try:
            await asyncio.to_thread(client.run("flow", ctx.run_id).cancel)
            await asyncio.sleep(DEADLINE)
        finally:
            seen.append(ctx.cancelled)

    saga.flow.chain(START, saga.step("a"), saga.step("slow", slow, retry=Retry(9)))
    client = world.open(saga.flow)
    cancelled(client.start(saga.flow, State()))
    assert (seen, saga.order()) == ([True], ["a"])


def test_cancel_waits_for_a_permitted_effect_and_the_parents_undo_sees_its_result(world):
    saga = Saga()

    @activity(effect="once")
    def charge(cents: int, ctx) -> str:
        client.run("flow", "parent").cancel()
        client.run("charge", ctx.run_id).cancel()
        assert not ctx.cancelled
        return "r-1"

    saga.flow.chain(START, saga.step("pay", lambda s: Call(charge, 5, into=F.text)), saga.step("x"))
    client = world.open(saga.flow, charge)
    run = client.start(saga.flow, State(), id="parent")
    cancelled(run)
    assert saga.undone == [("pay", State(text="r-1"))]
    assert result(run.children()[0]) == "r-1"


def test_cancel_waits_until_an_unknown_effect_is_resolved(world):
    saga = Saga()
    saga.flow.chain(START, saga.step("a"), saga.step("pay", boom, effect="once"))
    run = world.open(saga.flow).start(saga.flow, State())
    reaching(run, "suspended")
    run.cancel()
    until(lambda: run.describe().closing == "cancelled")
    assert (run.describe().status, saga.undone) == ("suspended", [])
    run.resolve(result={"n": 1})
    cancelled(run)
    assert [(node, state.n) for node, state in saga.undone] == [("pay", 1), ("a", 0)]


@pytest.mark.parametrize(
    ("inputs", "seen"), [([1, 2], ["1", "2"]), ([1, 0, 2], ["1"]), ([0], None)]
)
def test_the_undo_of_a_call_sees_the_children_that_completed_and_needs_one(world, inputs, seen):
    @activity
    def book(n: int) -> str:
        return str(n * n // n)

    saga = Saga()
    booking = saga.step("book", lambda state: Map(book, inputs, into=F.trail, limit=1))
    saga.flow.chain(START, booking, saga.step("x", boom))
    failure(world.open(saga.flow, book).start(saga.flow, State()))
    assert [list(state.trail) for _, state in saga.undone] == ([seen] if seen else [])


def test_terminate_ends_a_family_at_once_with_no_undo(world):
    inner = Saga("inner")
    outer = Saga("outer", inner.undone)
    inner.flow.edge(START, inner.step("nap", lambda state: Sleep(DAY)))
    outer.flow.edge(START, outer.step("call", lambda state: Call(inner.flow, State())))
    run = world.open(outer.flow, inner.flow).start(outer.flow, State())
    child = until(run.children)[0]
    parked(child)
    with world.paused():
        assert run.terminate("enough") is True
        assert run.describe().status == "cancelled"
    assert cancelled(run).code == cancelled(child).code == "terminated"
    assert run.terminate() is False
    assert outer.undone == []


def test_a_cancelled_child_is_an_error_to_its_parent(world):
    child = line(lambda state: Sleep(DAY), name="child")
    flow = line(lambda state: Call(child, State()))
    run = world.open(flow, child).start(flow, State())
    until(run.children)[0].cancel()
    with pytest.raises(errors.RunFailed) as caught:
        result(run)
    assert (type(caught.value), caught.value.failure.code) == (errors.RunFailed, "cancelled")


def test_a_child_whose_result_is_refused_is_still_undone(world):
    saga, charge = Saga(), activity(name="charge")(lambda cents: "not a number")
    saga.flow.edge(START, saga.step("pay", lambda state: Call(charge, 5, into=F.n)))
    assert failure(world.open(saga.flow, charge).start(saga.flow, State())).code == "invalid_value"
    assert saga.order() == ["pay"]


def test_a_cancel_changes_nothing_for_a_run_that_is_failing_already(world):
    saga = Saga()
    saga.flow.chain(START, saga.step("a", undo=boom, undo_retry=Retry(1)), saga.step("x", boom))
    run = world.open(saga.flow).start(saga.flow, State())
    reaching(run, "suspended")
    assert run.cancel()
    run.resolve(result=None)
    assert failure(run).node == "x"


def test_a_cancelled_run_does_not_wait_for_a_retry_that_it_will_never_make(world):
    saga = Saga()
    later = saga.step("later", boom, retry=Retry(delay=DAY))
    saga.flow.edge(START, [saga.step("pay", boom, effect="once"), later])
    run = world.open(saga.flow).start(saga.flow, State())
    until(lambda: run.describe().waits and run.describe().suspension)
    run.cancel()
    until(lambda: run.describe().closing)
    run.resolve(result=None)
    assert reaching(run, "cancelled")
    assert saga.order() == ["pay"]
