"""One poller and one listener for all of a client's callers that wait for a result."""

import asyncio
import contextlib

from stepwell.errors import InvalidArgument
from stepwell_postgres import hints
from stepwell_postgres.errors import DatabaseUnavailable
from stepwell_postgres.identity import Identity
from stepwell_postgres.io.driver import AsyncDriver, end_tasks
from stepwell_postgres.io.requests import MOST_ITEMS, Watch
from stepwell_postgres.store import Sighting, sight

_Waiters = dict[asyncio.Future[Sighting | None], tuple[str, str]]


class Watcher:
    def __init__(self, driver: AsyncDriver, identity: Identity, conninfo: str, poll: float) -> None:
        self._driver, self._identity, self._poll = driver, identity, poll
        self._waiters: dict[str, _Waiters] = {}
        self._unchecked: set[str] = set()
        self._work = asyncio.Event()
        self._listener = hints.Listener(conninfo, identity.channel, poll, self._hear)
        self._tasks = [asyncio.create_task(self._check()), asyncio.create_task(self._tick())]

    async def watch(self, watch: Watch) -> Sighting | None:
        key = hints.run_key(watch.scope, watch.id)
        future: asyncio.Future[Sighting | None] = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(key, {})[future] = watch.scope, watch.id
        self._unchecked.add(key)
        self._work.set()
        try:
            return await (
                future if watch.timeout is None else asyncio.wait_for(future, watch.timeout)
            )
        finally:
            del self._waiters[key][future]
            if not self._waiters[key]:
                del self._waiters[key]

    async def close(self) -> None:
        """Call it after closing the driver, which ends any query under way."""
        self._fail(list(self._waiters), InvalidArgument("the client was closed during the wait"))
        await self._listener.close()
        await end_tasks(self._tasks)

    def _hear(self, heard: list[str] | None) -> None:
        if heard is None:
            self._unchecked.update(self._waiters)
        else:
            ended = (hint[1:] for hint in heard if hint[0] == hints.ENDED)
            self._unchecked.update(key for key in ended if key in self._waiters)
        if self._unchecked:
            self._work.set()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._poll)
            self._hear(None)

    async def _check(self) -> None:
        while await self._work.wait():
            keys = [self._unchecked.pop() for _ in range(min(len(self._unchecked), MOST_ITEMS))]
            if not self._unchecked:
                self._work.clear()
            waiters = [pair for key in keys for pair in self._waiters.get(key, {}).items()]
            try:
                # An outage ends no wait: the next poll tries again.
                with contextlib.suppress(DatabaseUnavailable):
                    sightings = await self._driver.run(
                        sight(self._identity, [run for _, run in waiters])
                    )
                    for (future, _), sighting in zip(waiters, sightings, strict=True):
                        if (sighting is None or sighting.ended) and not future.done():
                            future.set_result(sighting)
            except Exception as error:
                self._fail(keys, error)

    def _fail(self, keys: list[str], error: Exception) -> None:
        for key in keys:
            for future in self._waiters.get(key, {}):
                if not future.done():
                    future.set_exception(error)
