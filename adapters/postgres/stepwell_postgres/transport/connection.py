"""A connection on which no wait for the server lasts for ever.

TCP cannot tell a slow statement from a connection that a proxy has black-holed, and no fixed
deadline suits both. So when no byte has moved for a while, a second connection asks the server what
the first is doing. The wait goes on if the server is at work, and otherwise ends in `Silent`.

Async code uses the same class. It connects on a thread, and sends statements with `direct.py`.
"""

import contextlib
import select
import time
from collections.abc import Generator
from typing import Any, Self, TypeVar

import psycopg
from psycopg import waiting

from stepwell_postgres.transport.address import CONNECT, LONGEST_CONNECT, Address

T = TypeVar("T")

# In psycopg 3.2 the default, which is written in C, does not come back while a socket is quiet.
_WAIT = waiting.wait_poll if hasattr(select, "poll") else waiting.wait_select

_DESCRIBE = """
select current_setting('transaction_isolation') <> 'read committed', pg_backend_pid(),
    extract(epoch from now())::float8
"""
# A pooler hides which backend has our statement, so there any that is about as old stands for it.
# Another role's backend shows no state. We meet one if the credentials have changed.
_BACKENDS = """
select pid, case
    when state is null then 'unknown'
    when wait_event_type = 'Lock' then 'locked out'
    when wait_event = 'SyncRep' then 'unknown'
    when wait_event_type is distinct from 'Client' then 'working'
    when state_change > now() - %(lately)s * interval '1 s' then 'working'
    when state like 'idle in transaction%%' then 'holding locks'
    else 'idle'
end
from pg_stat_activity
where case when %(direct)s
    then pid = %(pid)s
        and coalesce(%(opened)s - extract(epoch from backend_start) between 0 and 60, true)
    else state = 'active' and usename = session_user and datname = current_database()
        and application_name = current_setting('application_name')
        and query_start < now() - %(quiet)s / 2 * interval '1 s'
end
"""


class Silent(psycopg.OperationalError):
    """The wait for a reply was given up, and the connection is closed."""

    @classmethod
    def after(cls, seconds: float) -> Self:
        return cls(f"the server has not answered for {seconds:.1f} s")


class Connection(psycopg.Connection[Any]):
    silence: float = LONGEST_CONNECT
    """Seconds without a byte, after which the server is asked."""
    patience: float | None = None
    """Seconds to wait if the server cannot say, or waits itself. With None it is never asked."""
    needs_begin = False
    """The library's work needs READ COMMITTED. If the default is another, say so each time."""
    is_direct = True
    """Whether the server's own process answered, and not a pooler."""
    opened_at = used_at = 0.0
    _address: Address
    _backend: dict[str, Any]

    @classmethod
    def to(cls, address: Address, timeout: float, patience: float | None = None) -> Self:
        """`timeout` is for each host, unless the URL has its own, and is the first `silence`."""
        timeout = min(max(timeout, 2), LONGEST_CONNECT)  # libpq takes no less.
        self = cls.connect(address.resolve(round(timeout)), **CONNECT)
        try:
            self.silence = timeout
            # PgBouncer may hand us a server that another client left listening.
            self.add_notify_handler(lambda _: None)
            self.set_isolation_level(psycopg.IsolationLevel.READ_COMMITTED)
            [(self.needs_begin, pid, opened)] = self.execute(_DESCRIBE).fetchall()
        except BaseException:
            self.close()
            raise
        self.is_direct = pid == self.info.backend_pid
        self._backend = {"direct": self.is_direct, "pid": pid, "opened": opened}
        self._address, self.patience, self.opened_at = address, patience, time.monotonic()
        return self

    def __del__(self, *_: object) -> None:
        """A client need not be closed. libpq's wrapper then closes what this process opened."""

    def wait(self, gen: Generator[Any, Any, T], *_: Any, **__: Any) -> T:
        """psycopg passes every round trip through this, also those of `transaction()`."""
        try:
            return _WAIT(self._watched(gen), self.pgconn.socket, 0.1)
        except (Silent, KeyboardInterrupt, SystemExit) as error:
            if not isinstance(error, Silent):  # Whoever interrupts wants the server to stop too.
                with contextlib.suppress(psycopg.Error):
                    self.cancel_safe(timeout=2)
            self.close()
            raise

    def _watched(self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        """psycopg resumes this when the socket is ready, and otherwise ten times a second."""
        try:
            wanted = next(steps)
            while True:
                began = asked = time.monotonic()
                has_hope = True
                while not (ready := (yield wanted)):
                    now = time.monotonic()
                    # Only after one more look, since the reply may have come while we asked.
                    if not has_hope:
                        raise Silent.after(now - began)
                    if now - asked >= self.silence:
                        has_hope, asked = self.may_yet_answer(now - began), time.monotonic()
                wanted = steps.send(ready)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    def may_yet_answer(self, quiet: float) -> bool:
        """Ask the server, after `quiet` seconds without a byte. Any thread may call it."""
        if self.patience is None:
            return False
        began, is_patient = time.monotonic(), quiet < self.patience
        facts = self._backend | {"quiet": quiet, "lately": self.silence / 2}
        try:
            with Connection.to(self._address, self.silence) as other:
                found = other.execute(_BACKENDS, facts).fetchall()
                for pid, state in found:
                    if state == "working" or (is_patient and state in ("locked out", "unknown")):
                        return True
                    # The server has not noticed, and would keep the locks from our next try.
                    if self.is_direct and state in ("locked out", "holding locks"):
                        other.execute("select pg_terminate_backend(%s)", (pid,))
        except (Silent, psycopg.errors.ConnectionTimeout):
            pass
        except psycopg.Error:  # It may only have no room for one more connection.
            return quiet + time.monotonic() - began < self.patience
        return False
