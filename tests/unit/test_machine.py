"""Rules that show only in what a driver tells the machine, or in rare shapes of a graph."""

from datetime import timedelta

import pytest

from stepwell import START, Call, Flow, Route, Sleep, Wait, activity, changed, events
from stepwell.execution.results import result_of
from stepwell.machine import Run, decide, plan
from stepwell.machine.model.commands import Advance, AttemptReport, Release, Start
from stepwell.testing import Runner
from stepwell.times import SECOND
from stepwell.values import to_stored
from tests.support.flows import F, State, boom, failure, line, marks, result
from tests.support.flows import events as events_of


class Machine:
    def __init__(self, flow):
        self.program = flow.compile()
        self.graph, self.run = self.program.graph, Run("scope", "id")
        self.do(Start(to_stored(self.program.state, State(), "input")))

    def do(self, command, now=0):
        self.moment = decide(self.graph, self.run, command, now)
        self.run = self.moment.run
        return [type(event) for event in self.moment.events]

    def report(self, returned):
        [visit] = self.run.visits.values()
        return self.do(
            Advance([AttemptReport(visit, result_of(self.graph, self.program, "", returned))])
        )


@pytest.mark.parametrize(
    ("returned", "horizon"),
    [(Wait("go", timeout=1), SECOND), (Sleep(1, unless="go"), SECOND), (Sleep(1), None)],
)
def test_a_deadline_yields_to_messages_that_the_driver_has_not_read(returned, horizon):
    flow = line(repr)
    flow.signal("go")
    machine = Machine(flow)
    machine.report(returned)
    assert machine.do(Advance(left_behind=SECOND), 2 * SECOND) == []
    assert events.Resumed in machine.do(Advance(left_behind=SECOND + 1), 2 * SECOND)
    assert machine.moment.horizon == horizon


def test_crashes_lead_to_trials_alone_then_to_a_suspension_and_after_release_to_trials():
    machine = Machine(line(repr, repr))

    def crash(holder):
        return machine.do(Advance(holder=holder, inherited=True))

    assert [crash(1), crash(1), crash(2)] == [[events.Crashed], [], [events.Crashed]]
    for holder in (3, 4):
        assert (crash(99), plan(machine.graph, machine.run, 0)) == ([], [])
        assert machine.do(Advance(alone=True)) == [events.Isolated]
        crash(holder)
    assert [(h.code, h.node) for h in machine.run.suspensions] == [("worker_crashes", "n1")]
    machine.do(Release())
    assert (machine.run.crashes, machine.do(Advance(alone=True))) == (2, [events.Isolated])
    assert machine.do(Advance(abandoned={"n1"})) == [events.Abandoned]
    assert (machine.run.crashes, machine.run.isolated) == (2, False)
    machine.report(None)
    assert (machine.run.crashes, machine.run.isolated) == (0, False)


def test_a_holder_that_is_leaving_gets_no_permit_and_an_abandoned_one_is_unknown():
    machine = Machine(line(repr, effect="once"))
    assert machine.do(Advance(holder=1, staying=False)) == []
    assert machine.do(Advance(holder=1)) == [events.Permitted]
    assert machine.do(Advance(holder=1, abandoned={"n1"})) == [events.Stuck, events.Suspended]


@pytest.mark.parametrize(("undo", "cut"), [(repr, [events.Abandoned]), (None, [])])
def test_an_abandoned_node_is_noted_only_if_an_undo_needs_it(undo, cut):
    machine = Machine(line(repr, undo=undo))
    assert machine.do(Advance(abandoned={"n1"})) == cut
    assert machine.run.visits["n1"].interrupted == bool(cut)


@pytest.mark.parametrize(("undo", "calls"), [(repr, 2), (None, 1)])
def test_an_activity_that_a_crash_cut_short_finishes_only_for_its_parents_undo(undo, calls):
    made = []

    @activity
    def work(n: int) -> None:
        made.append(n)
        run.cancel()

    runner = Runner([flow := line(lambda state: Call(work, 1), undo=undo), work], auto=False)
    run = runner.start(flow, State())
    runner.crash(before=work)
    assert (failure(run).code, len(made)) == ("cancelled", calls)


def test_the_writes_of_a_superstep_share_one_limit():
    flow = Flow("flow", State, max_bytes=1000)
    flow.edge(START, [flow.node(lambda state: {"trail": ["x" * 400]}, name=n) for n in "cab"])
    found = failure(Runner([flow]).start(flow, State()))
    assert (found.code, found.node, found.type) == ("too_large", "c", "TooLarge")
    assert "1,000 bytes" in found.message


def test_a_node_counts_towards_each_of_its_joins():
    flow = Flow("flow", State)
    marks(flow, *"abcxy")
    flow.chain(START, "a", "b", "c")
    flow.edge(["a", "b"], "x", when=changed(F.trail))
    flow.edge(["a", "c"], "y")
    assert result(Runner([flow]).start(flow, State())).trail == tuple("abcxy")


def test_an_error_edge_sees_what_siblings_changed_and_the_failure_is_recorded():
    flow = Flow("flow", State)
    marks(flow, "sibling", "handler")
    flow.edge(START, [flow.node(boom), "sibling"])
    flow.edge(boom, "handler", on="error", when=changed(F.trail))
    run = Runner([flow]).start(flow, State())
    assert result(run).trail == ("sibling", "handler")
    assert events_of(run, events.Finished)[0].failure.message == "boom"


def test_a_late_worker_lets_no_third_wait_overwrite_or_merge_with_the_first():
    seen, flow = [], Flow("flow", State)
    for name, field, successor in [
        ("a", F.n, "x"),
        ("b", F.total, "y"),
        ("c", F.n, "z"),
        ("d", None, "x"),
    ]:
        flow.signal(name, into=field)
        flow.chain(START, flow.node(lambda s, ctx: Wait(ctx.node), name=name), successor)
    for name in "xyz":
        flow.node(lambda state, ctx: seen.append((ctx.node, state.n)), name=name)
    for last, expected in [(("c", 3), ("z", 3)), (("d",), ("x", 1))]:
        runner = Runner([flow], auto=False)
        run = runner.start(flow, State())
        runner.advance()
        for signal in [("a", 1), ("b", 2), last]:
            run.signal(*signal)
        seen.clear()
        runner.advance()
        assert seen == [("x", 1), ("y", 1), expected]


def test_a_fork_does_not_move_a_deadline_that_was_given_as_a_time():
    runner = Runner([flow := line(lambda state, ctx: Sleep(ctx.now + timedelta(days=2)))])
    run = runner.start(flow, State())
    runner.advance(timedelta(days=1))
    assert run.fork(2).describe().waits == run.describe().waits


def test_a_write_that_only_reorders_a_dict_counts_and_one_that_changes_nothing_is_not_stored():
    flow = line(lambda state: Route("ok", {"anything": {"b": 2, "a": 1}, "n": 0}))
    run = Runner([flow]).start(flow, State(anything={"a": 1, "b": 2}))
    assert list(result(run).anything) == ["b", "a"]
    assert [c.field for c in events_of(run, events.Patched)[0].changes] == ["anything"]
