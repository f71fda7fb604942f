"""Takes due runs whenever a hint, a timer, a free slot or the poll says that there may be some."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Collection

from stepwell.format import NEWEST
from stepwell.times import SECOND
from stepwell.values.text import dumps
from stepwell_postgres.store import hints
from stepwell_postgres.store.identity import Identity
from stepwell_postgres.transport.pools import AsyncTransport
from stepwell_postgres.transport.refusals import TimelineChanged
from stepwell_postgres.transport.requests import array, call
from stepwell_postgres.worker.held_run import Claimed, HeldRun
from stepwell_postgres.worker.options import Options
from stepwell_postgres.worker.versions import Versions

_MOST_AT_ONCE = 500
_MOST_BYTES = 96 * 2**20
"""Of the stored text of the large runs in hand. In memory they take several times as much."""


class Claimer:
    def __init__(
        self,
        options: Options,
        transport: AsyncTransport,
        identity: Identity,
        worker: int,
        all_held: Collection[HeldRun],
        hold: Callable[[Claimed], None],
        hint: Callable[[str], object],
        limited: Collection[str],
        announce_due: Callable[[], None],
        rejoin: Callable[[], Awaitable[None]],
        versions: Versions,
    ) -> None:
        """The `limited` flows may have tickets. `announce_due` tells other workers to claim."""
        self._limited, self._announce_due = (
            dumps(sorted(limited)) if limited else None,
            announce_due,
        )
        self._last_scope, self._rejoin, self._versions = "", rejoin, versions
        self._options, self._transport, self._identity = options, transport, identity
        self._worker, self._held, self._hold, self._hint = worker, all_held, hold, hint
        self._turn = asyncio.Lock()
        self._fingerprints = array(options.programs)
        self._wanted = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._next_sweep = self._next_examination = 0.0
        self._misses = 0
        self._stopped = self._hinted = False
        self.backlog = False
        """Whether runs are due that this worker has had no room for."""

    @property
    def room(self) -> int:
        return self._options.concurrency - len(self._held)

    async def serve(self) -> None:
        while not self._stopped:
            async with self._turn:
                await self.claim()
            await self._wanted.wait()

    def paused(self) -> asyncio.Lock:
        """While this is held, nothing is claimed."""
        return self._turn

    def stop(self) -> None:
        """A claim under way still ends: cancelled, it would strand its runs for a lease."""
        self._stopped = True
        self._wanted.set()

    def sweep_soon(self) -> None:
        self._next_sweep = 0
        self._wanted.set()

    def due_in(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        if seconds <= 0:
            self.backlog = self._hinted = True
            self.made_room()
        elif self._timer is None or loop.time() + seconds < self._timer.when():
            if self._timer:
                self._timer.cancel()
            self._timer = loop.call_later(seconds, self._wanted.set)

    def made_room(self) -> None:
        if self.backlog and self.room > 0:
            self._wanted.set()

    async def claim(self) -> int:
        options, began = self._options, time.monotonic()
        self._wanted.clear()
        self._hinted = False
        if self._timer:
            self._timer.cancel()
        self._timer, sweep = None, began >= self._next_sweep
        if sweep:
            self._next_sweep = began + options.poll / 2
        examine = began >= self._next_examination
        # After an outage our own leases may have lapsed, with their nodes still running.
        own = array([str(held.claimed.token) for held in self._held])
        limit, identity = min(self.room, _MOST_AT_ONCE), self._identity
        budget = _MOST_BYTES - sum([held.claimed.bytes for held in self._held])
        query = call(
            "claim_runs",
            *(identity.epoch, identity.timeline, self._worker, self._fingerprints),
            *(options.lease_micros, limit, budget, own, self._last_scope, self._limited),
            *(sweep, examine, NEWEST, *self._versions.for_claims),
        )
        try:
            [[reply]] = await self._transport.reply_to(query)
        except TimelineChanged:
            await self._rejoin()
            return await self.claim()
        now, runs, next_due = reply["now"], reply["runs"], reply["due"]
        self._last_scope = reply["turn"]
        self._identity.clock.observe(now)
        taken = [Claimed(*run, began + options.lease) for run in runs]  # type: ignore[call-arg]
        for claimed in taken:
            self._hold(claimed)
        for scope, id in reply["stopped"] or ():  # In case their hints were lost.
            self._hint(hints.run_key(scope, id))
        if reply["stale"]:
            await self._transport.run(self._versions.read())
            reply["examine_again"] = True
        has_orphans = any(claimed.fingerprint not in options.programs for claimed in taken)
        if examine and limit and not (has_orphans or reply["examine_again"]):
            self._next_examination = began + options.poll / 2

        wait = math.inf if next_due is None else (next_due - now) / SECOND
        if options.telemetry:
            options.telemetry.claimed(max(-wait, 0))
        # A hint may have come since the statement began.
        hinted, self.backlog = self._hinted or reply["examine_again"], wait <= 0
        self._misses = self._misses + 1 if wait <= 0 and len(runs) < limit else 0
        if self._misses:
            wait = 0.001 * 2 ** min(self._misses, 20)  # Runs are due, but their rows are locked.
        self.due_in(options.poll)
        self.due_in(0 if hinted else wait)
        if reply["admitted"] and self.backlog:
            self._announce_due()
        # Go on even with no room: a scope gets no turn until its due timers have been queued.
        if self._stopped or reply["more"]:
            self._wanted.set()
        return len(runs)
