"""Stores first moments, and tells a repeated start from a conflicting one."""

from collections.abc import Sequence
from typing import Any

from stepwell.client.ops import Op
from stepwell.client.store import Store
from stepwell.errors import InvalidArgument, StartConflict, UnknownFlow
from stepwell.format import load_events
from stepwell.graph.compiler import Program
from stepwell.graph.flow import Definition, name_of
from stepwell.graph.graph import Graph
from stepwell.graph.returns import Call, taken
from stepwell.machine import Moment
from stepwell.machine.decide import repeats_start
from stepwell.machine.model.events import Started

NO_INPUT: Any = object()


def flow_and_input(given: object, input: object) -> tuple[Any, Any]:
    """What to start, which is a call, or else a flow and its input."""
    if isinstance(given, Call):
        if input is not NO_INPUT:
            raise InvalidArgument("a call has its arguments already; give options by name")
        return taken(given)
    if input is NO_INPUT:
        name = name_of(given)
        raise InvalidArgument(
            f"give {name!r} its input, or if it is a workflow call it: {name}(...)"
        )
    return given, input


def version_of(store: Store, flow: object) -> Op[tuple[Graph, Program | None]]:
    """What a start of `flow` runs: the flow itself, or the latest version of that name."""
    if isinstance(flow, Definition):
        program = flow.compile()
        return program.graph, program
    graph = yield from store.latest_graph(name_of(flow))
    if graph is None:
        raise UnknownFlow(f"no flow {flow!r} is known; a worker stores its flows when it opens")
    return graph, None


def create(store: Store, graph: Graph, moments: Sequence[Moment]) -> Op[list[bool]]:
    """Whether each made its run. An id may come more than once."""
    firsts: dict[str, Moment] = {}
    for moment in moments:
        firsts.setdefault(moment.run.id, moment)
    earlier = dict(zip(firsts, (yield from store.create(graph, [*firsts.values()])), strict=True))
    created = []
    for moment in moments:
        id = moment.run.id
        stored = earlier[id]
        created.append(stored is None and firsts[id] is moment)
        if created[-1]:
            continue
        first = (load_events(stored.format, stored.events) if stored else firsts[id].events)[0]
        again = moment.events[0]
        assert isinstance(first, Started)
        assert isinstance(again, Started)
        if not repeats_start(graph, first, again):
            raise StartConflict(
                f"run {id!r} exists with another "
                f"{'input' if first.flow == graph.name else 'flow'}; use a new id"
            )
    return created
