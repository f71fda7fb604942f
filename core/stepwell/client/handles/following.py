"""A run's history and its nodes' output, as sources for receivers."""

from collections.abc import Hashable
from typing import Any

from stepwell.client.descriptions import HistoryEntry
from stepwell.client.handles.base import BaseHandle
from stepwell.client.handles.reads import entries
from stepwell.client.items import Emitted, read_emitted
from stepwell.client.ops import Op
from stepwell.client.receivers import Page, Source
from stepwell.client.store import Mark, output_stream
from stepwell.client.streams import ItemSource
from stepwell.client.trail import Trail
from stepwell.errors import HistoryLost, InvalidArgument
from stepwell.limits import check_position

_MOMENTS = 200


class HistorySource(Source[HistoryEntry]):
    def __init__(self, run: BaseHandle[Any, Any], after: int) -> None:
        self._run, self._after = run, check_position("after", after)
        self._trail = Trail(self._after)
        self.label = f"the history of run {run.id!r}"

    def read(self) -> Op[Page[HistoryEntry]]:
        header = yield from self._run._header()
        if (yield from self._trail.was_cut(header.timeline, self._is_intact)):
            self._after = self._trail.end or 0
            raise HistoryLost(
                f"a failover has lost moments of {self.label} that were received; their revisions "
                "are used again, and this receiver goes back to before them",
                self._after,
            )
        if self._after > header.revision:
            raise InvalidArgument(f"{self.label} ends at {header.revision}, before {self._after}")
        has_more = self._after < header.revision
        found = (yield from entries(self._run, self._after, _MOMENTS)) if has_more else []
        if found:
            self._after = found[-1].revision
            self._trail.add(self._after, found[-1].at)
        more = self._after < header.revision
        return Page(found, more, closed=header.ended and not more)

    def _is_intact(self, revision: int, at: Hashable) -> Op[bool]:
        found = yield from entries(self._run, revision - 1, 1)
        return bool(found) and (found[0].revision > revision or found[0].at == at)

    def mark(self) -> Mark:
        return Mark("moments", self._run.scope, self._run.id, self._after)


class OutputSource(ItemSource[Emitted]):
    def __init__(self, run: BaseHandle[Any, Any], after: int | None) -> None:
        super().__init__(run._store, run.scope, output_stream(run.id), after, read_emitted)
        self._unchecked: BaseHandle[Any, Any] | None = run
        self.label = f"the stream of run {run.id!r}"

    def read(self) -> Op[Page[Emitted]]:
        if self._unchecked:
            yield from self._unchecked._header()
            self._unchecked = None
        return (yield from super().read())
