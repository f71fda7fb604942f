"""The events of a run's history. Values are in their stored JSON form; times are microseconds."""

from typing import TypeAlias

import attrs

from stepwell.errors import Failure
from stepwell.graph.graph import OK
from stepwell.machine.model.messages import RunOutcome
from stepwell.machine.model.patches import Change
from stepwell.machine.model.results import NodeResult
from stepwell.machine.model.run import (
    NO_OPTIONS,
    GivenAnswer,
    MailboxSignal,
    OpenWait,
    Parent,
    Place,
    Run,
    StartOptions,
    SuspensionCode,
    SuspensionReason,
)
from stepwell.values.shape import Json


@attrs.frozen
class Started:
    """The run exists, with its input as its state."""

    flow: str
    fingerprint: str
    at: int
    state: Json
    parent: Parent | None = None
    trace: str | None = None
    options: StartOptions = NO_OPTIONS


@attrs.frozen
class Scheduled:
    """A node is part of the next superstep. `error` is what an error edge brought to it."""

    node: str
    visit: int
    error: Failure | None = None


@attrs.frozen
class Retrying:
    """An attempt failed, and the next is due at `at`."""

    node: str
    failure: Failure
    at: int
    is_undo: bool = False


@attrs.frozen
class Returned:
    """A node has its final result, which stays hidden until its siblings have theirs."""

    node: str
    result: NodeResult


@attrs.frozen
class Patched:
    """The state changed, through a node's writes or the end of its wait."""

    node: str
    changes: tuple[Change, ...]


@attrs.frozen
class Sealed:
    """A `first` field has had its write, or was opened again."""

    field: str
    sealed: bool = True


@attrs.frozen
class Finished:
    """A node's superstep committed, and it did not park."""

    node: str
    outcome: str = OK
    failure: Failure | None = None


@attrs.frozen
class Parked:
    """A node's superstep committed, and its wait opened."""

    wait: OpenWait


@attrs.frozen
class Resumed:
    """A wait ended. `signal` is the number of the signal that it took."""

    node: str
    visit: int
    outcome: str
    signal: int | None = None
    waited: bool = True
    """False if the deadline had passed when the wait opened."""


@attrs.frozen
class Joined:
    """The sources that have reached a join. `arrived` is empty once the join has fired."""

    join: str
    arrived: tuple[str, ...]


@attrs.frozen
class ReachedEnd:
    """An edge reached `END`."""


@attrs.frozen
class DeadEnded:
    """None of a node's `"ok"` edges fired."""

    node: str


@attrs.frozen
class Received:
    """A signal entered the mailbox."""

    number: int
    signal: MailboxSignal


@attrs.frozen
class Dropped:
    """A signal with `keep=False` found no wait, or the flow's code had an `objection` to it."""

    number: int
    objection: str | None = None


@attrs.frozen
class Answered:
    """A question's answer was accepted."""

    visit: int
    question: str
    answer: GivenAnswer
    actor: str | None = None


@attrs.frozen
class Reopened:
    """The flow's code had an `objection` to an answer, and the question is open again."""

    visit: int
    objection: str


@attrs.frozen
class Completed:
    """Nothing could run and no wait was open."""


@attrs.frozen
class Failed:
    """The run's waits closed, and it will end as failed. The end of a `wait` may be the cause."""

    failure: Failure
    wait: int | None = None


@attrs.frozen
class Cancelled:
    """The run's waits closed, and it will end as cancelled."""

    failure: Failure
    reason: str | None = None
    actor: str | None = None


@attrs.frozen
class Unwinding:
    """A cancelled workflow goes on, with the cancel as an exception, so that its handlers run."""


@attrs.frozen
class Withdrawn:
    """A node leaves a superstep that will never commit."""

    node: str


@attrs.frozen
class Closed:
    """A failed or cancelled run has nothing left to wait for or undo, and has ended."""


@attrs.frozen
class Terminated:
    """The run ended at once, as cancelled, with no undo."""

    failure: Failure
    reason: str | None = None
    actor: str | None = None


@attrs.frozen
class ChildrenStarted:
    """The next `count` children of a wait exist."""

    visit: int
    count: int


@attrs.frozen
class ChildEnded:
    """A child's outcome arrived. Its output is a list: a value for each field that takes it."""

    visit: int
    index: int
    outcome: RunOutcome
    at: int
    size: int = 0
    completed: bool = True


