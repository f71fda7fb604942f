"""Runs the passes over a workflow, and writes its document."""

import ast
import collections
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from stepwell.errors import InvalidFlow, StepwellError
from stepwell.graph import awaits
from stepwell.graph.activity import INPUT, OUTPUT
from stepwell.graph.awaits import BEGIN, RESUME, Await
from stepwell.graph.compiler import Program
from stepwell.graph.document import WORKFLOW_FORMAT, describe_retry
from stepwell.graph.fields import Field
from stepwell.graph.graph import ERROR, OK, Graph
from stepwell.graph.limit import describe_limits
from stepwell.graph.parts import END, START, Node, Parts
from stepwell.graph.retry import Retry
from stepwell.graph.upgrades import EVERY_VERSION
from stepwell.values.annotations import Shapes
from stepwell.values.containers import ANY
from stepwell.values.records import Instance, Record
from stepwell.values.shape import Json, Records, Shape, Unstorable
from stepwell.values.text import canonical
from stepwell.workflows.arguments import RETURN, Arguments
from stepwell.workflows.compiler import scopes
from stepwell.workflows.compiler.hoisting import Hoister
from stepwell.workflows.compiler.liveness import Exits, Liveness, Successors
from stepwell.workflows.compiler.names import UNKNOWN, Names
from stepwell.workflows.compiler.reentry import Rewriter, held_by
from stepwell.workflows.compiler.sites import Finder, Site
from stepwell.workflows.compiler.source import Source
from stepwell.workflows.compiler.syntax import LOOPS, TRIES, own_nodes
from stepwell.workflows.compiler.touches import Touches
from stepwell.workflows.frames.catalog import Catalog
from stepwell.workflows.segment import Code, Stop
from stepwell.workflows.steps import Function, Step


def compile_workflow(
    workflow: Function[Any, Any], parts: Parts, source: Source, arguments: Arguments, shapes: Shapes
) -> Program:
    return _Compiler(workflow, parts, source, arguments, shapes).compile()


