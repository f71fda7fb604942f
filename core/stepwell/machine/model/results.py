"""What a node returned or raised, in stored form. Times are microseconds."""

import attrs

from stepwell.errors import Failure
from stepwell.graph.graph import OK
from stepwell.machine.model.patches import Change
from stepwell.values.shape import Json


@attrs.frozen
class Deadline:
    micros: int
    relative: bool = False
    """Whether `micros` counts from when the wait opens."""


@attrs.frozen
class StoredQuestion:
    id: str | None
    field: str
    prompt: str
    data: Json = None


@attrs.frozen
class Callee:
    """A flow that children run, and the field, if any, that takes each one's result."""

    flow: str
    fingerprint: str
    into: str | None = None
    node: str | None = None
    """An activity's one node. Scheduling it at the start spares each child a commit."""


@attrs.frozen
class Calls:
    """Children to start. `inputs` has a pair for each: its callee's position, and its state."""

    callees: tuple[Callee, ...]
    inputs: Json
    into: str | None = None
    errors: str | None = None
    limit: int | None = None
    trace: str | None = None
    """The trace context that the children start in."""


@attrs.frozen
class WaitRequest:
    """What a node asked to wait for."""

    signals: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    question: StoredQuestion | None = None
    calls: Calls | None = None
    sleep: Deadline | None = None
    timeout: Deadline | None = None


@attrs.define
class Onward:
    """What a workflow's function did after a node's step: it came to the await `node`, or ended.

    If it ended in `failure`, there are no `changes`.
    """

    node: str | None = None
    changes: tuple[Change, ...] = ()
    wait: WaitRequest | None = None
    """What it awaits there, unless that is a step."""
    failure: Failure | None = None


@attrs.define
class NodeResult:
    """What one node returned or raised. A whole run ends in a `RunOutcome`.

    It is never changed. It is not frozen because every step makes one, and that would be slower.
    """

    outcome: str = OK
    writes: dict[str, Json] = attrs.Factory(dict)
    replaced: tuple[str, ...] = ()
    """The written fields whose reducers are bypassed."""
    wait: WaitRequest | None = None
    failure: Failure | None = None
    size: int = 0
    published: tuple[tuple[str, Json], ...] = ()
    """Items for named streams. Like writes, they count only if the superstep commits."""
    onward: Onward | None = None
