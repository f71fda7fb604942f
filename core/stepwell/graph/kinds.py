"""All that differs between a flow and an activity. Other code asks `graph.kind`, and not which."""

from typing import Any

from stepwell.values.records import Record
from stepwell.values.shape import Json, Shape


class FlowKind:
    """The input is the whole state. Nodes take the state, and return writes."""

    input_name = "state"
    """What messages call the value that `input_of` gives."""
    result_field: str | None = None
    """The field that takes whatever a node returns, if nodes return a result and not writes."""
    first_node: str | None = None
    """The node that every run begins with, if that is known without reading any guard."""
    is_undone_by_parent = False
    """Whether the undo of the node that called it stands for an undo of its own."""

    def input_shape(self, state: Record) -> Shape:
        return state

    def state_for(self, input: Json) -> Json:
        """The first stored state of a run."""
        return input

    def input_of(self, state: Json) -> Json:
        """The part of a stored state that callers see."""
        return state

    def argument(self, state: Any) -> Any:
        """What a node is called with, given the state object."""
        return state

    def returned(self, writes: dict[str, Json]) -> Json:
        """What a node returned, given the writes that were made of it."""
        return writes


class ActivityKind(FlowKind):
    """The state has a field for the input of the one node, and a field for its result."""

    input_name = "input"
    is_undone_by_parent = True

    def __init__(self, input: str, output: str, node: str) -> None:
        self._input, self._output = input, output
        self.result_field, self.first_node = output, node

    def input_shape(self, state: Record) -> Shape:
        return state.constrained.get(self._input) or state.fields[self._input]

    def state_for(self, input: Json) -> Json:
        return {self._input: input, self._output: None}

    def input_of(self, state: Json) -> Json:
        return state[self._input]

    def argument(self, state: Any) -> Any:
        return getattr(state, self._input)

    def returned(self, writes: dict[str, Json]) -> Json:
        return writes.get(self._output)


def kind_of(document: Json) -> FlowKind:
    if document["input"] is None:
        return FlowKind()
    return ActivityKind(document["input"], document["output"], document["nodes"][0])
