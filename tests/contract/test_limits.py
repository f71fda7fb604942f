"""Limits on concurrency and rate."""

import collections
import threading
from datetime import timedelta

import attrs
import pytest

from stepwell import START, Flow, Limit, Map, Retry, Wait, activity, errors, refs
from stepwell.testing import Runner
from tests.support.flows import F, State, boom, failure, line, result
from tests.support.waiting import parked, reaching, until

DAILY = Limit(rate=1, per=timedelta(days=1))


def limited(*functions, limits, **options):
    return line(*functions, settings={"limits": limits}, **options)


class Gauge:
    """The most runs that were between `enter` and `leave` at once, in all and for each text."""

    def __init__(self):
        self.now, self.most, self.order = collections.Counter(), collections.Counter(), []

    async def enter(self, state):
        self.order.append(state.n)
        self.now.update([state.text, "all"])
        self.most |= self.now

    async def leave(self, state):
        self.now.subtract([state.text, "all"])


def test_concurrency_holds_in_all_and_for_each_key(world):
    gauge = Gauge()
    limits = [Limit(concurrency=3), Limit(concurrency=2, key=F.text)]
    flow = limited(gauge.enter, lambda state: None, gauge.leave, limits=limits)
    client = world.open(flow)
    with world.paused():
        runs = client.start_many(flow, [State(text=text) for text in "a" * 12 + "bc" * 6])
    for run in runs:
        result(run)
    assert gauge.most.pop("all") <= 3
    assert max(gauge.most.values()) <= 2


def test_those_that_wait_go_by_priority_and_then_by_age(world):
    gauge = Gauge()
    flow = limited(gauge.enter, limits=DAILY)
    client = world.open(flow)
    result(client.start(flow, State(9)))
    runs = [client.start(flow, State(n), priority=p) for n, p in enumerate([0, 0, 1, 0])]
    assert {reaching(run, "waiting").waits[0].kind for run in runs} == {"limit"}
    assert len(client.runs(status="waiting")) == 4
    world.deploy(limited(gauge.enter, limits=attrs.evolve(DAILY, rate=3)))
    for run in (runs[2], runs[0]):
        result(run)
    assert sorted(gauge.order) == [0, 2, 9]
    world.deploy(limited(gauge.enter, limits=()))
    for run in runs:
        result(run)


def test_a_parked_run_holds_no_slot(world):
    flow = limited(lambda state: Wait("go"), lambda state: None, limits=Limit(concurrency=1))
    flow.signal("go")
    runs = world.open(flow).start_many(flow, [State()] * 3)
    for run in runs:
        until(lambda run=run: [wait.kind for wait in run.describe().waits] == ["signal"])
    for run in runs:
        run.signal("go")
        result(run)


def test_a_rate_counts_every_attempt_of_an_activity(world):
    times = []

    @activity(limits=Limit(rate=3, per=0.3), retry=Retry(2, delay=0))
    def call(n: int, ctx) -> None:
        times.append(ctx.now)
        if ctx.attempt == 1:
            raise ValueError

    flow = line(lambda state: Map(call, range(5)))
    run = world.open(flow, call).start(flow, State())
    result(run)
    assert len(times) == 10
    # Admissions are counted, and a node begins a little after its own.
    assert max(times) - run.describe().started_at >= timedelta(seconds=0.9)


def test_a_rate_is_a_sliding_window_and_spares_runs_that_have_begun():
    times = []
    steps = [lambda s, ctx: times.append(ctx.now) or Wait("go", timeout=1), lambda state: None]
    flow = limited(*steps, limits=Limit(rate=2, per=60))
    flow.signal("go")
    runner = Runner([flow])
    began = runner.now
    first = runner.start(flow, State())
    first.signal("go")
    assert first.describe().status == "completed"
    runner.advance(50)
    runner.start_many(flow, [State()] * 4)
    runner.advance(1000)
    assert [(time - began).seconds for time in times] == [0, 50, 60, 110, 120]


def test_a_run_that_waits_at_a_limit_takes_signals_cancels_and_its_deadline(world):
    flow = limited(lambda state: None, limits=DAILY)
    flow.signal("note")
    client = world.open(flow)
    result(client.start(flow, State()))
    held, ended = client.start_many(flow, [State()] * 2)
    reaching(held, "waiting")
    held.signal("note")
    until(lambda: held.describe().revision == 2)
    assert (reaching(held, "waiting").unread, held.describe().waits[0].kind) == (1, "limit")
    held.cancel()
    ended.terminate()
    assert failure(held).code == "cancelled"
    assert failure(client.start(flow, State(), deadline=0.2)).code == "deadline_passed"


