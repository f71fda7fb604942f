"""What clients and handles need from a place that keeps runs."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import attrs

from stepwell.client.ops import Op
from stepwell.client.search import RunSummary, Search
from stepwell.errors import RunNotFound
from stepwell.execution.telemetry import Telemetry
from stepwell.format import StoredMoment
from stepwell.graph.graph import Graph
from stepwell.graph.lineage import Lineage
from stepwell.machine import Moment, Run
from stepwell.machine.model.commands import Terminate
from stepwell.machine.model.messages import Message, RunOutcome, Signalled, Stop, UnreadMessage
from stepwell.machine.model.results import NodeResult
from stepwell.machine.model.run import CHILD_MARK
from stepwell.machine.schedules import Schedule
from stepwell.machine.status import Status, status_of

T = TypeVar("T")
CANCEL_ID = "\ncancel"
"""No signal can have this id, which is not printable."""


@attrs.define
class Header:
    """What a store knows of a run without folding it."""

    flow: str
    fingerprint: str
    revision: int = 0
    ended: bool = False
    timeline: int | None = None
    """It changes with a failover, which may have lost the latest commits."""

    @classmethod
    def of(cls, run: Run) -> "Header":
        return cls(run.flow, run.fingerprint, run.revision, bool(run.ending))


@attrs.frozen
class Mark:
    """A reader's position: in a stream's `items`, a run's `moments`, or a scope's `feed`.

    In a feed it is after the revision `after` of the run `name`, which stands at `position`.
    """

    kind: Literal["items", "moments", "feed"]
    scope: str
    name: str
    after: int
    position: int = 0
    settled: bool = False
    """In a feed, count only what no open transaction holds back."""


@attrs.frozen
class FeedPage:
    rows: Sequence[tuple[Mark, str, StoredMoment]]
    """Each moment with its place and its flow."""
    held_back: bool = False
    pruned: int = 0
    """The last position at which a moment has been pruned."""


@attrs.frozen
class StoredItem:
    offset: int
    at: int
    text: str


@attrs.frozen
class StoredItems:
    """`head` is the last offset that the stream has given out."""

    items: Sequence[StoredItem]
    head: int
    closed: bool
    queued: bool = False
    """Whether more have committed and have yet to get their offsets."""
    timeline: int | None = None


def output_stream(run_id: str) -> str:
    """The name of the stream that a run's nodes emit to. No named stream can have it."""
    return CHILD_MARK + run_id


def run_of_stream(name: str) -> str | None:
    """The inverse of `output_stream`. None for a named stream."""
    return name[1:] if name.startswith(CHILD_MARK) else None


@attrs.frozen
class LateResult:
    node: str
    attempt: int
    at: int
    result: NodeResult


@attrs.frozen
class LoadedRun:
    """A folded run, with what only its store knows about it."""

    run: Run
    now: int
    claimed: bool
    inbox: Sequence[UnreadMessage]
    evidence: Sequence[LateResult] = ()
    limited: bool = False
    """Whether it waits at a gate."""

    @property
    def status(self) -> Status:
        return status_of(
            self.run,
            self.now,
            claimed=self.claimed,
            limited=self.limited,
            has_messages=bool(self.inbox),
        )


@attrs.frozen
class Outgoing:
    """A message that has been checked against `graph`. Equal contents have equal digests."""

    graph: Graph
    content: Signalled | Stop
    id: str
    digest: str
    named: bool = True
    """Whether its sender chose the id, and so may come back with it at any time."""


@attrs.frozen
class StoredSchedule:
    schedule: Schedule
    token: int
    """Differs for each write."""


Receipt: TypeAlias = Literal["stale", "duplicate", "conflict", "terminal", "full", "accepted"]
"""Tested in that order. `stale`: the run is gone, or has another graph.

Only a signal finds a run `full`.
"""
AckVerdict: TypeAlias = Literal["moved", "passed", "short", "lost"]
"""`passed`: it was there already. `short`: it is before `base`. `lost`: the item is not there."""


