"""What a caller starts a run with."""

from stepwell.errors import InvalidArgument
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.limits import check_id
from stepwell.machine.run import CHILD_MARK
from stepwell.values import from_outside, read_given, to_stored
from stepwell.values.shape import Json
from stepwell.values.text import measure


def check_own_id(what: str, id: object) -> str:
    """Return `id` if a user may choose it."""
    if (checked := check_id(what, id)).startswith(CHILD_MARK):
        raise InvalidArgument(f"{what} may not start with {CHILD_MARK!r}, which marks children")
    return checked


def first_state(
    graph: Graph, program: Program | None, input: object, place: str
) -> tuple[Json, int]:
    """The stored state for `input`, and its size. Without a program, `input` is JSON."""
    if graph.input is not None:
        field = (program or graph).fields[graph.input]
        state = dict.fromkeys(graph.fields)
        state[graph.input] = (to_stored if program else from_outside)(field.shape, input, place)
    elif program is None:
        state = from_outside(graph.state, input, place)
    else:
        value = read_given(program.state, input, place) if type(input) is dict else input
        state = to_stored(program.state, value, place)
    return state, measure("the input", state, graph.max_bytes)
