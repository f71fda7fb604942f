"""A moment, and the draft in which `decide` builds one."""

import enum
from collections.abc import Sequence

import attrs

from stepwell.errors import Failure
from stepwell.graph.graph import Graph
from stepwell.machine.events import Event
from stepwell.machine.evolve import apply, copy
from stepwell.machine.messages import Content, Message
from stepwell.machine.run import Run
from stepwell.values.shape import Json


class Disposition(enum.Enum):
    CONTINUE = "continue"
    WAKE = "wake"
    """Come back at `run.wake_time()`, or sooner for a message."""
    WAIT = "wait"
    DONE = "done"


@attrs.define
class Moment:
    """One transition, to be stored whole or not at all. With no events, nothing happened."""

    expected_revision: int
    events: Sequence[Event]
    run: Run
    """The fold of `events`."""
    at: int
    children: Sequence["Moment"] = ()
    """The first moments of the runs that it starts."""
    messages: Sequence[tuple[str, Content]] = ()
    """What it puts into the inboxes of other runs of the scope, by their ids."""
    items: Sequence[tuple[str, Json]] = ()
    """What it adds to named streams."""
    taken: Sequence[Message] = ()
    """The messages that leave the inbox. If that has a `Stop` besides, the moment is void."""
    horizon: int | None = None
    """Void the moment if the inbox has another message stamped up to then: it beat a timeout."""

    @property
    def disposition(self) -> Disposition:
        time = self.run.wake_time()
        if time is None:
            return Disposition.DONE if self.run.ending else Disposition.WAIT
        return Disposition.CONTINUE if time <= self.at else Disposition.WAKE


class Halt(Exception):
    """The update in hand cannot commit, and the run fails."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure
        self.wait: int | None = None
        """The wait whose end the update was, if any."""


class Draft:
    """Keeps `run` equal to the fold of `events`, so that a moment cannot disagree with itself."""

    __slots__ = (
        "base",
        "children",
        "events",
        "graph",
        "horizon",
        "items",
        "messages",
        "now",
        "run",
        "taken",
    )

    def __init__(self, graph: Graph, run: Run, now: int) -> None:
        self.graph, self.base, self.now = graph, run, now
        self.run = copy(run)
        self.events: list[Event] = []
        self.children: list[Moment] = []
        self.messages: list[tuple[str, Content]] = []
        self.items: list[tuple[str, Json]] = []
        self.taken: Sequence[Message] = ()
        self.horizon: int | None = None

    def emit(self, event: Event) -> None:
        apply(self.run, event)
        self.events.append(event)

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` events."""
        kept, self.events, self.run = self.events[:length], [], copy(self.base)
        for event in kept:
            self.emit(event)

    def moment(self) -> Moment:
        if self.events:
            self.run.revision += 1
        return Moment(
            self.base.revision,
            self.events,
            self.run,
            self.now,
            self.children,
            self.messages,
            self.items,
            self.taken,
            self.horizon,
        )
