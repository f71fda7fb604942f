"""Which failures of a request are worth another try, and when."""

import math
import random
import time

import psycopg

from stepwell.logs import log
from stepwell_postgres.transport.connection import Silent
from stepwell_postgres.transport.refusals import refusal, unavailable

READ_ONLY = "25006"
# Connection, rollback, resources, intervention; a lock's and an idle transaction's timeouts.
_PASSING = ("08", "40", "53", "57", "55P03", "25P03", READ_ONLY)
_LONGEST_PAUSE = 2.0
_LONGEST_SILENCE = 60.0
_INTERNAL = "XX000"
_INTERNAL_PAUSES = (0.05, 0.1, 0.2, 0.4)
"""Some poolers report their passing troubles as internal errors. One that stays is the server's."""


class Retries:
    """The tries of one request. With no `patience` they never end.

    A first contact waits for no outage, since that would only hide a wrong URL.
    """

    __slots__ = ("_began", "_count", "_internal", "_is_first", "_patience", "_warned", "silence")

    def __init__(self, patience: float | None, silence: float, is_first: bool) -> None:
        self._patience, self._began = patience, time.monotonic()
        self.silence, self._is_first = silence, is_first
        self._warned = False
        self._count = self._internal = 0

    @property
    def left(self) -> float:
        """Seconds until the patience ends. A patience of 0 means one try, of any length."""
        return self._began + self._patience - time.monotonic() if self._patience else math.inf

    @property
    def time_to_connect(self) -> float:
        """Short, to leave time for another host or try, unless there will be no other try."""
        return self.left if self._is_first or self._patience == 0 else min(self.left, self.silence)

    def pause_after(self, error: psycopg.Error) -> float:
        """Seconds until the next try. Raises if there is to be none."""
        if ours := refusal(error):
            raise ours from None
        lost = error.sqlstate is None and isinstance(error, psycopg.OperationalError)
        if error.sqlstate == _INTERNAL:
            lost = (error.diag.severity_nonlocalized or error.diag.severity) == "FATAL"
            if (self._is_first or not lost) and self._internal < len(_INTERNAL_PAUSES):
                self._internal += 1
                return _INTERNAL_PAUSES[self._internal - 1]
        if not lost and not (error.sqlstate or "").startswith(_PASSING):
            raise error
        if self._is_first and not (isinstance(error, Silent) and self._patience):
            raise error
        if isinstance(error, Silent | psycopg.errors.ConnectionTimeout):
            self.silence = min(2 * self.silence, _LONGEST_SILENCE)  # The network may only be slow.
        waited = time.monotonic() - self._began
        if self._patience is not None and waited >= self._patience:
            raise unavailable(error) from None
        if waited > 1 and not self._warned:
            log.warning("%s; trying again", unavailable(error))
            self._warned = True
        self._count += 1
        # The first tries are quick, since a new connection is often all that it takes.
        return min(0.002 * 2.0 ** min(self._count, 20), _LONGEST_PAUSE) * random.uniform(0.5, 1)
