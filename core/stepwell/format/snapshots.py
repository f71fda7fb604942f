"""When a snapshot of a run is worth storing."""

import attrs

from stepwell.format.texts import Stored, dump_snapshot
from stepwell.machine import Run

_SNAPSHOT_AFTER = 32_768
_MOMENT_COST = 256
"""Reading and folding a moment costs about as much as parsing this many more bytes."""
LARGEST_RUN = 256 * 2**20
"""A run that is larger is never stored whole, as a snapshot or as a baseline."""


@attrs.define
class LoadCost:
    """What it would take to load a run, which says when a snapshot saves real work."""

    cost: int = 0
    _next_try: int = _SNAPSHOT_AFTER

    @classmethod
    def of_snapshot(cls, text: str) -> "LoadCost":
        return cls(len(text), _SNAPSHOT_AFTER + 2 * len(text))

    def add(self, events: str) -> None:
        self.cost += len(events) + _MOMENT_COST

    def snapshot(self, run: Run) -> Stored | None:
        """A snapshot of `run`, if that halves the cost.

        Each try doubles the cost at which the next is made, so their total time stays linear.
        """
        if self.cost < self._next_try:
            return None
        format, text = dump_snapshot(run)
        worthwhile = 2 * len(text) <= min(self.cost, 2 * LARGEST_RUN)
        if worthwhile:
            self.cost = len(text)
        self._next_try = _SNAPSHOT_AFTER + 2 * self.cost
        return (format, text) if worthwhile else None
