"""Determinism and recovery of the pure core."""

import functools
import json
import os
import subprocess
import sys

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwell import errors, events
from stepwell.format import (
    NEWEST,
    dump_snapshot,
    load_run,
    load_snapshot,
)
from stepwell.machine import evolve
from stepwell.machine.model.patches import patched
from tests.property.scripts import BLANK, happenings, log_of, play, restarted
from tests.property.specs import specs
from tests.support.examples import examples
from tests.support.processes import ROOT

quick = examples(40)


@quick
@given(specs(), happenings)
def test_equal_commands_give_equal_moments_whether_or_not_the_process_restarts(spec, script):
    moments = play(spec, script).moments
    for again in (play(spec, script).moments, play(spec, script, restarted).moments):
        assert again == moments
        assert log_of(again) == log_of(moments)


@quick
@given(specs(), happenings)
def test_the_log_and_any_snapshot_with_its_tail_fold_to_the_run(spec, script):
    moments = play(spec, script).moments
    log, final, before = log_of(moments), moments[-1].run, BLANK
    for revision, moment in enumerate(moments, start=1):
        # Checked only now, so this also shows that no later decision changed an earlier run.
        assert (moment.expected_revision, moment.run.revision) == (revision - 1, revision)
        evolved = functools.reduce(evolve, moment.events, before)
        assert attrs.evolve(evolved, revision=revision) == moment.run
        assert load_run(BLANK, log[:revision], revision) == moment.run
        snapshot = load_snapshot(*dump_snapshot(moment.run))
        assert load_run(snapshot, log[revision:], len(log)) == final
        before = moment.run


@quick
@given(specs(), happenings)
def test_a_run_is_never_stuck_and_waits_end_once_between_supersteps(spec, script):
    moments, before, ended = play(spec, script).moments, BLANK, []
    for moment in moments:
        run = moment.run
        assert not before.ending
        assert (
            run.ending
            or run.suspensions
            or run.waits
            or run.detached
            or run.wake_time() is not None
        )
        assert run.ending or run.closing or run.visits or run.waits
        if (
            not run.ending
            and run.fingerprint == before.fingerprint
            and {v.number for v in before.visits.values()} & {v.number for v in run.visits.values()}
        ):
            assert run.state == before.state
        ended += [event.visit for event in moment.events if isinstance(event, events.Resumed)]
        before = run
    assert len(ended) == len(set(ended))


@quick
@given(specs(), happenings)
def test_effects_need_a_permit_each_and_every_owed_visit_is_undone_newest_first(spec, script):
    played = play(spec, script)
    log = [event for moment in played.moments for event in moment.events]
    once = [
        t.visit
        for t in played.attempts
        if t.visit.undoes is None and t.visit.node in played.program.graph.once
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
                assert (event.undoes, run.undo_state) == owed.popitem()
                assert not run.detached
            case events.Closed():
                assert not owed


def test_logs_are_equal_to_the_byte_in_other_processes_with_other_hash_seeds():
    cases = []

    @examples(40)
    @given(specs(), happenings)
    def collect(spec, script):
        cases.append((spec, script))

    collect()
    ours = json.dumps([log_of(play(*case).moments) for case in cases])
    for seed in ("1", "2"):
        theirs = subprocess.check_output(
            [sys.executable, "-m", "tests.property.scripts"],
            input=json.dumps(cases),
            text=True,
            cwd=ROOT,
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        assert theirs.strip() == ours


def test_a_change_of_an_unknown_kind_is_damage():
    change = {"op": "swap", "field": "n", "value": 1}
    text = json.dumps([{"event": "patched", "node": "a", "changes": [change]}])
    with pytest.raises(errors.DecodeError, match="is not one of"):
        load_run(BLANK, [(NEWEST, text)], 1)


@examples(80)
@given(specs(), happenings, st.data())
def test_a_damaged_history_gives_a_typed_error_or_a_run(spec, script, data):
    log = log_of(play(spec, script[:12]).moments)
    place = data.draw(st.integers(0, len(log) - 1))
    part = whole = [json.loads(log[place][1])]
    while True:
        key = data.draw(st.sampled_from(list(part) if type(part) is dict else range(len(part))))
        if type(part[key]) not in (list, dict) or not part[key] or not data.draw(st.integers(0, 5)):
            break
        part = part[key]
    part[key] = data.draw(st.sampled_from([None, 0, -1, 1.5, True, "", "os.system", [], [0], {}]))
    log[place] = NEWEST, json.dumps(whole[0])
    try:
        assert load_run(BLANK, log, len(log)).revision == len(log)
    except errors.DecodeError as error:
        assert "damaged" in str(error)  # noqa: PT017
