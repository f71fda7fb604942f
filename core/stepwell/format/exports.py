"""A family's histories as one JSON text, which needs no database to read."""

import json
from collections.abc import Iterable, Mapping, Sequence

import attrs

from stepwell.errors import DecodeError
from stepwell.format.codec import codec_of
from stepwell.format.texts import StoredMoment, load_graph
from stepwell.graph.graph import Graph
from stepwell.values.text import dumps

_FORMAT = 1
"""Of the envelope. Each moment and each document in it has its own."""


@attrs.frozen
class Export:
    scope: str
    graphs: Iterable[Graph]
    histories: Mapping[str, Sequence[StoredMoment]]
    """By id. The run comes first, and each of its descendants after its parent."""


def dump_export(export: Export) -> str:
    runs = {
        id: [[m.revision, m.at, m.format, json.loads(m.events)] for m in moments]
        for id, moments in export.histories.items()
    }
    flows = [[graph.document, graph.settings] for graph in export.graphs]
    return dumps(
        {"format": _FORMAT, "scope": export.scope, "flows": flows, "runs": [*runs.items()]}
    )


def load_export(text: str | bytes) -> Export:
    try:
        stored = json.loads(text.encode() if isinstance(text, str) else text)
        codec_of(stored["format"], "the export")
        histories = {
            id: [StoredMoment(n, at, format, dumps(events)) for n, at, format, events in moments]
            for id, moments in stored["runs"]
        }
        return Export(stored["scope"], [load_graph(*flow) for flow in stored["flows"]], histories)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DecodeError(f"this is not what run.export() gave ({error!r:.200})") from None
