"""Attempts, retries, timeouts and the context."""

import asyncio
import sys
from datetime import timedelta

import pytest

from stepwell import END, START, Ask, Fail, Flow, Retry, Route, Sleep, Wait
from stepwell.events import Retrying
from tests.support.flows import F, State, boom, events, failure, line, result
from tests.support.waiting import parked, until

QUICK = Retry(attempts=3, delay=0.01)


async def cancelled(state):
    raise asyncio.CancelledError


async def exits(state):
    sys.exit(3)


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def unprintable(state):
    raise Unprintable


def test_every_kind_of_bad_attempt_fails_its_node_with_the_cause(world):
    cases = {
        "SystemExit: 3": lambda state: sys.exit(3),
        "raised SystemExit": exits,
        "CancelledError": cancelled,
        "Unprintable": unprintable,
        "has no field 'nn'": lambda state: {"nn": 1},
        "n: expected int, got str": lambda state: {"n": "1"},
        "trail: expected a list of str to add, got str": lambda state: {"trail": "abc"},
        "not a State": lambda state: state,
        "not a bool": lambda state: False,
        "not a list": lambda state: Route("ok", []),
        "no signal 'typo'": lambda state: Wait("typo"),
        "no field 'typo'": lambda state: Ask("?", into="typo"),
        "must be a timedelta or seconds": lambda state: Sleep("1h"),
        "1,000 years": lambda state: Sleep(timedelta.max),
    }
    flows = {text: line(node, name=f"flow {n}") for n, (text, node) in enumerate(cases.items())}
    client = world.open(*flows.values())
    for text, flow in flows.items():
        assert text in str(failure(client.start(flow, State())))


def test_the_default_is_one_attempt(world):
    calls = []
    flow = line(lambda state: calls.append(1) or boom(state))
    assert failure(world.open(flow).start(flow, State())).message == "boom"
    assert calls == [1]


def test_attempts_share_a_key_and_back_off(world):
    seen = []

    def flaky(state, ctx):
        seen.append((ctx.attempt, ctx.key, ctx.now))
        return {"n": ctx.attempt} if ctx.attempt == 3 else boom(state)

    flow = line(flaky, retry=Retry(attempts=3, delay=0.05, jitter=0))
    run = world.open(flow).start(flow, State())
    assert result(run).n == 3
    attempts, keys, times = zip(*seen, strict=True)
    assert (attempts, len(set(keys))) == ((1, 2, 3), 1)
    assert times[1] - times[0] >= timedelta(seconds=0.045)
    assert times[2] - times[1] >= timedelta(seconds=0.095)
    assert [event.failure.message for event in events(run, Retrying)] == ["boom", "boom"]


def test_attempts_run_out_and_fail_ends_them_early(world):
    calls = []

    def node(state, ctx):
        calls.append(ctx.run_id)
        raise Fail("no use") if state.flag else ValueError("again")

    flow = line(node, retry=QUICK)
    client = world.open(flow)
    assert failure(client.start(flow, State(), id="retried")).message == "again"
    assert failure(client.start(flow, State(flag=True), id="final")).message == "no use"
    assert calls == ["retried"] * 3 + ["final"]


def test_a_retry_is_a_durable_park_and_finished_siblings_are_not_run_again(world):
    calls = []
    flow = Flow("flow", State)

    @flow.node(retry=Retry(attempts=2, delay=1.5, jitter=0))
    def flaky(state, ctx):
        return {"trail": [f"flaky saw {state.n}"]} if ctx.attempt == 2 else boom(state)

    @flow.node
    def steady(state):
        calls.append(1)
        return {"n": 1}

    flow.edge(START, [flaky, steady])
    run = world.open(flow).start(flow, State())
    until(lambda: run.describe().waits)
    world.restart()
    description = parked(run)
    assert (description.status, description.state) == ("waiting", State())
    assert [(wait.node, wait.kind) for wait in description.waits] == [("flaky", "retry")]
    assert result(run) == State(n=1, trail=("flaky saw 0",))
    assert calls == [1]


def test_keys_differ_between_visits_runs_and_scopes(world):
    flow = line(lambda state, ctx: {"trail": [ctx.key], "total": 1})
    flow.edge("n1", "n1", when=F.total < 2)
    flow.edge("n1", END, otherwise=True)
    client = world.open(flow)
    runs = [c.start(flow, State(), id=id) for c in (client, client.scoped("b")) for id in "xy"]
    assert len({key for run in runs for key in result(run).trail}) == 8


def test_one_function_is_several_nodes_each_with_its_config(world):
    def greet(state, ctx):
        return {"trail": [f"{ctx.scope} {ctx.run_id} {ctx.node} {ctx.config} {ctx.resources}"]}

    flow = Flow("flow", State)
    flow.chain(START, flow.node(greet, name="a", config=1), flow.node(greet, name="b", config=2))
    run = world.open(flow, resources="app").scoped("acme").start(flow, State(), id="r")
    assert result(run).trail == ("acme r a 1 app", "acme r b 2 app")


@pytest.mark.parametrize("kind", ["def", "async", "stubborn"])
def test_an_attempt_times_out_and_its_late_result_is_ignored(world, kind):
    def blocking(state, ctx):
        if ctx.attempt == 1:
            until(lambda: ctx.cancelled)
        return {"total": ctx.attempt}

    async def awaiting(state, ctx):
        try:
            await asyncio.sleep(30 * (ctx.attempt == 1))
        except asyncio.CancelledError:
            if kind != "stubborn":
                raise
        return {"total": ctx.attempt}

    node = blocking if kind == "def" else awaiting
    flow = line(node, lambda state: None, timeout=0.5, retry=QUICK)
    run = world.open(flow).start(flow, State())
    assert result(run).total == 2
    assert [event.failure.code for event in events(run, Retrying)] == ["node_timeout"]


def test_a_plain_function_may_return_an_awaitable(world):
    async def inner(state):
        return {"n": 1}

    flow = line(lambda state: inner(state))
    assert result(world.open(flow).start(flow, State())).n == 1
