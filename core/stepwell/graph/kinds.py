"""All that differs between a flow, an activity and a workflow. Other code asks `graph.kind`."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from stepwell.graph.awaits import BEGIN, Await, result_field
from stepwell.values.records import Record
from stepwell.values.shape import Json, Shape


class FlowKind:
    """The input is the whole state. Nodes take the state, and return writes."""

    input_name = "state"
    """What messages call the value that `input_of` gives."""
    first_node: str | None = None
    """The node that every run begins with, if that is known without reading any guard."""
    is_undone_by_parent = False
    """Whether the undo of the node that called it stands for an undo of its own."""
    is_workflow = False
    awaits: Mapping[str, Await] = MappingProxyType({})

    def result_field_of(self, node: str) -> str | None:
        """The field that takes whatever the node returns, if it returns a result and not writes."""
        return None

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
        self.first_node = node

    def result_field_of(self, node: str) -> str | None:
        return self._output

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


class WorkflowKind(ActivityKind):
    """The state has the arguments, the result, and beside them the locals. Nodes are awaits."""

    is_undone_by_parent = False
    is_workflow = True

    def __init__(self, document: Json) -> None:
        super().__init__(document["input"], document["output"], BEGIN)
        self.awaits = {a["name"]: Await.read(a) for a in document["workflow"]["awaits"]}

    def result_field_of(self, node: str) -> str | None:
        step = self.awaits[node].step if node in self.awaits else None
        return None if step is None else result_field(step)

    def state_for(self, input: Json) -> Json:
        return {self._input: input}

    def returned(self, writes: dict[str, Json]) -> Json:
        return next(iter(writes.values()), None)


def kind_of(document: Json) -> FlowKind:
    if "workflow" in document:
        return WorkflowKind(document)
    if document["input"] is None:
        return FlowKind()
    return ActivityKind(document["input"], document["output"], document["nodes"][0])
