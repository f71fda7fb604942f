"""What both front ends look up."""

from collections.abc import Iterator
from typing import Any, get_args

from stepwell import Description, Handle, HistoryEntry, RunSummary, Status
from stepwell_postgres import Client

STATUSES: tuple[str, ...] = get_args(Status)
ENDED = ("completed", "failed", "cancelled")
_PAGE = 1_000


def find_runs(
    client: Client, limit: int, *, top_level: bool = False, **filters: Any
) -> tuple[list[RunSummary], str | None]:
    """A page, and the cursor of the next if there is one.

    Children would flood a list with no filter, and yet they are often the runs that need a look.
    """
    is_filtered = any(filters.get(name) for name in ("flow", "status", "parent", "asking"))
    filters["top_level"] = top_level or not is_filtered
    page = client.runs(limit=limit, **filters)
    if len(page) < limit:
        return page, None
    filters["after"] = cursor = page[-1].cursor
    return page, cursor if client.runs(limit=1, **filters) else None


def whole_history(run: Handle[Any, Any]) -> Iterator[HistoryEntry]:
    """It reads a page at a time, so that a long one is never all in memory."""
    after = 0
    while entries := run.history(after=after, limit=_PAGE):
        yield from entries
        after = entries[-1].revision


def result_of(run: Handle[Any, Any], found: Description[Any]) -> dict[str, Any]:
    """Its `result`, if it has completed. That of an activity is no part of its state."""
    return {"result": run.result(0)} if found.status == "completed" else {}
