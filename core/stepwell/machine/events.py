"""The events of a run's history. Values are in their stored JSON form; times are microseconds."""

from typing import Literal, TypeAlias

import attrs

from stepwell.errors import Failure
from stepwell.graph.graph import OK
from stepwell.machine.run import OpenWait, Reply, Result, Sent
from stepwell.values.shape import Json


@attrs.frozen
class Started:
    """The run exists, with its input as its state."""

    flow: str
    fingerprint: str
    at: int
    state: Json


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


@attrs.frozen
class Returned:
    """A node has its final result, which stays hidden until its siblings have theirs."""

    node: str
    result: Result


@attrs.frozen
class Change:
    """`set` the field, `append` items, `trim` so many off the front, or `put` (key, item)s."""

    op: Literal["set", "append", "trim", "put"]
    field: str
    value: Json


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
    """The sources that a join now has. None are left once it has fired."""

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
    signal: Sent


@attrs.frozen
class Dropped:
    """A signal with `keep=False` found no wait."""

    number: int


@attrs.frozen
class Answered:
    """A question's answer was accepted."""

    visit: int
    question: str
    answer: Reply


@attrs.frozen
class Completed:
    """Nothing could run and no wait was open."""


@attrs.frozen
class Failed:
    """The run failed, and its waits closed."""

    failure: Failure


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
    | Completed
    | Failed
)
