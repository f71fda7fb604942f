"""Activities, sub-flows, `Call`, `All` and `Map`."""

import uuid
from datetime import timedelta
from decimal import Decimal
from typing import Annotated

import attrs
import pytest

from stepwell import (
    END,
    START,
    All,
    Ask,
    Call,
    ChildFailure,
    Counts,
    Flow,
    Map,
    Retry,
    Sleep,
    Wait,
    activity,
    errors,
    reducers,
    refs,
)
from tests.support.flows import F, State, failure, line, result
from tests.support.waiting import parked, reaching, until


@attrs.frozen
class Job:
    size: int = 0
    one: int | None = None
    squares: tuple[int, ...] = ()
    in_place: list[int | None] = attrs.Factory(list)
    failures: Annotated[tuple[ChildFailure, ...], reducers.append()] = ()
    note: str = ""


J = refs(Job)


@activity
def square(n: int) -> int:
    if n < 0:
        raise ValueError(f"negative {n}")
    return n * n


@activity(retry=Retry(2, delay=0.01))
async def shout(text: str, ctx) -> str:
    assert ctx.attempt == 2
    return text.upper()


def gated(output=F.n):
    """A sub-flow that waits for a number."""
    flow = line(lambda state: Wait("go"), name="gated", settings={"output": output})
    flow.signal("go", into=F.n)
    return flow


def children(run, count, flow=None):
    return until(lambda: len(found := run.children(flow)) == count and found, f"{count} children")


def test_a_call_starts_one_child_and_its_result_goes_to_the_field(world):
    flow = line(lambda state: Call(square, 7, into=J.one, writes={"size": 1}), state=Job)
    client = world.open(flow, square)
    run = client.start(flow, Job())
    assert result(run) == Job(size=1, one=49)
    [child] = run.children()
    description = child.describe()
    assert (description.flow, description.parent, description.state) == ("square", run.id, 7)
    assert result(client.run(square, child.id)) == 49
    assert run.children(shout) == []
    with pytest.raises(errors.InvalidArgument, match="marks children"):
        client.start(square, 1, id=child.id)


def test_an_activity_is_a_plain_function_and_a_flow_of_its_own(world):
    client = world.open(square)
    assert square(3) == result(client.start(square, 3)) == result(client.start("square", 3)) == 9
    with pytest.raises(errors.InvalidValue, match="input: expected int, got str"):
        client.start(square, "3")


def test_a_failed_child_is_the_outcome_error(world):
    flow = line(lambda state: Call(square, -1, into=J.one), state=Job)
    handled = line(lambda state: Call(square, -1), state=Job, name="handled")
    handled.edge(
        "n1", handled.node(lambda s, ctx: {"note": ctx.error.message}, name="h"), on="error"
    )
    client = world.open(flow, handled, square)
    run = client.start(flow, Job())
    failed = failure(run)
    assert (failed.type, failed.run_id) == ("ValueError", run.children()[0].id)
    assert "in square" in failed.traceback
    assert result(client.start(handled, Job())).note == "negative -1"


def test_all_runs_different_callees_each_into_its_own_field(world):
    calls = [Call(shout, "hi", into=J.note), Call(square, 2, into=J.one), Call(square, 3)]
    flow = line(lambda state: All(calls), state=Job)
    assert result(world.open(flow, square, shout).start(flow, Job())) == Job(one=4, note="HI")


@pytest.mark.parametrize("size", [0, 1, 1500])
def test_a_map_gives_its_results_in_order(world, size):
    flow = line(lambda state: Map(square, range(state.size), into=J.squares), state=Job)
    run = world.open(flow, square).start(flow, Job(size, squares=(1,)))
    assert result(run).squares == tuple(n * n for n in range(size))
    assert len(run.children()) == size


def test_a_limit_holds_across_a_restart_and_progress_is_counted(world):
    child = gated()
    flow = line(lambda state: Map(child, [State()] * 4, into=J.squares, limit=2), state=Job)
    run = world.open(flow, child).start(flow, Job())
    children(run, 2)[1].signal("go", 20)
    children(run, 3)
    world.restart()
    assert parked(run).waits[0].children == Counts(total=4, running=2, completed=1, failed=0)
    children(run, 3)[2].signal("go", 30)
    first, _, _, last = children(run, 4, child)
    last.signal("go", 40), first.signal("go", 10)
    assert result(run).squares == (10, 20, 30, 40)


@pytest.mark.parametrize(("into", "expected"), [("squares", (1, 9)), ("in_place", [1, None, 9])])
def test_with_errors_a_failed_child_is_recorded_and_the_rest_go_on(world, into, expected):
    mapping = Map(square, [1, -2, 3], into=into, errors=J.failures, limit=1)
    flow = line(lambda state: mapping, state=Job)
    final = result(world.open(flow, square).start(flow, Job()))
    assert getattr(final, into) == expected
    assert [(f.index, f.failure.message) for f in final.failures] == [(1, "negative -2")]


def test_without_errors_no_more_start_and_those_running_finish(world):
    child = gated()
    calls = [Call(child, State()), Call(square, -1), Call(square, 2)]
    flow = line(lambda state: All(calls, limit=2, into=J.squares), state=Job)
    run = world.open(flow, child, square).start(flow, Job())
    until(lambda: (waits := run.describe().waits) and waits[0].children.failed)
    assert parked(run).status == "waiting"
    run.children()[0].signal("go", 1)
    assert failure(run).message == "negative -1"
    assert [c.describe().status for c in run.children()] == ["completed", "failed"]
    assert run.describe().state == Job()


