"""Which store a client or worker has opened, and what time it is there."""

import secrets
import time
from uuid import UUID

import attrs

from stepwell.client.ops import Op
from stepwell.errors import InvalidArgument
from stepwell_postgres import schema
from stepwell_postgres.errors import StaleEpoch, WrongStore
from stepwell_postgres.transport.requests import call

_FRESH_FOR = 5.0
"""Seconds for which the database's clock is taken not to have jumped."""


class Clock:
    """The database's time, without asking. It errs on the early side, so no timer fires early."""

    def __init__(self) -> None:
        self._offset = self._measured = 0
        self._wall = 0.0

    def observe(self, micros: int) -> None:
        """Learn from the time in a reply. Of recent replies, the least delayed one is kept."""
        local = time.monotonic_ns() // 1000
        if micros - local > self._offset or local - self._measured > 2_000_000:
            self._offset, self._measured, self._wall = micros - local, local, time.time()

    @property
    def is_stale(self) -> bool:
        """The wall clock counts too, since the monotonic one stands still while a laptop sleeps."""
        age = max(time.monotonic() - self._measured / 1e6, abs(time.time() - self._wall))
        return age > _FRESH_FOR

    def ask(self) -> Op[int]:
        """The database's time, by a round trip."""
        [(_, _, now)] = yield call("read_store")
        self._measured = 0
        self.observe(now)
        return int(now)

    def now(self) -> int:
        return time.monotonic_ns() // 1000 + self._offset


@attrs.define
class Identity:
    store: UUID
    epoch: UUID
    clock: Clock
    timeline: int | None = None
    """For a worker: the server's timeline on which it has read what it holds."""

    @property
    def channel(self) -> str:
        return f"stepwell_{self.store.hex}"


def _uuid(value: UUID | str | None) -> UUID | None:
    try:
        return None if value is None else UUID(str(value))
    except ValueError:
        raise InvalidArgument(f"a store's id and epoch are UUIDs, not {value!r}") from None


@attrs.frozen(kw_only=True)
class StoreOptions:
    """Pins what clients and workers must find when they open. `Admin.status()` gives both values.

    What is not pinned is taken as it is found.
    """

    store_id: UUID | None = attrs.field(default=None, converter=_uuid)
    epoch: UUID | None = attrs.field(default=None, converter=_uuid)


def identify(schema_name: str, options: StoreOptions | None) -> Op[Identity]:
    if not isinstance(options, StoreOptions | None):
        raise InvalidArgument(f"options= takes StoreOptions(...), not a {type(options).__name__}")
    yield from schema.check(schema_name)
    [(store, epoch, now)] = yield call("read_store")
    if options and options.store_id not in (None, store):
        raise WrongStore(f"this is store {store}, not {options.store_id}; check the URL and schema")
    if options and options.epoch not in (None, epoch):
        raise StaleEpoch(f"the store is at epoch {epoch}, not {options.epoch}; pin the new one")
    identity = Identity(store, epoch, Clock())
    identity.clock.observe(now)
    return identity


def new_token() -> int:
    """A random mark for a write, by which its sender recognises it after a lost reply."""
    return secrets.randbits(62) + 1
