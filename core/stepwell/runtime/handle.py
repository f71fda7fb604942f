"""Handles on runs. Each method is written once, as an operation on a store."""

import hashlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from stepwell import errors
from stepwell.errors import AlreadyTerminal, InvalidArgument, InvalidValue, QuestionClosed
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.graph.parts import Signal
from stepwell.limits import check_count, check_id
from stepwell.machine import decide
from stepwell.machine.commands import Answer
from stepwell.machine.events import Answered, Parked
from stepwell.machine.stored import Outcome, load_events
from stepwell.machine.waits import open_question
from stepwell.runtime import descriptions
from stepwell.runtime.descriptions import Description, HistoryEntry, Question
from stepwell.runtime.results import signal_name
from stepwell.runtime.store import Header, Loaded, Op, Outgoing, Store, awaiting, blocking
from stepwell.times import Duration, seconds, to_datetime
from stepwell.values import from_outside, from_stored, to_stored
from stepwell.values.containers import ANY
from stepwell.values.shape import Json
from stepwell.values.text import canonical, measure, same

S = TypeVar("S")
O = TypeVar("O")  # noqa: E741


class BaseHandle(Generic[S, O]):
    """Given the flow, a handle takes and gives its Python types. Given only its name, JSON."""

    def __init__(
        self,
        store: Store,
        drive: Callable[[Op[Any]], Any],
        scope: str,
        id: str,
        flow: Program | str,
        *,
        created: bool = False,
    ) -> None:
        self._store, self._drive = store, drive
        self._program = None if isinstance(flow, str) else flow
        self.flow = flow if isinstance(flow, str) else flow.graph.name
        self.scope, self.id = scope, id
        self.created = created
        """Whether the `start` that gave this handle made the run."""

    def __repr__(self) -> str:
        return f"<run {self.id!r} of {self.flow!r} in scope {self.scope!r}>"

    def _found(self, header: Header | None) -> Header:
        if header is None:
            raise errors.RunNotFound(f"scope {self.scope!r} has no run {self.id!r}")
        if header.flow != self.flow:
            raise errors.RunNotFound(f"run {self.id!r} is of {header.flow!r}, not {self.flow!r}")
        return header

    def _load(self) -> Op[Loaded]:
        loaded = yield from self._store.load(self.scope, self.id)
        self._found(Header(loaded.run.flow, loaded.run.fingerprint) if loaded else None)
        assert loaded
        return loaded

    def _graph(self, fingerprint: str) -> Op[Graph]:
        if self._program and self._program.graph.fingerprint == fingerprint:
            return self._program.graph
        return (yield from self._store.graph(fingerprint))

    def _current_graph(self) -> Op[Graph]:
        header = self._found((yield from self._store.header(self.scope, self.id)))
        return (yield from self._graph(header.fingerprint))

    def _stored(self, graph: Graph, field: str | None, value: object, place: str) -> Json:
        """`value` as a write to `field` of a run of `graph`, which may be older than our flow."""
        if field is None:
            if value is not None:
                raise InvalidValue(f"{place} takes no value; declare it with into= to give one")
            return None
        if self._program and field in self._program.fields:
            value = to_stored(self._program.fields[field].write, value, place)
        if not self._program or self._program.graph is not graph:
            value = from_outside(graph.fields[field].write, value, place)
        measure(place, value, graph.max_bytes)
        return value


def result(self: BaseHandle[S, O], timeout: Duration | None = None) -> Op[O]:
    """Wait for the run to end and return its output.

    Raises `RunFailed` if it failed, and `ResultTimeout` if `timeout` passes first.
    """
    limit = None if timeout is None else seconds("timeout", timeout, zero=True)
    header, outcome = (yield from self._store.wait(self.scope, self.id, limit)) or (None, None)
    self._found(header)
    if outcome is None:
        loaded = yield from self._load()
        if not loaded.run.ending:
            now = descriptions.describe(loaded, lambda: None)
            waits = "".join(f"; {wait.node!r} waits for its {wait.kind}" for wait in now.waits)
            raise errors.ResultTimeout(f"run {self.id!r} is still {now.status}{waits}")
        graph = yield from self._graph(loaded.run.fingerprint)
        outcome = Outcome.of(loaded.run, graph.output)
    if outcome.failure:
        failed = errors.RunFailed(self.scope, self.id, outcome.failure)
        if outcome.failure.traceback:
            failed.add_note("    " + errors.printable(outcome.failure.traceback))
        raise failed
    output: O = from_stored(
        self._program.output if self._program else ANY, outcome.output, "result"
    )
    return output


def describe(self: BaseHandle[S, O]) -> Op[Description[S]]:
    """The run's status, revision, state, waits and failure."""
    loaded = yield from self._load()
    shape = self._program.state if self._program else ANY
    return descriptions.describe(loaded, lambda: from_stored(shape, loaded.run.state, "state"))


