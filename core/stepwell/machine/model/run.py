"""A run, and what it is made of. Times are microseconds since 1970."""

import hashlib
from collections.abc import Iterator
from typing import Literal, TypeAlias
from uuid import UUID

import attrs

from stepwell.errors import Failure
from stepwell.graph.graph import OK
from stepwell.machine.model.messages import RunOutcome
from stepwell.machine.model.patches import Change
from stepwell.machine.model.results import Calls, NodeResult, StoredQuestion
from stepwell.values.shape import Json
from stepwell.values.text import dumps

Ending: TypeAlias = Literal["completed", "failed", "cancelled"]
EarlierStatus: TypeAlias = Literal["ready", "waiting"]
SuspensionCode: TypeAlias = Literal[
    "operator",
    "epoch_rotated",
    "scope_disabled",
    "definition_mismatch",
    "worker_crashes",
    "effect_unknown",
    "undo_failed",
    "history_lost",
    "damaged",
]
"""Why a run is suspended. Several can apply at once."""

CHILD_MARK = "~"
"""Only a child's id starts with this, so no start can take one."""
ISOLATE_AFTER = 2
SUSPEND_AFTER = 4
"""Crashes in a row under one superstep."""
LONG_AFTER = 100
"""Supersteps without a wait."""
_BIRTHS = 2**26
"""More than the children of one wait."""


@attrs.frozen
class Origin:
    """What a fork was made from."""

    run_id: str
    revision: int


@attrs.frozen
class StartOptions:
    """What a run was started with, besides its input."""

    labels: dict[str, str] = attrs.Factory(dict)
    priority: int = 0
    at: int | None = None
    """No node runs before then."""
    deadline: int | None = None
    origin: Origin | None = None


NO_OPTIONS = StartOptions()


@attrs.define
class Visit:
    """One turn of a node in the current superstep, over all of its attempts.

    It is never changed. It is not frozen because every step makes one, and that would be slower.
    """

    node: str
    number: int
    error: Failure | None = None
    """The failure that an error edge brought here."""
    undoes: int | None = None
    """If this is a call of the node's undo function: the visit that it undoes."""
    attempt: int = 1
    retry_at: int = 0
    permit: int | None = None
    """The one holder that may make this attempt at a once-effect."""
    interrupted: bool = False
    """An attempt was lost in a crash. It may have had its effect, and an undo needs its result."""
    stuck: Failure | None = None
    """Why it cannot go on until it is resolved."""
    result: NodeResult | None = None
    doubtful: bool = False
    """An attempt failed and may have had its effect. Only set if the node can be undone."""

    @property
    def must_finish(self) -> bool:
        """Whether it goes on though the run is cancelled."""
        return self.permit is not None or self.interrupted or self.undoes is not None


@attrs.frozen
class GivenAnswer:
    """The accepted answer to a question."""

    value: Json
    at: int


@attrs.frozen
class Progress:
    """How far a wait's children have come."""

    started: int = 0
    ended: int = 0
    failed: int = 0
    completed: int = 0
    """Includes children whose results were refused: they count as failed, but had their effects."""
    size: int = 0
    last_at: int = 0
    blocks: tuple[tuple[tuple[int, RunOutcome], ...], ...] = ()
    """Each ended child's index and outcome, in blocks so that one more copies little."""
    missing: tuple[int, ...] = ()
    """The indexes of children that a fork has yet to start, though later ones have ended."""

    def running(self) -> list[int]:
        gone = {index for index, _ in self.outcomes()}.union(self.missing)
        return [index for index in range(self.started + len(self.missing)) if index not in gone]

    def upcoming(self, count: int) -> list[int]:
        """The indexes of the next children to start."""
        return [
            *self.missing[:count],
            *range(self.started + len(self.missing), self.started + count),
        ]

    def outcomes(self) -> Iterator[tuple[int, RunOutcome]]:
        return (pair for block in self.blocks for pair in block)


