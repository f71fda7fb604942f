"""The order of versions, and which of `upgrade=`'s functions a run goes through."""

import itertools

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwell import START, Call, Flow, Retry, Sleep, Wait, activity, errors
from stepwell.graph.lineage import Lineage, StoredVersion
from stepwell.testing import Runner
from tests.support.flows import State, boom, line, result


def version(label, upgrade=None, nodes=1, state=State):
    settings = {"version": label, "upgrade": upgrade}
    flow = line(lambda s: Wait("go"), *[lambda s: None] * nodes, state=state, settings=settings)
    flow.signal("go")
    return flow


def steps(*labels):
    return {k: lambda s, k=k: s | {"trail": [*s["trail"], str(k)]} for k in labels}


def woken_after(*deploys):
    """A run of the first version, that sleeps through the others but for the last."""
    runner = Runner(deploys[:1])
    run = runner.start(deploys[0], State())
    for flow in deploys[1:]:
        runner.restart([flow])
    runner.lookup(run.id).signal("go")
    found = runner.lookup(run.id).describe()
    if found.suspension:
        return found.suspension.reason
    return found.state["trail"] if found.status == "completed" else found.unserved


@pytest.mark.parametrize(
    ("deploys", "applied"),
    [
        ([("1",), ("3", steps("2", "1"))], ["1", "2"]),
        ([("2",), ("3", steps("1", "2"))], ["2"]),
        ([("9",), ("11", steps("10", "9"))], ["9", "10"]),
        ([(None,), ("b", steps("a", None))], ["None", "a"]),
        ([("z",), ("x", steps("z", "y"))], ["z", "y"]),
        ([("2",), ("3", steps("1"))], []),
        ([("2", steps("1")), ("2", steps("1"), 2)], []),
        ([("a",), ("b", steps("a")), ("c", steps("a"))], ["a"]),
        ([("1",), ("3", {"1": None} | steps("2"))], ["2"]),
        ([("1",), ("2",), ("3", steps("2"))], ["2"]),
        ([("1",), ("2", steps("1")), ("3", {"1": None})], []),
        ([("1",), ("2", steps("plain")["plain"])], ["plain"]),
        ([("1",), ("1", steps("plain")["plain"], 2)], []),
    ],
)
def test_a_run_goes_through_each_later_function_once(deploys, applied):
    assert woken_after(*(version(*deploy) for deploy in deploys)) == applied


@pytest.mark.parametrize(
    ("deploys", "lacking"),
    [
        ([("1",), ("3", steps("2"))], "1"),
        ([("1",), ("2", steps("1")), ("3",)], "1"),
        ([("1",), ("2", steps("1")), ("3", steps("2"))], "1"),
        ([("1",), ("2", dict), ("3", steps("2"))], "1"),
        ([("1",), ("3", steps("1", "2")), ("4", steps("1"))], "2"),
        ([("a",), ("c", steps("b"))], "a"),
    ],
)
def test_a_function_is_never_skipped_on_a_guess(deploys, lacking):
    reason = woken_after(*(version(*deploy) for deploy in deploys))
    assert f"no entry for version {lacking!r}" in reason


def test_a_plain_function_is_applied_to_other_types_but_not_to_added_fields():
    wider = attrs.make_class(
        "S", {"n": attrs.field(type=float, default=0)}, bases=(State,), frozen=True, slots=True
    )
    grown = attrs.make_class(
        "S", {"added": attrs.field(type=int, default=0)}, bases=(State,), frozen=True, slots=True
    )
    plain = steps("plain")["plain"]
    assert woken_after(version(None), version(None, plain, state=wider)) == ["plain"]
    assert woken_after(version(None), version(None, plain, state=grown)) == []


@pytest.mark.parametrize(
    "deploys",
    [
        [("2",), ("1", dict)],
        [("1.10",), ("1.9",)],
        [("a",), (None,)],
        [("b",), ("a",), ("b", None, 2), ("b",)],
    ],
)
def test_older_code_leaves_a_run_unserved(deploys):
    flows = [version(*deploy) for deploy in deploys]
    runner = Runner(flows[:-2])
    runner.restart(flows[-2:-1])
    run = runner.start(flows[-2], State())
    runner.restart(flows[-1:])
    run.signal("go")
    found = run.describe()
    assert (found.status, found.unserved) == ("ready", ("flow",))
    runner.restart(flows[-2:-1])
    assert result(run) == State()


def test_a_fix_to_a_version_that_was_rolled_back_to_stays_behind_the_later_one():
    runner = Runner([version("a")])
    runner.restart([later := version("b", steps("a"))])
    run = runner.start(later, State())
    runner.restart([version("a", nodes=2)])
    run.signal("go")
    assert run.describe().unserved == ("flow",)