class _Compiler:
    def __init__(
        self,
        workflow: Function[Any, Any],
        parts: Parts,
        source: Source,
        arguments: Arguments,
        shapes: Shapes,
    ) -> None:
        self.workflow, self.parts, self.source, self.shapes = workflow, parts, source, shapes
        self.tree = source.tree()
        self.names = Names(source, self.tree)
        finder = Finder(source, self.names)
        finder.find(self.tree)
        self.sites, self.faults = finder.sites, finder.faults
        self.catalog = Catalog.of(workflow, self.names.mentioned(), parts.namespace)
        self.faults += self.catalog.faults
        self.state = Record("Workflow")
        self.state.fields[INPUT], self.state.open = arguments, True

    def compile(self) -> Program:
        self.name_sites()
        self.add_fields()
        limits = self.limits()
        if self.faults:
            raise InvalidFlow(self.parts.name, list(dict.fromkeys(self.faults)))
        bindings = list(self.first_bindings())
        hoister = Hoister(self.tree, self.names, self.sites)
        self.tree.body = hoister.block(self.tree.body)
        ordered = [self.sites[node] for node in own_nodes(*self.tree.body) if node in self.sites]
        for number, site in enumerate(ordered, start=1):
            site.number = number
        edges = self.edges()
        held = held_by(hoister, self.tree.body, self.sites)
        stops = dict(self.stops(ordered, hoister.hidden, held, dict(bindings)))
        variables = sorted({name for stop in stops.values() for name in stop.variables})
        touches = Touches(variables, self.names, self.sites)
        rewritten = Rewriter(self.tree, self.names, self.sites, held, touches).function(
            [*hoister.hidden]
        )
        try:
            function = self.source.build(rewritten)
        except SyntaxError as error:
            place = self.source.place(self.tree.lineno)
            fault = f"{place}: {error.msg}; move a part into a workflow of its own"
            raise InvalidFlow(self.parts.name, [fault]) from None
        code = Code(
            function,
            self.workflow,
            self.catalog,
            stops,
            touches.bits,
            self.source.place(self.tree.lineno),
        )
        return self.program(code, edges, limits)

    def refuse(self, site: Site, problem: object) -> None:
        self.faults.append(f"{self.source.place(site.line)}: {problem}")

    def name_sites(self) -> None:
        taken = {BEGIN, RESUME, START.value, END.value}
        for site in sorted(self.sites.values(), key=lambda site: site.label is None):
            if site.label in taken:
                self.refuse(site, f"the label {site.label!r} is taken; give this await another")
            site.name, count = site.label or site.what, 1
            while site.name in taken:
                site.name = f"{site.what}#{(count := count + 1)}"
            taken.add(site.name)

    def add_fields(self) -> None:
        fields = self.state.fields
        fields |= dict.fromkeys([awaits.CHILD, awaits.CHILDREN], ANY)
        try:
            fields[OUTPUT] = self.shapes.of(self.workflow.hints[RETURN])
        except Unstorable as error:
            self.faults.append(f"its result: {error}")
        for name, signal in self.catalog.signals.items():
            try:
                if signal.type is not None:
                    fields[awaits.signal_field(name)] = self.shapes.of(signal.type)
                    self.catalog.add_annotation(signal.type)
            except Unstorable as error:
                self.faults.append(f"signal {name!r}: {error}")
        for site in self.sites.values():
            try:
                if site.step:
                    fields[awaits.result_field(site.step.name)] = site.step.compile().output
                elif site.answer is not UNKNOWN:
                    shape = self.shapes.of(site.answer)
                    if fields.setdefault(_answer_field(shape), shape) is not shape:
                        raise Unstorable(f"two types that are asked for are named {shape.name}")
                    self.catalog.add_annotation(site.answer)
            except (Unstorable, StepwellError) as error:
                self.refuse(site, error)
        self.state.optional = fields.keys() - {INPUT}

    def limits(self) -> list[Json]:
        holder = Instance(attrs.make_class("Workflow", [INPUT]))
        holder.fields[INPUT] = self.state.fields[INPUT]
        try:
            return describe_limits(self.parts.limits, holder, INPUT)
        except StepwellError as error:
            self.faults.append(f"the key of a limit: {error}")
            return []

    def first_bindings(self) -> Iterator[tuple[str, int]]:
        """For each local, the first line at which it may have a value."""
        loops = [node for node in own_nodes(*self.tree.body) if isinstance(node, LOOPS)]
        first: dict[str, int] = dict.fromkeys(scopes.parameters(self.tree), 0)
        for name, node in scopes.bindings(*self.tree.body):
            line = getattr(node, "lineno", 0)
            around = [
                loop.lineno for loop in loops if loop.lineno <= line <= (loop.end_lineno or 0)
            ]
            first[name] = min([line, first.get(name, line), *around])
        yield from first.items()

    def stops(
        self,
        ordered: list[Site],
        hidden: Mapping[str, str],
        held: Mapping[ast.AST, list[str]],
        bindings: Mapping[str, int],
    ) -> Iterator[tuple[str, Stop]]:
        cautious, hopeful = (
            Liveness(self.sites, self.names.definitions, is_cautious=is_cautious)
            for is_cautious in (True, False)
        )
        for liveness in (cautious, hopeful):
            liveness.block(self.tree.body, frozenset(), Exits())
            for node, variables in held.items():
                for part in own_nodes(*(node.finalbody if isinstance(node, TRIES) else [node])):
                    if part in self.sites:
                        liveness.live[self.sites[part]].update(variables)
        own = self.names.locals - self.names.definitions.keys()
        for site in ordered:
            keys, counts = {}, collections.Counter[str]()
            for name in (name for name in hidden if name in cautious.live[site]):
                counts[meaning := hidden[name]] += 1
                keys[name] = f".{meaning}" + f" {counts[meaning]}" * (counts[meaning] > 1)
            keys |= {name: name for name in sorted(cautious.live[site] & own)}
            needed = {
                n for n in keys.keys() & hopeful.live[site] if bindings.get(n, 0) <= site.line
            }
            is_repeated = sum(other.what == site.what for other in ordered) > 1
            described = Await(
                *(site.name, site.what, site.step.name if site.step else None, bool(site.label)),
                site.digest if is_repeated else "",
                *(sorted(keys.values()), sorted(keys[name] for name in needed), site.is_in_try),
            )
            yield (
                site.name,
                Stop(
                    number=site.number,
                    described=described,
                    variables={name: awaits.LOCAL + key for name, key in keys.items()},
                    optional={
                        awaits.LOCAL + keys[name] for name in keys.keys() - hopeful.live[site]
                    },
                    step=site.step,
                    answer=None
                    if site.answer is UNKNOWN
                    else _answer_field(self.shapes.of(site.answer)),
                    place=self.source.place(site.line),
                ),
            )

    def edges(self) -> list[Json]:
        successors = Successors(self.sites)
        found = [(START.value, OK, to) for to in successors.of_function(self.tree.body)]
        for site, targets in successors.next.items():
            found += [(site.name, OK, to) for to in targets]
            found += [(site.name, ERROR, to) for to in successors.on_error[site] - targets]
        edges = [
            {"from": [source], "on": on, "to": END.value if to is END else to.name}
            for source, on, to in found
        ]
        return sorted((edge | {"when": None, "otherwise": False} for edge in edges), key=canonical)

    def nodes(self) -> tuple[dict[str, Node], dict[str, Retry]]:
        """Each step's own node under the name of its await, and the awaits that have an undo."""
        nodes, undos = dict[str, Node](), dict[str, Retry]()
        for site in self.sites.values():
            called = (
                [site.step or site.callee]
                if site.step or site.callee
                else self.catalog.flows.values()
            )
            steps = (
                [flow for flow in called if isinstance(flow, Step)]
                if site.step or site.may_call
                else []
            )
            for step in steps:
                [node] = step._parts.nodes
                if site.step:
                    nodes[site.name] = attrs.evolve(node, name=site.name, alias=step)
                if node.undo_retry:
                    undos.setdefault(site.name, node.undo_retry)
        return nodes, undos

    def program(self, code: Code, edges: list[Json], limits: list[Json]) -> Program:
        parts, records, (nodes, undos) = self.parts, Records(), self.nodes()
        self.state.describe(records)
        document = {
            "format": WORKFLOW_FORMAT,
            "name": parts.name,
            "version": parts.version,
            "records": records.entries,
            "reducers": {},
            "input": INPUT,
            "output": OUTPUT,
            "nodes": sorted([BEGIN, RESUME, *code.stops]),
            "edges": edges,
            "signals": {
                name: {"into": signal.type and awaits.signal_field(name), "keep": signal.keep}
                for name, signal in sorted(self.catalog.signals.items())
            },
            "workflow": {
                "awaits": [stop.described.describe() for stop in code.stops.values()],
                "classes": self.catalog.describe(),
                "steps": {n.alias.name: n.alias.fingerprint for n in nodes.values()},  # type: ignore[attr-defined]
            },
        }
        settings = {
            "defaults": records.defaults,
            # Before "retries", so that a role that is pinned to a scope is not shown them.
            "lines": [
                [site.name, self.source.file, site.line, self.source.text(site.line)[:200]]
                for site in self.sites.values()
            ],
            "retries": {n: describe_retry(node.retry) for n, node in nodes.items() if node.retry},
            "defaulted": records.defaulted,
            "declared": records.declared,
            "undos": {name: describe_retry(retry) for name, retry in undos.items()},
            "once": sorted(name for name, node in nodes.items() if node.once),
            "has_upgrade": bool(parts.upgrades),
            "needed_result": None,
            "limits": limits,
            "max_steps": parts.max_steps,
            "max_bytes": parts.max_bytes,
            "max_unread": parts.max_unread,
            "former_signals": {old: n for n, s in self.catalog.signals.items() for old in s.was},
        }
        settings["undo_on_failure"] = sorted(n for n, node in nodes.items() if node.undo_on_failure)
        if chain := [
            [k, step is not None] for k, step in parts.upgrades.items() if k != EVERY_VERSION
        ]:
            settings["upgrades"] = chain
        return Program(
            graph=Graph(document, settings),
            state=self.state,
            fields={name: Field(name, shape, None) for name, shape in self.state.fields.items()},
            nodes=nodes,
            bodies={},
            undos={},
            output=self.state.fields[OUTPUT],
            upgrades=parts.upgrades,
            callees=tuple(self.catalog.flows.values()),
            code=code,
        )


def _answer_field(shape: Shape) -> str:
    return f"answer {shape.name}"
