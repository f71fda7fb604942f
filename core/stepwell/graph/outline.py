"""A flow as people and tools look at it, with no need for its code."""

import re
from typing import Any

import attrs

from stepwell.graph.graph import OK, Graph
from stepwell.graph.guards import show_guard
from stepwell.graph.parts import END, START, Terminal
from stepwell.values import json_schema
from stepwell.values.containers import ANY

_TERMINALS = {terminal.value: terminal for terminal in Terminal}


@attrs.frozen
class OutlineEdge:
    """An edge for the outcome `on`. Several `sources` are a join. `label` has its conditions."""

    sources: tuple[str | Terminal, ...]
    target: str | Terminal
    on: str
    label: str


@attrs.frozen
class Outline:
    """A flow's nodes and edges, and the JSON Schema of each signal's value, if it takes one."""

    nodes: tuple[str, ...]
    edges: tuple[OutlineEdge, ...]
    signals: dict[str, dict[str, Any] | None]
    is_workflow: bool = False
    """Whether its nodes are the awaits of a function."""

    def mermaid(self) -> str:
        """The graph as a Mermaid flowchart."""
        # Generated ids, since names may hold anything.
        ids: dict[object, str] = {name: f"n{number}" for number, name in enumerate(self.nodes)}
        lines = ["start([START])", *(f"{ids[name]}[{_quote(name)}]" for name in self.nodes)]
        if any(edge.target is END for edge in self.edges):
            lines.append("finish([END])")
        ids |= {START: "start", END: "finish"}
        for edge in self.edges:
            source = edge.sources if len(edge.sources) > 1 else edge.sources[0]
            if source not in ids:
                ids[source] = f"j{len(ids)}"
                lines.append(f"{ids[source]}{{{{join}}}}")
                lines += [f"{ids[name]} --> {ids[source]}" for name in edge.sources]
            arrow = "-->" if edge.on == OK else "-.->"
            label = f"|{_quote(edge.label)}|" if edge.label else ""
            lines.append(f"{ids[source]} {arrow}{label} {ids[edge.target]}")
        return "\n    ".join(["flowchart TD", *lines]) + "\n"


def outline_of(graph: Graph) -> Outline:
    edges = []
    for edge in graph.document["edges"]:
        words = [f"on {edge['on']}"] * (edge["on"] != OK) + ["otherwise"] * edge["otherwise"]
        words += [show_guard(edge["when"])] if edge["when"] else []
        *sources, target = [_TERMINALS.get(name, name) for name in [*edge["from"], edge["to"]]]
        edges.append(OutlineEdge(tuple(sources), target, edge["on"], ", ".join(words)))
    signals = {
        name: ANY.decode(json_schema(graph.fields[field].write)) if field else None
        for name, field in graph.signals.items()
    }
    return Outline(
        tuple(graph.kind.awaits if graph.kind.is_workflow else graph.document["nodes"]),
        tuple(edges),
        signals,
        graph.kind.is_workflow,
    )


def _quote(text: str) -> str:
    return '"' + re.sub(r"[^\w .,()=!-]", lambda match: f"#{ord(match[0])};", text) + '"'
