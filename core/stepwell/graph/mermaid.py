"""Draws a flow's document as a Mermaid flowchart."""

import re

from stepwell.graph.graph import OK, source_name
from stepwell.graph.guards import show_guard
from stepwell.graph.parts import END, START
from stepwell.values.shape import Json


def draw(document: Json) -> str:
    # Generated ids, since names may hold anything.
    ids = {name: f"n{number}" for number, name in enumerate(document["nodes"])}
    lines = ["start([START])", *(f"{id}[{_quote(name)}]" for name, id in ids.items())]
    if any(edge["to"] == END.value for edge in document["edges"]):
        lines.append("finish([END])")
    ids |= {START.value: "start", END.value: "finish"}
    for edge in document["edges"]:
        source = source_name(edge["from"])
        if source not in ids:
            ids[source] = f"j{len(ids)}"
            lines.append(f"{ids[source]}{{{{join}}}}")
            lines += [f"{ids[name]} --> {ids[source]}" for name in edge["from"]]
        words = [f"on {edge['on']}"] * (edge["on"] != OK) + ["otherwise"] * edge["otherwise"]
        words += [show_guard(edge["when"])] if edge["when"] else []
        arrow = "-->" if edge["on"] == OK else "-.->"
        label = f"|{_quote(', '.join(words))}|" if words else ""
        lines.append(f"{ids[source]} {arrow}{label} {ids[edge['to']]}")
    return "\n    ".join(["flowchart TD", *lines]) + "\n"


def _quote(text: str) -> str:
    return '"' + re.sub(r"[^\w .,()=!-]", lambda match: f"#{ord(match[0])};", text) + '"'