@attrs.frozen
class Detached:
    """A wait is ending early, and its children have been cancelled."""

    visit: int


@attrs.frozen
class Settled:
    """All children of a detached wait have ended."""

    visit: int


@attrs.frozen
class Permitted:
    """One holder may make one attempt at a once-effect."""

    node: str
    holder: int


@attrs.frozen
class Stuck:
    """A once-effect's outcome is unknown, or an undo failed for good."""

    node: str
    failure: Failure
    is_undo: bool = False


@attrs.frozen
class Resolved:
    """An operator gave a stuck node its result or, with none, another attempt."""

    node: str
    result: NodeResult | None
    reason: str | None = None
    actor: str | None = None
    is_undo: bool = False


@attrs.frozen
class Owed:
    """If the run fails, this visit is to be undone, on the present state with `changes`."""

    node: str
    visit: int
    changes: tuple[Change, ...] = ()


@attrs.frozen
class Excused:
    """A pending undo is dropped: it is not needed, or is about to be owed on a later state."""

    visit: int


@attrs.frozen
class Doubted:
    """An attempt failed, and may have had its effect. A visit records only the first."""

    node: str


@attrs.frozen
class LeftStanding:
    """Failed visits of these nodes may have had their effects, and will not be undone."""

    nodes: tuple[str, ...]


@attrs.frozen
class Undoing:
    """The newest owed visit, `undoes`, is to be undone by the visit `visit`."""

    node: str
    visit: int
    undoes: int


@attrs.frozen
class Undone:
    """An undo function has returned."""

    node: str
    undoes: int


@attrs.frozen
class Suspended:
    """The run runs no code until this is released."""

    suspension: SuspensionReason


@attrs.frozen
class Released:
    """These reasons for a suspension no longer apply."""

    codes: tuple[SuspensionCode, ...]
    reason: str | None = None
    actor: str | None = None


@attrs.frozen
class Crashed:
    """A worker died while nodes were due, and `next_holder` took over.

    The `interrupted` nodes must finish even if the run is cancelled, so that they can be undone.
    """

    next_holder: int
    interrupted: tuple[str, ...] = ()
    stall: str | None = None
    """If the worker lived but stood still for too long: why, such as "a node held the GIL"."""


@attrs.frozen
class Abandoned:
    """A closing worker left nodes running. The `interrupted` ones must finish, as after a crash."""

    interrupted: tuple[str, ...] = ()


@attrs.frozen
class Isolated:
    """After repeated crashes, the run is being tried in a worker that runs nothing else."""


@attrs.frozen
class Adopted:
    """The run moved to another version of its flow."""

    fingerprint: str
    changes: tuple[Change, ...] = ()
    upgraded: bool = False
    """Whether a function of the user's converted the state."""
    place: Place | None = None
    """What has other names or types in that version. If it has `undo_state`, none is outdated."""
    renamed: dict[str, str] = attrs.Factory(dict)
    """The new name of each node that has one."""
    actor: str | None = None


@attrs.frozen
class Forked:
    """The run is a fork. It becomes `run`, but keeps the state that `Started` gave it."""

    run: Run


@attrs.frozen
class Retried:
    """The run is retried. It becomes `run`, and `changes` take its state back."""

    run: Run
    changes: tuple[Change, ...] = ()
    reason: str | None = None
    actor: str | None = None


@attrs.frozen
class Baseline:
    """The whole run after this moment. It replaces all moments but the first, up to this one."""

    run: Run


Event: TypeAlias = (
    Started
    | Scheduled
    | Retrying
    | Returned
    | Patched
    | Sealed
    | Finished
    | Parked
    | Resumed
    | Joined
    | ReachedEnd
    | DeadEnded
    | Received
    | Dropped
    | Answered
    | Reopened
    | Completed
    | Failed
    | Cancelled
    | Unwinding
    | Withdrawn
    | Closed
    | Terminated
    | ChildrenStarted
    | ChildEnded
    | Detached
    | Settled
    | Permitted
    | Stuck
    | Resolved
    | Owed
    | Excused
    | Doubted
    | LeftStanding
    | Undoing
    | Undone
    | Suspended
    | Released
    | Crashed
    | Abandoned
    | Isolated
    | Adopted
    | Forked
    | Retried
    | Baseline
)
