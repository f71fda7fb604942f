"""Handles on schedules."""

import zoneinfo
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, get_args

import attrs

from stepwell.client.handles import AsyncHandle, Handle
from stepwell.client.ops import Op, awaiting, blocking
from stepwell.client.options import check_labels, check_priority
from stepwell.client.starts import NO_INPUT, flow_and_input, version_of
from stepwell.client.store import Store, StoredSchedule
from stepwell.errors import InvalidArgument, ScheduleNotFound, TooLarge
from stepwell.execution.inputs import check_own_id, first_state
from stepwell.execution.ticks import without_code
from stepwell.graph.flow import Definition
from stepwell.graph.graph import Graph
from stepwell.graph.returns import Call
from stepwell.limits import MAX_SCHEDULE_NAME
from stepwell.machine import Moment, Run, decide, schedules
from stepwell.machine.model.commands import Start
from stepwell.machine.schedules import Missed, Overlap, Schedule, Timing
from stepwell.times import SECOND, Duration, seconds, to_datetime
from stepwell.values.containers import ANY

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_LONGEST_CRON = 1_000


@attrs.frozen
class ScheduleDescription:
    """A schedule as it is stored. `input` is JSON. `next_tick` is None while it is paused."""

    name: str
    flow: str
    input: Any
    cron: str | None
    timezone: str | None
    every: timedelta | None
    overlap: Overlap
    missed: Missed
    labels: dict[str, str]
    priority: int
    deadline: timedelta | None
    paused: bool
    next_tick: datetime | None
    last_tick: datetime | None
    last_run: str | None


def description_of(store: Store, schedule: Schedule) -> Op[ScheduleDescription]:
    def length(micros: int | None) -> timedelta | None:
        return None if micros is None else timedelta(microseconds=micros)

    def time(micros: int | None) -> datetime | None:
        return None if micros is None else to_datetime(micros)

    kind, timing = (yield from store.graph(schedule.fingerprint)).kind, schedule.timing
    return ScheduleDescription(
        name=schedule.name,
        flow=schedule.flow,
        input=ANY.decode(kind.input_of(schedule.state)),
        cron=timing.cron,
        timezone=timing.timezone,
        every=length(timing.every),
        overlap=schedule.overlap,
        missed=schedule.missed,
        labels=dict(schedule.labels),
        priority=schedule.priority,
        deadline=length(schedule.deadline),
        paused=schedule.paused or schedule.held,
        next_tick=None if schedule.paused or schedule.held else time(schedule.next_tick),
        last_tick=time(schedule.last_tick),
        last_run=schedule.last_run,
    )


class BaseScheduleHandle:
    def __init__(
        self, store: Store, drive: Callable[[Op[Any]], Any], scope: str, name: str
    ) -> None:
        self._store, self._drive = store, drive
        self.scope, self.name = scope, check_own_id("a schedule's name", name)
        if len(self.name.encode()) > MAX_SCHEDULE_NAME:
            raise TooLarge(f"a schedule's name may take at most {MAX_SCHEDULE_NAME} bytes")

    def __repr__(self) -> str:
        return f"<schedule {self.name!r} in scope {self.scope!r}>"

    def _read(self) -> Op[StoredSchedule | None]:
        return next(iter((yield from self._store.schedules(self.scope, self.name))), None)

    def _existing(self) -> Op[StoredSchedule]:
        if stored := (yield from self._read()):
            return stored
        raise ScheduleNotFound(f"scope {self.scope!r} has no schedule {self.name!r}")

    def _change(
        self,
        change: Callable[[Schedule, int], Schedule],
        started: tuple[Graph, Sequence[Moment]] | None = None,
    ) -> Op[bool]:
        while True:
            stored = yield from self._existing()
            changed = change(stored.schedule, (yield from self._store.now()))
            if changed == stored.schedule:
                return False
            if (yield from self._store.save_schedule(changed, stored.token, started)):
                return True


def set_schedule(
    self: BaseScheduleHandle,
    flow: Call[Any] | Definition[Any, Any] | str,
    input: Any = NO_INPUT,
    *,
    cron: str | None = None,
    timezone: str | zoneinfo.ZoneInfo | None = None,
    every: Duration | None = None,
    overlap: Overlap = "allow",
    missed: Missed = "latest",
    labels: Mapping[str, str] | None = None,
    priority: int = 0,
    deadline: Duration | None = None,
) -> Op[None]:
    """Create or change it, to start `flow` by `cron` in `timezone` (UTC), or `every` so long.

    While its last run is unfinished, a tick starts another (`overlap="allow"`), is dropped
    (`"skip"`) or is put off (`"wait"`). Of ticks that came while no worker ran, `missed=` starts
    the `"latest"`, `"all"`, or with `"skip"` none that is over a minute late.
    """
    store = self._store
    now = yield from store.now()
    for what, policy, known in [("overlap", overlap, Overlap), ("missed", missed, Missed)]:
        if policy not in get_args(known):
            raise InvalidArgument(f"{what}= takes one of {get_args(known)}, not {policy!r}")
    timing = _timing(cron, timezone, every, now)
    options = check_labels(labels), check_priority(priority), _micros("deadline", deadline)
    flow, input = flow_and_input(flow, input)
    graph, program = yield from version_of(store, flow)
    origin = graph.name, graph.fingerprint, first_state(graph, program, input, "input")[0]
    new = Schedule(self.scope, self.name, *origin, timing, overlap, missed, *options)
    if program:
        yield from store.register(graph)
    while True:
        old = yield from self._read()
        changed = schedules.replace(old.schedule if old else None, new, now)
        if (yield from store.save_schedule(changed, old.token if old else None, None)):
            return


