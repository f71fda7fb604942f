"""What handles tell about a run."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import attrs

from stepwell.errors import Failure
from stepwell.graph.graph import Graph
from stepwell.machine.events import Event
from stepwell.machine.run import OpenWait, Run
from stepwell.runtime.store import Loaded
from stepwell.times import to_datetime
from stepwell.values import json_schema
from stepwell.values.containers import ANY

S = TypeVar("S")
Status: TypeAlias = Literal["ready", "running", "waiting", "completed", "failed"]


@attrs.frozen
class Waiting:
    """An open wait, or the pause before a retry. `until` is its deadline, if it has one."""

    node: str
    kind: Literal["sleep", "signal", "question", "retry"]
    until: datetime | None
    signals: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    question: str | None = None


@attrs.frozen
class Question:
    """An open question. An answer must fit `schema`, a JSON Schema, and goes to `field`."""

    id: str
    node: str
    field: str
    schema: dict[str, Any]
    prompt: str
    data: Any
    until: datetime | None
    visit: int
    """Tells this asking from a later one under the same id."""


@attrs.frozen
class HistoryEntry:
    """A committed moment."""

    revision: int
    at: datetime
    events: tuple[Event, ...]


@attrs.frozen
class Description(Generic[S]):
    """A run at one revision. `unread` counts the signals that no wait has taken."""

    id: str
    flow: str
    fingerprint: str
    status: Status
    revision: int
    waits: tuple[Waiting, ...]
    unread: int
    failure: Failure | None
    _decode: Callable[[], S] = attrs.field(repr=False, eq=False)

    @property
    def state(self) -> S:
        """The committed state. It is decoded on use, so the rest can be read if that fails."""
        return self._decode()


def describe(loaded: Loaded, decode: Callable[[], S]) -> Description[S]:
    run = loaded.run
    waits = [_waiting(wait) for wait in run.waits.values()] + [
        Waiting(visit.node, "retry", to_datetime(visit.retry_at))
        for visit in run.visits.values()
        if visit.retry_at > loaded.now and not visit.result and not run.ending
    ]
    return Description(
        id=run.id,
        flow=run.flow,
        fingerprint=run.fingerprint,
        status=_status(loaded),
        revision=run.revision,
        waits=tuple(waits),
        unread=len(run.mailbox) + len(loaded.inbox),
        failure=run.failure,
        decode=decode,
    )


def _status(loaded: Loaded) -> Status:
    if loaded.run.ending:
        return loaded.run.ending
    time = loaded.run.wake_time()
    if not loaded.inbox and (time is None or time > loaded.now):
        return "waiting"
    return "running" if loaded.claimed else "ready"


def _until(wait: OpenWait) -> datetime | None:
    return None if wait.deadline is None else to_datetime(wait.deadline)


def _waiting(wait: OpenWait) -> Waiting:
    question = wait.question.id if wait.question else None
    kind: Any = "question" if question else "signal" if wait.signals else "sleep"
    return Waiting(wait.node, kind, _until(wait), wait.signals, wait.unless, question)


def questions(graph: Graph, run: Run) -> list[Question]:
    return [
        Question(
            id=asked.id or "",
            node=wait.node,
            field=asked.field,
            schema=ANY.decode(json_schema(graph.fields[asked.field].write)),
            prompt=asked.prompt,
            data=ANY.decode(asked.data),
            until=_until(wait),
            visit=wait.visit,
        )
        for wait in run.waits.values()
        if (asked := wait.question) and not wait.answer
    ]
