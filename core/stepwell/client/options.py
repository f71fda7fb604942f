"""The options of a start, checked."""

from collections.abc import Mapping
from datetime import datetime
from typing import TypedDict

from stepwell.errors import InvalidArgument, TooLarge
from stepwell.limits import MAX_LABELS, MAX_PRIORITY, check_id
from stepwell.machine.model.run import StartOptions
from stepwell.times import Duration, instant, span


class StartArguments(TypedDict, total=False):
    at: datetime | Duration | None
    """No node runs before this time, or before this long from now."""
    deadline: datetime | Duration | None
    """Cancel the run at this time, or this long after it is due, unless it has ended."""
    priority: int
    """Within its scope it goes before runs of a lower one. Its children inherit it."""
    labels: Mapping[str, str] | None
    """For `client.runs(labels=...)` to find it by."""


def options_of(options: StartArguments, now: int) -> StartOptions:
    if unknown := options.keys() - StartArguments.__annotations__.keys():
        raise InvalidArgument(f"a start has no option {min(unknown)!r}")
    at = _time("at", options.get("at"), now)
    deadline = _time("deadline", options.get("deadline"), max(at or now, now))
    if at is not None and deadline is not None and deadline <= at:
        raise InvalidArgument("the deadline must come after at=")
    labels, priority = options.get("labels"), options.get("priority", 0)
    return StartOptions(check_labels(labels), check_priority(priority), at, deadline)


def _time(what: str, time: datetime | Duration | None, base: int) -> int | None:
    if time is None:
        return None
    # From 1, since a time of 0 would read as none.
    return max(instant(what, time) if isinstance(time, datetime) else base + span(what, time), 1)


def check_priority(priority: object) -> int:
    if isinstance(priority, bool) or not isinstance(priority, int) or abs(priority) > MAX_PRIORITY:
        raise InvalidArgument(
            f"priority= takes a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}, "
            f"not {priority!r}"
        )
    return int(priority)


def check_labels(labels: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(labels, Mapping | None):
        raise InvalidArgument(f"labels= takes a dict of strings, not a {type(labels).__name__}")
    if labels and len(labels) > MAX_LABELS:
        raise TooLarge(f"there are {len(labels)} labels; the limit is {MAX_LABELS}")
    return {
        check_id("a label's name", name): check_id(f"label {name!r}", value)
        for name, value in (labels or {}).items()
    }
