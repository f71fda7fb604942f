"""Named streams, and the source that reads one."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from stepwell.client.items import Item, read_item
from stepwell.client.ops import Op, awaiting, blocking
from stepwell.client.receivers import AsyncReceiver, Page, Receiver, Source, T
from stepwell.client.store import Mark, Store, StoredItem
from stepwell.client.trail import Trail
from stepwell.errors import AckLost, HistoryLost, InvalidArgument, OffsetExpired, StreamClosed
from stepwell.execution.inputs import check_own_id
from stepwell.execution.items import shape_of, stored_item
from stepwell.limits import check_count, check_id, check_position
from stepwell.times import instant
from stepwell.values.text import dumps

V = TypeVar("V")
PAGE = 500


class ItemSource(Source[T]):
    """With no `after`, it starts at the oldest item that is kept."""

    def __init__(
        self,
        store: Store,
        scope: str,
        name: str,
        after: int | None,
        decode: Callable[[StoredItem], T],
    ) -> None:
        self._store, self._scope, self._name, self._decode = store, scope, name, decode
        self._after = None if after is None else check_position("after", after)
        self._trail, self._has_read = Trail(self._after), False
        self.label = f"stream {name!r}"

    def read(self) -> Op[Page[T]]:
        page = yield from self.read_page(PAGE)
        if not self._has_read and not page.items and self._after:
            # It has been given nothing, but a failover may yet lose the item that it starts after.
            found = yield from self._store.items(self._scope, self._name, self._after - 1, 1)
            if found.items and found.items[0].offset == self._after:
                self._trail.start = None
                self._trail.add(self._after, hash(found.items[0]))
        self._has_read = True
        return page

    def read_page(self, limit: int) -> Op[Page[T]]:
        after = self._after
        found = yield from self._store.items(self._scope, self._name, after or 0, limit)
        if (yield from self._trail.was_cut(found.timeline, self._is_intact)):
            yield from self._rewind()
            raise HistoryLost(
                f"a failover has lost items of {self.label} that were received; their offsets are "
                f"used again, and this receiver goes back to before them",
                self._after,
            )
        first = found.items[0].offset if found.items else found.head + 1
        if after is not None and after > found.head:
            raise InvalidArgument(f"{self.label} ends at offset {found.head}, before {after}")
        if after is not None and first != after + 1:
            raise OffsetExpired(f"{self.label} no longer has the items {after + 1} to {first - 1}")
        items: list[T] = []
        for stored in found.items:
            try:
                items.append(self._decode(stored))
            except Exception:
                if not items:
                    raise
                break  # The next read meets it first, so that none before it is lost.
        self._after = first + len(items) - 1
        if items:
            self._trail.add(self._after, hash(found.items[len(items) - 1]))
        more = self._after < found.head or found.queued
        return Page(items, more, closed=found.closed and not more)

    def _is_intact(self, offset: int, digest: Hashable) -> Op[bool]:
        found = yield from self._store.items(self._scope, self._name, offset - 1, 1)
        if found.items and found.items[0].offset == offset:
            return hash(found.items[0]) == digest
        return found.head >= offset  # It has been pruned.

    def _rewind(self) -> Op[None]:
        yield from ()
        self._after = self._trail.end

    def mark(self) -> Mark:
        return Mark("items", self._scope, self._name, self._after or 0)


class _ConsumerSource(ItemSource[Item[Any]]):
    consumer = ""
    _found = False
    _acks = (0, 0)
    """This receiver's two highest acks. Either may have been rolled back."""

    def read(self) -> Op[Page[Item[Any]]]:
        if not self._found:
            yield from self._rewind()
        return (yield from super().read())

    def ack(self, item: Item[Any], last: Item[Any]) -> Op[bool]:
        if not isinstance(item, Item) or item.offset > last.offset:
            raise InvalidArgument("ack takes an item that this receiver has received")
        # Its own transaction, repeated, may ack the same item again.
        base = max((offset for offset in self._acks if offset < item.offset), default=0)
        place = item.offset, instant("at", item.at)
        verdict = yield from self._store.ack(self._scope, self._name, self.consumer, place, base)
        if verdict == "lost":
            raise HistoryLost(f"a failover has lost item {item.offset} of {self.label}")
        if verdict == "short":
            raise AckLost(
                f"the ack of item {base} of {self.label} has not committed; subscribe again"
            )
        if item.offset > self._acks[1]:
            self._acks = self._acks[1], item.offset
        return verdict == "moved"

    def _rewind(self) -> Op[None]:
        """Start from the consumer's position. A failover may have lost acks too."""
        self._found = False
        self._after = yield from self._store.position(self._scope, self._name, self.consumer)
        self._found, self._acks = True, (0, 0)
        self._trail, self._has_read = Trail(self._after), False


