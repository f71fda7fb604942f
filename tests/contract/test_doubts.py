"""Nodes that fail after they may have had their effect."""

import asyncio
from datetime import timedelta

import pytest

from stepwell import (
    START,
    Call,
    Fail,
    Retry,
    Sleep,
    Wait,
    activity,
    errors,
)
from stepwell.events import LeftStanding
from stepwell.testing import Runner
from tests.support.flows import F, State, boom, events, failure, line, result
from tests.support.sagas import Saga, cancelled
from tests.support.waiting import parked, reaching, until

DAY = timedelta(days=1)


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
