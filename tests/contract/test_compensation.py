"""Cancelling, terminating, and undoing what a run has done."""

import asyncio
from datetime import timedelta

import pytest

from stepwell import (
    END,
    START,
    Call,
    Fail,
    Flow,
    Map,
    Retry,
    RunCancelled,
    Sleep,
    Wait,
    activity,
    errors,
)
from stepwell.events import Cancelled, LeftStanding
from stepwell.testing import Runner
from tests.support.flows import F, State, boom, events, failure, line, result
from tests.support.waiting import DEADLINE, parked, reaching, until

DAY = timedelta(days=1)


class Saga:
    """Builds a flow whose nodes have undo functions, and records what those see."""

    def __init__(self, name="flow", undone=None):
        self.flow, self.undone = Flow(name, State), [] if undone is None else undone

    def step(self, name, function=None, **options):
        mark = function or (lambda state: {"trail": [name], "text": name})
        return self.flow.node(mark, name=name, **{"undo": self.undo} | options)

    def undo(self, state, ctx):
        self.undone.append((ctx.node, state))

    def order(self):
        return [node for node, _ in self.undone]


def cancelled(run):
    with pytest.raises(RunCancelled) as caught:
        result(run)
    assert run.describe().status == "cancelled"
    return caught.value.failure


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


def raising(*errors):
    """A node that raises these in turn, and then succeeds."""
    left = list(errors)

    def node(state):
        if left:
            raise left.pop(0)

    return node


def refuse(state):
    raise Fail("no")


@pytest.fixture(params=[True, False], ids=["undone", "standing"])
def option(request):
    return request.param


def check_doubt(saga, found, option, node="pay"):
    """The node in doubt was either undone or named, and the node `a` before it was undone."""
    expected = ([node, "a"], ()) if option else (["a"], (node,))
    assert (saga.order(), found.standing) == expected
    assert ("undo_on_failure" in str(found)) is not option


async def hang(state):
    await asyncio.Event().wait()


@pytest.mark.parametrize("how", ["raises", "raised earlier", "times out", "returns nonsense"])
def test_a_failure_in_doubt_is_undone_or_named(world, option, how):
    function, options = {
        "raises": (boom, {}),
        "raised earlier": (raising(OSError(), Fail("no")), {"retry": Retry(delay=0)}),
        "times out": (hang, {"timeout": 0.05}),
        "returns nonsense": (lambda state: {"text": "paid", "n": "one"}, {}),
    }[how]
    saga = Saga()
    pay = saga.step("pay", function, undo_on_failure=option, **options)
    saga.flow.chain(START, saga.step("a"), pay)
    run = world.open(saga.flow).start(saga.flow, State())
    check_doubt(saga, failure(run), option)
    assert saga.undone[0][1] == State(text="a", trail=("a",))
    assert run.describe().failure.standing == failure(run).standing


def test_a_visit_whose_every_attempt_vouched_is_neither_undone_nor_named(world, option):
    saga, pay = Saga(), raising(KeyError(), Fail("no"))
    options = {"retry": Retry(delay=0), "safe_errors": KeyError, "undo_on_failure": option}
    saga.flow.edge(START, saga.step("pay", pay, **options))
    found = failure(world.open(saga.flow).start(saga.flow, State()))
    assert (saga.undone, found.standing, str(found)) == ([], (), "node 'pay' raised Fail: no")


def test_a_visit_that_succeeds_after_a_doubt_is_undone_once(world, option):
    saga = Saga()
    pay = saga.step("pay", raising(OSError()), retry=Retry(delay=0), undo_on_failure=option)
    saga.flow.chain(START, pay, saga.step("x", boom, undo=None))
    found = failure(world.open(saga.flow).start(saga.flow, State()))
    assert (saga.order(), found.standing) == (["pay"], ())