def history(
    self: BaseHandle[S, O], *, after: int = 0, limit: int | None = None
) -> Op[list[HistoryEntry]]:
    """The committed moments after the revision `after`, oldest first; at most `limit` of them."""
    if type(after) is not int or after < 0:
        raise InvalidArgument(f"after must be a revision or 0, not {after!r}")
    if limit is not None:
        check_count("limit", limit)
    self._found((yield from self._store.header(self.scope, self.id)))
    moments = yield from self._store.moments(self.scope, self.id, after, limit)
    return [
        HistoryEntry(m.revision, to_datetime(m.at), tuple(load_events(m.format, m.events)))
        for m in moments
    ]


def signal(
    self: BaseHandle[S, O], signal: Signal | str, value: Any = None, *, id: str | None = None
) -> Op[bool]:
    """Send a signal, which is stored when this returns.

    Returns False if a signal with this `id` and content was sent before.
    """
    id = self._store.new_id() if id is None else check_id("a signal's id", id)
    graph = self._program.graph if self._program else (yield from self._current_graph())
    while True:
        name = signal_name(graph, signal)
        stored = self._stored(graph, graph.signals[name], value, f"signal {name!r}")
        digest = hashlib.sha256(canonical([name, stored]).encode()).hexdigest()
        outgoing = Outgoing(graph, name, stored, id, digest)
        match (yield from self._store.send(self.scope, self.id, outgoing)):
            case "accepted":
                return True
            case "duplicate":
                return False
            case "conflict":
                raise errors.SignalConflict(
                    f"run {self.id!r} has had another signal with the id {id!r}; use a new id"
                )
            case "terminal":
                raise AlreadyTerminal(f"run {self.id!r} has ended and takes no signal")
            case "full":
                raise errors.TooLarge(
                    f"run {self.id!r} has {graph.max_unread:,} unread signals, its flow's "
                    "max_unread; send more once it has taken some"
                )
            case "stale":
                graph = yield from self._current_graph()


def questions(self: BaseHandle[S, O]) -> Op[list[Question]]:
    """The run's open questions, oldest first."""
    run = (yield from self._load()).run
    return descriptions.questions((yield from self._graph(run.fingerprint)), run)


def answer(self: BaseHandle[S, O], question: Question | str, value: Any) -> Op[bool]:
    """Answer a question. The answer is checked and committed when this returns.

    Returns False if the question has this answer already, and raises `AnswerConflict` if it has
    another.
    """
    id = question.id if isinstance(question, Question) else check_id("a question's id", question)
    visit = question.visit if isinstance(question, Question) else None
    loaded = yield from self._load()
    graph = yield from self._graph(loaded.run.fingerprint)
    try:
        wait = open_question(loaded.run, id, visit)
        assert wait.question
        visit, stored = wait.visit, self._stored(graph, wait.question.field, value, "answer")
        yield from self._store.command(
            loaded,
            lambda fresh: decide(
                graph, fresh.run, Answer(id, wait.visit, stored, fresh.inbox), fresh.now
            ),
        )
    except (QuestionClosed, AlreadyTerminal) as refusal:
        yield from _check_repeats_answer(self, graph, id, visit, value, refusal)
        return False
    return True


def _check_repeats_answer(
    self: BaseHandle[S, O],
    graph: Graph,
    id: str,
    visit: int | None,
    value: object,
    refusal: Exception,
) -> Op[None]:
    """A run forgets its closed questions, so only its history says why one takes no answer."""
    events = [event for entry in (yield from history(self)) for event in entry.events]
    fields = {
        wait.visit: wait.question.field
        for wait in (event.wait for event in events if isinstance(event, Parked))
        if wait.question and wait.question.id == id and visit in (None, wait.visit)
    }
    if not fields and isinstance(refusal, QuestionClosed):
        raise errors.UnknownQuestion(f"run {self.id!r} has asked no question {id!r}") from None
    answers = {event.visit: event.answer for event in events if isinstance(event, Answered)}
    visit = max(fields, default=0)
    if visit not in answers:
        raise refusal
    if not same(answers[visit].value, self._stored(graph, fields[visit], value, "answer")):
        raise errors.AnswerConflict(f"question {id!r} has another answer already") from None


class Handle(BaseHandle[S, O]):
    """A run, from `Runner` or `Client`. It has `id`, `scope`, `flow` and `created`."""

    result = blocking(result)
    describe = blocking(describe)
    history = blocking(history)
    signal = blocking(signal)
    questions = blocking(questions)
    answer = blocking(answer)


class AsyncHandle(BaseHandle[S, O]):
    """A run, from `AsyncClient`: the methods of `Handle`, awaited."""

    result = awaiting(result)
    describe = awaiting(describe)
    history = awaiting(history)
    signal = awaiting(signal)
    questions = awaiting(questions)
    answer = awaiting(answer)
