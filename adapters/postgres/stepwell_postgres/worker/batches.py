"""Group commit, and its twins for loads and gates: whatever is ready shares one round trip."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Collection

from stepwell.graph.graph import Graph
from stepwell.values.text import dumps
from stepwell_postgres.store.commits import Entry, commit_or_bisect
from stepwell_postgres.store.loading import read_runs
from stepwell_postgres.store.runs import PostgresStore
from stepwell_postgres.transport.pools import AsyncTransport
from stepwell_postgres.transport.requests import MOST_BYTES, MOST_ITEMS, call
from stepwell_postgres.worker.held_run import Claim
from stepwell_postgres.worker.options import Options

log = logging.getLogger("stepwell")

LANES = 2
"""While the database stores one batch, Python prepares the next."""
_SMALL_BATCH = 16
_MOST_AT_GATES = 100
"""The gates of all workers wait for such a batch."""


class Queue:
    """Claims that wait for a round trip. No timer waits for a batch to fill."""

    def __init__(self) -> None:
        self.claims = deque[Claim]()
        self._ready = asyncio.Event()

    def add(self, claim: Claim) -> None:
        if not self.claims:
            self._ready.set()
        self.claims.append(claim)

    def take(self, most: int) -> list[Claim]:
        return [self.claims.popleft() for _ in range(min(len(self.claims), most))]

    async def wait(self) -> None:
        while not self.claims:
            self._ready.clear()
            await self._ready.wait()


async def serve_commits(
    queue: Queue,
    held: Collection[Claim],
    callees: dict[str, Graph],
    transport: AsyncTransport,
    store: PostgresStore,
    options: Options,
) -> None:
    """`callees` are flows that must be stored before any child of theirs."""
    while True:
        await queue.wait()
        claims: list[Claim] = []
        entries: list[Entry] = []
        # A share, or runs that move in step would all take one lane.
        most, size = min(max(-(-len(held) // LANES), _SMALL_BATCH), MOST_ITEMS), 0
        while queue.claims and len(claims) < most and size < MOST_BYTES:
            claim = queue.claims.popleft()
            if entry := claim.propose():
                claims.append(claim)
                entries.append(entry)
                size += len(entry.events) + sum([len(text) for _, text in entry.deliveries])
        for graph in list(callees.values()):
            await transport.run(store.register(graph))
            is_new = callees.pop(graph.fingerprint, None)
            if is_new and not await transport.run(store.deployed(graph.name)):
                log.warning("a node calls %r, which no live worker has in its list", graph.name)
        if entries:
            # `commit_moments` extends any lease that has less than this left.
            expires = time.monotonic() + 0.75 * options.lease
            verdicts = await transport.run(
                commit_or_bisect(store.identity, options.lease_micros, entries)
            )
            if options.telemetry:
                options.telemetry.committed(verdicts)
            for claim, verdict in zip(claims, verdicts, strict=True):
                claim.judged(verdict, expires)


async def serve_gates(
    queue: Queue, transport: AsyncTransport, store: PostgresStore, passed: Callable[[], None]
) -> None:
    while True:
        await queue.wait()
        claims = queue.take(_MOST_AT_GATES)
        batch = dumps([claim.application() for claim in claims])
        verdicts = await transport.reply_to(call("pass_gates", store.identity.epoch, batch))
        for claim, (verdict,) in zip(claims, verdicts, strict=True):
            claim.gated(verdict)
        passed()


async def serve_loads(queue: Queue, transport: AsyncTransport, store: PostgresStore) -> None:
    while True:
        await queue.wait()
        claims = queue.take(MOST_ITEMS)
        known = [(claim.run, claim.cost) for claim in claims]
        readings = await transport.run(read_runs(store.identity, known))
        for claim, reading in zip(claims, readings, strict=True):
            try:
                claim.graph = claim.graph or await transport.run(
                    store.graph(claim.claimed.fingerprint)
                )
                claim.loaded(reading)
            except Exception as error:  # Whatever one run's rows hold, the others go on.
                claim.give_up(error)
