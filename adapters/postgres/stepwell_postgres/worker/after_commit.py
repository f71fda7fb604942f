"""Sends hints, snapshots and evidence after a commit, without holding up the next."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from stepwell.format import Stored, dump_result
from stepwell.machine import Run
from stepwell.machine.model.commands import AttemptReport
from stepwell_postgres.store import hints
from stepwell_postgres.store.identity import Identity
from stepwell_postgres.transport.local_hints import Finding
from stepwell_postgres.transport.pools import AsyncTransport
from stepwell_postgres.transport.requests import Query, call

_PACE = 0.02


class AfterCommit:
    def __init__(
        self,
        transport: AsyncTransport,
        identity: Identity,
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        self._transport, self._identity = transport, identity
        self._spawn = spawn
        self.sender: object = None
        """The worker's own listener, which has no need of its hints."""
        self._hints: set[str] = set()
        self._found: dict[str, Finding] = {}
        self._later: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._queries: dict[object, Query] = {}
        self.task: asyncio.Task[None] | None = None
        self.closed = False

    def announce(self, hint: str, found: Finding | None = None) -> None:
        self._hints.add(hint)
        if found:
            self._found[hint] = found
        self._begin()

    def announce_soon(self, several: Iterable[str]) -> None:
        """For hints that every commit gives: after a quiet time at once, otherwise in batches."""
        self._later.update(several)
        if self._timer is None:
            self.flush()

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        if self._later:
            self._hints |= self._later
            self._later.clear()
            self._timer = asyncio.get_running_loop().call_later(_PACE, self.flush)
            self._begin()

    def snapshot(self, run: Run, created_at: int, stored: Stored) -> None:
        arguments = run.scope, run.id, created_at, run.revision, *stored
        query = self._queries[run.scope, run.id] = call(
            "save_snapshot", self._identity.epoch, self._identity.timeline, *arguments
        )
        query.best_effort = True
        self._begin()

    def keep_evidence(self, run: Run, report: AttemptReport, revision: int = 0) -> None:
        visit = report.visit
        key = run.scope, run.id, visit.number, visit.attempt, visit.permit
        rest = visit.node, dump_result(report.result), revision
        self._queries[key] = call("keep_evidence", self._identity.epoch, *key, *rest)
        self._begin()

    def send(self, query: Query) -> None:
        self._queries[object()] = query
        self._begin()

    def _begin(self) -> None:
        if self.task is None and not self.closed:
            self.task = self._spawn(self._work())

    async def _work(self) -> None:
        while self._hints or self._queries:
            unsent, found, self._hints, self._found = self._hints, self._found, set(), {}
            channel = self._identity.channel
            await self._transport.run(hints.announce(channel, unsent, self.sender, found))
            if self._queries:
                await self._transport.reply_to(self._queries.pop(next(iter(self._queries))))
        self.task = None
