"""Checks a flow's parts, collecting every fault, and writes its document."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from stepwell.errors import InvalidArgument, InvalidFlow, StepwellError
from stepwell.graph.document import DOCUMENT_FORMAT, describe_reducer, describe_retry
from stepwell.graph.fields import Field, find_reducer
from stepwell.graph.graph import ERROR, OK, TIMEOUT, Graph
from stepwell.graph.guards import describe_guard
from stepwell.graph.limit import describe_limits
from stepwell.graph.parts import END, START, Body, Edge, Node, Parts, Signal, Terminal, identity
from stepwell.graph.refs import Ref, field_name, target
from stepwell.graph.upgrades import EVERY_VERSION, Step
from stepwell.limits import check_id
from stepwell.values.annotations import Shapes
from stepwell.values.containers import ANY
from stepwell.values.records import Instance, Record, is_class_with_fields
from stepwell.values.shape import Json, Records, Shape, Unstorable
from stepwell.values.text import canonical


@attrs.frozen(eq=False)
class Program:
    """A compiled flow: its graph, with the user's functions and types beside it."""

    graph: Graph
    state: Record
    fields: dict[str, Field]
    nodes: dict[str, Node]
    bodies: dict[str, Body]
    undos: dict[str, Body]
    output: Shape
    upgrades: Mapping[str, Step | None]
    callees: tuple[Any, ...] = ()
    """For a workflow: the steps and flows that it names, which its worker serves too."""
    code: Any = None
    """For a workflow: its compiled function."""
    describe_error: Callable[[BaseException], Json] | None = None
    """For a step: what a calling workflow rebuilds its exception from."""


def compile_parts(parts: Parts) -> Program:
    if not is_class_with_fields(parts.state):
        fault = f"its state must be an attrs class or a dataclass, not {parts.state!r}"
        raise InvalidFlow(parts.name, [fault])
    try:
        return _Compiler(parts).compile()
    except Unstorable as error:
        raise InvalidFlow(parts.name, [str(error)]) from None


