"""A worker's options, checked."""

from concurrent.futures import Executor

import attrs

from stepwell.client.observers import Observer
from stepwell.execution.telemetry import Telemetry
from stepwell.graph.compiler import Program
from stepwell.times import SECOND
from stepwell_postgres.store.identity import StoreOptions
from stepwell_postgres.store.retention import Retention
from stepwell_postgres.transport.address import Address


@attrs.frozen(kw_only=True)
class Options:
    address: Address
    store: StoreOptions | None
    listen: Address
    programs: dict[str, Program]
    resources: object
    executor: Executor | None
    concurrency: int
    connections: int
    lease: float
    poll: float
    grace: float
    observers: list[Observer]
    telemetry: Telemetry | None
    retention: Retention | None

    @property
    def lease_micros(self) -> int:
        return round(self.lease * SECOND)
