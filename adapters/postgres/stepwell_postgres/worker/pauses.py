"""Notices when none of a worker's threads can run, and has a stand-in keep its leases meanwhile."""

import contextlib
import threading
import time

import psycopg

from stepwell.logs import log
from stepwell_postgres.store.identity import Identity
from stepwell_postgres.transport.requests import call
from stepwell_postgres.worker.held_run import HeldRun
from stepwell_postgres.worker.options import Options
from stepwell_postgres.worker.stand_in import Orders, StandIn

_HELD_GIL = "a node held the GIL"
_NO_STAND_IN = "no helper process keeps this worker's leases if a node holds the GIL: %s"
_URL_LIFE = 60.0
"""Seconds after which the stand-in gets a fresh URL, since its password may expire."""


class PauseWatcher:
    """It has a thread of its own, so that a slow renewal does not look like a pause."""

    def __init__(
        self,
        options: Options,
        identity: Identity,
        worker: int,
        all_held: set[HeldRun],
        patience: float,
    ) -> None:
        self._options, self._identity, self._worker = options, identity, worker
        self._held, self._patience = all_held, patience
        self._conninfo, self._conninfo_expires = "", 0.0
        self._closed = threading.Event()
        self._stand_in: StandIn | None = None
        try:
            self._stand_in = StandIn()
        except OSError as error:
            log.warning(_NO_STAND_IN, error)
        self._tell_stand_in()  # The first node may hold the GIL at once.
        threading.Thread(target=self._serve, name="stepwell-pauses", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _serve(self) -> None:
        lease, last = self._options.lease, time.monotonic()
        while not self._closed.wait(lease / 8):
            if (paused := time.monotonic() - last) > lease:
                self._report(paused)
            last += paused
            self._tell_stand_in()
        self._close_stand_in()

    def _tell_stand_in(self) -> None:
        try:
            if self._stand_in:
                self._stand_in.tell(self._orders())
        except OSError as error:
            log.warning(_NO_STAND_IN, error)
            self._close_stand_in()

    def _close_stand_in(self) -> None:
        stand_in, self._stand_in = self._stand_in, None
        if stand_in:
            stand_in.close()

    def _orders(self) -> Orders:
        options, identity = self._options, self._identity
        if time.monotonic() >= self._conninfo_expires:
            with contextlib.suppress(psycopg.OperationalError):
                self._conninfo = options.address.conninfo
                self._conninfo_expires = time.monotonic() + _URL_LIFE
        params = [str(identity.epoch), identity.timeline, self._worker, options.lease_micros]
        return {
            "conninfo": self._conninfo,
            "sql": options.address.sql(call("renew_all_claims", *params, None).sql),
            "params": [*params, None],
            "last_params": [*params, _HELD_GIL],
            "interval": options.lease / 8,
            "patience": self._patience,
        }

    def _report(self, seconds: float) -> None:
        claims = [held.claim for held in self._held.copy()]
        nodes = {f"{claim.run.flow}.{node}" for claim in claims for node in claim.run.visits}
        log.error(
            "this worker stood still for %.0f s. Either the process was stopped, or one of these "
            "nodes held the GIL in one long call: %s. Run such a call in another process: it holds "
            "up all of the worker's runs, and after %.0f s other workers take them",
            *(seconds, ", ".join(map(repr, sorted(nodes)[:20])) or "none"),
            self._patience + self._options.lease,
        )
