"""Tries the runs that were on board in several crashes one at a time, to find the cause."""

import asyncio
import time
from collections.abc import Callable, Collection

from stepwell.machine.model.run import SUSPEND_AFTER
from stepwell_postgres.worker.claimer import Claimer
from stepwell_postgres.worker.held_run import Claim

_LOOK_EVERY = 0.005


class Isolation:
    """For a trial the worker stops claiming and lets its other runs finish.

    So that long nodes cannot stall it, it waits for them, and then for the trial, only `patience`
    each. But a last trial, which may end in a suspension, never overlaps another suspect's.
    """

    def __init__(self, held: Collection[Claim], claimer: Claimer, patience: float) -> None:
        self._held, self._claimer, self._patience = held, claimer, patience
        self._waiting: dict[Claim, None] = {}
        self._tried: set[Claim] = set()
        self._any = asyncio.Event()

    def add(self, claim: Claim) -> None:
        self._waiting[claim] = None
        self._any.set()

    async def serve(self) -> None:
        while await self._any.wait():
            self._any.clear()
            while self._waiting:
                await self._try(min(self._waiting, key=lambda claim: claim.run.crashes))

    async def _try(self, claim: Claim) -> None:
        is_last = claim.run.crashes + 1 >= SUSPEND_AFTER
        if is_last:
            await _until(self._trials_are_over)
        async with self._claimer.paused():
            await _until(
                lambda: all(other in self._waiting for other in self._held), self._patience
            )
            del self._waiting[claim]
            self._tried.add(claim)
            claim.go_alone()
            # One whose attempt has failed is back in line for its retry.
            await _until(lambda: _is_cleared(claim) or claim in self._waiting, self._patience)
        if is_last:
            await _until(self._trials_are_over)

    def _trials_are_over(self) -> bool:
        self._tried = {c for c in self._tried if not _is_cleared(c) and c not in self._waiting}
        return not self._tried


def _is_cleared(claim: Claim) -> bool:
    return claim.gone or not claim.run.crashes


async def _until(condition: Callable[[], bool], timeout: float = float("inf")) -> None:
    # Polled, to keep this rare path out of every commit.
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_LOOK_EVERY)
