"""Which store a client or worker has opened, and what time it is there."""

import secrets
import time
from uuid import UUID

import attrs

from stepwell.runtime.store import Op
from stepwell_postgres import schema
from stepwell_postgres.io.requests import Query


class Clock:
    """The database's time, without asking. It errs on the early side, so no timer fires early."""

    def __init__(self) -> None:
        self._offset = self._measured = 0

    def observe(self, micros: int) -> None:
        """Take the time in a reply. Replies are late, so of recent ones the earliest is best."""
        local = time.monotonic_ns() // 1000
        if micros - local > self._offset or local - self._measured > 2_000_000:
            self._offset, self._measured = micros - local, local

    def now(self) -> int:
        return time.monotonic_ns() // 1000 + self._offset


@attrs.frozen
class Identity:
    store: UUID
    epoch: UUID
    clock: Clock

    @property
    def channel(self) -> str:
        return f"stepwell_{self.store.hex}"


def identify(schema_name: str) -> Op[Identity]:
    yield from schema.check(schema_name)
    sql = "select id, epoch, {schema}.micros(clock_timestamp()) from {schema}.store"
    [(store, epoch, now)] = yield Query(sql)
    identity = Identity(store, epoch, Clock())
    identity.clock.observe(now)
    return identity


def new_token() -> int:
    """Marks a claim or a write, so that its maker can know it again."""
    return secrets.randbits(62) + 1
