"""The commands that `decide` takes."""

from collections.abc import Collection, Sequence
from typing import TypeAlias

import attrs

from stepwell.graph.graph import Graph
from stepwell.graph.lineage import Lineage
from stepwell.machine.model.messages import Message, UnreadMessage
from stepwell.machine.model.results import NodeResult
from stepwell.machine.model.run import NO_OPTIONS, Run, StartOptions, Visit
from stepwell.values.shape import Json


@attrs.define
class AttemptReport:
    """A driver's report of one attempt. `visit` is as it was when the attempt began."""

    visit: Visit
    result: NodeResult
    final: bool = False
    """A failure is not to be retried."""
    harmless: bool = False
    """A failure is known to have left the node's effect undone."""


@attrs.define
class Rejections:
    """Why the flow's code refuses some signals, by message number, and answers, by visit."""

    messages: dict[int, str]
    answers: dict[int, str]


@attrs.define
class Start:
    state: Json
    trace: str | None = None
    options: StartOptions = NO_OPTIONS


@attrs.define
class Fork:
    """Start a run where `source` stood at the time `at`, and apply `writes` to its state."""

    source: Run
    at: int
    writes: NodeResult
    options: StartOptions
    undone: Collection[str] = ()
    """The nodes that were done by then, and have been undone since."""
    repeated: Collection[str] = ()
    """The once-effects that may have happened since, and that the fork could repeat."""
    accepted: Collection[str] = ()
    """Those of either kind that the caller has named."""


@attrs.define
class RetryRun:
    """Let a failed run go on from `before`, and wait again for these (visit, index) children."""

    before: Run
    children: Collection[tuple[int, int]]
    reason: str | None = None
    actor: str | None = None


@attrs.define
class Advance:
    """The holder's command: take these reports and messages, and fire the timers that are due.

    After a lost race or a lost reply the same command may be given again: a report for an attempt
    that the run has left behind is ignored.
    """

    reports: Sequence[AttemptReport] = ()
    messages: Sequence[Message] = ()
    left_behind: int | None = None
    """The earliest stamp among the messages that did not fit into `messages`."""
    rejections: Rejections | None = None
    holder: int = 0
    """The token of the claim. It differs each time that a driver takes the run."""
    running: Collection[str] = ()
    """The nodes that have yet to report."""
    staying: bool = True
    """Whether the holder will attempt what this moment makes due."""
    inherited: bool = False
    """The last holder vanished without giving the run up."""
    stall: str | None = None
    """What made the last holder stand still, if it did not die."""
    abandoned: Collection[str] = ()
    """Nodes whose reports this holder has stopped waiting for."""
    alone: bool = False
    """The holder runs nothing else."""
    mismatch: str | None = None
    """Why the holder's code cannot serve the run, if it cannot."""
    history_lost: bool = False
    """A failover may have lost permits of this run, so it must not be given any."""
    closed_streams: Collection[str] = ()
    """Named streams that are known to take no more items."""


@attrs.define
class Adopt:
    """Move the run to the graph that this is decided with."""

    moved: Run
    """The run with its state and its place in that graph."""
    upgraded: bool
    renamed: dict[str, str] = attrs.Factory(dict)
    signals: Sequence[Message] = ()
    """The inbox's signals in their new form, if they must be taken with the move to get it."""
    rejections: Rejections | None = None
    actor: str | None = None
    inbox_size: int | None = None
    """How many messages it was made with, if that graph could misread a signal beyond those."""


@attrs.define
class Answer:
    question: str
    visit: int
    """A loop may ask under one id again. The answer is for the wait that its sender saw."""
    value: Json
    inbox: Sequence[UnreadMessage] = ()
    """The run's unread messages, one of which may have closed the question already."""
    actor: str | None = None


@attrs.define(kw_only=True)
class Intervention:
    """What every command from an operator carries."""

    reason: str | None = None
    actor: str | None = None
    expected_revision: int | None = None


@attrs.define
class Suspend(Intervention):
    pass


@attrs.define
class Release(Intervention):
    deployed: Sequence[Graph] = ()
    """The versions of the run's flow that live workers hold."""
    lineage: Lineage = attrs.Factory(Lineage)


@attrs.define
class Resolve(Intervention):
    """Settle the stuck visit with `result`, or with None have it attempted again."""

    visit: Visit
    result: NodeResult | None


@attrs.define
class Terminate(Intervention):
    pass


Command: TypeAlias = (
    Start | Fork | RetryRun | Advance | Adopt | Answer | Suspend | Release | Resolve | Terminate
)