@attrs.frozen
class OpenWait:
    node: str
    visit: int
    opened_at: int
    signals: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    question: StoredQuestion | None = None
    calls: Calls | None = None
    deadline: int | None = None
    at_deadline: str = OK
    """The outcome if the deadline comes first."""
    answer: GivenAnswer | None = None
    """Once set, nothing else can end the wait, though it ends only between supersteps."""
    objection: str | None = None
    """Why the last answer was set aside."""
    progress: Progress = Progress()
    fixed: bool = False
    """Whether the deadline was given as a time, and not as a duration."""
    forked: bool = False
    """Whether its node ran in the run that this one is a fork of."""
    moved: int = 0
    """By how much a retry or a fork has put off its times."""

    def unhandled_failures(self) -> set[int]:
        """The indexes of the children that have failed with no field to take that."""
        has_field = self.calls and self.calls.errors
        return {
            index for index, ended in self.progress.outcomes() if ended.failure and not has_field
        }

    def later(self, delay: int) -> "OpenWait":
        """The wait as if it had opened that much later."""
        deadline = self.deadline if self.deadline is None or self.fixed else self.deadline + delay
        return attrs.evolve(
            self, opened_at=self.opened_at + delay, deadline=deadline, moved=self.moved + delay
        )

    @property
    def unstarted(self) -> int:
        """How many children are yet to start. None are, after a failure with no `errors=` field."""
        if self.calls is None or (self.progress.failed and self.calls.errors is None):
            return 0
        return len(self.calls.inputs) - self.progress.started

    @property
    def startable(self) -> int:
        if self.calls is None or self.calls.limit is None:
            return self.unstarted
        return min(self.unstarted, self.calls.limit - self.progress.started + self.progress.ended)

    @property
    def children_are_done(self) -> bool:
        return (
            bool(self.calls) and not self.unstarted and self.progress.ended == self.progress.started
        )


@attrs.frozen
class MailboxSignal:
    """A signal in the mailbox."""

    name: str
    value: Json
    at: int
    id: str