labels = st.sampled_from(["", "1", "2", "10", "v2", "1.5", "a", "b", "1234567", "2030-01-31"])


@given(st.lists(st.tuples(labels, st.booleans()), min_size=2, max_size=8))
def test_the_order_is_total_and_no_later_version_changes_it(seen):
    stored = [StoredVersion(str(n), v, is_trusted=trusted) for n, (v, trusted) in enumerate(seen)]
    trusted = [version for version in stored if version.is_trusted]
    whole = Lineage(tuple(stored))
    for one, other in itertools.permutations(trusted, 2):
        first = Lineage(tuple(trusted[: max(trusted.index(one), trusted.index(other)) + 1]))
        assert (
            first.is_older(one, other) == whole.is_older(one, other) != whole.is_older(other, one)
        )
    older = sorted(sum(whole.is_older(one, other) for one in stored) for other in stored)
    assert older == list(range(len(stored)))


@pytest.mark.parametrize(
    ("label", "upgrade", "told"),
    [
        ("2", {"2": dict}, "'2' is not older"),
        ("2", {"3": dict}, "'3' is not older"),
        (None, {"a": dict}, "version=None"),
        ("2", {1: dict}, "must be a non-empty string, not 1"),
        ("2", {"1": "dict"}, "takes a function"),
        ("2", [dict], "takes a function"),
    ],
)
def test_a_mistaken_upgrade_is_refused(label, upgrade, told):
    with pytest.raises(errors.InvalidArgument, match=told):
        Flow("flow", State, version=label, upgrade=upgrade)


def test_an_activitys_upgrades_convert_its_input():
    @attrs.frozen
    class Mail:
        to: list[str]

    def old(to: str) -> int: ...

    def new(mail: Mail) -> int:
        return len(mail.to)

    runner = Runner([first := activity(name="send", version="1")(old)])
    runner.start(first, "ann", id="r", at=60)
    upgrade = {"1": lambda to: [to, "bob"], "2": Mail}
    runner.restart([last := activity(name="send", version="3", upgrade=upgrade)(new)])
    run = runner.run(last, "r")
    assert (run.describe().state, run.result()) == (Mail(["ann", "bob"]), 2)


@pytest.mark.parametrize(
    "convert", [lambda n: n * 100, lambda n: n // 100], ids=["exact", "rounds"]
)
@pytest.mark.parametrize(("field", "status"), [("n", "suspended"), ("total", "completed")])
def test_a_held_write_does_not_slip_past_an_upgrade_of_its_field(field, status, convert):
    def build(slow, **options):
        flow = Flow("flow", State, **options)
        flow.node(lambda state: {field: 5}, name="quick")
        flow.node(slow, name="slow", retry=Retry(2, delay=9))
        flow.edge(START, ["quick", "slow"])
        return flow

    runner = Runner([old := build(boom)])
    run = runner.start(old, State(n=4))
    upgrade = {None: lambda state: state | {"n": convert(state["n"])}}
    runner.restart([build(lambda state: None, version="2", upgrade=upgrade)])
    runner.advance(99)
    assert run.describe().status == status


def test_an_exported_run_is_older_than_the_code_that_loads_it():
    old, new = line(lambda s: Sleep(9)), line(lambda s: Sleep(9), lambda s: {"n": 1})
    assert Runner([new]).load(new, Runner([old]).start(old, State()).export()).result().n == 1


def test_a_retry_does_not_bring_back_a_write_from_before_an_upgrade():
    child = line(lambda state: Sleep(50), name="child")

    def build(slow, **options):
        flow = Flow("flow", State, **options)
        flow.node(lambda state: Call(child, State()), name="call")
        flow.node(lambda state: None, name="fan")
        flow.node(lambda state: {"n": 5}, name="quick")
        flow.node(slow, name="slow", retry=Retry(2, delay=9))
        flow.edge(START, ["call", "fan"])
        flow.edge("fan", ["quick", "slow"])
        return flow

    runner = Runner([old := build(boom), child])
    run = runner.start(old, State())
    runner.restart([old])  # The run fails, but cannot end until its child has.
    runner.advance(20)
    in_cents = {None: lambda state: state | {"n": state["n"] * 100}}
    runner.restart([new := build(lambda state: None, version="2", upgrade=in_cents), child])
    runner.advance(1)
    assert (run.describe().status, run.describe().fingerprint) == ("failed", new.fingerprint)
    with pytest.raises(errors.CannotRetry, match="the upgrade has missed"):
        run.retry()
