"""The path that a run has taken through its graph, and the attempts that failed on the way."""

import copy
import threading
from collections import Counter, deque
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import attrs

from stepwell import END, START, Description, Failure, Handle, HistoryEntry, OutlineEdge, events
from stepwell_console.narration import subject
from stepwell_console.words import OWN_CODE
from stepwell_console.words import node as node_name

_PAGE = 2_000
_MOST_FAILURES = 20
_MOST_KEPT = 100
_MOST_MOMENTS = 50_000


@attrs.frozen
class FailedAttempt:
    revision: int
    at: datetime
    node: str
    attempt: int
    failure: Failure


@attrs.define
class Path:
    revision: int = 0
    visits: Counter[str] = attrs.Factory(Counter)
    """Those that have finished or parked."""
    failed: set[str] = attrs.Factory(set)
    """The nodes whose last outcome was an error, and the one at which the run failed."""
    undoing: str | None = None
    dropped: int = 0
    """Signals."""
    undone: set[str] = attrs.Factory(set)
    failed_attempts: deque[FailedAttempt] = attrs.Factory(lambda: deque(maxlen=_MOST_FAILURES))
    """The latest."""
    failed_count: int = 0
    is_partial: bool = False
    """Whether its beginning is unknown, as in a fork, after compaction, or if it is very long."""
    _successors: dict[tuple[object, str], set[object]] = attrs.Factory(dict)
    """What was scheduled in the moments in which a source had an outcome."""
    _attempts: dict[str, int] = attrs.Factory(dict)
    _noted: dict[str, object] = attrs.Factory(dict)
    _has_begun: bool = False
    _last_await: tuple[object, str] | None = None
    """In a workflow: where its code goes on from, and with which outcome."""
    _crossed: set[OutlineEdge] = attrs.Factory(set)
    is_workflow: bool = False

    def took(self, edge: OutlineEdge) -> bool:
        """Events name no edge. So of two sources that finish together, both count for a target."""
        if self.is_workflow:
            return edge in self._crossed
        found = [self._successors.get((source, edge.on)) for source in edge.sources]
        if any(targets is None for targets in found):
            return False
        # Only the first edge that reaches the end leaves an event.
        is_certain = edge.target is END and edge.label in ("", f"on {edge.on}")
        return is_certain or any(edge.target in (targets or ()) for targets in found)

    def has_finished(self, source: object) -> bool:
        return (source, "ok") in self._successors

    def follow(self, entry: HistoryEntry, edges: Sequence[OutlineEdge]) -> None:
        """A workflow may come to its next await some moments after the last one has ended."""
        is_retry = any(isinstance(event, events.Retried) for event in entry.events)
        for event in entry.events:
            match event:
                case events.Started():
                    self._last_await = START, "ok"
                case events.Forked() | events.Baseline():
                    self._last_await = None
                case events.Finished() | events.Resumed() if event.node not in OWN_CODE:
                    self._last_await = event.node, event.outcome
                case events.Unwinding() if self._last_await:
                    self._last_await = self._last_await[0], "error"
                case events.Scheduled() if event.node not in OWN_CODE:
                    if not is_retry:
                        self._cross(event.node, edges)
                    self._last_await = event.node, "ok"
                case events.Completed():
                    self._cross(END, edges)

    def _cross(self, target: object, edges: Sequence[OutlineEdge]) -> None:
        if self._last_await:
            source, outcome = self._last_await
            between = [e for e in edges if e.sources == (source,) and e.target == target]
            alike = [e for e in between if (e.on == "ok") == (outcome == "ok")]
            self._crossed.update(alike or between)

    def add(self, entry: HistoryEntry) -> None:
        outcomes: list[tuple[object, str]] = []
        targets: set[object] = set()
        resumed: dict[int | None, str] = {}
        failed_at = None
        for event in entry.events:
            match event:
                case events.Scheduled():
                    self._attempts[event.node], self._has_begun = 1, True
                    self._noted.pop(event.node, None)
                    targets.add(event.node)
                    outcomes += [(START, "ok")] * (event.visit == 1)
                case events.ReachedEnd():
                    targets.add(END)
                    outcomes += [(START, "ok")] * (not self._has_begun and not self.is_partial)
                case events.Parked():
                    self.visits[event.wait.node] += 1
                case events.Dropped():
                    self.dropped += 1
                case events.Finished():
                    self.visits[event.node] += 1
                    outcomes.append((event.node, event.outcome))
                    self._note(entry, event.node, event.failure)
                case events.Resumed():
                    outcomes.append((event.node, event.outcome))
                    resumed[event.visit] = event.node
                case events.Retrying() | events.Stuck():
                    self._note(entry, event.node, event.failure, subject(event))
                    self._attempts[event.node] = self._attempts.get(event.node, 1) + 1
                case events.Returned(result=result) if event.node in OWN_CODE:
                    # An exception that came from an await has been noted there.
                    if result.failure and result.failure.node in (None, *OWN_CODE):
                        self._note(entry, event.node, result.failure, node_name(event.node))
                case events.Returned():
                    self._note(entry, event.node, event.result.failure)
                case events.Failed():
                    # A failure that came up from a child names a node of the child.
                    failed_at = resumed.get(event.wait, event.failure.node)
                case events.Undoing():
                    self._attempts[event.node], self.undoing = 1, event.node
                case events.Undone():
                    self.undoing = None
                    self.undone.add(event.node)
                case events.Retried():
                    self.failed, self._attempts, self._noted = set(), {}, {}
                case events.Forked() | events.Baseline():
                    self.is_partial = True
        for outcome in outcomes:
            self._successors.setdefault(outcome, set()).update(targets)
            (self.failed.add if outcome[1] == "error" else self.failed.discard)(str(outcome[0]))
        self.failed.update(filter(None, [failed_at]))
        self.revision = entry.revision

    def _note(
        self, entry: HistoryEntry, node: str, failure: Failure | None, name: str = ""
    ) -> None:
        attempt = self._attempts.get(node, 1)
        # A result that waited for its siblings is on the record twice.
        if failure and self._noted.get(node) != (key := (attempt, failure)):
            self._noted[node] = key
            self.failed_count += 1
            self.failed_attempts.append(
                FailedAttempt(entry.revision, entry.at, name or node, attempt, failure)
            )


class Paths:
    """Keeps the paths that were last looked at, so that a refresh reads only what is new."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, str, datetime], Path] = {}
        self._lock = threading.Lock()

    def of(self, run: Handle[Any, Any], found: Description[Any]) -> Path:
        key = run.scope, run.id, found.started_at
        # A copy, since another thread may be drawing the one that is kept.
        path = copy.deepcopy(self._kept.get(key)) or Path()
        if found.revision - path.revision > _MOST_MOMENTS:
            path = Path(found.revision - _MOST_MOMENTS, is_partial=True)
        outline = found.outline
        path.is_workflow = outline.is_workflow
        while path.revision < found.revision:
            entries = run.history(
                after=path.revision, limit=min(found.revision - path.revision, _PAGE)
            )
            if not entries:
                break
            for entry in entries:
                path.add(entry)
                if outline.is_workflow:
                    path.follow(entry, outline.edges)
        with self._lock:
            self._kept.pop(key, None)
            self._kept[key] = path
            if len(self._kept) > _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
        return path
