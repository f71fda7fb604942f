"""Commits, loads and gates in batches: whatever is ready shares one round trip."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from typing import TypeAlias

from stepwell.errors import DecodeError, NewerFormat
from stepwell.graph.graph import Graph
from stepwell.logs import log
from stepwell.values.text import dumps
from stepwell_postgres.errors import DatabaseUnavailable, StaleEpoch
from stepwell_postgres.store.commits import Entry, commit_or_bisect
from stepwell_postgres.store.loading import RunWithInbox, read_runs
from stepwell_postgres.store.runs import PostgresStore
from stepwell_postgres.transport.pools import AsyncTransport
from stepwell_postgres.transport.refusals import TimelineChanged
from stepwell_postgres.transport.requests import MOST_BYTES, MOST_ITEMS, call
from stepwell_postgres.worker.held_run import HeldRun
from stepwell_postgres.worker.options import Options

Rejoin: TypeAlias = Callable[[], Awaitable[None]]

LANES = 2
"""While the database stores one batch, Python prepares the next."""
_SMALL_BATCH = 16
_MOST_AT_GATES = 100
"""A batch holds the lock of the gates, for which all workers wait."""


class Queue:
    """Runs that wait for a round trip. No timer waits for a batch to fill."""

    def __init__(self) -> None:
        self.runs = deque[HeldRun]()
        self._ready = asyncio.Event()

    def add(self, held: HeldRun) -> None:
        if not self.runs:
            self._ready.set()
        self.runs.append(held)

    def take(self, most: int) -> list[HeldRun]:
        return [self.runs.popleft() for _ in range(min(len(self.runs), most))]

    async def wait(self) -> None:
        while not self.runs:
            self._ready.clear()
            await self._ready.wait()


async def serve_commits(
    queue: Queue,
    all_held: Collection[HeldRun],
    callees: dict[str, Graph],
    transport: AsyncTransport,
    store: PostgresStore,
    options: Options,
    rejoin: Rejoin,
) -> None:
    """`callees` are flows that must be stored before any child of theirs."""
    while True:
        await queue.wait()
        if store.identity.clock.is_stale:  # Timers count from the time of the decision.
            await transport.run(store.identity.clock.ask())
        runs: list[HeldRun] = []
        entries: list[Entry] = []
        # Cap the batch, so that both commit lanes get work when all runs are ready at once.
        most, size = min(max(-(-len(all_held) // LANES), _SMALL_BATCH), MOST_ITEMS), 0
        while queue.runs and len(runs) < most and size < MOST_BYTES:
            held = queue.runs.popleft()
            if entry := held.propose():
                runs.append(held)
                entries.append(entry)
                size += len(entry.events)
                for _, text in entry.deliveries:
                    size += len(text)
        for graph in list(callees.values()):
            await transport.run(store.register(graph))
            is_new = callees.pop(graph.fingerprint, None)
            if is_new and not await transport.run(store.deployed(graph.name)):
                log.warning("a node calls %r, which no live worker has in its list", graph.name)
        if entries:
            # `commit_moments` extends any lease that has less than this left.
            expires = time.monotonic() + 0.75 * options.lease
            try:
                verdicts = await transport.run(
                    commit_or_bisect(store.identity, options.lease_micros, entries)
                )
            except TimelineChanged:
                await rejoin()
                verdicts = ["revision_changed"] * len(entries)
            if options.telemetry:
                options.telemetry.committed(verdicts)
            for held, verdict in zip(runs, verdicts, strict=True):
                held.answered(verdict, expires)


async def serve_gates(
    queue: Queue,
    transport: AsyncTransport,
    store: PostgresStore,
    worker: int,
    passed: Callable[[], None],
) -> None:
    while True:
        await queue.wait()
        runs = queue.take(_MOST_AT_GATES)
        batch = dumps([held.request_at_gates() for held in runs])
        verdicts = await transport.reply_to(call("pass_gates", store.identity.epoch, worker, batch))
        for held, (verdict,) in zip(runs, verdicts, strict=True):
            if verdict == "admitted":
                held.admitted()
            else:
                held.refused(verdict)
        passed()


async def serve_loads(
    queue: Queue, transport: AsyncTransport, store: PostgresStore, rejoin: Rejoin
) -> None:
    while True:
        await queue.wait()
        runs = queue.take(MOST_ITEMS)
        try:
            loads = await transport.run(read_runs(store.identity, [held.known() for held in runs]))
        except TimelineChanged:
            await rejoin()
            queue.runs.extend(held for held in runs if held.claim.state != "ended")
            continue
        unreadable: dict[HeldRun, NewerFormat] = {}
        for held, found in zip(runs, loads, strict=True):
            try:
                graph = held.claim.graph or await transport.run(
                    store.graph(held.claimed.fingerprint)
                )
                _hand_over(held, graph, found)
            except NewerFormat as error:
                unreadable[held] = error
            except (StaleEpoch, DatabaseUnavailable):
                raise
            except Exception as error:  # Whatever one run's rows hold, the others go on.
                held.damaged(error)
        if unreadable:
            await _set_aside(unreadable, transport, store)


def _hand_over(held: HeldRun, graph: Graph, found: RunWithInbox | DecodeError | None) -> None:
    if isinstance(found, DecodeError):
        raise found
    if found is None:
        held.drop()
        return
    if found.newer_message:
        # No moment can commit past a stop that it has not taken.
        if found.has_unread_stop or not held.claim.has_work_in_hand:
            raise found.newer_message
        held.claim.is_leaving = True  # Its results are committed first, and so are not lost.
    held.loaded(graph, found)


async def _set_aside(
    unreadable: dict[HeldRun, NewerFormat], transport: AsyncTransport, store: PostgresStore
) -> None:
    """Leave runs that have something in a newer format to the workers that can read it."""
    batch = [
        held.keys()
        | {"format": min(error.format, 2**15 - 1), "interrupted": held.claim.is_interrupted}
        for held, error in unreadable.items()
    ]
    rows = await transport.reply_to(call("set_aside", store.identity.epoch, dumps(batch)))
    first, error = next(iter(unreadable.items()))
    scope, id = first.claimed.scope, first.claimed.id
    log.warning(
        "run %r in scope %r is left to newer workers, with %d more: %s",
        *(id, scope, len(unreadable) - 1, error),
        extra={"scope": scope, "run_id": id},
    )
    for number, held in enumerate(unreadable, start=1):
        if (number,) in rows:
            held.claim.notify()
            held.refused("busy")
        else:
            held.drop()
