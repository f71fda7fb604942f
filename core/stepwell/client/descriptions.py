"""What handles tell about a run."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

import attrs

from stepwell.client.store import LateResult, LoadedRun
from stepwell.errors import Failure, printable
from stepwell.graph.awaits import AT, result_field
from stepwell.graph.graph import Graph
from stepwell.graph.outline import Outline, outline_of
from stepwell.machine.model.events import Event, Patched
from stepwell.machine.model.run import Ending, OpenWait, Origin, Run, SuspensionCode
from stepwell.machine.plan import due
from stepwell.machine.status import Status
from stepwell.times import to_datetime
from stepwell.values import json_schema
from stepwell.values.containers import ANY
from stepwell.workflows.frames.loading import simple_locals

S = TypeVar("S")


@attrs.frozen
class Counts:
    """How far the children of a wait have come."""

    total: int
    running: int
    completed: int
    failed: int


@attrs.frozen
class Waiting:
    """What a node waits for. `until` is its deadline, if any. A delayed start has no `node`."""

    node: str | None
    kind: Literal["sleep", "signal", "question", "children", "retry", "limit", "start"]
    until: datetime | None
    signals: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    question: str | None = None
    children: Counts | None = None
    visit: int | None = attrs.field(default=None, eq=False)
    """Tells an open wait from a later one of the same node."""
    is_answered: bool = False
    """Whether its question has an answer that no worker has taken yet."""


@attrs.frozen
class Question:
    """An open question. An answer must fit `schema`, a JSON Schema, and goes to `field`."""

    id: str
    run_id: str
    node: str
    field: str
    schema: dict[str, Any]
    prompt: str
    data: Any
    until: datetime | None
    visit: int
    """Tells this asking from a later one under the same id."""
    objection: str | None
    """Why the flow's validators set the last answer aside, if they did."""


@attrs.frozen
class HistoryEntry:
    """A committed moment."""

    revision: int
    at: datetime
    events: tuple[Event, ...]

    @property
    def results(self) -> dict[str, Any]:
        """In a workflow's history: the result of the step that the moment stored, as JSON."""
        patches = (event for event in self.events if isinstance(event, Patched))
        return {
            patch.node: ANY.decode(change.value)
            for patch in patches
            for change in patch.changes
            if change.op == "set" and change.field.startswith(result_field(""))
        }

    @property
    def locals(self) -> dict[str, Any]:
        """In a workflow's history: the numbers, texts and the like that the moment gave to locals.

        They are JSON. `state_at` has all locals, with the containers and instances.
        """
        patches = (event for event in self.events if isinstance(event, Patched))
        stored = {c.field: c.value for patch in patches for c in patch.changes if c.op == "set"}
        return {name: ANY.decode(value) for name, value in simple_locals(stored).items()}


@attrs.frozen
class SourceLine:
    """The await at which a workflow stands, in the code that a worker last opened with."""

    node: str
    file: str
    line: int
    text: str


@attrs.frozen
class Suspension:
    """Why a run is suspended. If there are several causes, this is the latest."""

    run_id: str
    flow: str
    code: SuspensionCode
    reason: str
    actor: str | None
    node: str | None
    at: datetime
    earlier_status: Literal["ready", "waiting"]
    earlier_codes: tuple[SuspensionCode, ...]
    """The other causes. `release` lifts them too, but for an unknown effect."""


@attrs.frozen
class Evidence:
    """What a once-effect returned, as JSON, or raised, after its run had stopped waiting for it."""

    node: str
    attempt: int
    at: datetime
    result: Any
    failure: Failure | None


@attrs.frozen
class Description(Generic[S]):
    """A run at one revision."""

    id: str
    flow: str
    fingerprint: str
    parent: str | None
    labels: dict[str, str]
    priority: int
    deadline: datetime | None
    origin: Origin | None
    """For a fork: the run and the revision that it was made from."""
    started_at: datetime
    status: Status
    revision: int
    pending: tuple[str, ...]
    """The nodes of the superstep under way that have no result yet."""
    waits: tuple[Waiting, ...]
    unread: int
    """The signals that no wait has taken."""
    closing: Ending | None
    """How it will end, while it still waits for nodes or children, or undoes."""
    failure: Failure | None
    suspension: Suspension | None
    suspended_descendants: tuple[Suspension, ...]
    """The first hundred."""
    unserved: tuple[str, ...]
    """The flows that no live worker can serve: its own, or those that it is calling."""
    evidence: tuple[Evidence, ...]
    source: SourceLine | None
    """The await that a workflow is at, or that it failed at."""
    _decode: Callable[[], S] = attrs.field(repr=False, eq=False)
    _graph: Graph = attrs.field(repr=False, eq=False)

    @property
    def state(self) -> S:
        """The committed state. It is decoded on use, so the rest can be read if that fails."""
        return self._decode()

    @property
    def outline(self) -> Outline:
        """The nodes, edges and signals of its version of the flow."""
        return outline_of(self._graph)


