"""Checks a flow against the documents of its earlier releases."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from stepwell.errors import InvalidArgument, printable
from stepwell.execution.deploys import NEWER
from stepwell.format import check_document
from stepwell.graph.flow import Definition, programs
from stepwell.graph.graph import Graph, fingerprint_of
from stepwell.graph.lineage import Lineage
from stepwell.graph.transition import transition
from stepwell.values.shape import Json

Flows = Definition[Any, Any] | Sequence[Definition[Any, Any]]


def record_release(flows: Flows, folder: str | os.PathLike[str]) -> list[Path]:
    """Write the document of each flow into `folder`, and return the files. Commit them."""
    graphs, paths = _graphs(flows), []
    Path(folder).mkdir(parents=True, exist_ok=True)
    for graph in graphs:
        name = re.sub(r"[^\w-]", "_", graph.name, flags=re.ASCII)[:100]
        paths.append(Path(folder, f"{name}-{graph.fingerprint[:12]}.json"))
        paths[-1].write_text(json.dumps(graph.document, indent=1, sort_keys=True) + "\n")
    return paths


def assert_compatible(flows: Flows, folder: str | os.PathLike[str]) -> None:
    """Fail, saying which runs, if a worker with `flows` would suspend runs of a recorded release.

    Give all the versions of a flow that the worker will hold. This does not call `upgrade`.
    """
    __tracebackhide__ = True
    graphs = _graphs(flows)
    names, problems = {graph.name for graph in graphs}, []
    releases = [(path, document) for path, document in _read(folder) if document["name"] in names]
    if not releases:
        raise AssertionError(f"{folder} has no release of {sorted(names)}; see record_release")
    for path, old in releases:
        try:
            verdicts = [_verdict(old, graph) for graph in graphs if graph.name == old["name"]]
        except (LookupError, TypeError, AttributeError) as error:
            raise InvalidArgument(f"{path} is not a flow's document ({error!r})") from None
        if all(verdicts):
            problems.append(f"{path.name}: {verdicts[-1]}")
    if problems:
        remedy = (
            "Keep that version in the worker, or delete its file once none of its runs is left."
        )
        raise AssertionError(printable("\n".join(["runs would be suspended:", *problems, remedy])))


def _verdict(old: Json, new: Graph) -> str | None:
    if fingerprint_of(old) == new.fingerprint:
        return None
    graph = Graph(old, _blank_settings(old, new))
    # A document does not tell what its own upgrade= took, so only the new flow's counts.
    lineage = Lineage().with_graph(graph).with_graph(new)
    if not lineage.is_older(graph, new):
        return f"every unfinished run would wait, since {NEWER}"
    return ", and ".join(transition(lineage, graph, new).risks) or None


def _blank_settings(document: Json, like: Graph) -> Json:
    """A release's file has no settings, and the verdict needs none of the old ones."""
    records = document["records"]
    return like.settings | {
        "defaults": [{} for _ in records],
        "defaulted": [[] for _ in records],
        "declared": [list(record["fields"]) for record in records],
        **{key: {} for key in ("undos", "former_nodes", "former_signals")},
        **{key: [] for key in ("upgrades", "limits")},
    }


def _graphs(flows: Flows) -> list[Graph]:
    several = [flows] if isinstance(flows, Definition) else flows
    return [program.graph for program in programs(several).values()]


def _read(folder: str | os.PathLike[str]) -> Iterator[tuple[Path, Json]]:
    for path in sorted(Path(folder).glob("*.json")):
        try:
            document = json.loads(path.read_bytes())
            check_document(document)
        except (ValueError, LookupError, TypeError) as error:
            raise InvalidArgument(f"{path} is not a flow's document ({error!r})") from None
        yield path, document
