"""Moments, snapshots, messages and the rest, to JSON text and back.

The format of a moment or a snapshot is stored beside its text. A message, a result, an outcome or a
schedule names its format under the key `format`, unless that is 1.
"""

import json
from collections.abc import Iterable, Sequence
from typing import TypeAlias, TypeVar

import attrs
import cattrs

from stepwell.errors import DecodeError
from stepwell.format.codec import Codec, codec_of, in_oldest_format
from stepwell.format.events import EVENTS
from stepwell.format.records import MESSAGES
from stepwell.graph.graph import Graph
from stepwell.machine.evolve import fold
from stepwell.machine.model.events import Event
from stepwell.machine.model.messages import Content, RunOutcome
from stepwell.machine.model.results import NodeResult
from stepwell.machine.model.run import Run
from stepwell.machine.schedules import Schedule
from stepwell.values.shape import Json
from stepwell.values.text import dumps

T = TypeVar("T")
Stored: TypeAlias = tuple[int, str]
"""A format, and a text in it."""

_TAGS = {layout.cls: tag for tag, layout in EVENTS.items()}
_KINDS = {layout.cls: kind for kind, layout in MESSAGES.items()}
_DAMAGE = (
    cattrs.errors.ForbiddenExtraKeysError,
    cattrs.errors.StructureHandlerNotFoundError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    RecursionError,
)


@attrs.frozen
class StoredMoment:
    revision: int
    at: int
    format: int
    events: str


def dump_events(events: Sequence[Event]) -> Stored:
    format, stored = in_oldest_format(_write_events, events)
    return format, dumps(stored)


def _write_events(codec: Codec, events: Sequence[Event]) -> Json:
    stored = []
    for event in events:  # A plain loop is quickest, and every step runs it.
        stored.append({"event": _TAGS[type(event)], **codec.writer(type(event))(event)})
    return stored


def load_events(format: int, text: str) -> list[Event]:
    reader = codec_of(format, "a stored moment").reader
    try:
        return [reader(EVENTS[event.pop("event")].cls)(event) for event in json.loads(text)]
    except _DAMAGE as error:
        raise DecodeError(f"a stored moment is damaged ({error!r})") from None


def load_run(base: Run, moments: Iterable[Stored], revision: int) -> Run:
    """Fold stored moments onto `base`. They must reach `revision`."""
    try:
        run = fold(base, (load_events(format, text) for format, text in moments))
        run.wake_time()  # Some damage folds, and shows only when the run is used.
    except _DAMAGE as error:
        raise DecodeError(f"the history of run {base.id!r} is damaged ({error!r})") from None
    # A pinned role can store any event, and none may turn its run into another's.
    if (run.scope, run.id) != (base.scope, base.id):
        raise DecodeError(f"the history of run {base.id!r} is damaged (it names another run)")
    if run.revision != revision:
        raise DecodeError(
            f"run {run.id!r} is at revision {revision} but has {run.revision} moments"
        )
    return run


def dump_snapshot(run: Run) -> Stored:
    format, stored = in_oldest_format(_write, run)
    return format, dumps(stored)


def load_snapshot(format: int, text: str) -> Run:
    """A snapshot is only a cache: if this raises, the caller folds the whole history."""
    return _load(Run, text, "snapshot", format)


def dump_content(content: Content) -> tuple[str, str]:
    """A message's kind and text."""
    return _KINDS[type(content)], _dump(content)


def load_content(kind: str, text: str) -> Content:
    # The text is read even if the kind is unknown, since it says whether the kind is newer.
    cls = MESSAGES[kind].cls if kind in MESSAGES else None
    content: Content = _load(cls, text, f"message of the kind {kind!r}")
    return content


def dump_result(result: NodeResult) -> str:
    return _dump(result)


def load_result(text: str) -> NodeResult:
    return _load(NodeResult, text, "result")


def dump_outcome(outcome: RunOutcome) -> str:
    return _dump(outcome)


def load_outcome(text: str) -> RunOutcome:
    return _load(RunOutcome, text, "outcome")


def dump_schedule(schedule: Schedule) -> str:
    return _dump(schedule)


def load_schedule(text: str) -> Schedule:
    return _load(Schedule, text, "schedule")


def dump_emitted(value: Json, node: str, visit: int, attempt: int, execution: str) -> str:
    return dumps([value, node, visit, attempt, execution])


def load_emitted(text: str) -> tuple[Json, str, int, int, str]:
    value, node, visit, attempt, execution, *_ = json.loads(text)
    return value, node, visit, attempt, execution


def check_document(document: Json) -> None:
    """Raise `NewerFormat` if a later version wrote this flow's document."""
    codec_of(document["format"], f"the document of flow {document['name']!r}")


def load_graph(document: Json, settings: Json) -> Graph:
    check_document(document)
    if settings["defaults"] is None:  # A role that is pinned to a scope is not shown them.
        settings = settings | {"defaults": [{} for _ in document["records"]]}
    return Graph(document, settings)


def _write(codec: Codec, value: object) -> Json:
    return codec.writer(type(value))(value)


def _dump(value: object) -> str:
    format, stored = in_oldest_format(_write, value)
    return dumps(stored if format == 1 else {"format": format, **stored})


def _load(cls: type[T] | None, text: str, what: str, format: int = 1) -> T:
    try:
        stored = json.loads(text)
        codec = codec_of(stored.pop("format", format), f"a stored {what}")
        if cls is None:
            raise LookupError("no format has it")
        value: T = codec.reader(cls)(stored)
    except _DAMAGE as error:
        raise DecodeError(f"a stored {what} is damaged ({error!r})") from None
    return value
