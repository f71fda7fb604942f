"""The part of the `Store` that keeps streams and gives the feed."""

from stepwell.client.ops import Op
from stepwell.client.store import FeedPage, Mark, Receipt, StoredItem, StoredItems
from stepwell.format import StoredMoment
from stepwell.values.text import dumps
from stepwell_postgres.store import hints
from stepwell_postgres.store.identity import Identity, new_token
from stepwell_postgres.transport.requests import MOST_BYTES, Batch, Watch, call

_Outgoing = tuple[str, dict[str, object], str]
"""An item's scope, its row and its text."""


class PostgresStreams:
    identity: Identity
    """Set by the client or worker when it opens, before any operation runs."""

    def publish(self, scope: str, stream: str, id: str, text: str) -> Op[Receipt]:
        row = {"stream": stream, "id": id, "token": new_token()}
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
            head, closed, queued = rows[0][:3]
            # Items are numbered once, or as often as it takes to get past `after`.
            if not queued or head >= after + (1 if numbered else limit):
                items = [StoredItem(*row[3:]) for row in rows if row[3] is not None]
                return StoredItems(items, head, closed and not queued, queued)
            yield call("number_items", *where)
            numbered = True

    def position(self, scope: str, stream: str, consumer: str) -> Op[int | None]:
        [(offset,)] = yield call("read_position", self.identity.epoch, scope, stream, consumer)
        return offset  # type: ignore[no-any-return]

    def forget_consumer(self, scope: str, stream: str, consumer: str) -> Op[None]:
        yield call("forget_consumer", self.identity.epoch, scope, stream, consumer)

    def ack(
        self, scope: str, stream: str, consumer: str, offset: int, base: int
    ) -> Op[bool | None]:
        arguments = scope, stream, consumer, offset, base, new_token()
        [(moved,)] = yield call("ack_item", self.identity.epoch, *arguments)
        return moved  # type: ignore[no-any-return]

    def feed(self, mark: Mark, limit: int) -> Op[FeedPage]:
        place = mark.scope, mark.position, mark.name, mark.after
        *rows, (pruned, *_) = yield call("read_feed", self.identity.epoch, *place, limit)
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
