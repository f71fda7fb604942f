"""Crashes, retries, forks and exports lead to the same end as an undisturbed run."""

from hypothesis import given
from hypothesis import strategies as st

from stepwell import errors, events
from stepwell.machine import Run, decide, fold
from stepwell.machine.lifecycle.fork import effect_name
from stepwell.machine.lifecycle.retry import retry_point
from stepwell.machine.model.commands import Fork, RetryRun
from stepwell.machine.model.results import NodeResult
from stepwell.machine.model.run import StartOptions
from stepwell.testing import Runner
from tests.property.scripts import BLANK, happenings, play, restarted
from tests.property.specs import specs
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
        fork = run.fork(revision, accept=once_effects(flows))
    except errors.CannotFork as error:
        assert "undo" in str(error)  # noqa: PT017
    else:
        assert finish(runner, fork, flows) == expected
        assert keys.isdisjoint(world.calls)


def once_effects(flows):
    graphs = [flow.compile().graph for flow in flows]
    return [*graphs[0].once, *(effect_name(graph, node) for graph in graphs for node in graph.once)]


def standing(run):
    """All that decides what a run does next, but for its times, its attempts and its children."""
    return (
        *(run.state, run.sealed, run.joins, run.last_signal, run.reached_end, run.dead_end),
        [(v.node, v.number, v.error) for v in run.visits.values()],
        [(w.visit, w.signals, w.question, w.answer, w.calls) for w in run.waits.values()],
        [(number, signal.name, signal.value) for number, signal in run.mailbox.items()],
    )


@examples(60)
@given(specs(), happenings)
def test_a_fork_of_any_run_stands_where_its_source_did(spec, script):
    check_forks(spec, script)


def check_forks(spec, script):
    played = play(spec, script)
    graphs = {program.graph.fingerprint: program.graph for program in played.versions.values()}
    for moment in played.moments:
        source, graph = moment.run, graphs[moment.run.fingerprint]
        command = Fork(source, moment.at, NodeResult(), StartOptions())
        try:
            fork = decide(graph, Run("scope", "fork"), command, moment.at + 7).run
        except errors.CannotFork:
            undoes = any(
                w.node in graph.undos and w.progress.completed for w in source.waits.values()
            )
            assert source.closing or source.ending or undoes
            continue
        assert (standing(fork), fork.adopted) == (standing(source), source.adopted)
        assert not any([fork.pending_undos, fork.detached, fork.suspensions, source.closing])
        assert not any(v.result or v.permit or v.attempt > 1 for v in fork.visits.values())
        for ours, theirs in zip(fork.waits.values(), source.waits.values(), strict=True):
            assert ours.deadline == (theirs.deadline and theirs.deadline + 7)
            assert not ours.progress.running()
        for ours, theirs in zip(fork.mailbox.values(), source.mailbox.values(), strict=True):
            assert ours.at - theirs.at == 7 * (ours.name == "unkept")


@examples(100)
@given(specs(), happenings)
def test_a_retry_of_any_failed_run_stands_before_the_failure(spec, script):
    check_retry(spec, script)


def check_retry(spec, script):
    played = play(spec, script)
    if played.run.ending != "failed":
        return
    history = [(moment.at, moment.events) for moment in played.moments]
    log = [event for moment in played.moments for event in moment.events]
    try:
        found = retry_point(BLANK, history, played.now)
        played.loaded = played.run
        played.commit(RetryRun(found.before, set(found.failed_children.values())))
    except errors.CannotRetry:
        is_undone = any(isinstance(event, events.Undoing) for event in log)
        assert is_undone or played.run.failure.code in ("dead_end", "incomplete_join")
        return
    [failed] = [event for event in log if isinstance(event, events.Failed)]
    ends = [failed, *(e for e in log if isinstance(e, events.Resumed) and e.visit == failed.wait)]
    before, run = fold(BLANK, [log[: log.index(ends[-1])]]), played.run
    assert (run.ending, run.closing, run.failure, run.steps) == (None, None, None, 0)
    assert (run.pending_undos, run.undo_state) == (before.pending_undos, before.undo_state)
    if run.fingerprint == before.fingerprint and run.last_signal == before.last_signal:
        assert standing(run) == standing(before)
    assert not any(wait.unhandled_failures() for wait in run.waits.values())
    for node, visit in run.visits.items():
        earlier = before.visits[node].result
        is_kept = earlier and not earlier.failure and node != failed.failure.node
        assert visit.result == earlier if is_kept else not (visit.result and visit.result.failure)
    assert restarted(run, played.moments) == run
