"""What can be put into a run's inbox."""

from typing import TypeAlias

import attrs

from stepwell.errors import Failure
from stepwell.values.shape import Json


@attrs.frozen
class RunOutcome:
    """How a run ended: with `output`, or in `failure`."""

    output: Json = None
    failure: Failure | None = None


@attrs.frozen
class Signalled:
    name: str
    value: Json
    id: str


@attrs.frozen
class ChildOutcome:
    visit: int
    index: int
    outcome: RunOutcome
    size: int
    completed: bool


@attrs.frozen
class Stop:
    """Cancel the run, or with `at_once` terminate it.

    It is urgent: a moment that did not take it is void, so no node starts after it.
    """

    reason: str | None = None
    actor: str | None = None
    at_once: bool = False


Content: TypeAlias = Signalled | ChildOutcome | Stop


@attrs.frozen
class Message:
    """A row of the inbox, stamped by the store when it was sent."""

    number: int
    at: int
    content: Content


@attrs.frozen
class UnreadMessage:
    """A message that has been seen but not read. `signal` is its name, if it is a signal."""

    at: int
    signal: str | None = None
