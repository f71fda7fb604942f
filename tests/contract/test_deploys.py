"""Changing a flow while its runs wait."""

from datetime import date
from typing import Annotated

import attrs
import pytest

from stepwell import END, START, Ask, Flow, Retry, Wait, errors, reducers
from stepwell.events import Adopted, Undone
from tests.support.flows import F, State, boom, events, failure, result
from tests.support.waiting import parked, reaching, until


@attrs.frozen
class Address:
    city: str


@attrs.frozen
class V1:
    cents: int
    address: Address = Address("Oslo")


@attrs.frozen
class FullAddress:
    city: str
    country: str = "NO"


@attrs.frozen
class Grown:
    cents: int
    address: FullAddress
    tags: list[str] = attrs.Factory(lambda: ["new"])


@attrs.frozen
class Renamed:
    euros: float


def version(state, waiter="wait", *, undo=None, last=None, **options):
    flow = Flow("order", state, **options)
    flow.signal("go")
    flow.node(lambda state: Wait("go"), name=waiter, undo=undo)
    flow.chain(START, waiter, flow.node(last or (lambda state: None), name="last"))
    return flow


def in_euros(old):
    return {"euros": old["cents"] / 100}


def deployed_over_a_waiting_run(world, old, new):
    client = world.client = world.open(old, poll=0.05)
    run = client.start(old, V1(250))
    parked(run)
    world.deploy(new)
    run = client.run(new, run.id)
    run.signal("go")
    return run


def test_a_run_is_adopted_by_a_flow_that_only_adds_fields_with_defaults(world):
    old, new = version(V1), version(Grown)
    run = deployed_over_a_waiting_run(world, old, new)
    by_old_code = world.client.run(old, run.id)
    assert result(by_old_code) == by_old_code.describe().state == V1(250)
    assert result(run) == Grown(250, FullAddress("Oslo", "NO"), ["new"])
    assert [event.fingerprint for event in events(run, Adopted)] == [new.fingerprint]


def test_a_run_is_upgraded_and_so_is_the_state_that_an_undo_sees(world):
    undone = []
    old = version(V1, undo=print)
    old.chain(START, old.node(lambda state: None, name="first", undo=print))
    new = version(Renamed, undo=undone.append, last=boom, upgrade=in_euros)
    new.chain(START, new.node(lambda state: None, name="first", undo=undone.append))
    assert failure(deployed_over_a_waiting_run(world, old, new)).message == "boom"
    assert undone == [Renamed(2.5)] * 2


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        (version(V1, "renamed"), "lacks what the run is using: node 'wait'"),
        (version(Renamed), "field 'cents' is gone; field 'euros' is new and has no default"),
        (version(Renamed, "renamed", upgrade=in_euros), "lacks what the run is using: node 'wait'"),
        (version(Renamed, upgrade=lambda old: old["typo"]), "could not be upgraded: KeyError"),
        (version(Renamed, upgrade=lambda old: old), "there is no field 'cents'"),
    ],
    ids=["node", "field", "pending", "raises", "misfit"],
)
def test_a_run_that_no_code_fits_is_suspended_until_some_returns(world, new, reason):
    old = version(V1)
    run = deployed_over_a_waiting_run(world, old, new)
    held = reaching(run, "suspended")
    assert held.suspension.code == "definition_mismatch"
    assert reason in held.suspension.reason
    if "upgraded" not in held.suspension.reason:
        assert held.unserved
        with pytest.raises(errors.DefinitionMismatch):
            run.release()
    world.deploy(old, new)
    assert reaching(run, "completed").fingerprint == old.fingerprint


def test_a_mismatched_run_goes_on_when_an_upgrade_is_deployed(world):
    run = deployed_over_a_waiting_run(world, version(V1), version(Renamed))
    reaching(run, "suspended")
    world.deploy(version(Renamed, upgrade=in_euros))
    assert result(run) == Renamed(2.5)


def test_a_mismatched_run_can_be_cancelled(world):
    run = deployed_over_a_waiting_run(world, version(V1), version(Renamed))
    reaching(run, "suspended")
    run.cancel()
    assert reaching(run, "cancelled").suspension is None


