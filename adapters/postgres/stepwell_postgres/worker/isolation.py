"""Runs crash suspects one at a time, to find the one that kills its worker."""

import asyncio
import time
from collections.abc import Callable, Collection

from stepwell.machine.model.run import SUSPEND_AFTER
from stepwell_postgres.worker.claimer import Claimer
from stepwell_postgres.worker.held_run import HeldRun

_LOOK_EVERY = 0.005


class Isolation:
    """For a trial the worker stops claiming and lets its other runs finish.

    So that long nodes cannot stall it, it waits for them, and then for the trial, only `patience`
    each. But a last trial, which may end in a suspension, never overlaps another suspect's.
    """

    def __init__(self, all_held: Collection[HeldRun], claimer: Claimer, patience: float) -> None:
        self._held, self._claimer, self._patience = all_held, claimer, patience
        self._waiting: dict[HeldRun, None] = {}
        self._tried: set[HeldRun] = set()
        self._any = asyncio.Event()

    def add(self, held: HeldRun) -> None:
        self._waiting[held] = None
        self._any.set()

    async def serve(self) -> None:
        while await self._any.wait():
            self._any.clear()
            while self._waiting:
                await self._try(min(self._waiting, key=lambda held: held.claim.run.crashes))

    async def _try(self, held: HeldRun) -> None:
        is_last = held.claim.run.crashes + 1 >= SUSPEND_AFTER
        if is_last:
            await _until(self._trials_are_over)
        async with self._claimer.paused():
            await _until(
                lambda: all(other in self._waiting for other in self._held), self._patience
            )
            del self._waiting[held]
            self._tried.add(held)
            held.isolate()
            # One whose attempt has failed is back in line for its retry.
            await _until(lambda: _is_cleared(held) or held in self._waiting, self._patience)
        if is_last:
            await _until(self._trials_are_over)

    def _trials_are_over(self) -> bool:
        self._tried = {c for c in self._tried if not _is_cleared(c) and c not in self._waiting}
        return not self._tried


def _is_cleared(held: HeldRun) -> bool:
    return held.claim.state == "ended" or not held.claim.run.crashes


async def _until(condition: Callable[[], bool], timeout: float = float("inf")) -> None:
    # Polled, to keep this rare path out of every commit.
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_LOOK_EVERY)
