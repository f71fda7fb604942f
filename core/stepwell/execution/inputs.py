"""What a caller starts a run with."""

from stepwell.errors import InvalidArgument
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.limits import check_id
from stepwell.machine.model.run import CHILD_MARK
from stepwell.values import from_outside, read_given, to_stored
from stepwell.values.shape import Json
from stepwell.values.sizes import screen_size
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
    screen_size("the input", input, graph.max_bytes)
    shape = graph.kind.input_shape((program or graph).state)
    if program and shape is program.state and type(input) is dict:
        input = read_given(shape, input, place)  # A dict may stand for the state's class.
    state = graph.kind.state_for((to_stored if program else from_outside)(shape, input, place))
    return state, measure("the input", state, graph.max_bytes)
