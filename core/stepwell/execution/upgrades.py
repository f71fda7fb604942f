"""Calls the user's upgrades on a stored state."""

from collections.abc import Sequence

from stepwell.graph.compiler import Program
from stepwell.graph.upgrades import EVERY_VERSION, Step
from stepwell.machine.lifecycle.stranded import Stranded
from stepwell.values import by_own_type, read_given
from stepwell.values.containers import ANY
from stepwell.values.shape import Json


def plain_upgrade(program: Program) -> Step:
    """For an undo's state that format 1 has left as it was, without a note of its version."""
    if step := program.upgrades.get(EVERY_VERSION):
        return step
    if program.upgrades:
        raise Stranded("an undo's state is of an unknown version, so upgrade= must be a function")
    return lambda state: state


def upgraded_state(program: Program, stored: Json, steps: Sequence[Step]) -> object:
    """The state object that the steps make of a stored state, with the defaults of added fields."""
    if not steps:
        return read_given(program.state, stored, "state")
    kind = program.graph.kind
    value = steps[0](ANY.decode(kind.input_of(stored)))
    for step in steps[1:]:
        value = step(by_own_type(value, kind.input_name))
    if type(value) is getattr(program.state, "cls", None):
        return value
    return read_given(program.state, kind.state_for(by_own_type(value, kind.input_name)), "state")
