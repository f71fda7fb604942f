"""A moment: one transition of a run, as `decide` proposes it and a driver stores it."""

import enum
from collections.abc import Sequence

import attrs

from stepwell.machine.model.events import Event
from stepwell.machine.model.messages import Content, Message
from stepwell.machine.model.run import Run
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
    """The messages that leave the inbox. A `Stop` that is not among them voids the moment."""
    horizon: int | None = None
    """The time of a timeout that fired. An untaken message from before it voids the moment."""
    inbox_size: int | None = None
    """If set, an inbox with more messages than this voids the moment."""

    @property
    def goes_on(self) -> bool:
        """Whether the run has more to do at once."""
        time = self.run.wake_time()
        return time is not None and time <= self.at

    @property
    def disposition(self) -> Disposition:
        if self.run.wake_time() is None:
            return Disposition.DONE if self.run.ending else Disposition.WAIT
        return Disposition.CONTINUE if self.goes_on else Disposition.WAKE
