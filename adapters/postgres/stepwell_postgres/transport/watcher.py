"""One poller and one listener for all of a client's callers that wait, however many they are."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from stepwell.errors import InvalidArgument
from stepwell.logs import log
from stepwell_postgres.errors import DatabaseUnavailable
from stepwell_postgres.transport.address import Address
from stepwell_postgres.transport.listener import Listener
from stepwell_postgres.transport.local_hints import NO_FINDINGS, Findings
from stepwell_postgres.transport.loop_thread import end_tasks
from stepwell_postgres.transport.pools import AsyncTransport
from stepwell_postgres.transport.requests import MOST_ITEMS, Watch

_Waiter = asyncio.Future[Any]


class Watcher:
    def __init__(
        self, transport: AsyncTransport, listen: Address, channel: str, poll: float
    ) -> None:
        self._transport, self._poll = transport, poll
        self._waiters: dict[str, dict[_Waiter, Watch]] = {}
        self._unchecked: dict[_Waiter, Watch] = {}
        self._unhinted: set[_Waiter] = set()
        """The waiters that are checked only because a hint may have been lost."""
        self._work = asyncio.Event()
        self._listener = Listener(listen, transport.address, channel, poll, self._hear)
        self._tasks = [asyncio.create_task(self._check()), asyncio.create_task(self._tick())]

    async def watch(self, watch: Watch) -> Any:
        future: _Waiter = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(watch.hint, {})[future] = watch
        self._unchecked[future] = watch
        self._work.set()
        try:
            if watch.timeout is None:
                return await future
            async with asyncio.timeout(watch.timeout):
                return await future
        finally:
            del self._waiters[watch.hint][future]
            if not self._waiters[watch.hint]:
                del self._waiters[watch.hint]

    async def close(self) -> None:
        """Call it after closing the transport, which ends any query under way."""
        for waiters in self._waiters.values():
            _fail(waiters, InvalidArgument("the client was closed during the wait"))
        await self._listener.close()
        await end_tasks(self._tasks)

    def _hear(self, heard: Sequence[str] | None, found: Findings) -> None:
        for hint in self._waiters if heard is None else self._waiters.keys() & heard:
            subject, reply = found.get(hint) or (None, None)
            for future, watch in self._waiters[hint].items():
                if watch.subject == subject and not future.done():
                    future.set_result(reply)
                    continue
                if heard is not None:
                    self._unhinted.discard(future)
                elif future not in self._unchecked:
                    self._unhinted.add(future)
                self._unchecked[future] = watch
        if self._unchecked:
            self._work.set()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._poll)
            self._hear(None, NO_FINDINGS)

    async def _check(self) -> None:
        while await self._work.wait():
            self._work.clear()
            by_probe = defaultdict[Any, list[tuple[_Waiter, Watch]]](list)
            for future, watch in self._unchecked.items():
                if not future.done():
                    by_probe[watch.probe].append((future, watch))
            unhinted, self._unchecked, self._unhinted = self._unhinted, {}, set()
            for waiting in by_probe.values():
                for start in range(0, len(waiting), MOST_ITEMS):
                    await self._probe(waiting[start : start + MOST_ITEMS], unhinted)

    async def _probe(self, waiting: list[tuple[_Waiter, Watch]], unhinted: set[_Waiter]) -> None:
        probe = waiting[0][1].probe
        try:
            replies = await self._transport.run(probe([watch.subject for _, watch in waiting]))
        except DatabaseUnavailable:
            return  # An outage ends no wait: the next poll tries again.
        except Exception as error:
            _fail([future for future, _ in waiting], error)
            return
        for number, reply in replies.items():
            future, watch = waiting[number]
            if not future.done():
                future.set_result(reply)
                if watch.label and future in unhinted:
                    log.info("a receiver of the %s lagged: no hint came", watch.label)


def _fail(waiters: Iterable[_Waiter], error: Exception) -> None:
    for future in waiters:
        if not future.done():
            future.set_exception(error)