@attrs.frozen
class Parent:
    """Where a child reports. `ancestors` run from the root to the parent."""

    ancestors: tuple[str, ...]
    visit: int
    index: int
    has_undo: bool = False

    @property
    def birth(self) -> int:
        """Orders a parent's children."""
        return self.visit * _BIRTHS + self.index

    @classmethod
    def of_birth(cls, ancestors: tuple[str, ...], birth: int) -> "Parent":
        return cls(ancestors, birth // _BIRTHS, birth % _BIRTHS)


@attrs.frozen
class PendingUndo:
    """A visit that would have to be undone. `back` has the changes to the previous one's state."""

    node: str
    visit: int
    back: tuple[Change, ...] = ()
    owed: bool = True


@attrs.frozen
class SuspensionReason:
    """One reason for which a run is suspended."""

    code: SuspensionCode
    reason: str
    at: int
    actor: str | None = None
    node: str | None = None


@attrs.frozen
class Place:
    """The parts of a `Run` that name things of its graph. In an event, None is an unchanged one."""

    visits: dict[str, Visit] | None = None
    waits: dict[int, OpenWait] | None = None
    detached: dict[int, OpenWait] | None = None
    joins: dict[str, tuple[str, ...]] | None = None
    mailbox: dict[int, MailboxSignal] | None = None
    dead_end: str | None = None
    pending_undos: tuple[PendingUndo, ...] | None = None
    undo_state: dict[str, Json] | None = None
    suspensions: tuple[SuspensionReason, ...] | None = None
    standing: tuple[str, ...] | None = None


@attrs.define(slots=False)
class Run:
    """The fold of a run's events. Only `evolve.apply` changes one, and only a fresh copy."""

    scope: str
    id: str
    revision: int = 0
    flow: str = ""
    fingerprint: str = ""
    started_at: int = 0
    parent: Parent | None = None
    trace: str | None = None
    """The trace context that it was started in."""
    options: StartOptions = NO_OPTIONS
    adopted: bool = False
    state: dict[str, Json] = attrs.Factory(dict)
    sealed: tuple[str, ...] = ()
    """The `first` fields that have had their write."""
    visits: dict[str, Visit] = attrs.Factory(dict)
    """The current superstep, by node."""
    last_visit: int = 0
    """0 until the edges from START have fired, which a sub-flow or a delayed start puts off."""
    steps: int = 0
    """Supersteps since the last real wait."""
    waits: dict[int, OpenWait] = attrs.Factory(dict)
    """By visit, oldest first."""
    detached: dict[int, OpenWait] = attrs.Factory(dict)
    """Waits that ended before their children did."""
    joins: dict[str, tuple[str, ...]] = attrs.Factory(dict)
    """The sources that have reached each half-filled join."""
    mailbox: dict[int, MailboxSignal] = attrs.Factory(dict)
    """Signals that no wait has taken yet, by the number of their arrival."""
    last_signal: int = 0
    reached_end: bool = False
    dead_end: str | None = None
    pending_undos: tuple[PendingUndo, ...] = ()
    undo_state: dict[str, Json] = attrs.Factory(dict)
    """The state that the newest pending undo would be called with."""
    outdated_undos: int = 0
    """How many of the oldest pending undos format 1 has left with a state of an older version."""
    standing: tuple[str, ...] = ()
    """The nodes, its own or its children's, whose failed visits may have left an effect."""
    crashes: int = 0
    takeover_holder: int | None = None
    """The holder that took over after the last crash."""
    isolated: bool = False
    suspensions: tuple[SuspensionReason, ...] = ()
    status_before: EarlierStatus = "ready"
    """What the run was when it was suspended."""
    closing: Ending | None = None
    """How the run will end, once its nodes and children have stopped and its undos have run."""
    unwinding: Failure | None = None
    """The cancel that has been raised in a workflow's function."""
    ending: Ending | None = None
    failure: Failure | None = None

    def key(self, visit: int) -> str:
        """The idempotency key of a visit. The start time keeps it fresh if an id is used again."""
        digest = hashlib.sha256(dumps([self.scope, self.id, self.started_at, visit]).encode())
        return str(UUID(bytes=digest.digest()[:16], version=4))

    def suspension(self, code: SuspensionCode) -> SuspensionReason | None:
        return next((found for found in self.suspensions if found.code == code), None)

    def outcome(self, output: str | None) -> RunOutcome:
        if self.failure:
            return RunOutcome(failure=self.failure)
        return RunOutcome(self.state if output is None else self.state[output])

    def all_waits(self) -> list[OpenWait]:
        """The open ones, and then the detached."""
        return [*self.waits.values(), *self.detached.values()]

    @property
    def parent_id(self) -> str | None:
        return self.parent.ancestors[-1] if self.parent else None

    @property
    def awaits_children(self) -> bool:
        return any(wait.calls for wait in self.all_waits())

    @property
    def is_asking(self) -> bool:
        return any(wait.question and not wait.answer for wait in self.waits.values())

    @property
    def needs_isolation(self) -> bool:
        return self.crashes >= ISOLATE_AFTER and not self.isolated

    @property
    def can_start_children(self) -> bool:
        return not self.suspensions and any(wait.startable for wait in self.waits.values())

    @property
    def is_beginning(self) -> bool:
        """Whether its first superstep has yet to commit."""
        return not self.last_visit or any(visit.number == 1 for visit in self.visits.values())

    @property
    def queues_last(self) -> bool:
        """Whether it queues behind runs under way. New runs do, and so do loops that never wait."""
        if self.steps >= LONG_AFTER:
            return True
        return not self.parent and not self.closing and (not self.last_visit or self.revision == 1)

    @property
    def deadline(self) -> int | None:
        """When it is to be cancelled. Like any timer, that waits while it is suspended."""
        return None if self.closing or self.suspensions else self.options.deadline

    def is_overdue(self, now: int) -> bool:
        return self.options.deadline is not None and (self.deadline or now + 1) <= now

    def wake_time(self) -> int | None:
        """When there is next something to do, unless a message comes first. 0 is at once."""
        if self.ending or self.suspensions:
            return None
        time = self._work_time()
        if self.options.deadline is None or self.closing:
            return time
        return self.options.deadline if time is None else min(time, self.options.deadline)

    def _work_time(self) -> int | None:
        if self.waits and self.can_start_children:
            return 0
        if self.visits:
            earliest = None
            for visit in self.visits.values():  # A plain loop is quickest, and every step runs it.
                is_live = not visit.result and (not self.closing or visit.must_finish)
                if is_live and (earliest is None or visit.retry_at < earliest):
                    earliest = visit.retry_at
            return earliest or 0
        if not self.waits:
            if self.closing:
                return None if self.detached else 0
            return 0 if self.last_visit else self.options.at or 0
        unread = {signal.name for signal in self.mailbox.values()}
        times = [
            0
            if wait.answer or wait.children_are_done or unread & {*wait.signals, *wait.unless}
            else wait.deadline
            for wait in self.waits.values()
        ]
        return min([time for time in times if time is not None], default=None)
