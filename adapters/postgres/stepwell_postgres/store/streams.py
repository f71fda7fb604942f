"""The part of the `Store` that keeps streams and gives the feed."""

import psycopg

from stepwell.client.ops import Op
from stepwell.client.store import AckVerdict, FeedPage, Mark, Receipt, StoredItem, StoredItems
from stepwell.format import StoredMoment
from stepwell.values.text import dumps
from stepwell_postgres.store import hints
from stepwell_postgres.store.damage import is_unreadable_row
from stepwell_postgres.store.identity import Identity, new_token
from stepwell_postgres.transport.refusals import naming
from stepwell_postgres.transport.requests import MOST_BYTES, Batch, Rows, Watch, call

_Outgoing = tuple[str, dict[str, object], str]
"""An item's scope, its row and its text."""


class PostgresStreams:
    identity: Identity
    """Set by the client or worker when it opens, before any operation runs."""

    def publish(self, scope: str, stream: str, id: str, text: str) -> Op[Receipt]:
        row = {"stream": stream, "id": id, "token": new_token()}
        with naming("item", [id]):
            [receipt] = yield Batch(self._publish, [(scope, row, text)], len(text), scope)
        return receipt  # type: ignore[no-any-return]

    def _publish(self, items: list[_Outgoing]) -> Op[list[Receipt]]:
        scope, receipts = items[0][0], list[Receipt](["accepted"] * len(items))
        batch = dumps([row for _, row, _ in items]), "\n".join([text for *_, text in items])
        for number, receipt in (yield call("publish_items", self.identity.epoch, scope, *batch)):
            receipts[number - 1] = receipt
        streams = {str(row["stream"]) for _, row, _ in items}
        yield from hints.announce(self.identity.channel, [hints.stream(scope, s) for s in streams])
        return receipts

    def close_stream(self, scope: str, stream: str) -> Op[None]:
        yield call("close_stream", self.identity.epoch, scope, stream)
        yield from hints.announce(self.identity.channel, [hints.stream(scope, stream)])

    def items(self, scope: str, stream: str, after: int, limit: int) -> Op[StoredItems]:
        where, numbered = (self.identity.epoch, scope, stream), False
        while True:
            rows = yield call("read_items", *where, after, limit, MOST_BYTES)
            head, closed, queued, timeline = rows[0][:4]
            # Items are numbered once, or as often as it takes to get past `after`.
            if not queued or head >= after + (1 if numbered else limit):
                items = [StoredItem(*row[4:]) for row in rows if row[4] is not None]
                return StoredItems(items, head, closed and not queued, queued, timeline)
            yield call("number_items", *where)
            numbered = True

    def position(self, scope: str, stream: str, consumer: str) -> Op[int | None]:
        [(offset,)] = yield call("join_stream", self.identity.epoch, scope, stream, consumer)
        return offset  # type: ignore[no-any-return]

    def forget_consumer(self, scope: str, stream: str, consumer: str) -> Op[None]:
        yield call("forget_consumer", self.identity.epoch, scope, stream, consumer)

    def ack(
        self, scope: str, stream: str, consumer: str, item: tuple[int, int], base: int
    ) -> Op[AckVerdict]:
        arguments = scope, stream, consumer, *item, base, new_token()
        [(verdict,)] = yield call("ack_item", self.identity.epoch, *arguments)
        return verdict  # type: ignore[no-any-return]

    def _read_feed(self, mark: Mark, limit: int, *, texts: bool = True) -> Op[Rows]:
        """A page ends before a moment that the server cannot read. That then comes with no text."""
        place = mark.scope, mark.position, mark.name, mark.after
        try:
            return (yield call("read_feed", self.identity.epoch, *place, limit, texts))  # type: ignore[no-any-return]
        except psycopg.Error as error:
            if not (texts and is_unreadable_row(error)):
                raise
        return (yield from self._read_feed(mark, max(limit // 2, 1), texts=limit > 1))

    def feed(self, mark: Mark, limit: int) -> Op[FeedPage]:
        *rows, (pruned, *_) = yield from self._read_feed(mark, limit)
        found = [
            (Mark("feed", mark.scope, run, revision, position), flow, StoredMoment(revision, *rest))
            for position, run, flow, revision, *rest in rows
            if rest[-1] is not None
        ]
        return FeedPage(found, len(found) < len(rows), pruned)

    def park(self, mark: Mark, timeout: float | None) -> Op[bool]:
        label = f"{mark.kind} of {mark.scope if mark.kind == 'feed' else mark.name!r}"
        try:
            yield Watch(hints.of_mark(mark), self._check, mark, timeout, label)
        except TimeoutError:
            return False
        return True

    def _check(self, marks: list[Mark]) -> Op[dict[int, object]]:
        batch = dumps(
            [
                {"kind": mark.kind, "scope": mark.scope, "name": mark.name, "after": mark.after}
                | {"position": mark.position, "settled": mark.settled}
                for mark in marks
            ]
        )
        return {n - 1: None for (n,) in (yield call("check_marks", self.identity.epoch, batch))}
