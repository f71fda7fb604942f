"""Renews leases and the worker's registration, on a thread and a connection of its own.

So a long commit, or a node that blocks the event loop for a while, costs no run its claim. This
thread also watches the loop: a worker that cannot make progress says why, and gives its runs up.
"""

import asyncio
import contextlib
import math
import sys
import threading
import time
import traceback

from stepwell.errors import StepwellError
from stepwell.logs import log
from stepwell.times import SECOND
from stepwell.values.text import dumps
from stepwell_postgres.store.identity import Identity
from stepwell_postgres.transport.pools import Transport
from stepwell_postgres.transport.requests import MOST_ITEMS, call
from stepwell_postgres.worker.held_run import HeldRun
from stepwell_postgres.worker.options import Options
from stepwell_postgres.worker.pauses import PauseWatcher

_LEAST_PATIENCE = 5.0
"""Seconds for which the event loop may be blocked, or the GIL held, if two leases are less."""


class Renewer:
    def __init__(
        self, options: Options, identity: Identity, worker: int, all_held: set[HeldRun]
    ) -> None:
        self._options, self._identity, self._held = options, identity, all_held
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._transport = Transport(options.address, 1, patience=options.lease / 8)
        self._closed, self._loop_thread = threading.Event(), threading.get_ident()
        self._missed = 0
        """How many calls in a row the event loop has not answered."""
        self._patience = max(2 * options.lease, _LEAST_PATIENCE)
        threading.Thread(target=self._serve, name="stepwell-leases", daemon=True).start()
        self.pauses = PauseWatcher(options, identity, worker, all_held, self._patience)

    def close(self) -> None:
        self._closed.set()
        self.pauses.close()

    def _serve(self) -> None:
        lease = self._options.lease
        while not self._closed.wait(lease / 8):
            try:
                # The event loop meets the same errors, and reports them.
                with contextlib.suppress(StepwellError):
                    if self._loop_responds():
                        soon = time.monotonic() + 0.65 * lease
                        self._renew(
                            [held for held in self._held.copy() if held.claimed.expires < soon]
                        )
            except Exception:
                if not self._closed.is_set():
                    log.exception("leases could not be renewed")
        self._transport.close()

    def _loop_responds(self) -> bool:
        """If it has not for long, give up the runs, and renew nothing until it does again."""
        self._missed += 1
        self._loop.call_soon_threadsafe(setattr, self, "_missed", 0)
        missed, most = self._missed, math.ceil(self._patience / (self._options.lease / 8))
        if missed == most:
            frame = sys._current_frames().get(self._loop_thread)
            log.error(
                "the worker's event loop has been blocked for %.0f s, so it gives up its runs. An "
                "async node must not block; the loop is at:\n%s",
                *(self._patience, "".join(traceback.format_stack(frame, 8)) if frame else "?"),
            )
            self._renew(list(self._held.copy()), "a node blocked the event loop")
        return missed < most

    def _renew(self, runs: list[HeldRun], stall: str | None = None) -> None:
        """With the cause of a `stall`, it ends the leases instead."""
        for start in range(0, len(runs) or 1, MOST_ITEMS):
            self._renew_some(runs[start : start + MOST_ITEMS], stall)

    def _renew_some(self, runs: list[HeldRun], stall: str | None) -> None:
        lease = 0 if stall else self._options.lease
        identity, expires = self._identity, time.monotonic() + lease
        arguments = self._worker, round(lease * SECOND), dumps([held.keys() for held in runs])
        query = call("renew_claims", identity.epoch, identity.timeline, *arguments, stall)
        for number, renewed in self._transport.reply_to(query):
            held = runs[number - 1]
            if renewed:
                lapsed, held.claimed.expires = held.claimed.expires < time.monotonic(), expires
                if lapsed:
                    self._loop.call_soon_threadsafe(held.proceed)
            else:
                self._loop.call_soon_threadsafe(held.lost)
