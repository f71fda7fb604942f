"""Workflows as functions, on every driver."""

import asyncio
import dataclasses
import threading
from datetime import timedelta

import pytest

from stepwell import (
    All,
    Ask,
    Call,
    Fail,
    Limit,
    Map,
    Retry,
    RunCancelled,
    Signal,
    Sleep,
    Wait,
    activity,
    context,
    errors,
    step,
    workflow,
)
from tests.support.flows import State, failure, line, result
from tests.support.waiting import DEADLINE, parked, reaching, until

payment, note = Signal("payment", bool), Signal("note")


@dataclasses.dataclass
class Item:
    name: str
    parcel: str | None = None


class Declined(Exception):
    def __init__(self, code, connection=None):
        super().__init__(f"declined: {code}")
        self.code, self.connection = code, connection


def did(*what):
    context().resources.append(what)


def refund(receipt: str | None, cents: int) -> None:
    did("refund", receipt, cents, context().key)


@step(retry=Retry(attempts=2, delay=0), undo=refund, safe_errors=Declined)
def charge(cents: int) -> str:
    did("charge", cents, context().key)
    if cents < 0:
        raise Declined(51, threading.Lock())
    return f"receipt {cents}"


@step
async def ship(item: Item, *, express: bool = False) -> str:
    did("ship", item.name)
    item.name = "changed in a copy"
    return "fast" if express else "slow"


@step
def double(n: int) -> int:
    return 2 * n


@workflow
async def checkout(items: list[Item], cents: int) -> list[Item]:
    await charge(cents)
    if not await Wait(payment, timeout=timedelta(days=3)):
        raise Fail("not paid")
    for item in items:
        item.parcel = await ship(item, express=item is items[0])
    return items


def open_with(world, *flows):
    log = []
    return world.open(*flows, resources=log, poll=0.2), log


def names(log):
    return [entry[0] for entry in log]


def test_a_shop_from_start_to_result(world):
    client, log = open_with(world, checkout)
    run = client.start(checkout([Item("pen"), Item("ink")], 49), id="order")
    found = parked(run)
    assert found.state == {"items": [Item("pen"), Item("ink")]}
    assert (found.waits[0].signals, found.source.text[:26]) == (
        ("payment",),
        "if not await Wait(payment,",
    )
    assert client.lookup("order").describe().state["items"][0] == {"name": "pen", "parcel": None}
    assert client.start(checkout([Item("pen"), Item("ink")], 49), id="order").created is False
    world.restart()
    client.run(checkout, "order").signal(payment, True)
    assert result(run) == [Item("pen", "fast"), Item("ink", "slow")]
    assert names(log) == ["charge", "ship", "ship"]
    results = [entry.results for entry in run.history() if entry.results]
    assert results == [{"charge": "receipt 49"}, {"ship": "fast"}, {"ship": "slow"}]
    assert run.state_at(1) == {"items": [Item("pen"), Item("ink")], "cents": 49}


def test_a_start_by_name_gives_the_arguments_as_an_object(world):
    client, log = open_with(world, checkout)
    run = client.start("checkout", {"items": [{"name": "pen"}], "cents": 5})
    run.signal("payment", False)
    assert (failure(run).message, failure(run).code) == ("not paid", "fail")
    assert [entry[:3] for entry in log[1:]] == [("refund", "receipt 5", 5)]
    with pytest.raises(errors.InvalidValue, match=r"input\.cents: a value is required"):
        client.start("checkout", {"items": []})


def test_a_step_is_a_background_job_and_a_graph_calls_both(world):
    @workflow
    async def twice(n: int) -> int:
        return await double(await double(n))

    graph = line(
        lambda state: Call(twice(1), into="n"), lambda s: Map(double, [s.n], into="anything")
    )
    client, _ = open_with(world, twice, graph)
    assert [result(run) for run in client.start_many([double(1), twice(2), double(3)])] == [2, 8, 6]
    assert result(client.start(graph, State())) == State(n=4, anything=[8])


def test_a_failed_step_raises_at_its_await_alike_after_a_restart(world):
    @workflow
    async def flow() -> str:
        try:
            await charge(-1)
        except Declined as error:
            before = f"{error} {error.code} {hasattr(error, 'connection')}"
            await Wait(note)
            return f"{before}, {error} {error.code}"
        return "paid"

    client, log = open_with(world, flow)
    run = client.start(flow())
    parked(run), world.restart(), run.signal(note)
    assert (result(run), names(log)) == ("declined: 51 51 False, declined: 51 51", ["charge"] * 2)


