"""The draft in which `decide` builds a moment."""

from collections.abc import Sequence

from stepwell.errors import Failure
from stepwell.graph.graph import Graph
from stepwell.machine.evolve import apply, copy
from stepwell.machine.model.events import Event
from stepwell.machine.model.messages import Content, Message
from stepwell.machine.model.moment import Moment
from stepwell.machine.model.run import Run
from stepwell.values.shape import Json


class RunFailure(Exception):
    """Raised inside `decide` when an update cannot commit, so that the run fails instead."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure
        self.wait: int | None = None
        """The visit of the wait that was ending, if one was."""


class Draft:
    """Keeps `run` equal to the fold of `events`, so that a moment cannot disagree with itself."""

    __slots__ = (
        "base",
        "children",
        "events",
        "graph",
        "horizon",
        "inbox_size",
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
        self.inbox_size: int | None = None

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
            self.inbox_size,
        )
