"""What the in-process driver keeps of runs and streams."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from stepwell.machine import Run
from stepwell.machine.events import Event
from stepwell.machine.messages import Message
from stepwell.machine.results import Result
from stepwell.runtime.store import LateResult, StoredItem
from stepwell.runtime.view import View


class Logged(NamedTuple):
    revision: int
    at: int
    events: Sequence[Event]


@attrs.define(eq=False)
class Kept:
    run: Run
    view: View | None = None
    log: list[Logged] = attrs.Factory(list)
    inbox: list[Message] = attrs.Factory(list)
    receipts: dict[str, str] = attrs.Factory(dict)
    children: list["Kept"] = attrs.Factory(list)
    evidence: list[LateResult] = attrs.Factory(list)
    errors: dict[str, BaseException] = attrs.Factory(dict)
    """What each node last raised."""
    turn: int = 0
    """Its one valid entry in the queue."""
    tickets: dict[str, bool] = attrs.Factory(dict)
    """By gate: whether it has been let through."""
    admitted: bool = False
    inherited: bool = False
    """Whether its worker crashed while it held it."""
    unheard: dict[int, Result] = attrs.Factory(dict)
    """By visit: what once-effects came to whose results a test has had lost."""

    @property
    def is_limited(self) -> bool:
        return not all(self.tickets.values())


@attrs.define
class KeptStream:
    items: list[StoredItem] = attrs.Factory(list)
    ids: set[str] = attrs.Factory(set)
    consumers: dict[str, int] = attrs.Factory(dict)
    closed: bool = False
