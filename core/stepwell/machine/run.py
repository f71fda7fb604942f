"""A run, and what it is made of. Times are microseconds since 1970."""

import hashlib
from typing import Literal, TypeAlias
from uuid import UUID

import attrs

from stepwell.errors import Failure
from stepwell.graph.graph import OK
from stepwell.values.shape import Json
from stepwell.values.text import dumps

Ending: TypeAlias = Literal["completed", "failed"]


@attrs.frozen
class Deadline:
    micros: int
    relative: bool = False
    """Whether `micros` counts from when the wait opens."""


@attrs.frozen
class Asked:
    id: str | None
    field: str
    prompt: str
    data: Json = None


@attrs.frozen
class WaitRequest:
    """What a node asked to wait for."""

    signals: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    question: Asked | None = None
    sleep: Deadline | None = None
    timeout: Deadline | None = None


@attrs.frozen
class Result:
    """What one attempt came to."""

    outcome: str = OK
    writes: dict[str, Json] = attrs.Factory(dict)
    replaced: tuple[str, ...] = ()
    """The written fields whose reducers are bypassed."""
    wait: WaitRequest | None = None
    failure: Failure | None = None
    size: int = 0


@attrs.frozen
class Visit:
    """One turn of a node in the current superstep, over all of its attempts."""

    node: str
    number: int
    error: Failure | None = None
    """The failure that an error edge brought here."""
    attempt: int = 1
    retry_at: int = 0
    result: Result | None = None


@attrs.frozen
class Reply:
    value: Json
    at: int


@attrs.frozen
class OpenWait:
    node: str
    visit: int
    opened_at: int
    signals: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    question: Asked | None = None
    deadline: int | None = None
    at_deadline: str = OK
    """The outcome if the deadline comes first."""
    answer: Reply | None = None
    """An accepted answer has won, though the wait ends only between supersteps."""


@attrs.frozen
class Sent:
    """A signal, stamped by the store when it was sent."""

    name: str
    value: Json
    at: int
    id: str


@attrs.define(slots=False)
class Run:
    """A value: only `evolve` assigns to one, and only to a fresh copy."""

    scope: str
    id: str
    revision: int = 0
    flow: str = ""
    fingerprint: str = ""
    started_at: int = 0
    state: dict[str, Json] = attrs.Factory(dict)
    sealed: tuple[str, ...] = ()
    """The `first` fields that have had their write."""
    visits: dict[str, Visit] = attrs.Factory(dict)
    """The current superstep, by node."""
    last_visit: int = 0
    steps: int = 0
    """Supersteps since the last real wait."""
    waits: dict[int, OpenWait] = attrs.Factory(dict)
    """By visit, oldest first."""
    joins: dict[str, tuple[str, ...]] = attrs.Factory(dict)
    """The sources that have reached each half-filled join."""
    mailbox: dict[int, Sent] = attrs.Factory(dict)
    """Signals that no wait has taken yet, by the number of their arrival."""
    last_signal: int = 0
    reached_end: bool = False
    dead_end: str | None = None
    ending: Ending | None = None
    failure: Failure | None = None

    def key(self, visit: int) -> str:
        """The idempotency key of a visit. The start time keeps it fresh if an id is used again."""
        digest = hashlib.sha256(dumps([self.scope, self.id, self.started_at, visit]).encode())
        return str(UUID(bytes=digest.digest()[:16], version=4))

    def wake_time(self) -> int | None:
        """When there is next something to do, unless a message comes first. 0 is at once."""
        if self.ending:
            return None
        if self.visits:
            return min([visit.retry_at for visit in self.visits.values() if not visit.result])
        times = [0 if wait.answer else wait.deadline for wait in self.waits.values()]
        return min([time for time in times if time is not None], default=None)
