"""A fork is refused if the world has moved on, unless its caller accepts that."""

import pytest

from stepwell import Call, Fail, Map, Retry, Wait, activity, errors
from stepwell.testing import Runner
from tests.support.flows import State, boom, failure, line, result
from tests.support.waiting import parked, reaching


def nothing(state):
    return None


def refusal(run, revision, **options):
    with pytest.raises(errors.CannotFork) as caught:
        run.fork(revision, **options)
    return str(caught.value)


def test_work_that_has_been_undone_is_not_taken_as_done(world):
    flow = line(nothing, lambda state: None if state.flag else boom(state), undo=nothing)
    client = world.open(flow)
    failure(run := client.start(flow, State()))
    assert "take 'n1' as done" in refusal(run, 2, id="f", accept=["n2"])
    with pytest.raises(errors.RunNotFound):
        client.lookup("f")
    assert result(run.fork(2, writes={"flag": True}, accept="n1")).flag
    assert result(run.fork(1, writes={"flag": True})).flag


def test_an_undo_that_is_still_to_come_counts(world):
    def undo(state, ctx):
        if ctx.node == "n2":
            raise Fail("stuck")

    flow = line(nothing, nothing, boom, undo=undo)
    reaching(run := world.open(flow).start(flow, State()), "suspended")
    assert "take 'n1' as done" in refusal(run, 2)


def test_a_fork_of_a_fork_answers_for_the_first_source(world):
    flow = line(nothing, lambda state: Wait("go"), undo=nothing)
    flow.signal("go")
    parked(run := world.open(flow).start(flow, State()))
    parked(fork := run.fork(2, id="f"))
    run.cancel()
    failure(run)
    assert "take 'n1' as done" in refusal(fork, 1)
    assert not run.fork(2, id="f").created


def test_a_once_effect_is_repeated_only_by_name(world):
    calls = []
    flow = line(calls.append, nothing, effect="once")
    result(run := world.open(flow).start(flow, State()))
    assert "repeat the once-effect of 'n1', 'n2'" in refusal(run, 1)
    assert "repeat the once-effect of 'n2';" in refusal(run, 2, accept=["n1"])
    assert "repeat the once-effect of 'n2';" in refusal(run, run.describe().revision - 1)
    assert len(calls) == 1
    result(run.fork(1, accept={"n1", "n2"}))
    assert len(calls) == 2


def test_an_effect_counts_until_it_is_known_not_to_have_happened(world):
    def charge(state):
        raise KeyError if state.flag else OSError

    flow = line(charge, effect="once", safe_errors=KeyError, retry=Retry(2, delay=0))
    client = world.open(flow)
    failure(safe := client.start(flow, State(flag=True)))
    assert safe.fork(1).created
    reaching(unknown := client.start(flow, State()), "suspended")
    assert "'n1'" in refusal(unknown, 1)
    unknown.resolve(fail="it did not happen")
    assert unknown.fork(1).created


def test_the_once_effects_of_descendants_count(world):
    @activity(effect="once")
    def charge(cents: int) -> None: ...

    part = line(lambda state: Map(charge, [1, 2]), name="part", effect="once")
    flow = line(lambda state: Call(part, State()), lambda state: Wait("go"))
    flow.signal("go")
    run = world.open(flow, part, charge).start(flow, State())
    run.signal("go")
    result(run)
    for revision in (1, 2):
        assert "once-effect of 'charge', 'part.n1'" in refusal(run, revision)
    assert run.fork(1, accept=["charge", "part.n1"]).created
    assert run.fork(run.describe().revision - 1).created


def test_a_child_whose_result_the_fork_keeps_is_not_repeated():
    @activity(effect="once")
    def charge(cents: int) -> None:
        if cents:
            raise OSError

    flow = line(lambda state: Map(charge, [0, 1], limit=1))
    runner = Runner([flow, charge])
    run = runner.start(flow, State())
    revision = run.describe().revision
    assert "'charge'" in refusal(run, revision)
    run.children()[1].resolve(fail="it did not happen")
    assert run.fork(revision).created


def test_a_child_that_the_store_lacks_counts_with_all_of_its_once_effects():
    @activity(effect="once")
    def charge(cents: int) -> None: ...

    flow = line(lambda state: Call(charge, 1))
    runner = Runner([flow, charge])
    run = runner.start(flow, State())
    runner._worker.runs[run.scope, run.id].children.clear()
    assert "'charge'" in refusal(run, 1)


@pytest.mark.parametrize("accept", [True, None, [nothing]])
def test_only_names_can_be_accepted(accept):
    flow = line(nothing)
    with pytest.raises(errors.InvalidArgument):
        Runner([flow]).start(flow, State()).fork(1, accept=accept)