class _Compiler:
    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.faults: list[str] = []
        self.state = Instance(parts.state)
        self.fields: dict[str, Field] = {}
        self.nodes: dict[str, Node] = {}
        self.bodies: dict[str, Body] = {}
        self.undos: dict[str, Body] = {}
        self.names: dict[object, set[str]] = defaultdict(set)
        self.signals: dict[str, Json] = {}
        self.edges: dict[str, Json] = {}
        self.successors: dict[str, set[str]] = defaultdict(set)

    @contextlib.contextmanager
    def checking(self, place: str) -> Iterator[None]:
        try:
            yield
        except (StepwellError, Unstorable) as error:
            self.faults.append(f"{place}: {error}")

    def compile(self) -> Program:
        parts, output, limits = self.parts, None, []
        self.add_fields()
        for node in parts.nodes:
            with self.checking(f"node {node.name!r}"):
                self.add_node(node)
        for signal in parts.signals:
            with self.checking(f"signal {signal.name!r}"):
                self.add_signal(signal)
        for edge in parts.edges:
            self.add_edge(edge)
        self.check_otherwise()
        self.check_reach()
        former_nodes = self.former_names("node", parts.nodes)
        former_signals = self.former_names("signal", parts.signals)
        with self.checking("output"):
            output = self.field(parts.output)
        with self.checking("the key of a limit"):
            limits = describe_limits(parts.limits, self.state, parts.input)
        if self.faults:
            raise InvalidFlow(parts.name, list(dict.fromkeys(self.faults)))

        records = Records()
        self.state.describe(records)
        document = {
            "format": DOCUMENT_FORMAT,
            "name": parts.name,
            "version": parts.version,
            "records": records.entries,
            "reducers": {
                n: describe_reducer(f.reducer) for n, f in self.fields.items() if f.reducer
            },
            "input": parts.input,
            "output": output,
            "nodes": sorted(self.nodes),
            "edges": [edge for _, edge in sorted(self.edges.items())],
            "signals": self.signals,
        }
        settings = {
            "defaults": records.defaults,
            "retries": {
                n: describe_retry(node.retry) for n, node in self.nodes.items() if node.retry
            },
            "defaulted": records.defaulted,
            "declared": records.declared,
            "undos": {
                n: describe_retry(node.undo_retry)
                for n, node in self.nodes.items()
                if node.undo_retry
            },
            "once": sorted(name for name, node in self.nodes.items() if node.once),
            "has_upgrade": bool(parts.upgrades),
            "needed_result": parts.needed_result,
            "limits": limits,
            "max_steps": parts.max_steps,
            "max_bytes": parts.max_bytes,
            "max_unread": parts.max_unread,
        }
        chain = [
            [key, step is not None] for key, step in parts.upgrades.items() if key != EVERY_VERSION
        ]
        rare = {"upgrades": chain, "former_nodes": former_nodes, "former_signals": former_signals}
        rare["undo_on_failure"] = sorted(n for n, v in self.nodes.items() if v.undo_on_failure)
        settings |= {key: value for key, value in rare.items() if value}
        return Program(
            graph=Graph(document, settings),
            state=self.state,
            fields=self.fields,
            nodes=self.nodes,
            bodies=self.bodies,
            undos=self.undos,
            output=self.state if output is None else self.fields[output].shape,
            upgrades=parts.upgrades,
        )

    def add_fields(self) -> None:
        shapes = Shapes(self.parts.namespace)
        hints = shapes.hints(self.parts.state)
        for name in (attribute.name for attribute in self.state.attributes):
            self.state.fields[name] = ANY  # Stays if the type is at fault, so that checks go on.
            with self.checking(f"field {name!r}"):
                if name not in hints:
                    raise Unstorable("it has no annotation")
                shape = self.state.fields[name] = shapes.of(hints[name])
                self.fields[name] = Field(name, shape, find_reducer(hints[name], shape))
                self.state.constrain(name, shapes.constraint(hints[name]))
        # A constraint is on what the reducer makes of a write, so it is checked as validators are.
        self.state.runs_code |= bool(self.state.constrained)

    def field(self, field: object) -> str | None:
        if field is None:
            return None
        name = field_name(field)
        foreign = isinstance(field, Ref) and not issubclass(self.state.cls, target(field)[0])
        if foreign or name not in self.state.fields:
            raise InvalidArgument(f"{field!r} is not a field of {self.state.name}")
        return name

    def add_node(self, node: Node) -> None:
        for function in (node.function, node.alias, *node.earlier):
            self.names[identity(function)].add(node.name)
        if node.name in (START.value, END.value):
            raise InvalidArgument("the name is taken; give this node another with name=")
        self.nodes[node.name] = node
        self.bodies[node.name] = Body.of(node.function, self.parts.namespace)
        if node.undo is not None:
            with self.checking(f"the undo of node {node.name!r}"):
                self.undos[node.name] = Body.of(node.undo, self.parts.namespace)

    def add_signal(self, signal: Signal) -> None:
        if signal.name in (OK, ERROR, TIMEOUT):
            raise InvalidArgument("the name is taken by an outcome")
        self.signals[signal.name] = {"into": self.field(signal.into), "keep": bool(signal.keep)}

    def former_names(self, kind: str, declared: Sequence[Node | Signal]) -> dict[str, str]:
        names, former = {part.name for part in declared}, dict[str, str]()
        for part in declared:
            for old in part.was:
                if old in names or former.setdefault(old, part.name) != part.name:
                    other = f"the name of a {kind}" if old in names else f"taken by {former[old]!r}"
                    self.faults.append(f"{kind} {part.name!r}: was={old!r} is {other}")
        return former

    def endpoint(self, endpoint: Any, terminal: Terminal) -> str:
        if endpoint is terminal:
            return str(terminal.value)
        if isinstance(endpoint, Terminal):
            raise InvalidArgument("an edge cannot enter START or leave END")
        names = {endpoint} if isinstance(endpoint, str) else self.names[identity(endpoint)]
        if len(names) > 1:
            raise InvalidArgument(f"{_show(endpoint)} is the nodes {sorted(names)}: name one")
        if not names & self.nodes.keys():
            raise InvalidArgument(f"{_show(endpoint)} is not a node of this flow")
        return min(names)

    def add_edge(self, edge: Edge) -> None:
        place = f"edge {' & '.join(map(_show, edge.sources))} -> {_show(edge.target)}"
        when = None
        with self.checking(place):
            when = None if edge.when is None else describe_guard(edge.when, self.state)
        with self.checking(place):
            sources = sorted({self.endpoint(source, START) for source in edge.sources})
            to = self.endpoint(edge.target, END)
            for source in sources:
                self.successors[source].add(to)
            if isinstance(edge.on, Signal) and edge.on not in self.parts.all_signals():
                raise InvalidArgument(f"signal {edge.on.name!r} belongs to another flow")
            on = edge.on.name if isinstance(edge.on, Signal) else check_id("on=", edge.on)
            if len(sources) < len(edge.sources) or (len(sources) > 1 and START.value in sources):
                raise InvalidArgument("a join's sources must be different nodes")
            if on != OK and (len(sources) > 1 or START.value in sources):
                raise InvalidArgument("START and joins have only the outcome 'ok'")
            if edge.otherwise and edge.when is not None:
                raise InvalidArgument("it cannot have both when= and otherwise=")
            if when or edge.when is None:
                stored = {"from": sources, "on": on, "to": to}
                stored |= {"when": when, "otherwise": bool(edge.otherwise)}  # type: ignore[dict-item]
                self.edges[canonical(stored)] = stored

    def check_otherwise(self) -> None:
        edges = self.edges.values()
        certain = {(*e["from"], e["on"]) for e in edges if not e["when"] and not e["otherwise"]}
        self.faults += [
            f"edge {' & '.join(edge['from'])} -> {edge['to']}: otherwise= can never fire, "
            "since another edge of that outcome has no guard"
            for edge in edges
            if edge["otherwise"] and (*edge["from"], edge["on"]) in certain
        ]

    def check_reach(self) -> None:
        if not any(source is START for edge in self.parts.edges for source in edge.sources):
            self.faults.append("no edge leaves START")
            return
        reached, pending = {START.value}, [START.value]
        while pending:
            fresh = self.successors[pending.pop()] - reached
            reached |= fresh
            pending += fresh
        self.faults += [
            f"node {name!r}: no path from START reaches it"
            for name in self.nodes
            if name not in reached
        ]


def _show(endpoint: object) -> str:
    if isinstance(endpoint, Terminal):
        return endpoint.name
    return str(getattr(endpoint, "__name__", None) or repr(endpoint))