def _micros(what: str, duration: Duration | None) -> int | None:
    return None if duration is None else round(seconds(what, duration) * SECOND)


def _timing(
    cron: str | None, zone: str | zoneinfo.ZoneInfo | None, every: Duration | None, now: int
) -> Timing:
    if (cron is None) == (every is None) or (every is not None and zone is not None):
        raise InvalidArgument("a schedule takes either cron=, with its timezone=, or every=")
    if cron is None:
        return Timing(every=_micros("every", every))
    try:
        from cronsim import CronSimError
    except ModuleNotFoundError:
        raise InvalidArgument("cron= needs Stepwell's extra [postgres] or [testing]") from None
    if not isinstance(cron, str) or len(cron) > _LONGEST_CRON:
        raise InvalidArgument(f"cron= takes a string of at most {_LONGEST_CRON:,} characters")
    try:
        name = zoneinfo.ZoneInfo(str(zone or "UTC")).key
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidArgument(f"{zone!r} is not a time zone's name, such as Europe/Paris") from None
    timing = Timing(_NICKNAMES.get(cron.strip().lower(), " ".join(cron.split())), name)
    try:
        if timing.after(now, now) is None:
            raise CronSimError("it never matches")
    except (CronSimError, ValueError) as error:
        raise InvalidArgument(
            f"cron={cron!r} is not 'minute hour day month weekday': {str(error).lower()}"
        ) from None
    return timing


def describe(self: BaseScheduleHandle) -> Op[ScheduleDescription]:
    """The schedule as it is stored, with its next tick and its last run."""
    return (yield from description_of(self._store, (yield from self._existing()).schedule))


def pause(self: BaseScheduleHandle) -> Op[bool]:
    """Start no runs until `resume`. False if it is paused already."""
    return self._change(lambda schedule, _: attrs.evolve(schedule, paused=True))


def resume(self: BaseScheduleHandle) -> Op[bool]:
    """Go on with the first tick after now. False if it is not paused."""
    return self._change(schedules.resume)


def delete(self: BaseScheduleHandle) -> Op[None]:
    """Remove the schedule, if there is one. Its runs go on."""
    return self._store.delete_schedule(self.scope, self.name)


def _trigger(self: BaseScheduleHandle) -> Op[tuple[str, str]]:
    store, schedule = self._store, (yield from self._existing()).schedule
    id, now = f"{self.name}@{store.new_id()}", (yield from store.now())
    old = yield from store.graph(schedule.fingerprint)
    latest, lineage = (
        (yield from store.latest_graph(old.name)),
        (yield from store.lineage(old.name)),
    )
    graph, state = without_code(lineage, old, schedule.state, latest or old)
    moment = decide(graph, Run(self.scope, id), Start(state, None, schedule.options(now, now)), now)
    yield from self._change(lambda s, _: attrs.evolve(s, last_trigger=id), (graph, [moment]))
    return id, schedule.flow


class ScheduleHandle(BaseScheduleHandle):
    """A schedule of a scope, by its name. It need not exist until `set` is called."""

    set = blocking(set_schedule)
    describe = blocking(describe)
    pause = blocking(pause)
    resume = blocking(resume)
    delete = blocking(delete)

    def trigger(self) -> Handle[Any, Any]:
        """Start a run now, even if it is paused or its last run is unfinished."""
        return Handle(
            self._store, self._drive, self.scope, *self._drive(_trigger(self)), created=True
        )


class AsyncScheduleHandle(BaseScheduleHandle):
    """`ScheduleHandle`, awaited."""

    set = awaiting(set_schedule)
    describe = awaiting(describe)
    pause = awaiting(pause)
    resume = awaiting(resume)
    delete = awaiting(delete)

    async def trigger(self) -> AsyncHandle[Any, Any]:
        """`ScheduleHandle.trigger`, awaited."""
        found = await self._drive(_trigger(self))
        return AsyncHandle(self._store, self._drive, self.scope, *found, created=True)
