"""The in-memory records of runs and streams."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from stepwell.client.store import LateResult, StoredItem
from stepwell.execution.claim import Claim
from stepwell.machine import Run
from stepwell.machine.model.events import Event
from stepwell.machine.model.messages import Message
from stepwell.machine.model.results import NodeResult


class MemoryMoment(NamedTuple):
    revision: int
    at: int
    events: Sequence[Event]


@attrs.define(eq=False)
class MemoryRun:
    run: Run
    claim: Claim | None = None
    """The worker's last one. If that has ended, the next takes over its decoded state."""
    log: list[MemoryMoment] = attrs.Factory(list)
    inbox: list[Message] = attrs.Factory(list)
    receipts: dict[str, str] = attrs.Factory(dict)
    children: list["MemoryRun"] = attrs.Factory(list)
    evidence: list[LateResult] = attrs.Factory(list)
    errors: dict[str, BaseException] = attrs.Factory(dict)
    """What each node last raised."""
    turn: int = 0
    """The number of its latest entry in the worker's queue. Older entries are ignored."""
    tickets: dict[str, bool] = attrs.Factory(dict)
    """By gate: whether it has been let through."""
    inherited: bool = False
    """Whether its worker crashed while it held it."""
    unheard: dict[int, NodeResult] = attrs.Factory(dict)
    """By visit: what once-effects came to whose results a test has had lost."""

    @property
    def is_held(self) -> bool:
        return self.claim is not None and self.claim.state != "ended"

    @property
    def is_limited(self) -> bool:
        return not all(self.tickets.values())


@attrs.define
class MemoryStream:
    items: list[StoredItem] = attrs.Factory(list)
    ids: set[str] = attrs.Factory(set)
    consumers: dict[str, int] = attrs.Factory(dict)
    closed: bool = False
