"""Determinism and recovery of the pure core."""

import functools

import attrs
from hypothesis import given, settings

from stepwell import events
from stepwell.machine import Run, evolve
from stepwell.machine.patches import patched
from stepwell.machine.stored import (
    EVENT_FORMAT,
    dump_events,
    dump_snapshot,
    load_run,
    load_snapshot,
)
from tests.property.scripts import flows, happenings, play

BLANK = Run("scope", "id")
quick = settings(max_examples=120)


def log_of(moments):
    return [(EVENT_FORMAT, dump_events(moment.events)) for moment in moments]


@quick
@given(flows(), happenings)
def test_equal_commands_give_equal_moments_whether_or_not_the_process_restarts(flow, script):
    def restart(run, moments):
        return load_run(BLANK, log_of(moments), len(moments))

    moments = play(flow, script).moments
    for again in (play(flow, script).moments, play(flow, script, restart).moments):
        assert again == moments
        assert log_of(again) == log_of(moments)


@quick
@given(flows(), happenings)
def test_the_log_and_any_snapshot_with_its_tail_fold_to_the_run(flow, script):
    moments = play(flow, script).moments
    log, final, before = log_of(moments), moments[-1].run, BLANK
    for revision, moment in enumerate(moments, start=1):
        # Checked only now, so this also shows that no later decision changed an earlier run.
        assert (moment.expected_revision, moment.run.revision) == (revision - 1, revision)
        evolved = functools.reduce(evolve, moment.events, before)
        assert attrs.evolve(evolved, revision=revision) == moment.run
        assert load_run(BLANK, log[:revision], revision) == moment.run
        snapshot = load_snapshot(dump_snapshot(moment.run))
        assert load_run(snapshot, log[revision:], len(log)) == final
        before = moment.run


@quick
@given(flows(), happenings)
def test_a_run_is_never_stuck_and_waits_end_once_between_supersteps(flow, script):
    moments, before, ended = play(flow, script).moments, BLANK, []
    for moment in moments:
        run = moment.run
        assert not before.ending
        assert (
            run.ending or run.hindrances or run.waits or run.detached or run.wake_time() is not None
        )
        assert run.ending or run.closing or run.visits or run.waits
        if not run.ending and {v.number for v in before.visits.values()} & {
            v.number for v in run.visits.values()
        }:
            assert run.state == before.state
        ended += [event.visit for event in moment.events if isinstance(event, events.Resumed)]
        before = run
    assert len(ended) == len(set(ended))


@quick
@given(flows(), happenings)
def test_effects_need_a_permit_each_and_every_owed_visit_is_undone_newest_first(flow, script):
    played = play(flow, script)
    log = [event for moment in played.moments for event in moment.events]
    once = [
        t.visit
        for t in played.attempts
        if t.visit.undoes is None and t.visit.node in flow.compile().graph.once
    ]
    assert all(visit.permit for visit in once)
    assert len({(visit.number, visit.attempt) for visit in once}) == len(once)

    # A plain stack of whole states, beside the run's own stack of differences.
    run, owed = BLANK, {}
    for event in log:
        run = evolve(run, event)
        match event:
            case events.Owed():
                owed[event.visit] = patched(run.state, event.changes)
            case events.Excused():
                owed.pop(event.visit, None)
            case events.Undoing():
                assert (event.undoes, run.debt_state) == owed.popitem()
                assert not run.detached
            case events.Closed():
                assert not owed
