"""The schedules of a `Runner`, whose ticks are timers of its worker."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

from stepwell.client.store import StoredSchedule
from stepwell.execution.ticks import tick
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.graph.lineage import Lineage
from stepwell.machine import Moment
from stepwell.machine.schedules import Schedule
from stepwell.testing.records import MemoryRun


class ScheduleHost(Protocol):
    """What the schedules need of their worker."""

    clock: int
    names: set[str]
    programs: dict[str, Program]
    graphs: dict[str, Graph]
    runs: dict[tuple[str, str], MemoryRun]

    def lineage(self, flow: str) -> Lineage: ...
    def create(self, moment: Moment) -> MemoryRun: ...
    def later(self, time: int, work: Callable[[], None]) -> None: ...


class Schedules:
    def __init__(self, worker: ScheduleHost) -> None:
        self._worker, self._tokens = worker, itertools.count(1)
        self.stored: dict[tuple[str, str], StoredSchedule] = {}

    def restart(self) -> None:
        for stored in list(self.stored.values()):
            self.save(stored.schedule)

    def save(self, schedule: Schedule, moments: Sequence[Moment] = ()) -> None:
        stored = StoredSchedule(schedule, next(self._tokens))
        self.stored[schedule.scope, schedule.name] = stored
        for moment in moments:
            if (schedule.scope, moment.run.id) not in self._worker.runs:
                self._worker.create(moment)
        if (time := schedule.wake_time()) is not None:
            self._worker.later(time, functools.partial(self._tick, stored))

    def _tick(self, stored: StoredSchedule) -> None:
        worker, schedule = self._worker, stored.schedule
        is_current = self.stored.get((schedule.scope, schedule.name)) is stored
        if is_current and schedule.flow in worker.names:
            last = filter(
                None, (worker.runs.get((schedule.scope, id)) for id in schedule.last_runs)
            )
            old, busy = worker.graphs[schedule.fingerprint], any(not k.run.ending for k in last)
            after, _, moments = tick(
                worker.programs.values(),
                worker.lineage(old.name),
                old,
                schedule,
                worker.clock,
                busy=busy,
            )
            self.save(after, moments)
