"""Runs the user's validators over values that their senders could not check that far."""

from collections.abc import Sequence

from stepwell.errors import InvalidValue, StepwellError
from stepwell.execution.results import storable
from stepwell.execution.view import View
from stepwell.graph.compiler import Program
from stepwell.machine import Run
from stepwell.machine.model.commands import Rejections
from stepwell.machine.model.events import Patched
from stepwell.machine.model.messages import Message, Signalled
from stepwell.machine.model.results import NodeResult
from stepwell.machine.step.reducing import preview
from stepwell.values import read_given, to_stored
from stepwell.values.shape import Json
from stepwell.values.text import same


def check_state_accepts(program: Program, run: Run, view: View, result: NodeResult) -> None:
    """Raise unless the state's class takes the writes of `result` as they are."""
    changes, stored = preview(program.graph, run, "", result)
    try:
        state = view.after([Patched("", changes)], stored).state()
    except Exception as error:
        raise InvalidValue(f"{program.state.name} refuses the write: {error}") from error
    for name in result.writes:
        field = program.fields[name]
        if field.reducer is None and not same(
            to_stored(field.shape, getattr(state, name), name), stored[name]
        ):
            raise InvalidValue(f"{name}: a converter or an initialiser changes what was written")


def validate_inbox(program: Program, run: Run, inbox: Sequence[Message]) -> Rejections | None:
    """The signals and answers that would leave a state that the flow's own code cannot read."""

    def objection(field: str | None, value: Json, *, is_awaited: bool) -> str | None:
        if field is None:
            return None
        try:
            read_given(program.fields[field].write, value, field)
            # An early signal may well suit the state that its wait will find.
            if is_awaited and program.state.runs_code:
                view = View(program, run.state)
                check_state_accepts(program, run, view, NodeResult(writes={field: value}))
        except StepwellError as error:
            return storable(str(error))
        return None

    found = Rejections({}, {})
    awaited = {name for wait in run.waits.values() for name in wait.signals + wait.unless}
    for message in inbox:
        if isinstance(signal := message.content, Signalled):
            name = program.graph.signal_named(signal.name)
            field = program.graph.signals.get(name)
            if reason := objection(field, signal.value, is_awaited=name in awaited):
                found.messages[message.number] = reason
    for wait in run.waits.values():
        field = wait.question.field if wait.question else None
        if wait.answer and (reason := objection(field, wait.answer.value, is_awaited=True)):
            found.answers[wait.visit] = reason
    return found if found.messages or found.answers else None
