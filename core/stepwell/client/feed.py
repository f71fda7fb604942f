"""A scope's committed moments, as a source, and for observers."""

import re
from datetime import datetime

import attrs

from stepwell.client.ops import Op
from stepwell.client.receivers import Page, Source
from stepwell.client.store import Mark, Store
from stepwell.errors import DecodeError, InvalidArgument, NewerFormat, OffsetExpired
from stepwell.format import load_events
from stepwell.machine.model.events import Event
from stepwell.times import to_datetime

_PAGE = 200
_CURSOR = re.compile(r"([0-8]?\d{1,18}):(\d{1,18}):(\d{1,19}):(.+)")


@attrs.frozen
class Committed:
    """A committed moment, with its run."""

    scope: str
    run_id: str
    flow: str
    revision: int
    at: datetime
    events: tuple[Event, ...]


@attrs.frozen
class FeedEntry(Committed):
    """`client.feed(entry.cursor)` goes on after it."""

    cursor: str
    damage: str | None = None
    """Why the moment cannot be read, if it cannot. It then has no `events`."""


class FeedSource(Source[FeedEntry]):
    def __init__(self, store: Store, scope: str, cursor: str | None) -> None:
        self._store, self._mark = store, Mark("feed", scope, "", 0)
        self._pruned: int | None = None
        """How far pruning had come when this reader last looked."""
        self.label = f"the feed of scope {scope!r}"
        if cursor is not None:
            if not (
                isinstance(cursor, str)
                and cursor.isprintable()
                and (m := _CURSOR.fullmatch(cursor))
            ):
                raise InvalidArgument("feed takes the cursor of one of its entries, or None")
            self._mark = Mark("feed", scope, m[4], int(m[2]), int(m[1]))
            self._pruned = int(m[3])

    def read(self) -> Op[Page[FeedEntry]]:
        page = yield from self._store.feed(self._mark, _PAGE)
        if self._pruned is not None and page.pruned > max(self._pruned, self._mark.position):
            raise OffsetExpired(f"{self.label} has lost moments to pruning that were still unread")
        rows, self._pruned = page.rows, page.pruned
        entries: list[FeedEntry] = []
        for mark, flow, moment in rows:
            events: tuple[Event, ...] = ()
            damage = None
            try:
                events = tuple(load_events(moment.format, moment.events))
            except NewerFormat:
                if not entries:
                    raise
                rows = rows[: len(entries)]  # The next read meets it first.
                break
            except DecodeError as error:
                damage = str(error)
            head = mark.scope, mark.name, flow, moment.revision, to_datetime(moment.at)
            cursor = f"{mark.position}:{mark.after}:{page.pruned}:{mark.name}"
            entries.append(FeedEntry(*head, events, cursor, damage))
        self._mark = rows[-1][0] if rows else self._mark
        return Page(entries, more=len(rows) == _PAGE, held_back=page.held_back)

    def mark(self) -> Mark:
        return self._mark
