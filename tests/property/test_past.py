"""Crashes, retries, forks and exports lead to the same end as an undisturbed run."""

from hypothesis import given
from hypothesis import strategies as st

from stepwell import errors
from stepwell.testing import Runner
from tests.property.staged import Tally, World, build, feed, outcome, staged
from tests.support.examples import examples


def finish(runner, run, flows):
    for _ in range(12):
        feed(run, flows[0])
        runner.resolve_effects()
        runner.advance(1)
    return outcome(run)


def undisturbed(flows):
    runner = Runner(flows, resources=(world := World()))
    run = runner.start(flows[0], Tally())
    return runner, run, world, finish(runner, run, flows)


@examples(60)
@given(
    staged,
    st.lists(st.tuples(st.sampled_from(["before", "after"]), st.integers(1, 12)), max_size=3),
)
def test_crashes_around_any_commits_change_nothing(spec, crashes):
    *_, ideal, expected = undisturbed(flows := build(spec))
    runner = Runner(flows, resources=(world := World()))
    for when, commit in crashes:
        runner.crash(**{when: commit})
    assert finish(runner, runner.start(flows[0], Tally()), flows) == expected
    assert sorted(map(repr, world.effects.values())) == sorted(map(repr, ideal.effects.values()))
    assert world.undone == ideal.undone


@examples(60)
@given(staged, st.data())
def test_a_retry_ends_alike_and_repeats_only_what_failed(spec, data):
    *_, ideal, expected = undisturbed(flows := build(spec | {"fails": False}))
    runner = Runner(flows, resources=(world := World()))
    world.broken = {data.draw(st.sampled_from([*flows[0].document["nodes"], "triple"]))}
    run = runner.start(flows[0], Tally())
    if finish(runner, run, flows)[0] == "failed":
        broken, world.broken = world.broken, set()
        try:
            run.retry()
        except errors.CannotRetry:
            assert world.undone
            return
        assert finish(runner, run, flows) == expected
        assert all(len(results) == 1 for results in world.effects.values())
        flaky = {name for name, node in flows[0].compile().nodes.items() if node.config == "flaky"}
        assert {node for (node, _), count in world.calls.items() if count > 1} <= broken | flaky
        assert len(world.calls) == len(ideal.calls)
    assert outcome(run) == expected


@examples(60)
@given(staged, st.data())
def test_a_fork_or_a_load_from_any_revision_ends_alike(spec, data):
    runner, run, world, expected = undisturbed(flows := build(spec | {"fails": False}))
    revision = data.draw(st.integers(1, run.describe().revision - 1))
    other = Runner(flows, resources=World())
    loaded = other.load(flows[0], run.export(), revision=revision)
    assert finish(other, loaded, flows) == expected
    keys = set(world.calls)
    world.calls.clear()
    try:
        fork = run.fork(revision)
    except errors.CannotFork as error:
        assert "undo" in str(error)  # noqa: PT017
    else:
        assert finish(runner, fork, flows) == expected
        assert keys.isdisjoint(world.calls)
