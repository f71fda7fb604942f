"""One poller and one listener for all of a client's callers that wait, however many they are."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from stepwell.errors import InvalidArgument
from stepwell_postgres import hints
from stepwell_postgres.errors import DatabaseUnavailable
from stepwell_postgres.io.driver import AsyncDriver, end_tasks
from stepwell_postgres.io.requests import MOST_ITEMS, Watch

log = logging.getLogger("stepwell")

_Waiters = dict[asyncio.Future[Any], Watch]


class Watcher:
    def __init__(self, driver: AsyncDriver, conninfo: str, channel: str, poll: float) -> None:
        self._driver, self._poll = driver, poll
        self._waiters: dict[str, _Waiters] = {}
        self._unchecked: dict[asyncio.Future[Any], tuple[Watch, bool]] = {}
        """Each with whether it is checked only because a hint may have been lost."""
        self._work = asyncio.Event()
        self._listener = hints.Listener(
            conninfo, driver.address.conninfo, channel, poll, self._hear
        )
        self._tasks = [asyncio.create_task(self._check()), asyncio.create_task(self._tick())]

    async def watch(self, watch: Watch) -> Any:
        future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(watch.hint, {})[future] = watch
        self._unchecked[future] = watch, False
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
        """Call it after closing the driver, which ends any query under way."""
        for waiters in self._waiters.values():
            _fail(waiters, InvalidArgument("the client was closed during the wait"))
        await self._listener.close()
        await end_tasks(self._tasks)

    def _hear(self, heard: Sequence[str] | None) -> None:
        for hint in self._waiters if heard is None else heard:
            for future, watch in self._waiters.get(hint, {}).items():
                if heard is not None or future not in self._unchecked:
                    self._unchecked[future] = watch, heard is None
        if self._unchecked:
            self._work.set()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._poll)
            self._hear(None)

    async def _check(self) -> None:
        while await self._work.wait():
            self._work.clear()
            unchecked, self._unchecked = self._unchecked, {}
            probes: dict[Any, dict[Any, _Waiters]] = {}
            for future, (watch, _) in unchecked.items():
                probes.setdefault(watch.probe, {}).setdefault(watch.subject, {})[future] = watch
            for probe, by_subject in probes.items():
                subjects = list(by_subject)
                for start in range(0, len(subjects), MOST_ITEMS):
                    some = {
                        subject: by_subject[subject]
                        for subject in subjects[start : start + MOST_ITEMS]
                    }
                    for future in await self._probe(probe, some):
                        watch, unhinted = unchecked[future]
                        if unhinted and watch.label:
                            log.info("a receiver of the %s lagged: no hint came", watch.label)

    async def _probe(
        self, probe: Any, by_subject: dict[Any, _Waiters]
    ) -> list[asyncio.Future[Any]]:
        groups, woken = list(by_subject.values()), []
        try:
            # An outage ends no wait: the next poll tries again.
            with contextlib.suppress(DatabaseUnavailable):
                for number, reply in (await self._driver.run(probe(list(by_subject)))).items():
                    for future in groups[number]:
                        if not future.done():
                            future.set_result(reply)
                            woken.append(future)
        except Exception as error:
            for waiters in groups:
                _fail(waiters, error)
        return woken


def _fail(waiters: _Waiters, error: Exception) -> None:
    for future in waiters:
        if not future.done():
            future.set_exception(error)