def test_an_uncaught_failure_is_the_steps_and_retry_keeps_its_key(world):
    keys, broken = [], [True]

    @step
    def risky() -> int:
        keys.append(context().key)
        return 1 // (not broken)

    @workflow
    async def flow() -> int:
        return await double(await risky())

    run = open_with(world, flow)[0].start(flow())
    failed = failure(run)
    assert (failed.node, failed.type, "in risky" in failed.traceback) == (
        "risky",
        "ZeroDivisionError",
        True,
    )
    broken.clear(), run.retry()
    assert (result(run), len(keys), len(set(keys))) == (2, 2, 1)


def test_a_step_counts_though_the_code_after_it_raises(world):
    broken = [True]

    @workflow
    async def flow() -> str:
        receipt = await charge(5)
        if broken:
            raise ValueError("a bug")
        return receipt

    @workflow
    async def inline() -> str:
        parcel = await ship(Item("pen"))
        if broken:
            raise ValueError("a bug")
        return parcel

    client, log = open_with(world, flow, inline)
    assert failure(client.start(flow())).message == "a bug"
    assert names(log) == ["charge", "refund"]
    log.clear()
    failed = failure(run := client.start(inline()))
    assert failed.traceback.split("\n")[1].endswith("in inline")
    broken.clear(), run.retry()
    assert (result(run), names(log)) == ("slow", ["ship"])


def test_waits_give_their_values_and_time_out(world):
    @workflow
    async def flow() -> list[object]:
        item = await Ask("Which?", Item, id="which")
        try:
            await Wait(note, timeout=0.05)
        except TimeoutError as error:
            return [item.name, type(error).__name__, await Sleep(0.01), await Ask("Why?")]
        return []

    run = open_with(world, flow)[0].start(flow())
    [question] = until(run.questions)
    assert question.schema["required"] == ["name"]
    run.answer("which", Item("pen"))
    world.reach(run.describe().started_at + timedelta(seconds=0.1))
    run.answer(until(run.questions)[0], "so")
    assert result(run) == ["pen", "WaitTimeout", None, "so"]


@activity
def old_style(n: int) -> int:
    raise KeyError(n)


@step(limits=Limit(concurrency=1, key="n"))
def limited(n: int = 3) -> Item:
    return Item(str(n))


TOOLS = {"double": double, "limited": limited}


def test_children_give_typed_results_and_exceptions(world):
    @workflow
    async def inner(cents: int) -> str:
        return await charge(cents)

    @workflow
    async def flow() -> list[object]:
        found = [
            (await limited()).name,
            await TOOLS["double"](4),
            await Map(double, [1, 2], limit=1),
        ]
        found.append(await All([]))
        for outcome in await All([charge(1), charge(-1), inner(-1)], return_exceptions=True):
            found.append(outcome.code if isinstance(outcome, Declined) else outcome)
        try:
            await Call(old_style, 7)
        except LookupError as error:
            found.append(str(error))
        return found

    run = open_with(world, flow)[0].start(flow())
    assert result(run) == ["3", 8, [2, 4], [], "receipt 1", 51, 51, "7"]


def test_steps_that_ran_as_children_are_undone_each_with_its_own_key(world):
    @workflow
    async def flow() -> None:
        await charge(1)
        await All([charge(2), double(0), charge(3), charge(-1)], limit=1)

    client, log = open_with(world, flow)
    failed = failure(client.start(flow()))
    assert (failed.type, failed.message, failed.node) == ("Declined", "declined: 51", "charge")
    refunds = [entry for entry in log if entry[0] == "refund"]
    assert [entry[1:3] for entry in refunds] == [(f"receipt {n}", n) for n in (3, 2, 1)]
    assert len({entry[3] for entry in refunds}) == 3


def test_retry_goes_on_with_the_children_that_failed(world):
    calls, broken = [], [True]

    @step
    def part(n: int) -> int:
        calls.append(n)
        return n // (n == 1 or not broken)

    @workflow
    async def flow() -> list[int]:
        return await Map(part, [1, 2])

    run = open_with(world, flow)[0].start(flow())
    failure(run), broken.clear(), run.retry()
    assert (result(run), sorted(calls)) == ([1, 2], [1, 2, 2])


@workflow
async def careful(swallows: bool = False) -> str:
    try:
        await charge(5)
        await Wait(note)
    except asyncio.CancelledError:
        await ship(Item("apology"))
        if not swallows:
            raise
    finally:
        await Wait(payment)
    return "went on"