class BaseStream(Generic[V]):
    def __init__(
        self, store: Store, drive: Callable[[Op[Any]], Any], scope: str, name: str, type: Any
    ) -> None:
        self._store, self._drive, self._shape = store, drive, shape_of(type)
        self.scope, self.name = scope, check_own_id("a stream's name", name)

    def __repr__(self) -> str:
        return f"<stream {self.name!r} in scope {self.scope!r}>"

    def _source(self, after: int | None, consumer: str | None = None) -> ItemSource[Item[V]]:
        arguments = self._store, self.scope, self.name, after, lambda s: read_item(self._shape, s)
        if consumer is None:
            return ItemSource(*arguments)
        if after is not None:
            raise InvalidArgument("subscribe takes after= or consumer=, not both")
        source = _ConsumerSource(*arguments)
        source.consumer = check_id("a consumer's name", consumer)
        return source


def publish(self: BaseStream[V], value: V, *, id: str | None = None, conn: Any = None) -> Op[bool]:
    """Add an item. It is stored when this returns, or with `conn` when the caller commits.

    Returns False, and adds nothing, if the stream has had an item with this `id`.
    """
    id = self._store.new_id() if id is None else check_id("an item's id", id)
    text = dumps(stored_item(self._shape, value)[0])
    receipt = yield from self._store.within(
        conn, self._store.publish(self.scope, self.name, id, text)
    )
    if receipt == "terminal":
        raise StreamClosed(f"stream {self.name!r} is closed and takes no more items")
    return receipt == "accepted"


def read(self: BaseStream[V], *, after: int | None = None, limit: int = 1000) -> Op[list[Item[V]]]:
    """Up to `limit` items after the offset `after`, or from the oldest. It does not wait."""
    source, items = self._source(after), list[Item[V]]()
    check_count("limit", limit)
    while True:
        page = yield from source.read_page(min(limit - len(items), PAGE))
        items += page.items
        if not page.more or len(items) >= limit:
            return items


def close(self: BaseStream[V]) -> Op[None]:
    """For good: `publish` is refused, and receivers end after the last item."""
    return self._store.close_stream(self.scope, self.name)


def unsubscribe(self: BaseStream[V], consumer: str) -> Op[None]:
    """Forget a consumer's position, so that pruning no longer keeps its items for it."""
    name = check_id("a consumer's name", consumer)
    return self._store.forget_consumer(self.scope, self.name, name)


class Stream(BaseStream[V]):
    """A durable, ordered sequence of values in a scope. It exists from its first item on."""

    publish = blocking(publish)
    read = blocking(read)
    close = blocking(close)
    unsubscribe = blocking(unsubscribe)

    def subscribe(
        self, *, after: int | None = None, consumer: str | None = None
    ) -> Receiver[Item[V]]:
        """Follow it from the offset `after`, from a consumer's last `ack`, or from the oldest."""
        return Receiver(self._store, self._drive, self._source(after, consumer))


class AsyncStream(BaseStream[V]):
    """`Stream`, awaited, but for `subscribe`."""

    publish = awaiting(publish)
    read = awaiting(read)
    close = awaiting(close)
    unsubscribe = awaiting(unsubscribe)

    def subscribe(
        self, *, after: int | None = None, consumer: str | None = None
    ) -> AsyncReceiver[Item[V]]:
        """Follow it from the offset `after`, from a consumer's last `ack`, or from the oldest."""
        return AsyncReceiver(self._store, self._drive, self._source(after, consumer))