def test_a_cancel_that_closes_the_wait_that_did_not_fit_lets_the_undo_run(world):
    undone = []
    old, new = version(V1), version(V1, "renamed", upgrade=dict)
    for flow in (old, new):
        flow.edge(START, flow.node(lambda state: None, name="first", undo=undone.append))
    run = deployed_over_a_waiting_run(world, old, new)
    reaching(run, "suspended")
    run.cancel()
    assert reaching(run, "cancelled").fingerprint == new.fingerprint
    assert undone == [V1(250)]


def graph(*stages, was=None, **options):
    """Nodes named wait* wait for a signal of their own name. All add their names to the trail."""
    flow, was = Flow("order", State, **options), was or {}

    def step(state, ctx):
        writes = {"trail": [ctx.node]}
        return Wait(ctx.node, writes=writes) if ctx.node.startswith("wait") else writes

    for name in [name for stage in stages for name in stage.split()]:
        flow.node(step, name=name, was=was.get(name, ()), undo=lambda state: None)
        name.startswith("wait") and flow.signal(name, into=F.n, was=was.get(name, ()))
    flow.chain(START, *[stage.split() for stage in stages])
    return flow


def over(world, old, new, state=None):
    client = world.open(old, poll=0.05)
    run = client.start(old, state or State())
    parked(run)
    world.deploy(new)
    return run, client.run(new, run.id)


def test_changes_elsewhere_need_no_option(world):
    old, new = graph("a", "wait", "b", "c"), graph("x", "a", "wait", "c", "y z", "d", version="2")
    _, run = over(world, old, new)
    run.signal("wait", 1)
    assert result(run).trail == ("a", "wait", "c", "y", "z", "d")


def test_renames_carry_waits_joins_and_undos_over_for_old_and_new_senders(world):
    was = {"wait_x": "wait1", "wait_y": ["wait0", "wait2"], "x": "a"}
    old, new = graph("a wait1 wait2", "b"), graph("x wait_x wait_y", "b", was=was)
    by_old_code, run = over(world, old, new)
    assert [(wait.node, wait.signals) for wait in run.describe().waits] == [
        ("wait_x", ("wait_x",)),
        ("wait_y", ("wait_y",)),
    ]
    assert run.signal("wait_x", 1, id="once") is True
    until(lambda: run.describe().state.n == 1)
    assert run.signal("wait_x", 1, id="once") is False
    by_old_code.signal("wait2", 2)
    assert (result(run).trail, result(run).n) == (("a", "wait1", "wait2", "b"), 2)


def test_an_undo_goes_by_the_new_name(world):
    _, run = over(world, graph("a", "wait"), graph("x", "wait", was={"x": "a"}))
    run.cancel()
    assert failure(run).code == "cancelled"
    assert [event.node for event in events(run, Undone)] == ["wait", "x"]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (["a wait", "b"], ["a wait x", "b"], "the join of ['a', 'wait']"),
        (["wait", "b"], ["wait x", "b"], "a way to fill the join of ['wait', 'x']"),
        (["wait wait2", "b"], ["wait", "wait2", "b"], "a join before node 'b'"),
        (["a", "wait"], ["wait"], "the undo of node 'a'"),
    ],
    ids=["new source", "new join", "no join", "undo"],
)
def test_a_change_that_would_strand_a_run_shows_before_it_wakes(world, old, new, reason):
    _, run = over(world, graph(*old), graph(*new))
    assert run.describe().unserved == ("order",)
    run.signal("wait", 1)
    assert reason in reaching(run, "suspended").suspension.reason


def guarded(*, signal=True, edge=True):
    flow = Flow("order", State)
    flow.signal("go")
    flow.edge(START, flow.node(lambda state: Wait("go", unless="stop"), name="wait"))
    signal and flow.signal("stop")
    signal and edge and flow.edge("wait", END, on="stop")
    return flow


def test_a_signal_that_is_gone_leaves_unless(world):
    _, run = over(world, guarded(), guarded(signal=False))
    assert run.describe().waits[0].unless == ()
    run.signal("go")
    assert result(run) == State()