@pytest.mark.parametrize("swallows", [False, True])
def test_a_cancel_runs_handlers_and_then_undos(world, swallows):
    client, log = open_with(world, careful)
    run = client.start(careful(swallows))
    parked(run), run.cancel("changed my mind")
    until(lambda: [wait.signals for wait in run.describe().waits] == [("payment",)])
    assert (run.describe().closing, names(log)) == ("cancelled", ["charge", "ship"])
    world.restart(), run.signal(payment, True)
    if swallows:
        assert (result(run), names(log)) == ("went on", ["charge", "ship"])
    else:
        with pytest.raises(RunCancelled, match="changed my mind"):
            result(run)
        assert names(log) == ["charge", "ship", "refund"]


def test_a_deadline_is_a_cancel_and_terminate_runs_nothing(world):
    client, log = open_with(world, careful)
    ended = client.start(careful())
    parked(ended), ended.terminate()
    assert (failure(ended).code, names(log)) == ("terminated", ["charge"])
    late = client.start(careful(), deadline=1)
    late.signal(payment, True)
    assert (failure(late).code, names(log)[1:]) == ("deadline_passed", ["charge", "ship", "refund"])


@pytest.mark.parametrize("finishes", [False, True])
def test_a_cancel_during_a_step_raises_at_its_await(world, finishes):
    @step(undo=lambda result: did("undo", result))
    async def slow() -> int:
        try:
            await asyncio.to_thread(client.run(flow, context().run_id).cancel)
            await asyncio.sleep(DEADLINE)
        except asyncio.CancelledError:
            if not finishes:
                raise
        return 1

    @workflow
    async def flow() -> None:
        try:
            await slow()
            await ship(Item("never"))
        finally:
            await ship(Item("always"))

    client, log = open_with(world, flow)
    failed = failure(client.start(flow()))
    assert (failed.code, log) == ("cancelled", [("ship", "always"), *[("undo", 1)] * finishes])
    assert failed.standing == (() if finishes else ("slow",))


def test_a_once_effect_is_resolved_with_its_typed_result_or_a_failure(world):
    @step(effect="once")
    def wire(n: int) -> Item:
        raise ConnectionError

    @workflow
    async def flow() -> str:
        first = await wire(1)
        try:
            await wire(2)
        except Fail as error:
            return f"{first.name}, {error}"
        return "both"

    run = open_with(world, flow)[0].start(flow())
    reaching(run, "suspended")
    with pytest.raises(errors.InvalidValue):
        run.resolve(result=5)
    run.resolve(result=Item("sent"))
    until(lambda: (held := run.describe().suspension) and held.node == "wire#2")
    run.resolve(fail="bounced")
    assert result(run) == "sent, bounced"


@pytest.mark.parametrize("is_child", [False, True])
def test_a_step_that_fails_in_doubt_can_be_undone_with_no_result(world, is_child):
    @step(undo=lambda result, n: did("undo", result, n), undo_on_failure=True, timeout=DEADLINE)
    def book(n: int) -> int:
        return 10 // n

    @workflow
    async def flow() -> None:
        for n in (5, 0):
            await All([book(n)]) if is_child else await book(n)

    client, log = open_with(world, flow)
    assert failure(client.start(flow())).standing == ()
    assert log == [("undo", None, 0), ("undo", 2, 5)]


def test_a_fork_takes_other_locals(world):
    @workflow
    async def flow(names: list[str]) -> list[str]:
        await Wait(note)
        return names

    run = open_with(world, flow)[0].start(flow(["a"]))
    fork = run.fork(parked(run).revision, writes={"names": ["b"]})
    runs = [run, fork, run.fork(1, writes={"names": ["c"]})]
    assert [one.signal(note) and result(one) for one in runs] == [["a"], ["b"], ["c"]]
    with pytest.raises(errors.InvalidArgument, match="no local 'typo'"):
        run.fork(2, writes={"typo": 1})


def test_a_schedule_takes_a_call_and_the_body_has_a_context(world):
    @workflow(limits=Limit(concurrency=1, key="name"))
    async def flow(name: str) -> str:
        context().publish("news", name)
        await double(1)
        context().publish("news", "done")
        return context().run_id

    client, _ = open_with(world, flow)
    client.schedule("s").set(flow("ann"), every=3600)
    run = client.schedule("s").trigger()
    assert result(run) == run.id
    assert [item.value for item in client.stream("news").read()] == ["ann", "done"]
