"""What a workflow's state needs to move to another version, as far as the graphs tell."""

from collections.abc import Callable

from stepwell.graph import awaits
from stepwell.graph.activity import INPUT
from stepwell.graph.graph import Graph
from stepwell.graph.transition import Transition
from stepwell.machine.lifecycle.stranded import Stranded
from stepwell.machine.model.run import Run
from stepwell.values.shape import Json, Misfit


def has_locals(graph: Graph, state: Json) -> bool:
    """Until a workflow has reached an await, its state is its arguments."""
    return graph.kind.is_workflow and any(k == awaits.AT or k[0] == awaits.LOCAL for k in state)


def check_locals(move: Transition, run: Run, is_supplied: Callable[[str], bool]) -> None:
    for name in (
        () if run.closing == "failed" else move.lacking_locals(run.state.get(awaits.AT, ""))
    ):
        if not name.isidentifier():
            raise Stranded("the loop, the `try` or the expression around its await has changed")
        if not is_supplied(name):
            raise Stranded(
                f"it lacks the local {name!r}, which the new code reads; upgrade= can supply it"
            )


def convert_fields(move: Transition, state: Json, *, is_resuming: bool) -> Json:
    """The state with its typed fields and its position in the new graph. The locals stay.

    Only a run that `is_resuming` needs the value that its await has given.
    """
    old, new, at, converted = move.old, move.new, state.get(awaits.AT, ""), dict(state)
    fields = {old.signals[name]: new.signals.get(move.signal(name)) for name in old.signals}
    given = {old.kind.result_field_of(at), state.get(awaits.AWAITED), state.get(awaits.OUTCOME)}
    for name in [name for name in old.fields if name in state]:
        value, field = converted.pop(name), fields.get(name) or name
        try:
            converted[field] = value and move.write(name, field, value)
        except (Misfit, KeyError):
            if name == INPUT:  # The function has read it, and only a limit's key may again.
                converted[name] = value
            elif is_resuming and name in given:
                raise Stranded(f"the {name} that it has yet to take has another type") from None
    if at:
        converted[awaits.AT] = move.node(at)
    if outcome := fields.get(state.get(awaits.OUTCOME, "")):
        converted[awaits.OUTCOME] = outcome
    return converted
