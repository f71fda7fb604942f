"""Turns `Call`, `All` and `Map` into stored calls, checking what it can before a child starts."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stepwell.errors import ChildFailure, InvalidArgument, InvalidValue, TooLarge, UnknownFlow
from stepwell.execution.inputs import first_state
from stepwell.graph.compiler import Program
from stepwell.graph.flow import Definition
from stepwell.graph.graph import Graph
from stepwell.graph.lineage import Lineage
from stepwell.graph.returns import All, Call, Map
from stepwell.graph.signatures import place_of
from stepwell.graph.transition import transition
from stepwell.limits import MAX_GENERATIONS, check_count
from stepwell.machine import Run
from stepwell.machine.model.results import Callee, Calls, WaitRequest
from stepwell.values.annotations import Shapes
from stepwell.values.assignable import assignable
from stepwell.values.containers import Items
from stepwell.values.shape import Shape
from stepwell.values.text import over_limit

Callees = Callable[[Program], Program]
"""Called with each flow that a node calls. The driver returns the program that will run."""

_CHILD_FAILURES = Shapes().of(list[ChildFailure])


def refuse_namesake(called: Program, deployed: Mapping[str, Program]) -> None:
    """Raise if this driver would run other functions for a child than those that were called.

    A child names its flow by a fingerprint, which covers no code. `deployed` is by fingerprint.
    """
    graph = called.graph
    if (same := deployed.get(graph.fingerprint)) is called:
        return
    # Without that version, any that takes its input as it is would adopt the child.
    named = graph.name, graph.version
    namesakes = [p for p in deployed.values() if (p.graph.name, p.graph.version) == named]
    moves = ((program, transition(Lineage(), graph, program.graph)) for program in namesakes)
    takers = [same] if same else [p for p, m in moves if not (m.upgrades or m.state.risks)]
    for taker in takers:
        for name in called.nodes.keys() & taker.nodes.keys():
            node = called.nodes[name]
            ours, theirs = place_of(node.function), place_of(taker.nodes[name].function)
            if ours != theirs:
                raise UnknownFlow(
                    f"the {graph.name!r} that was called is not the one that is served: its node "
                    f"{name!r} is at {ours[0]}:{ours[1]}, not {theirs[0]}:{theirs[1]}; "
                    "serve the one that is called, or give it a name of its own"
                )


def check_depth(run: Run, wait: WaitRequest) -> None:
    if wait.calls and run.parent and len(run.parent.ancestors) >= MAX_GENERATIONS:
        raise TooLarge(f"children may be nested at most {MAX_GENERATIONS} deep")


def calls_of(graph: Graph, asked: Call | All | Map, callees: Callees) -> tuple[Calls, int]:
    """The calls, and their size."""
    into = errors = limit = None
    if not isinstance(asked, Call):
        if asked.return_exceptions:
            raise InvalidArgument("return_exceptions= is for workflows; a node gives errors=")
        into = None if asked.into is None else graph.field(asked.into).name
        errors = None if asked.errors is None else graph.field(asked.errors).name
        limit = None if asked.limit is None else check_count("limit", asked.limit)
        _check_fits(graph, errors, _CHILD_FAILURES, "the children's failures")
        if into and list not in graph.fields[into].write.kinds:
            raise InvalidValue(f"field {into!r} cannot take a list of results")
        if into and into == errors:
            raise InvalidArgument("into= and errors= must be different fields")

    known: dict[tuple[object, str | None], tuple[int, Program]] = {}
    found: list[Callee] = []
    inputs, size, written = [], 0, {into, errors}
    for index, (target, input, field) in enumerate(each_call(asked)):
        if not isinstance(target, Definition):
            raise InvalidArgument(f"only a flow or an @activity can be called, not {target!r}")
        own = None if field is None else graph.field(field).name
        if own and graph.fields[own].reducer is None:
            if own in written:
                raise InvalidArgument(f"two results would go to {own!r}; give the field a reducer")
            written.add(own)
        if (target, own) not in known:
            program = callees(target.compile())
            what = f"the result of {target.name!r}"
            _check_fits(graph, own, program.output, what)
            _check_fits(graph, into, Items(list, program.output), what)
            known[target, own] = len(found), program
            node = program.graph.kind.first_node
            found.append(Callee(target.name, program.graph.fingerprint, own, node))
        position, program = known[target, own]
        place = "input" if isinstance(asked, Call) else f"inputs[{index}]"
        state, length = first_state(program.graph, program, input, place)
        inputs.append([position, state])
        if (size := size + length) > graph.max_bytes:
            raise over_limit("the input of the children so far", size, graph.max_bytes)
    return Calls(tuple(found), inputs, into, errors, limit), size


def each_call(asked: Call | All | Map) -> Iterable[tuple[Any, Any, object]]:
    if isinstance(asked, Call):
        yield asked.target, asked.input, asked.into
        return
    several = asked.inputs if isinstance(asked, Map) else asked.calls
    if isinstance(several, str | bytes | Mapping) or not isinstance(several, Iterable):
        raise InvalidArgument(
            f"{type(asked).__name__} takes a list, not a {type(several).__name__}"
        )
    for item in several:
        if isinstance(asked, Map):
            yield asked.target, getattr(asked.target, "input_for", lambda item: item)(item), None
        elif not isinstance(item, Call) or item.writes or item.unless or item.timeout is not None:
            raise InvalidArgument(
                "All takes calls with no writes=, timeout= or unless= of their own"
            )
        else:
            yield item.target, item.input, item.into


def _check_fits(graph: Graph, field: str | None, shape: Shape, what: str) -> None:
    if field and not assignable(shape, write := graph.fields[field].write):
        other = f"another type named {shape.name}" if shape.name == write.name else shape.name
        raise InvalidValue(f"field {field!r} takes {write.name}, so not {what}, {other}")