def test_a_handled_doubt_counts_when_the_run_is_cancelled_later(world, option):
    saga = Saga()
    saga.flow.chain(START, saga.step("a"), saga.step("pay", boom, undo_on_failure=option))
    nap = saga.step("nap", lambda state: Sleep(DAY, writes={"n": 1}), undo=None)
    saga.flow.edge("pay", nap, on="error")
    run = world.open(saga.flow).start(saga.flow, State())
    parked(run)
    world.restart()
    assert saga.undone == []
    run.cancel()
    check_doubt(saga, cancelled(run), option)
    assert saga.undone[0][1].n == 0


def test_a_doubt_counts_when_the_run_is_cancelled_before_the_retry(world, option):
    saga = Saga()
    pay = saga.step("pay", boom, retry=Retry(delay=DAY), undo_on_failure=option)
    saga.flow.chain(START, saga.step("a"), pay)
    run = world.open(saga.flow).start(saga.flow, State())
    until(lambda: run.describe().waits)
    world.restart()
    run.cancel()
    check_doubt(saga, cancelled(run), option)


def test_an_async_node_that_a_cancel_interrupts_is_in_doubt(world, option):
    saga = Saga()

    async def pay(state, ctx):
        await asyncio.to_thread(client.run("flow", ctx.run_id).cancel)
        await hang(state)

    saga.flow.chain(START, saga.step("a"), saga.step("pay", pay, undo_on_failure=option))
    client = world.open(saga.flow)
    check_doubt(saga, cancelled(client.start(saga.flow, State())), option)


def test_an_attempt_that_a_crash_lost_is_in_doubt(option):
    saga = Saga()
    saga.flow.chain(START, saga.step("a"), saga.step("pay", refuse, undo_on_failure=option))
    runner = Runner([saga.flow])
    runner.crash(before="pay")
    check_doubt(saga, failure(runner.start(saga.flow, State())), option)


@pytest.mark.parametrize("answer", [{"fail": "no"}, {"retry": True}])
def test_a_once_effect_that_an_operator_says_did_not_happen_is_not_in_doubt(world, option, answer):
    saga, pay = Saga(), raising(OSError(), Fail("no"))
    saga.flow.edge(START, saga.step("pay", pay, effect="once", undo_on_failure=option))
    run = world.open(saga.flow).start(saga.flow, State())
    reaching(run, "suspended")
    run.resolve(**answer)
    assert (failure(run).standing, saga.undone) == ((), [])


def test_terminate_leaves_an_unknown_effect_standing(world):
    flow = line(boom, effect="once")
    run = world.open(flow).start(flow, State())
    reaching(run, "suspended")
    run.terminate()
    assert cancelled(run).standing == ("n1",)


def test_a_loop_of_doubts_names_its_node_once(world):
    saga = Saga()
    saga.flow.edge(START, saga.step("pay", boom))
    saga.flow.edge("pay", saga.step("count", lambda s: {"total": 1}, undo=None), on="error")
    saga.flow.edge("count", "pay", when=F.total < 5)
    run = world.open(saga.flow).start(saga.flow, State())
    assert (failure(run).code, failure(run).standing) == ("dead_end", ("pay",))
    assert len(events(run, LeftStanding)) == 1


@pytest.mark.parametrize("how", ["fails", "is handled", "is cancelled"])
def test_what_a_child_left_standing_comes_up_to_its_parent(world, how):
    inner, outer = Saga("inner"), Saga("outer")
    retry = Retry(delay=DAY) if how == "is cancelled" else None
    inner.flow.edge(START, inner.step("pay", boom, retry=retry))
    outer.flow.edge(START, outer.step("call", lambda state: Call(inner.flow, State())))
    if how == "is handled":
        outer.flow.edge("call", outer.step("x", refuse), on="error")
    run = world.open(outer.flow, inner.flow).start(outer.flow, State())
    if how == "is cancelled":
        child = until(run.children)[0]
        until(lambda: child.describe().waits)
        run.cancel()
    with pytest.raises(errors.RunFailed, match=r"node 'pay' may have had .* undo_on_failure="):
        result(run)
    assert failure(run).standing == ("pay",)


