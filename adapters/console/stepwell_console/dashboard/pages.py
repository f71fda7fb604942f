"""What the dashboard shows, a page of runs or of moments at a time."""

import contextlib
import json
import shlex
from collections.abc import Callable, Iterator
from typing import Any

import attrs
from starlette.responses import Response

from stepwell import Description, Handle, HistoryEntry, RunSummary, events
from stepwell.errors import Compacted, DecodeError, InvalidArgument, RunNotFound, StreamClosed
from stepwell_console import words
from stepwell_console.dashboard.drawing import draw
from stepwell_console.dashboard.viewer import Viewer
from stepwell_console.finding import ENDED, STATUSES, find_runs, result_of
from stepwell_console.narration import narrate
from stepwell_console.typed import read_labels, read_past

_RUNS = 50
_MOMENTS = 50
_CARDS = 20
_ITEMS = 500
_LONGEST_STATE = 100_000
_FILTERS = ("flow", "status", "label", "since", "until", "parent")


def runs(viewer: Viewer) -> Response:
    given = {name: viewer.given(name) for name in _FILTERS}
    try:
        labels = shlex.split(given["label"] or "")
    except ValueError:
        raise InvalidArgument("a quote among the labels is not closed") from None
    page, cursor = find_runs(
        viewer.client,
        _RUNS,
        flow=given["flow"],
        status=given["status"],
        parent=given["parent"],
        labels=read_labels(labels),
        since=read_past(given["since"], in_utc=True),
        until=read_past(given["until"], in_utc=True),
        after=viewer.given("after"),
    )
    return viewer.page("runs", runs=page, cursor=cursor, filters=given, statuses=STATUSES)


def run(viewer: Viewer) -> Response:
    handle = viewer.run()
    found, at = handle.describe(), viewer.number("at")
    path, outline = viewer.paths.of(handle, found), found.outline
    before = viewer.number("before") or found.revision + 1
    if at is not None and at < before - _MOMENTS and not viewer.given("before"):
        before = max(at + _MOMENTS // 5, _MOMENTS + 1)  # So that the timeline holds that moment.
    moments, older = _timeline(handle, min(before, found.revision + 1))
    try:
        state = words.indented(found.state if at is None else handle.state_at(at), _LONGEST_STATE)
    except (Compacted, InvalidArgument) as error:
        state = f"({error})"
    result = result_of(handle, found).get("result", found.state)
    result = "" if result == found.state else words.indented(result, _LONGEST_STATE)
    oldest_last = [wait for wait in reversed(found.waits) if not found.closing]
    awaited = {name: wait.visit for wait in oldest_last for name in wait.signals + wait.unless}
    children, more_children = find_runs(viewer.client, _CARDS, parent=found.id)
    return viewer.page(
        "run",
        run=found,
        has_ended=found.status in ENDED,
        questions=handle.questions(descendants=11),
        result=result,
        signals=[(name, visit, outline.signals[name]) for name, visit in sorted(awaited.items())],
        path=path,
        is_workflow=outline.is_workflow,
        drawing=draw(outline, found, path),
        at=at,
        state=state,
        moments=[(moment, narrate(moment, outline.is_workflow)) for moment in moments],
        older=older,
        before=before if before <= found.revision else None,
        children=children,
        more_children=more_children,
    )


def _timeline(handle: Handle[Any, Any], before: int) -> tuple[list[HistoryEntry], int | None]:
    """The moments before a revision, and what to ask for those before them."""
    after = max(before - 1 - _MOMENTS, 0)
    found = [e for e in handle.history(after=after, limit=_MOMENTS) if e.revision < before]
    if after and found and isinstance(found[0].events[0], events.Baseline):
        return found, 2  # Only the first is left before it.
    return found, after + 1 if after else None


def state(viewer: Viewer) -> Response:
    handle, at = viewer.run(), viewer.number("at")
    return _json(handle.describe().state if at is None else handle.state_at(at))


def pulse(viewer: Viewer) -> Response:
    """Whether a run has moved on since a revision, and what it has emitted since an offset."""
    handle = viewer.run()
    items: list[dict[str, Any]] = []
    has_moved = bool(handle.history(after=viewer.number("revision") or 0, limit=1))
    receiver = handle.stream(after=viewer.number("offset") or None)
    with contextlib.suppress(StreamClosed):
        while len(items) < _ITEMS and (item := receiver.try_recv()):
            items.append(
                attrs.asdict(item, recurse=False) | {"at": None, "value": words.emitted(item)}
            )
    return _json({"moved": has_moved, "items": items, "more": len(items) == _ITEMS})


def _json(value: object) -> Response:
    """In ASCII, which holds lone surrogates too."""
    return Response(json.dumps(value), media_type="application/json")


def attention(viewer: Viewer) -> Response:
    client = viewer.client
    asking, more_asking = find_runs(client, _CARDS, asking=True, after=viewer.given("asking"))
    held, more_held = find_runs(client, _CARDS, status="suspended", after=viewer.given("held"))
    flows = {summary.id: summary.flow for summary in asking}
    # A descendant that asks is in the list by itself.
    found = _each(viewer, asking, lambda handle: handle.questions(descendants=0))
    questions = [question for several in found for question in several]
    described: list[Description[Any]] = list(_each(viewer, held, lambda handle: handle.describe()))
    readable = {found.id for found in described}
    return viewer.page(
        "attention",
        unreadable=[summary for summary in held if summary.id not in readable],
        questions=questions,
        flows=flows,
        held=[found for found in described if found.suspension],
        more_asking=more_asking,
        more_held=more_held,
        failed=client.runs(status="failed", top_level=True, limit=5),
        elsewhere=viewer.admin.status().suspended_in if viewer.admin else {},
    )


def _each(
    viewer: Viewer, summaries: list[RunSummary], read: Callable[[Handle[Any, Any]], Any]
) -> Iterator[Any]:
    for summary in summaries:
        with contextlib.suppress(RunNotFound, DecodeError):  # It was pruned since, or is damaged.
            yield read(viewer.client.run(summary.flow, summary.id))


def workers(viewer: Viewer) -> Response:
    return viewer.page("workers", store=viewer.admin.status() if viewer.admin else None)


def schedules(viewer: Viewer) -> Response:
    return viewer.page("schedules", schedules=viewer.client.schedules())


PAGES = {"": runs} | {
    page.__name__: page for page in (run, state, pulse, attention, workers, schedules)
}
