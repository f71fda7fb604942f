"""Runs crash suspects one at a time, to find the one that kills its worker."""

import asyncio
import math
import time
from collections.abc import Callable, Collection

from stepwell.machine.model.run import SUSPEND_AFTER
from stepwell_postgres.worker.claimer import Claimer
from stepwell_postgres.worker.held_run import HeldRun

_LOOK_EVERY = 0.005
_SHARE = 0.2


class Isolation:
    """For a trial the worker stops claiming and lets its other runs finish.

    So that long nodes cannot stall it, it waits for them, and then for the trial, only `patience`
    each. But a last trial, which may end in a suspension, never overlaps another suspect's.

    Claims are paused for at most a fifth of the time. Once that share is used up, trials begin one
    after another beside the other work.
    """

    def __init__(self, all_held: Collection[HeldRun], claimer: Claimer, patience: float) -> None:
        self._held, self._claimer, self._patience = all_held, claimer, patience
        self._waiting: dict[HeldRun, None] = {}
        self._tried: set[HeldRun] = set()
        self._any = asyncio.Event()
        self._may_pause_at = -math.inf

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
        if (began := time.monotonic()) < self._may_pause_at:
            await self._begin(held, self._patience / 10)
        else:
            async with self._claimer.paused():
                await _until(
                    lambda: all(other in self._waiting for other in self._held), self._patience
                )
                await self._begin(held, self._patience)
            # Short pauses are covered by an allowance, so that quick suspects all run alone.
            start = max(self._may_pause_at, began - self._patience / 2 / _SHARE)
            self._may_pause_at = start + (time.monotonic() - began) / _SHARE
        if is_last:
            await _until(self._trials_are_over)

    async def _begin(self, held: HeldRun, patience: float) -> None:
        del self._waiting[held]
        self._tried.add(held)
        held.isolate()
        # One whose attempt has failed is back in line for its retry.
        await _until(lambda: _is_cleared(held) or held in self._waiting, patience)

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