@pytest.mark.parametrize(("gone", "reason"), [("signal", "signal 'stop'"), ("edge", "an edge")])
def test_a_signal_that_has_come_or_may_yet_is_not_lost(world, gone, reason):
    by_old_code, _ = over(world, guarded(), guarded(**{gone: False}))
    by_old_code.signal("stop")
    assert reason in reaching(by_old_code, "suspended").suspension.reason


@pytest.mark.parametrize("by_name", [False, True])
def test_a_run_takes_a_new_signal_before_it_wakes(world, by_name):
    client = world.open(old := graph("wait"), poll=0.05)
    parked(client.start(old, State(), id="r"))
    world.deploy(new := graph("wait", "wait_new"))
    run = client.run("order" if by_name else new, "r")
    run.signal("wait_new", 2), run.signal("wait", 1)
    assert result(client.run(new, "r")).n == 2


def priced(annotation, **options):
    state = attrs.make_class("S", {"x": attrs.field(type=annotation)}, frozen=True)
    flow = Flow("order", state, output="x", **options)
    flow.signal("set", into="x")
    flow.edge(START, flow.node(lambda s: Ask("?", into="x", id="q", unless="set"), name="ask"))
    flow.edge("ask", END, on="set")
    return flow


IN_CENTS = {"version": "2", "upgrade": {None: lambda state: {"x": state["x"] * 100}}}
SENDERS = {
    "signal": lambda run, value: run.signal("set", value),
    "answer": lambda run, value: run.answer("q", value),
}


def test_new_code_reads_a_run_as_adopted_and_changes_nothing(world):
    old, new = priced(int), priced(int | str, **IN_CENTS)
    client = world.open(old, poll=0.05)
    waiting, ended = (client.start(old, {"x": 5}) for _ in range(2))
    revision = parked(waiting).revision
    parked(ended), ended.answer("q", 7), result(ended)
    world.deploy(new)
    run = client.run(new, waiting.id)
    assert (run.describe().state.x, run.state_at(1).x) == (500, 500)
    assert "anyOf" in run.questions()[0].schema
    assert (result(client.run(new, ended.id)), result(ended)) == (700, 7)
    assert (waiting.describe().revision, waiting.describe().state.x) == (revision, 5)


def test_new_code_does_not_show_a_state_that_its_upgrade_refuses(world):
    new = priced(int, version="2", upgrade={None: lambda state: state["typo"]})
    _, run = over(world, priced(int), new, {"x": 5})
    with pytest.raises(errors.DecodeError, match="could not be upgraded: KeyError"):
        assert run.describe().state


@pytest.mark.parametrize("send", SENDERS.values(), ids=list(SENDERS))
@pytest.mark.parametrize(
    ("new", "value", "is_adopted"),
    [
        (priced(int | str), 7, False),
        (priced(int | str), "7", True),
        (priced(int, **IN_CENTS), 7, True),
    ],
    ids=["fits", "wider", "upgraded"],
)
def test_a_value_from_new_code_means_what_it_says_beside_an_old_worker(
    world, send, new, value, is_adopted
):
    client = world.open(old := priced(int), new, poll=0.05)
    parked(client.start(old, {"x": 5}, id="r"))
    send(run := client.run(new, "r"), value)
    assert (result(run), bool(events(run, Adopted))) == (value, is_adopted)


@pytest.mark.parametrize("send", SENDERS.values(), ids=list(SENDERS))
def test_a_value_from_old_code_keeps_its_type_in_a_union(world, send):
    day = date(2030, 1, 31)
    by_old_code, run = over(world, priced(date), priced(date | str), {"x": "2000-01-01"})
    send(by_old_code, day)
    assert result(run) == day


def test_new_code_resolves_an_effect_in_its_own_terms(world):
    def build(name, **options):
        flow = Flow("order", State, **options)
        flow.edge(START, flow.node(boom, name=name, was=["old"] * (name != "old"), effect="once"))
        return flow

    in_cents = {None: lambda state: state | {"n": state["n"] * 100}}
    _, run = over(world, build("old"), build("new", version="2", upgrade=in_cents))
    assert run.describe().suspension.node == "new"
    run.resolve(node="new", result={"n": 7})
    assert result(run).n == 7


