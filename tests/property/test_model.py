"""The core against the reference model, one happening at a time."""

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from stepwell import events
from stepwell.format import dump_snapshot, load_snapshot
from tests.property.model import Model
from tests.property.scripts import Play, happening, happenings, restarted
from tests.property.specs import MAX_STEPS, NODES, specs
from tests.support.examples import examples

CARRIERS = {
    "memory": lambda run, moments: run,
    "log": restarted,
    "snapshot": lambda run, moments: load_snapshot(*dump_snapshot(run)),
}


def plain(stored):
    failures = [failure["index"] for failure in stored["failures"]]
    state = stored | {"members": set(stored["members"]), "failures": failures}
    return {field: value for field, value in state.items() if field != "added"}


class CoreAndModel(RuleBasedStateMachine):
    @initialize(spec=specs())
    def start(self, spec):
        self.core = Play(spec)
        self.model = Model(spec, self.core.now, MAX_STEPS)

    @rule(happening=happening, carrier=st.sampled_from(list(CARRIERS)))
    def happen(self, happening, carrier):
        kind, detail = happening
        self.core.carry, before = CARRIERS[carrier], self.core.run
        expected = getattr(self.model, kind)(
            dict(zip(NODES, detail, strict=True)) if kind == "report" else detail
        )
        assert self.core.happen(kind, detail) == expected
        assert not before.ending or self.core.run is before

    @invariant()
    def they_agree(self):
        core, run, model = self.core, self.core.run, self.model
        assert (run.ending, run.closing) == (model.ending, model.closing)
        assert (run.failure and run.failure.code) == model.failure
        assert plain(run.state) == model.state
        assert {found.code for found in run.suspensions} == model.holds
        assert run.visits.keys() == model.visits.keys()
        assert [(w.node, w.deadline) for w in run.waits.values()] == [
            (w.node, w.deadline) for w in model.waits
        ]
        assert [(s.name, s.value) for s in run.mailbox.values()] == [
            (s.name, s.value) for s in model.mail
        ]
        assert [child.parent.index for child in core.children] == [i for _, i in model.children]
        assert model.tasks() == {
            task.visit.node: (
                task.visit.attempt,
                plain(run.state if task.visit.undoes is None else run.undo_state),
            )
            for task in core.tasks()
        }

    @invariant()
    def children_that_nobody_waits_for_have_been_told_to_stop(self):
        for child in self.core.children:
            assert (child.id in self.core.stops) == (child.parent.visit not in self.core.run.waits)

    def teardown(self):
        if not hasattr(self, "core"):
            return
        moments, attempts = self.core.moments, self.core.attempts
        assert [moment.run.revision for moment in moments] == [*range(1, len(moments) + 1)]
        log = [event for moment in moments for event in moment.events]
        ended = [event.visit for event in log if isinstance(event, events.Resumed)]
        assert len(ended) == len(set(ended))
        made = [(task.visit.number, task.visit.attempt) for task in attempts]
        assert len(made) == len(set(made))


def check(spec, script):
    """The same, for a script that has been drawn already."""
    machine = CoreAndModel()
    machine.start(spec)
    for number, step in enumerate(script):
        machine.happen(step, {9: "log", 14: "snapshot"}.get(number, "memory"))
        machine.they_agree()
        machine.children_that_nobody_waits_for_have_been_told_to_stop()
    machine.teardown()


@examples(60)
@given(specs(), happenings)
def test_long_scripts(spec, script):
    check(spec, script)


TestCoreAndModel = CoreAndModel.TestCase
TestCoreAndModel.settings = settings(examples(80), stateful_step_count=60)