def test_a_once_effect_gets_its_permit_only_after_its_slot(world):
    flow = limited(lambda state: {"n": 1}, limits=DAILY, effect="once")
    client = world.open(flow)
    result(client.start(flow, State()))
    run = client.start(flow, State())
    assert parked(run).status == "waiting"
    world.deploy(limited(lambda state: {"n": 1}, limits=(), effect="once"))
    assert result(run).n == 1


@pytest.mark.parametrize(("per_scope", "status"), [(False, "waiting"), (True, "completed")])
def test_scopes_share_a_limit_unless_it_says_otherwise(world, per_scope, status):
    flow = limited(lambda state: None, limits=attrs.evolve(DAILY, per_scope=per_scope))
    client = world.open(flow)
    result(client.start(flow, State()))
    assert parked(client.scoped("other").start(flow, State())).status == status


@pytest.mark.parametrize("key", ["text", refs(State).text, "input"])
def test_an_activitys_key_is_in_its_input(key):
    @activity(limits=attrs.evolve(DAILY, key=key))
    def call(state: State) -> None: ...

    runs = Runner([call]).start_many(call, [State(text=text) for text in "aba"])
    assert [run.describe().status for run in runs] == ["completed", "completed", "waiting"]


def test_bad_limits_are_refused_and_good_ones_are_no_part_of_the_version():
    for options in [{}, {"concurrency": 0}, {"rate": 1.5}, {"rate": 1, "per": 0}]:
        with pytest.raises(errors.InvalidArgument):
            Limit(**options)
    with pytest.raises(errors.InvalidArgument):
        limited(print, limits=5)
    for key in ["nothing", lambda state: state.n]:
        with pytest.raises(errors.InvalidFlow, match="the key of a limit"):
            limited(repr, limits=Limit(rate=1, key=key)).compile()
    assert limited(repr, limits=DAILY).fingerprint == line(repr).fingerprint


def test_runs_that_wait_for_a_rate_keep_no_slot_from_one_under_way(world):
    steps = lambda state: Wait("go"), lambda state: None
    flow = limited(*steps, limits=attrs.evolve(DAILY, concurrency=1))
    flow.signal("go")
    client = world.open(flow)
    reaching(first := client.start(flow, State()), "waiting")
    reaching(client.start(flow, State()), "waiting")
    first.signal("go")
    result(first)


def test_a_key_that_a_node_writes_counts_from_then_on(world):
    gauge = Gauge()
    steps = lambda state: {"text": "ann"}, gauge.enter, lambda state: None, gauge.leave
    flow = limited(*steps, limits=Limit(concurrency=1, key=F.text), effect="once")
    for run in world.open(flow).start_many(flow, [State(text=str(n)) for n in range(8)]):
        result(run)
    assert gauge.most["ann"] == 1


def test_a_retry_beside_a_running_sibling_still_needs_the_rate(db):
    attempts, finish = [], threading.Event()
    flow = Flow("flow", State, limits=DAILY)
    flow.node(lambda state: attempts.append(1) or boom(state), name="a", retry=Retry(5, delay=0))
    flow.node(lambda state: finish.wait(30) and None, name="b")
    flow.edge(START, ["a", "b"])
    db.serve([flow])
    run = db.client().start(flow, State())
    until(lambda: run.describe().revision > 1)
    finish.set()
    assert (reaching(run, "waiting").waits[0].kind, attempts) == ("limit", [1])


def test_scopes_take_turns_at_a_shared_rate():
    order = []
    runner = Runner([flow := limited(lambda s, ctx: order.append(ctx.scope), limits=DAILY)])
    for scope, count in [("a", 5), ("b", 2)]:
        runner.scoped(scope).start_many(flow, [State()] * count)
    runner.advance(timedelta(days=9))
    assert "".join(order) == "aababaa"


def test_a_new_key_waits_for_its_own_slot():
    def hold(state):
        if state.n:  # Within the node, the run has its slot.
            other = runner.start(flow, State(text="bob"))
            runner.advance()
            seen.append(other.describe().status)

    limit, seen = Limit(concurrency=1, key=F.text), []
    runner = Runner([flow := limited(lambda state: {"text": "ann"}, hold, limits=limit)])
    runner.start(flow, State(1, "ann"))
    assert seen == ["waiting"]