@pytest.mark.parametrize("how", ["timeout", "unless"])
def test_a_wait_that_ends_early_cancels_its_children(world, how):
    child = gated()
    timeout = 0.2 if how == "timeout" else None
    flow = line(lambda state: Map(child, [State()] * 3, limit=2, timeout=timeout, unless="stop"))
    flow.edge("n1", END, on="timeout"), flow.edge("n1", END, on=flow.signal("stop"))
    run = world.open(flow, child).start(flow, State())
    if how == "unless":
        children(run, 2)
        run.signal("stop")
    assert result(run) == State()
    for found in children(run, 2):
        assert "the wait of its parent ended" in reaching(found, "cancelled").failure.message


def test_a_result_that_came_in_time_beats_the_timeout_however_late_the_parents_worker(world):
    child = gated()
    flow = line(lambda state: Call(child, State(), timeout=2))
    flow.edge("n1", END, on="timeout")
    run = world.open(flow, child).start(flow, State())
    [found] = children(run, 1)
    deadline = parked(run).waits[0].until
    run.suspend("a late worker")
    found.terminate()
    world.reach(deadline)
    run.release()
    assert failure(run).code == "terminated"


def test_a_call_that_cannot_work_fails_its_node_before_any_child_starts(world):
    @activity
    def make_id(_: None) -> uuid.UUID: ...

    cases = {
        "input: expected int, got str": Call(square, "1"),
        "inputs[1]: expected int, got None": Map(square, [1, None]),
        "field 'note' takes str, so not the result of 'make_id', UUID": Call(make_id, into=J.note),
        "field 'squares' takes list[int], so not the result of 'shout'": Map(
            shout, ["a"], into=J.squares
        ),
        "field 'one' cannot take a list": Map(square, [], into=J.one),
        "so not the children's failures": Map(square, [1], errors=J.squares),
        "only a flow or an @activity": Call(print),
        "takes a list, not a str": Map(shout, "abc"),
        "limit must be": Map(square, [1], limit=0),
        "timeout= or unless= of their own": All([Call(square, 1, timeout=1)]),
        "two results would go to 'one'": All([Call(square, n, into=J.one) for n in (1, 2)]),
        "the limit is 1,000": Map(square, range(10**9)),
    }
    asked = list(cases.values())
    flow = line(lambda state: asked[state.size], state=Job, settings={"max_bytes": 1000})
    client = world.open(flow, square, shout, make_id)
    for size, text in enumerate(cases):
        run = client.start(flow, Job(size))
        assert text in failure(run).message
        assert run.children() == []


def test_an_untyped_result_is_checked_when_it_arrives(world):
    untyped = activity(name="untyped")(lambda value: value)
    flow = line(lambda state: Call(untyped, state.anything, into=F.n))
    client = world.open(flow, untyped)
    assert result(client.start(flow, State(anything=3))).n == 3
    assert "expected int, got str" in failure(client.start(flow, State(anything="3"))).message


def test_children_nest_to_a_limit(world):
    flow = line(lambda state: Call(flow, State()))
    assert "nested at most 100 deep" in failure(world.open(flow).start(flow, State())).message


def test_questions_and_answers_reach_descendants(world):
    @attrs.frozen
    class Quote:
        price: Decimal = Decimal(0)

    leaf = line(lambda state: Ask("Price?", into="price", id="price"), state=Quote, name="leaf")
    middle = line(lambda state: Map(leaf, [Quote()] * 3), name="middle")
    top = line(lambda state: Call(middle, State()))
    top.edge(START, top.node(lambda state: Ask("Own?", into=F.n), name="own"))
    client = world.open(top, middle, leaf)
    run, stranger = client.start_many(top, [State(), State()])
    own, first, second, third = until(lambda: len(found := run.questions()) == 4 and found)
    leaves = run.children()[0].children(leaf)
    assert [q.run_id for q in (own, first, second, third)] == [run.id, *(c.id for c in leaves)]

    with pytest.raises(errors.UnknownQuestion, match="3 descendants ask 'price'"):
        run.answer("price", Decimal(1))
    with pytest.raises(errors.UnknownQuestion, match="not of run"):
        stranger.answer(first, Decimal(1))
    assert run.answer(first, Decimal("1.10"))
    assert client.run("flow", run.id).answer(second.id, "2.20")
    assert run.answer("price", Decimal("3.30"))
    assert run.answer(first.id, Decimal("1.10")) is False
    assert [str(result(child).price) for child in leaves] == ["1.10", "2.20", "3.30"]
    run.answer(own, 1)
    assert result(run).n == 1


def test_a_failing_run_cancels_its_children(world):
    child = line(lambda state: Sleep(timedelta(days=1)), name="child")
    flow = Flow("flow", State)
    flow.edge(START, flow.node(lambda state: Call(child, State()), name="call"))
    flow.edge(START, flow.node(lambda state: Sleep(1, timeout=0.05), name="doomed"))
    run = world.open(flow, child).start(flow, State())
    assert failure(run).code == "unhandled_outcome"
    assert [found.describe().status for found in run.children()] == ["cancelled"]
