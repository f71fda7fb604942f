"""Which failures of a request are worth another try, and when."""

import logging
import random
import time

import psycopg

from stepwell_postgres.transport.refusals import refusal, unavailable

log = logging.getLogger("stepwell")

READ_ONLY = "25006"
# Connection, rollback, resources, intervention; a lock's and an idle transaction's timeouts.
_PASSING = ("08", "40", "53", "57", "55P03", "25P03", READ_ONLY)
_LONGEST_PAUSE = 2.0


class Retries:
    """The tries of one request. With no `patience` they never end."""

    __slots__ = ("_began", "_count", "_patience", "_warned")

    def __init__(self, patience: float | None) -> None:
        self._patience, self._began = patience, time.monotonic()
        self._warned = False
        self._count = 0

    def pause_after(self, error: psycopg.Error) -> float:
        """Seconds until the next try. Raises if there is to be none."""
        if ours := refusal(error):
            raise ours from None
        lost = error.sqlstate is None and isinstance(error, psycopg.OperationalError)
        if not lost and not (error.sqlstate or "").startswith(_PASSING):
            raise error
        waited = time.monotonic() - self._began
        if self._patience is not None and waited >= self._patience:
            raise unavailable(error) from None
        if waited > 1 and not self._warned:
            log.warning("%s; trying again", unavailable(error))
            self._warned = True
        self._count += 1
        # The first tries are quick: after a restart, each idle connection fails once.
        return min(0.002 * 2.0 ** min(self._count, 20), _LONGEST_PAUSE) * random.uniform(0.5, 1)