def test_a_failed_undo_is_released_after_its_node_has_been_renamed(world):
    def build(name, undo):
        flow = Flow("order", State)
        was = ["old"] * (name != "old")
        flow.node(lambda state: None, name=name, was=was, undo=undo, undo_retry=Retry(1))
        flow.signal("poke")
        flow.chain(START, name, flow.node(boom))
        return flow

    undone = []
    _, run = over(world, build("old", boom), build("new", undone.append))
    run.signal("poke")
    until(lambda: events(run, Adopted))
    run.release()
    assert (failure(run).message, undone) == ("boom", [State()])


def test_a_fork_takes_writes_in_the_terms_of_the_handles_flow(world):
    old, new = priced(int), priced(int, **IN_CENTS)
    client = world.open(old, poll=0.05)
    revision = parked(by_old_code := client.start(old, {"x": 5})).revision
    world.deploy(new)
    run = client.run(new, by_old_code.id)
    forks = [run.fork(revision, writes={"x": 700}), by_old_code.fork(revision, writes={"x": 7})]
    forks = [client.run(new, fork.id) for fork in forks]
    assert [fork.describe().state.x for fork in forks] == [700, 700]
    forks[0].answer("q", 800)
    assert result(forks[0]) == 800


def test_a_value_from_new_code_is_not_left_to_an_upgrade_that_rounds(world):
    in_euros = {None: lambda state: {"x": state["x"] // 100}}
    old, new = priced(int), priced(int, version="2", upgrade=in_euros)
    client = world.open(old, new, poll=0.05)
    parked(client.start(old, {"x": 5}, id="r"))
    (run := client.run(new, "r")).signal("set", 7)
    assert result(run) == 7


def test_a_value_from_new_code_is_refused_if_the_upgrade_for_the_run_is_gone(world):
    old, new = priced(int), priced(int, version="3")
    client = world.open(old, priced(int, **IN_CENTS), new, poll=0.05)
    parked(client.start(old, {"x": 5}, id="r"))
    with pytest.raises(errors.DefinitionMismatch, match="no entry for version None"):
        client.run(new, "r").signal("set", 700)


@pytest.mark.parametrize("first", ["old", "new"])
def test_a_repeat_of_a_signal_is_one_under_its_other_name(world, first):
    old, new = graph("wait", "wait2"), graph("wait_x", "wait2", was={"wait_x": "wait"})
    client = world.open(old, poll=0.05)
    parked(by_old_code := client.start(old, State()))
    world.deploy(new)
    run = client.run(new, by_old_code.id)
    senders = {
        "old": lambda value: by_old_code.signal("wait", value, id="hook"),
        "new": lambda value: run.signal("wait_x", value, id="hook"),
        "by name": lambda value: client.run("order", run.id).signal("wait", value, id="hook"),
    }
    assert senders[first](1) is True
    until(lambda: run.describe().state.n == 1)
    assert [send(1) for send in senders.values()] == [False] * 3
    with pytest.raises(errors.SignalConflict):
        senders["new"](2)


def test_the_expected_revision_of_a_resolve_is_that_before_the_adoption(world):
    def build(**options):
        flow = Flow("order", State, **options)
        flow.edge(START, flow.node(boom, effect="once"))
        return flow

    _, run = over(world, build(), build(version="2", upgrade={None: dict}))
    revision = run.describe().revision
    with pytest.raises(errors.RevisionConflict):
        run.resolve(result={"n": 7}, expected_revision=revision - 1)
    assert run.describe().revision == revision
    run.resolve(result={"n": 7}, expected_revision=revision)
    assert result(run).n == 7


def test_a_first_write_stays_the_first_when_its_field_is_renamed(world):
    def build(field, **options):
        kind = Annotated[str | None, reducers.first()]
        state = attrs.make_class("S", {field: attrs.field(type=kind, default=None)}, frozen=True)
        flow = Flow("order", state, output=field, **options)
        flow.signal("go")
        flow.node(lambda state: {field: "ann"}, name="early")
        flow.node(lambda state: Wait("go"), name="wait")
        flow.chain(START, "early", "wait", flow.node(lambda state: {field: "bob"}, name="late"))
        return flow

    old = build("winner")
    new = build("champion", version="2", upgrade={None: lambda s: {"champion": s["winner"]}})
    _, run = over(world, old, new, {"winner": None})
    run.signal("go")
    assert result(run) == "ann"