def describe(
    graph: Graph,
    loaded: LoadedRun,
    decode: Callable[[], S],
    unserved: Sequence[str],
    below: Sequence[LoadedRun],
) -> Description[S]:
    run = loaded.run
    waits = [_waiting(wait) for wait in run.all_waits()] + [
        Waiting(visit.node, "retry", to_datetime(visit.retry_at))
        for visit in run.visits.values()
        if visit.retry_at > loaded.now and not visit.result
    ]
    if loaded.limited:
        waits += [Waiting(visit.node, "limit", None) for visit in due(run, loaded.now)]
    if not run.last_visit and not run.failure and (at := run.options.at or 0) > loaded.now:
        waits.append(Waiting(None, "start", to_datetime(at)))
    return Description(
        id=run.id,
        flow=run.flow,
        fingerprint=run.fingerprint,
        parent=run.parent_id,
        labels=dict(run.options.labels),
        priority=run.options.priority,
        deadline=None if run.options.deadline is None else to_datetime(run.options.deadline),
        origin=run.options.origin,
        started_at=to_datetime(run.started_at),
        status=loaded.status,
        revision=run.revision,
        pending=tuple(sorted(node for node, visit in run.visits.items() if not visit.result)),
        waits=tuple(waits),
        unread=len(run.mailbox) + sum(1 for pending in loaded.inbox if pending.signal),
        closing=run.closing or ("cancelled" if run.unwinding and not run.ending else None),
        failure=run.failure,
        suspension=_suspension(run),
        suspended_descendants=tuple(filter(None, (_suspension(found.run) for found in below))),
        unserved=tuple(unserved),
        evidence=tuple(_evidence(graph, late) for late in loaded.evidence),
        source=_source(graph, run),
        decode=decode,
        graph=graph,
    )


def summary(run: Description[Any]) -> str:
    """Why a run has not ended."""
    parts = [f"run {run.id!r} is still {run.status}"]
    parts += [f"{repr(w.node) if w.node else 'it'} waits for its {w.kind}" for w in run.waits[:5]]
    for held in [run.suspension, *run.suspended_descendants[:1]]:
        parts += [f"run {held.run_id!r} is suspended as {held.code}: {held.reason}"] if held else []
    parts += [f"no live worker can serve {flow!r} for it" for flow in run.unserved]
    return printable("; ".join(parts))


def _source(graph: Graph, run: Run) -> SourceLine | None:
    at = run.state.get(AT) if run.ending != "completed" else None
    return next(
        (SourceLine(*line) for line in graph.settings.get("lines", ()) if line[0] == at), None
    )


def _suspension(run: Run) -> Suspension | None:
    if not run.suspensions:
        return None
    *earlier, last = run.suspensions
    why = last.code, last.reason, last.actor, last.node
    before = run.status_before, tuple(found.code for found in earlier)
    return Suspension(run.id, run.flow, *why, to_datetime(last.at), *before)


def _evidence(graph: Graph, late: LateResult) -> Evidence:
    result = ANY.decode(graph.kind.returned(late.result.writes))
    return Evidence(late.node, late.attempt, to_datetime(late.at), result, late.result.failure)


def _until(wait: OpenWait) -> datetime | None:
    return None if wait.deadline is None else to_datetime(wait.deadline)


def _waiting(wait: OpenWait) -> Waiting:
    question, counts = wait.question.id if wait.question else None, None
    if wait.calls:
        started, ended, failed = wait.progress.started, wait.progress.ended, wait.progress.failed
        counts = Counts(len(wait.calls.inputs), started - ended, ended - failed, failed)
    kind: Any = (
        "children" if counts else "question" if question else "signal" if wait.signals else "sleep"
    )
    awaited = wait.signals, wait.unless, question, counts
    return Waiting(wait.node, kind, _until(wait), *awaited, wait.visit, bool(wait.answer))


def questions(graph: Graph, run: Run, prefix: str) -> list[Question]:
    return [
        Question(
            id=f"{prefix}{asked.id}",
            run_id=run.id,
            node=wait.node,
            field=asked.field,
            schema=ANY.decode(json_schema(graph.fields[asked.field].write)),
            prompt=asked.prompt,
            data=ANY.decode(asked.data),
            until=_until(wait),
            visit=wait.visit,
            objection=wait.objection,
        )
        for wait in run.waits.values()
        if (asked := wait.question) and not wait.answer
    ]
