"""Renews leases and the worker's registration, on a thread and a connection of its own.

So a node that blocks the event loop, or a long commit, costs no run its claim.
"""

import asyncio
import contextlib
import logging
import threading
import time

from stepwell.errors import StepwellError
from stepwell.values.text import dumps
from stepwell_postgres.store.identity import Identity
from stepwell_postgres.transport.pools import Transport
from stepwell_postgres.transport.requests import MOST_ITEMS, call
from stepwell_postgres.worker.held_run import HeldRun
from stepwell_postgres.worker.options import Options

log = logging.getLogger("stepwell")


class Renewer:
    def __init__(
        self, options: Options, identity: Identity, worker: int, all_held: set[HeldRun]
    ) -> None:
        self._options, self._identity, self._held = options, identity, all_held
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._transport = Transport(options.address, 1, patience=options.lease / 8)
        self._closed = threading.Event()
        threading.Thread(target=self._serve, name="stepwell-leases", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _serve(self) -> None:
        lease = self._options.lease
        while not self._closed.wait(lease / 8):
            soon = time.monotonic() + 0.65 * lease
            runs = [held for held in self._held.copy() if held.claimed.expires < soon]
            try:
                # The event loop meets the same errors, and reports them.
                with contextlib.suppress(StepwellError):
                    for start in range(0, len(runs) or 1, MOST_ITEMS):
                        self._renew(runs[start : start + MOST_ITEMS])
            except Exception:
                if not self._closed.is_set():
                    log.exception("leases could not be renewed")
        self._transport.close()

    def _renew(self, runs: list[HeldRun]) -> None:
        batch = dumps([held.keys() for held in runs])
        expires = time.monotonic() + self._options.lease
        query = call(
            "renew_claims", self._identity.epoch, self._worker, self._options.lease_micros, batch
        )
        for number, renewed in self._transport.reply_to(query):
            held = runs[number - 1]
            if renewed:
                lapsed, held.claimed.expires = held.claimed.expires < time.monotonic(), expires
                if lapsed:
                    self._loop.call_soon_threadsafe(held.proceed)
            else:
                self._loop.call_soon_threadsafe(held.lost)