class Store(Protocol):
    telemetry: Telemetry | None

    def within(self, conn: Any, op: Op[T]) -> Op[T]:
        """Run `op` in the caller's transaction, if there is a `conn`."""

    def new_id(self) -> str: ...

    def now(self) -> Op[int]:
        """The store's time, which every duration counts from."""

    def recent_time(self) -> Op[int]:
        """About `now`, mostly without asking. It is good for a stamp, and not for a timer."""

    def stopwatch(self) -> int:
        """Microseconds from some instant, on a clock that never jumps."""

    def graph(self, fingerprint: str) -> Op[Graph]: ...

    def latest_graph(self, flow: str) -> Op[Graph | None]: ...

    def register(self, graph: Graph) -> Op[None]: ...

    def create(self, graph: Graph, moments: Sequence[Moment]) -> Op[list[StoredMoment | None]]:
        """Commit first moments, whose ids differ. For a taken id, gives that run's first moment."""

    def header(self, scope: str, id: str) -> Op[Header | None]: ...

    def load(
        self, scope: str, ids: Sequence[str], *, readable: bool = False
    ) -> Op[list[LoadedRun | None]]:
        """None for a run that does not exist, and with `readable` for one that cannot be read."""

    def children(self, scope: str, id: str) -> Op[list[tuple[str, str]]]:
        """Each child's id and flow, oldest first."""

    def descendants(
        self, run: Run, which: Literal["asking", "suspended"], limit: int | None
    ) -> Op[list[str]]:
        """Their ids, oldest first."""

    def deployed(self, flow: str) -> Op[list[Graph]]:
        """The versions that live workers hold."""

    def lineage(self, flow: str) -> Op[Lineage]: ...

    def messages(self, scope: str, id: str) -> Op[Sequence[Message]]:
        """The run's inbox, with its contents."""

    def adopt(self, graph: Graph, moment: Moment) -> Op[bool]:
        """Commit a run's move to `graph`. False if the run has moved on, or a worker holds it."""

    def moments(
        self, scope: str, id: str, after: int, limit: int | None
    ) -> Op[list[StoredMoment]]: ...

    def histories(self, scope: str, ids: Sequence[str]) -> Op[list[list[StoredMoment]]]:
        """All the moments of each."""

    def send(self, scope: str, id: str, message: Outgoing) -> Op[Receipt]: ...

    def command(
        self, graph: Graph, loaded: LoadedRun, decide: Callable[[LoadedRun], Moment]
    ) -> Op[bool]:
        """Hold the run still, bring `loaded` up to date, and commit what `decide` makes of it.

        False if that has no events.
        """

    def terminate_damaged(self, scope: str, id: str, command: Terminate) -> Op[bool]:
        """End a run whose history cannot be read. False if it has ended already."""

    def retry_run(self, moments: Sequence[tuple[Graph, Moment]]) -> Op[bool]:
        """Commit to runs that have ended, all or none, and forget the cancels that they were sent.

        False if one of them has moved on.
        """

    def find(self, scope: str, search: Search) -> Op[list[RunSummary]]:
        """Newest first."""

    def schedules(self, scope: str, name: str | None) -> Op[list[StoredSchedule]]:
        """The one of that name, or all by name."""

    def save_schedule(
        self,
        schedule: Schedule,
        token: int | None,
        started: tuple[Graph, Sequence[Moment]] | None,
    ) -> Op[bool]:
        """Store it and start those runs, unless it has been written since it had `token`."""

    def delete_schedule(self, scope: str, name: str) -> Op[None]: ...

    def publish(self, scope: str, stream: str, id: str, text: str) -> Op[Receipt]: ...

    def close_stream(self, scope: str, stream: str) -> Op[None]: ...

    def items(self, scope: str, stream: str, after: int, limit: int) -> Op[StoredItems]:
        """At least one if there is any, but fewer than `limit` if they are large."""

    def position(self, scope: str, stream: str, consumer: str) -> Op[int | None]:
        """The consumer's last ack, if any. From now on, pruning keeps the items after it."""

    def forget_consumer(self, scope: str, stream: str, consumer: str) -> Op[None]: ...

    def ack(
        self, scope: str, stream: str, consumer: str, item: tuple[int, int], base: int
    ) -> Op[AckVerdict]:
        """Move the consumer's position to `item`, which is an offset and its time."""

    def feed(self, mark: Mark, limit: int) -> Op[FeedPage]: ...

    def park(self, mark: Mark, timeout: float | None) -> Op[bool]:
        """Until there is something after `mark`, or it is closed. False after `timeout`."""

    def wait(
        self, scope: str, id: str, timeout: float | None
    ) -> Op[tuple[Header, RunOutcome | None] | None]:
        """Park until the run ends or `timeout` passes. Gives its outcome if that is at hand."""


def existing(found: T | None, scope: str, id: str) -> T:
    """What a store has found of a run, if it has found any."""
    if found is None:
        raise RunNotFound(f"scope {scope!r} has no run {id!r}")
    return found
