"""When a schedule ticks, and which of its ticks start runs. Times are microseconds."""

from bisect import bisect_left
from typing import Literal, TypeAlias
from zoneinfo import ZoneInfo

import attrs

from stepwell.machine.model.run import StartOptions
from stepwell.times import SECOND, at_offset, instant, offset_at, to_datetime
from stepwell.values.shape import Json

Overlap: TypeAlias = Literal["allow", "skip", "wait"]
Missed: TypeAlias = Literal["latest", "all", "skip"]

_GRACE = 60 * SECOND
_HOUR = 3600 * SECOND
_MOST_AT_ONCE = 100


@attrs.frozen
class Timing:
    """A cron expression in a time zone, or else an interval."""

    cron: str | None = None
    timezone: str | None = None
    every: int | None = None

    def after(self, time: int, anchor: int) -> int | None:
        """The first tick after `time`, if any. An interval counts from `anchor`."""
        if self.every:
            return time + self.every - (time - anchor) % self.every
        from cronsim import CronSim  # Only an extra brings it.

        zone = ZoneInfo(self.timezone or "UTC")

        def first(after: int, offset: int | None = None) -> int | None:
            local = (
                to_datetime(after).astimezone(zone) if offset is None else at_offset(after, offset)
            )
            ticks = (instant("a tick", tick) for tick in CronSim(self.cron or "", local))
            # In an hour that the clocks repeat, the next on the wall may have passed.
            return next((tick for tick in ticks if tick > after), None)

        tick = first(time)
        shift = offset_at(tick or time, zone) - offset_at(time - _HOUR, zone)
        if not shift % _HOUR or not self._follows_the_clock:
            return tick
        # CronSim steps past matches when the clocks move by part of an hour. So give it a clock
        # that stands at one offset, on each side of the change.
        tick = first(time, before := offset_at(time, zone))
        if tick is None or offset_at(tick, zone) == before:
            return tick
        between = range(time, tick)
        change = time + bisect_left(between, True, key=lambda t: offset_at(t, zone) != before)
        return first(change - 1, offset_at(change, zone))

    @property
    def _follows_the_clock(self) -> bool:
        """Whether it ticks at each match, and not once for a time that is skipped or repeated."""
        fields = (self.cron or "").split()
        return len(fields) > 5 or any(field.startswith("*") for field in fields[:2])

    def latest(self, tick: int, now: int) -> int:
        """The last tick up to `now`, given an earlier one. It bisects, for long outages."""
        bound = now
        while (following := self.after(tick, tick)) is not None and following <= now:
            middle = max((following + bound) // 2, following)
            later = self.after(middle, tick)
            tick, bound = (later, bound) if later and later <= now else (following, middle)
        return tick


@attrs.frozen
class Schedule:
    scope: str
    name: str
    flow: str
    fingerprint: str
    state: Json
    """The first state of its runs, for that version of the flow."""
    timing: Timing
    overlap: Overlap
    missed: Missed
    labels: dict[str, str]
    priority: int
    deadline: int | None
    """For each run, from when it starts."""
    paused: bool = False
    held: bool = False
    """Whether a change of the epoch has stopped it. Unlike a pause, its ticks count as missed."""
    next_tick: int | None = None
    not_before: int = 0
    """While a tick waits for the last run to end: when to look again."""
    last_tick: int | None = None
    """The last tick that started a run."""
    last_run: str | None = None
    last_trigger: str | None = None
    """The last run that was started by hand."""

    @property
    def last_runs(self) -> list[str]:
        """A tick overlaps if either is unfinished."""
        return [id for id in (self.last_run, self.last_trigger) if id]

    def wake_time(self) -> int | None:
        if self.paused or self.next_tick is None:
            return None
        return max(self.next_tick, self.not_before)

    def run_id(self, tick: int) -> str:
        return f"{self.name}@{to_datetime(tick).isoformat().removesuffix('+00:00')}Z"

    def options(self, tick: int, now: int) -> StartOptions:
        deadline = None if self.deadline is None else now + self.deadline
        return StartOptions({**self.labels, "schedule": self.name}, self.priority, tick, deadline)


def replace(old: Schedule | None, new: Schedule, now: int) -> Schedule:
    """A schedule keeps its pause and its place, so that every start of a program may set it."""
    if old is None:
        return attrs.evolve(new, next_tick=new.timing.after(now, now))
    next_tick = old.next_tick if old.timing == new.timing else new.timing.after(now, now)
    return attrs.evolve(
        new,
        paused=old.paused,
        held=old.held,
        next_tick=next_tick,
        last_tick=old.last_tick,
        last_run=old.last_run,
        last_trigger=old.last_trigger,
    )


def resume(schedule: Schedule, now: int) -> Schedule:
    """Go on from the next tick after `now`. Ticks during the pause do not count as missed."""
    tick = schedule.next_tick
    if schedule.paused and tick is not None and tick <= now:
        tick = schedule.timing.after(now, tick)
    return attrs.evolve(schedule, paused=False, held=False, next_tick=tick)


def take_ticks(schedule: Schedule, now: int, *, busy: bool) -> tuple[Schedule, list[int]]:
    """The schedule afterwards, and the ticks to start. It is `busy` until its last run ends."""
    timing, tick, ticks = schedule.timing, schedule.next_tick, list[int]()
    if schedule.paused or tick is None or tick > now:
        return schedule, []
    if busy and schedule.overlap == "wait":
        pause = min(max((now - tick) // 10, SECOND // 20), _GRACE)
        return attrs.evolve(schedule, not_before=now + pause), []
    skipping = busy and schedule.overlap == "skip"
    if skipping or schedule.missed != "all":
        tick = timing.latest(tick, now)
    most = _MOST_AT_ONCE if schedule.overlap == "allow" else 1
    while tick is not None and tick <= now and len(ticks) < most:
        if not skipping and (
            schedule.missed != "skip" or schedule.not_before or now - tick <= _GRACE
        ):
            ticks.append(tick)
        tick = timing.after(tick, tick)
    if ticks:
        schedule = attrs.evolve(schedule, last_tick=ticks[-1], last_run=schedule.run_id(ticks[-1]))
    return attrs.evolve(schedule, next_tick=tick, not_before=0), ticks