@pytest.mark.parametrize("error", [OSError, Fail])
def test_the_doubt_of_an_activity_is_its_callers(world, option, error):
    saga, charge = Saga(), activity(name="charge")(raising(error("no")))
    pay = saga.step("pay", lambda state: Call(charge, 5), undo_on_failure=option)
    saga.flow.chain(START, saga.step("a"), pay)
    found = failure(world.open(saga.flow, charge).start(saga.flow, State()))
    if error is Fail:
        assert (saga.order(), found.standing) == (["a"], ())
    else:
        check_doubt(saga, found, option)


@pytest.mark.parametrize("in_child", [False, True])
@pytest.mark.parametrize("later", [[], [Fail("no")]], ids=["succeeds", "refuses"])
def test_a_retried_run_keeps_its_doubt_until_the_node_succeeds(world, in_child, later):
    saga = Saga("inner")
    saga.flow.edge(START, saga.step("pay", raising(OSError(), *later)))
    outer = line(lambda state: Call(saga.flow, State()), refuse)
    if not in_child:
        saga.flow.edge("pay", saga.step("x", refuse))
    run = world.open(saga.flow, outer).start(outer if in_child else saga.flow, State())
    assert failure(run).standing == ("pay",)
    run.retry()
    assert (failure(run).message, failure(run).standing) == ("no", ("pay",) * len(later))


def test_a_run_that_has_undone_a_doubt_cannot_be_retried(world):
    flow = line(boom, undo=repr, undo_on_failure=True)
    run = world.open(flow).start(flow, State())
    failure(run)
    with pytest.raises(errors.CannotRetry, match="has undone its node 'n1'"):
        run.retry()


def doubting(saga, name="pay", **options):
    """A flow that handles a doubtful failure, waits for the signal `go`, and fails."""
    saga.flow.signal("go")
    saga.flow.chain(START, saga.step("a"), saga.step(name, boom, **options))
    saga.flow.edge(name, saga.step("wait", lambda state: Wait("go"), undo=None), on="error")
    saga.flow.edge("wait", saga.step("x", refuse))
    return saga.flow


def test_a_doubt_follows_its_node_to_a_new_name(world, option):
    saga = Saga()
    old = doubting(Saga(), undo_on_failure=option)
    run = world.open(old, poll=0.1).start(old, State())
    parked(run)
    world.deploy(doubting(saga, "charge", was="pay", undo_on_failure=option))
    run.signal("go")
    check_doubt(saga, failure(run), option, "charge")


def test_a_fork_has_none_of_its_sources_doubts(world, option):
    saga = Saga()
    run = world.open(doubting(saga, undo_on_failure=option)).start(saga.flow, State())
    fork = run.fork(parked(run).revision)
    fork.signal("go")
    assert (failure(fork).standing, saga.undone) == ((), [])


def test_undo_on_failure_needs_an_undo_and_is_only_a_setting():
    with pytest.raises(errors.InvalidArgument, match="undo_on_failure= needs undo="):
        line(boom, undo_on_failure=True)
    plain, opted = (line(boom, undo=repr, undo_on_failure=o).compile().graph for o in (False, True))
    assert plain.fingerprint == opted.fingerprint
    assert opted.settings.keys() - plain.settings.keys() == {"undo_on_failure"}


def test_a_fork_within_a_call_answers_for_the_doubt_of_its_own_activity(option):
    saga, charge = Saga(), activity(name="charge", retry=Retry(delay=DAY))(boom)
    saga.flow.edge(START, saga.step("pay", lambda state: Call(charge, 5), undo_on_failure=option))
    run = Runner([saga.flow, charge]).start(saga.flow, State())
    fork = run.fork(run.describe().revision)
    fork.cancel()
    assert (cancelled(fork).standing, saga.order()) == (((), ["pay"]) if option else (("pay",), []))
