"""Receivers follow a source: a stream, a run's output or history, or a scope's feed.

A receiver reads from its own position and parks in between. Hints only wake it, so however many
of them are lost or pile up, it skips nothing.
"""

import math
from collections import deque
from collections.abc import Callable
from datetime import datetime
from typing import Any, Generic, Protocol, Self, TypeVar

import attrs

from stepwell.client.ops import Op, awaiting, blocking
from stepwell.client.store import Mark, Store, run_of_stream
from stepwell.errors import InvalidArgument, ReceiveTimeout, StreamClosed
from stepwell.logs import log
from stepwell.times import SECOND, Duration, instant, seconds

_STALLED_AFTER = 5 * SECOND


class Dated(Protocol):
    @property
    def at(self) -> datetime: ...


T = TypeVar("T", bound=Dated)


@attrs.define
class Page(Generic[T]):
    items: list[T]
    more: bool = False
    """More could be read at once."""
    closed: bool = False
    """Nothing will follow."""
    held_back: bool = False
    """More has been committed, but an open transaction may still come before it."""


class Source(Generic[T]):
    label: str

    def read(self) -> Op[Page[T]]:
        """The next page, which moves the position."""
        raise NotImplementedError

    def mark(self) -> Mark:
        """The position."""
        raise NotImplementedError

    def ack(self, item: T, last: T) -> Op[bool]:
        raise InvalidArgument(
            f"ack needs subscribe(consumer=...); this receiver of {self.label} has none"
        )


class BaseReceiver(Generic[T]):
    def __init__(self, store: Store, drive: Callable[[Op[Any]], Any], source: Source[T]) -> None:
        self._store, self._drive, self._source = store, drive, source
        self._items = deque[T]()
        self._last: T | None = None
        self._closed = self._caught_up = False
        self._held_since: int | None = None
        self._warned = False

    def __repr__(self) -> str:
        return f"<receiver of {self._source.label}>"

    def close(self) -> None:
        """Make later calls raise `StreamClosed`. A receiver holds nothing that needs closing."""
        self._closed = True
        self._items.clear()

    def _fill(self) -> Op[None]:
        label, page = self._source.label, (yield from self._source.read())
        now = self._store.stopwatch()
        self._items.extend(page.items)
        self._closed |= page.closed
        if page.more and self._caught_up:
            log.warning("a receiver of %s lags, and is reading on from its position", label)
        self._caught_up = not page.more
        if page.items and self._store.telemetry:
            age = (
                (yield from self._store.recent_time()) - instant("at", page.items[0].at)
            ) / SECOND
            mark = self._source.mark()
            # Only named streams are few enough for a metric to tell them apart.
            is_named = mark.kind == "items" and not run_of_stream(mark.name)
            self._store.telemetry.received(mark.kind, mark.name * is_named, max(age, 0))
        if page.items or not page.held_back:
            self._held_since, self._warned = None, False
        elif now - (since := self._held_since or now) > _STALLED_AFTER and not self._warned:
            log.warning("%s lags: a transaction on the server has been open for a while", label)
            self._warned = True
        else:
            self._held_since = since


def try_recv(self: BaseReceiver[T]) -> Op[T | None]:
    """The next item, or None if there is none yet. Raises `StreamClosed` after the last."""
    if not self._items and not self._closed:
        yield from self._fill()
    if self._items:
        self._last = self._items.popleft()
        return self._last
    if self._closed:
        raise StreamClosed(f"{self._source.label} is closed, and all of it has been received")
    return None


def recv(self: BaseReceiver[T], timeout: Duration | None = None) -> Op[T]:
    """Wait for the next item. Raises `ReceiveTimeout`, or `StreamClosed` after the last."""
    limit = None if timeout is None else seconds("timeout", timeout, zero=True)
    began = self._store.stopwatch()
    while (item := (yield from try_recv(self))) is None:
        now = self._store.stopwatch()
        left = None if limit is None else limit - (now - began) / SECOND
        if left is None or left > 0:
            mark, pause = self._source.mark(), left
            if self._held_since:
                # No hint tells of the end of somebody's transaction. Most end within a moment.
                held = (now - self._held_since) / SECOND
                mark = attrs.evolve(mark, settled=True)
                pause = min(
                    max(held, 0.002) if held < 0.1 else _STALLED_AFTER / SECOND, left or math.inf
                )
            if (yield from self._store.park(mark, pause)) or pause != left:
                continue
        raise ReceiveTimeout(f"nothing new came from {self._source.label}")
    return item


def ack(self: BaseReceiver[T], item: T | None = None, *, conn: Any = None) -> Op[bool]:
    """Store the consumer's position at `item`, or at the last one received.

    With `conn` it commits with the caller's transaction. Returns False if the position was there
    or further already, which means that another receiver has done this item.
    """
    if self._last is None:
        raise InvalidArgument("nothing has been received, so there is nothing to ack")
    return (yield from self._store.within(conn, self._source.ack(item or self._last, self._last)))


class Receiver(BaseReceiver[T]):
    """An iterator that parks until there is more. It is for one caller at a time."""

    recv = blocking(recv)
    try_recv = blocking(try_recv)
    ack = blocking(ack)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return self.recv()
        except StreamClosed:
            raise StopIteration from None


class AsyncReceiver(BaseReceiver[T]):
    """`Receiver`, awaited and for `async for`."""

    recv = awaiting(recv)
    try_recv = awaiting(try_recv)
    ack = awaiting(ack)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self.recv()
        except StreamClosed:
            raise StopAsyncIteration from None
