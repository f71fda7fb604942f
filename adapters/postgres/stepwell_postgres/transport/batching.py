"""Puts the batches of concurrent async callers into shared round trips."""

import asyncio
import itertools
from collections import deque
from typing import Any

from psycopg.errors import LockNotAvailable

from stepwell_postgres.transport.pools import AsyncTransport
from stepwell_postgres.transport.requests import MOST_BYTES, MOST_ITEMS, Batch

_Waiting = tuple[Batch, asyncio.Future[list[Any]]]


class Batcher:
    """Whatever arrives during one round trip goes into the next. No timer waits for more."""

    def __init__(self, transport: AsyncTransport) -> None:
        self._transport = transport
        self._strays: set[asyncio.Task[None]] = set()
        self._queues: dict[object, tuple[deque[_Waiting], asyncio.Task[None]]] = {}

    def submit(self, batch: Batch) -> asyncio.Future[list[Any]]:
        key = batch.op, batch.scope
        if key not in self._queues:
            queue = deque[_Waiting]()
            self._queues[key] = queue, asyncio.create_task(self._flush(*key, queue))
        future = asyncio.get_running_loop().create_future()
        self._queues[key][0].append((batch, future))
        return future

    async def _flush(self, op: Any, scope: str | None, queue: deque[_Waiting]) -> None:
        try:
            while queue:
                group: list[_Waiting] = []
                items: list[Any] = []
                size = 0
                while queue and len(items) < MOST_ITEMS and size < MOST_BYTES:
                    group.append(queue.popleft())
                    items += group[-1][0].items
                    size += group[-1][0].size
                await self._send(op, group, items)
        finally:
            del self._queues[op, scope]

    async def _send(
        self, op: Any, group: list[_Waiting], items: list[Any], alone: bool = False
    ) -> None:
        try:
            replies = iter(await self._transport.run(op(items), blockable=alone))
        except LockNotAvailable:
            # An open transaction holds one of the keys. Only that key's caller should wait.
            for waiting in group:
                task = asyncio.create_task(self._send(op, [waiting], waiting[0].items, alone=True))
                self._strays.add(task)
                task.add_done_callback(self._strays.discard)
            return
        except Exception as error:
            for _, future in group:
                if not future.done():
                    future.set_exception(error)
            return
        for batch, future in group:
            own = list(itertools.islice(replies, len(batch.items)))
            if not future.done():
                future.set_result(own)
