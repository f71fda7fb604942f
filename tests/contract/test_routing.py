"""Supersteps, edges, joins, and the ways in which a run refuses to succeed in silence."""

import asyncio

import pytest

from stepwell import END, START, Flow, Route, Sleep, changed, events, exists
from tests.support.flows import F, State, boom, failure, line, marks, result


def test_a_chain_commits_one_moment_for_each_step(world):
    async def second(state):
        return {"n": state.n * 10}

    flow = line(lambda state: {"n": state.n + 1}, second, lambda state: None)
    run = world.open(flow).start(flow, State(n=1))

    assert result(run) == State(n=20)
    history = run.history()
    assert [entry.revision for entry in history] == [1, 2, 3, 4]
    assert history[-1].events == (events.Finished("n3"), events.Completed())
    assert run.history(after=1, limit=2) == history[1:3]
    description = run.describe()
    assert (description.status, description.revision) == ("completed", 4)
    assert description.state == State(n=20)


def test_output_picks_one_field(world):
    flow = line(lambda state: {F.text: "done"}, settings={"output": F.text})
    assert result(world.open(flow).start(flow, State())) == "done"


def test_siblings_see_one_state_and_fold_in_name_order(world):
    flow = Flow("flow", State)
    b_is_done = asyncio.Event()

    @flow.node
    async def a(state):
        await b_is_done.wait()
        return {"trail": [f"a saw {state.total}"], "total": 1}

    @flow.node
    async def b(state):
        b_is_done.set()
        return {"trail": [f"b saw {state.total}"], "total": 2}

    flow.edge(START, [b, a])
    final = result(world.open(flow).start(flow, State()))
    assert (final.trail, final.total) == (("a saw 0", "b saw 0"), 3)


@pytest.mark.parametrize(
    ("n", "trail"), [(0, ("other",)), (5, ("positive",)), (50, ("big", "positive"))]
)
def test_every_true_edge_fires_and_otherwise_only_if_none_did(world, n, trail):
    flow = line(lambda state: {"n": n})
    marks(flow, "positive", "big", "other")
    flow.edge("n1", "positive", when=F.n > 0)
    flow.edge("n1", "big", when=(F.n > 10) & ~exists(F.text))
    flow.edge("n1", "other", otherwise=True)
    assert result(world.open(flow).start(flow, State())).trail == trail


def test_a_cycle_runs_until_nothing_changes(world):
    flow = line(lambda state: {"n": min(state.n + 1, 3), "total": 1})
    flow.edge("n1", "n1", when=changed(F.n))
    flow.edge("n1", END, otherwise=True)
    assert result(world.open(flow).start(flow, State())) == State(n=3, total=4)


def test_a_route_picks_its_edges_and_carries_writes(world):
    flow = line(lambda state: Route("left", {"n": 7}))
    marks(flow, "l", "ok")
    flow.edge("n1", "l", on="left")
    flow.edge("n1", "ok")
    assert result(world.open(flow).start(flow, State())) == State(n=7, trail=("l",))


def test_branches_of_unequal_length_run_their_join_once(world):
    flow = Flow("flow", State)
    marks(flow, "short", "long1", "long2", "long3", "joined")
    flow.edge(START, "short")
    flow.chain(START, "long1", "long2", "long3")
    flow.edge(["short", "long3"], "joined")
    trail = result(world.open(flow).start(flow, State())).trail
    assert trail == ("long1", "short", "long2", "long3", "joined")


def test_a_join_fills_again_on_each_lap_and_may_have_guards(world):
    flow = line(lambda state: {"total": 1})
    marks(flow, "a", "b")
    flow.edge("n1", ["a", "b"])
    flow.edge(["a", "b"], "n1", when=F.total < 3)
    flow.edge(["a", "b"], END, otherwise=True)
    assert result(world.open(flow).start(flow, State())).trail == ("a", "b") * 3


def test_a_node_that_two_edges_reach_at_once_runs_once(world):
    flow = Flow("flow", State)
    marks(flow, "a", "b", "c")
    flow.edge(START, ["a", "b"])
    flow.edge("a", "c")
    flow.edge("b", "c")
    assert result(world.open(flow).start(flow, State())).trail == ("a", "b", "c")


def test_end_stops_no_other_branch(world):
    flow = Flow("flow", State)
    marks(flow, "a", "b", "c")
    flow.chain(START, "a", END)
    flow.chain(START, "b", "c")
    assert result(world.open(flow).start(flow, State())).trail == ("a", "b", "c")


