"""What `client.runs` looks for, and what it finds."""

import re
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any, get_args

import attrs

from stepwell.client.options import check_labels
from stepwell.errors import InvalidArgument, TooLarge
from stepwell.graph.flow import Definition, name_of
from stepwell.limits import MAX_PAGE, check_count, check_id
from stepwell.machine.status import Status
from stepwell.times import instant

_CURSOR = re.compile(r"([0-2]?[0-9]{1,17}):(.+)")


@attrs.frozen
class RunSummary:
    """A run in a list. `client.runs(after=summary.cursor)` goes on after it."""

    id: str
    flow: str
    status: Status
    revision: int
    parent: str | None
    labels: dict[str, str]
    started_at: datetime
    ended_at: datetime | None

    @property
    def cursor(self) -> str:
        """Its place in the list."""
        return f"{instant('started_at', self.started_at)}:{self.id}"


@attrs.frozen
class Search:
    flow: str | None
    statuses: tuple[str, ...]
    since: int
    before: tuple[int, str]
    """A start time and an id. Only runs that sort lower count."""
    parent: str | None
    top_level: bool
    asking: bool
    labels: dict[str, str]
    limit: int


def search_of(
    flow: Definition[Any, Any] | str | None,
    status: Status | Collection[Status] | None,
    since: datetime | None,
    until: datetime | None,
    parent: str | None,
    top_level: bool,
    asking: bool,
    labels: Mapping[str, str] | None,
    after: str | None,
    limit: int,
) -> Search:
    known = get_args(Status)
    statuses = tuple(status) if isinstance(status, list | tuple | set | frozenset) else (status,)
    if status is not None and not all(one in known for one in statuses):
        raise InvalidArgument(f"status= takes one or more of {', '.join(known)}; not {status!r}")
    if check_count("limit", limit) > MAX_PAGE:
        raise TooLarge(f"a page holds at most {MAX_PAGE:,} runs; go on with after=")
    before = (2**58 if until is None else instant("until", until), "")
    if after is not None:
        if not (isinstance(after, str) and after.isprintable() and (m := _CURSOR.fullmatch(after))):
            raise InvalidArgument("after= takes the cursor of the last run of a page")
        before = min(before, (int(m[1]), m[2]))
    return Search(
        flow=None if flow is None else name_of(flow),
        statuses=tuple(one for one in known if status is None or one in statuses),
        since=0 if since is None else instant("since", since),
        before=before,
        parent=None if parent is None else check_id("a parent's id", parent),
        top_level=bool(top_level),
        asking=bool(asking),
        labels=check_labels(labels),
        limit=limit,
    )
