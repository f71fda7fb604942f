"""A worker's part in a failover: finding out what the new primary has of all that it did.

`sql/failover.sql` has the store's part.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Collection

from stepwell.logs import log
from stepwell.machine import Moment
from stepwell.values.text import dumps
from stepwell_postgres.store.identity import Identity
from stepwell_postgres.transport.pools import AsyncTransport
from stepwell_postgres.transport.refusals import TimelineChanged
from stepwell_postgres.transport.requests import MOST_ITEMS, call
from stepwell_postgres.worker.held_run import HeldRun

_MOST_PERMITS = 20_000
_KEYS = ("scope", "id", "root", "created", "revision", "at", "token", "node")


class Failover:
    def __init__(
        self,
        transport: AsyncTransport,
        identity: Identity,
        worker: int,
        all_held: Collection[HeldRun],
        register: Callable[[], Awaitable[int]],
    ) -> None:
        """`register` stores the worker and its flows again, and returns the server's timeline."""
        self._transport, self._identity, self._worker = transport, identity, worker
        self._held, self._register = all_held, register
        self._permits = deque[tuple[object, ...]](maxlen=_MOST_PERMITS)
        """The latest that this worker has been granted, oldest first."""
        self._turn = asyncio.Lock()

    def note_permits(self, held: HeldRun, moment: Moment, nodes: list[str]) -> None:
        run, claimed = moment.run, held.claimed
        root = run.parent.ancestors[0] if run.parent else run.id
        for node in nodes:
            place = run.scope, run.id, root, claimed.created_at, run.revision
            self._permits.append((*place, moment.at, claimed.token, node))

    async def rejoin(self) -> None:
        """Call it on `TimelineChanged`. Afterwards the worker holds only what has survived."""
        seen = self._identity.timeline
        async with self._turn:
            while self._identity.timeline == seen:
                try:
                    timeline = await self._register()
                    if timeline == seen:  # The request was from before the last rejoin.
                        return
                    await self._rejoin(timeline)
                except TimelineChanged:  # There has been another meanwhile.
                    continue

    async def _rejoin(self, timeline: int) -> None:
        epoch = self._identity.epoch
        lost, is_complete = await self._report_permits()
        runs = list(self._held)
        batch = dumps([held.keys() | held.progress() for held in runs])
        rows = await self._transport.reply_to(call("check_claims", epoch, batch))
        await self._transport.reply_to(call("rejoin", epoch, timeline, self._worker, is_complete))
        self._identity.timeline = timeline
        self._permits.clear()
        broken = {runs[number - 1] for (number,) in rows}
        log.warning(
            "the database has failed over, and has lost %d of this worker's permits%s and %d of "
            "its claims",
            *(lost, "" if is_complete else " or more", len(broken)),
        )
        for held in list(self._held):
            if held in broken:
                held.drop()
            else:
                held.reload()

    async def _report_permits(self) -> tuple[int, bool]:
        """How many are lost, and whether those are all."""
        newest_first, total = reversed(self._permits.copy()), 0
        while page := list(itertools.islice(newest_first, MOST_ITEMS)):
            batch = dumps([dict(zip(_KEYS, permit, strict=True)) for permit in page])
            query = call("report_permits", self._identity.epoch, batch)
            [(count,)] = await self._transport.reply_to(query)
            if not count:  # A failover loses only the end of the log, so older ones are there too.
                return total, True
            total += count
        return total, len(self._permits) < _MOST_PERMITS