def test_a_run_may_end_in_its_first_moment(world):
    flow = Flow("flow", State)
    flow.edge(START, END, when=F.flag)
    client = world.open(flow)
    assert result(client.start(flow, State(flag=True))) == State(flag=True)
    assert "START" in failure(client.start(flow, State())).message


def router_that_skips_a_source():
    flow = Flow("flow", State)
    marks(flow, "router", "a", "b", "joined")
    flow.chain(START, "router", "a")
    flow.edge("router", "b", when=F.flag)
    flow.edge(["a", "b"], "joined")
    return flow


def test_a_half_filled_join_fails_the_run_by_name(world):
    flow = router_that_skips_a_source()
    failed = failure(world.open(flow).start(flow, State()))
    assert failed.code == "incomplete_join"
    assert "the join of ['a', 'b'] still lacks ['b']" in failed.message


def test_an_edge_to_end_excuses_a_half_filled_join(world):
    flow = router_that_skips_a_source()
    flow.edge("a", END, when=~F.flag)
    assert result(world.open(flow).start(flow, State())).trail == ("router", "a")


def test_a_dead_end_fails_the_run_even_if_another_branch_outlasts_it(world):
    flow = Flow("flow", State)
    marks(flow, "stuck", "never", "a", "b")
    flow.edge(START, "stuck")
    flow.edge("stuck", "never", when=F.flag)
    flow.chain(START, "a", "b")
    failed = failure(world.open(flow).start(flow, State()))
    assert (failed.code, failed.node) == ("dead_end", "stuck")


def test_an_outcome_that_no_edge_takes_fails_the_run(world):
    flow = line(lambda state: Route("typo", {"n": 1}), lambda state: None)
    run = world.open(flow).start(flow, State())
    failed = failure(run)
    assert (failed.code, failed.node) == ("unhandled_outcome", "n1")
    assert "'typo'" in failed.message
    assert run.describe().state.n == 0


@pytest.mark.parametrize(("other", "conflict"), [(1, False), (2, True), (True, True)])
def test_different_writes_to_a_plain_field_fail_the_run(world, other, conflict):
    flow = Flow("flow", State)
    flow.edge(START, flow.node(lambda state: {"anything": 1}, name="a"))
    flow.edge(START, flow.node(lambda state: {"anything": other}, name="b"))
    run = world.open(flow).start(flow, State())
    if conflict:
        assert "'a' and 'b' wrote different values to 'anything'" in failure(run).message
        assert run.describe().state == State()
    else:
        assert result(run).anything == 1


@pytest.mark.parametrize("returned", [{"total": 1}, Sleep(0, writes={"total": 1})])
def test_a_loop_without_a_real_wait_stops_at_max_steps(world, returned):
    flow = line(lambda state: returned, settings={"max_steps": 5})
    flow.edge("n1", "n1")
    run = world.open(flow).start(flow, State())
    assert failure(run).code == "max_steps"
    assert run.describe().state.total == 5


def test_a_real_wait_resets_the_count_of_steps(world):
    flow = line(lambda state: Sleep(0.001, writes={"total": 1}), settings={"max_steps": 2})
    flow.edge("n1", "n1", when=F.total < 6)
    flow.edge("n1", END, otherwise=True)
    assert result(world.open(flow).start(flow, State())).total == 6


def siblings_of_a_failure():
    flow = Flow("flow", State)
    flow.node(boom)
    flow.node(lambda state: {"n": 1}, name="writer")
    flow.node(lambda state: Sleep(0), name="sleeper")
    flow.edge(START, [boom, "writer", "sleeper"])
    return flow


def test_a_failed_superstep_applies_no_write_and_opens_no_wait(world):
    flow = siblings_of_a_failure()
    run = world.open(flow).start(flow, State())
    failed = failure(run)
    assert (failed.code, failed.node, failed.type) == ("node_failed", "boom", "ValueError")
    assert 'raise ValueError("boom")' in failed.traceback
    description = run.describe()
    assert (description.status, description.failure) == ("failed", failed)
    assert (description.state, description.waits) == (State(), ())


def test_an_error_edge_lets_the_siblings_commit_and_hands_over_the_failure(world):
    flow = siblings_of_a_failure()
    flow.node(lambda state, ctx: {"text": f"{ctx.error.message} at {state.n}"}, name="handler")
    flow.edge(boom, "handler", on="error", when=F.n == 1)
    assert result(world.open(flow).start(flow, State())).text == "boom at 1"


def test_an_error_edge_whose_guard_is_false_takes_nothing(world):
    flow = siblings_of_a_failure()
    flow.edge(boom, END, on="error", when=F.flag)
    run = world.open(flow).start(flow, State())
    assert failure(run).message == "boom"
    assert run.describe().state == State()
