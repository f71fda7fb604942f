"""The in-process driver: keeps runs in memory and moves them in virtual time."""

import functools
import heapq
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import attrs

from stepwell.errors import ResultTimeout, RunFailed, UnknownFlow
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.machine import Moment, Run, decide, plan
from stepwell.machine.commands import Advance, Message
from stepwell.machine.events import Event
from stepwell.machine.run import Sent
from stepwell.machine.stored import EVENT_FORMAT, Outcome, dump_events, load_run
from stepwell.runtime.attempt import Attempt
from stepwell.runtime.store import Header, Loaded, Op, Outgoing, Receipt, StoredMoment
from stepwell.runtime.view import View
from stepwell.testing.nodes import Caller, stubbed
from stepwell.times import SECOND

T = TypeVar("T")
P = ParamSpec("P")
_MOST_TIMERS = 100_000


@attrs.define(eq=False)
class Kept:
    run: Run
    program: Program
    view: View
    log: list[tuple[int, Sequence[Event]]] = attrs.Factory(list)
    inbox: list[Message] = attrs.Factory(list)
    receipts: dict[str, str] = attrs.Factory(dict)
    errors: dict[str, BaseException] = attrs.Factory(dict)
    """What each node last raised."""
    turn: int = 0
    """Its one valid entry in the queue."""


def _at_once(function: Callable[P, T]) -> Callable[P, Op[T]]:
    """An operation that has nothing to ask of a driver."""

    @functools.wraps(function)
    def op(*args: P.args, **kwargs: P.kwargs) -> Op[T]:
        yield from ()
        return function(*args, **kwargs)

    return op


class Memory:
    """A `Store`, and the worker of its runs."""

    def __init__(
        self,
        programs: dict[str, Program],
        stubs: Mapping[Any, Callable[..., Any]],
        resources: object,
        time: int,
    ) -> None:
        self.time = time
        self.runs: dict[tuple[str, str], Kept] = {}
        self._programs, self._resources = programs, resources
        self._bodies = stubbed(programs.values(), stubs)
        self._caller = Caller()
        self._stepping: set[Kept] = set()
        self._queue: list[tuple[int, int, Kept]] = []
        self._turns, self._ids = itertools.count(1), itertools.count(1)

    def step(self, until: int | None) -> Moment | None:
        """Commit the next moment that is due by `until`, and move the time to it."""
        while self._queue and (until is None or self._queue[0][0] <= until):
            time, turn, kept = heapq.heappop(self._queue)
            if turn != kept.turn or kept in self._stepping:
                continue
            self.time = max(self.time, time)
            self._stepping.add(kept)
            try:
                return self._advance(kept)
            finally:
                self._stepping.remove(kept)
                self._enqueue(kept)
        return None

    @property
    def stepping(self) -> bool:
        return bool(self._stepping)

    def cause(self, failed: RunFailed) -> BaseException | None:
        """The exception behind a run's failure."""
        kept, failure = self.runs[failed.scope, failed.run_id], failed.failure
        error = kept.errors.get(failure.node or "")
        return error if type(error).__name__ == failure.type else None

    def _advance(self, kept: Kept) -> Moment:
        program, attempts = kept.program, []
        for task in plan(program.graph, kept.run, self.time):
            body = self._bodies[program.nodes[task.visit.node]]
            attempts.append(Attempt(program, task, kept.view, body, self._clock, self._resources))
        advance = Advance(self._caller.attempt(attempts), tuple(kept.inbox))
        for attempt in attempts:
            if attempt.error:
                kept.errors[attempt.task.visit.node] = attempt.error
        moment = decide(program.graph, kept.run, advance, self.time)
        del kept.inbox[: len(moment.taken)]
        self._commit(kept, moment)
        return moment

    def _clock(self) -> int:
        return self.time

    def _commit(self, kept: Kept, moment: Moment) -> None:
        if moment.events:
            kept.log.append((moment.at, moment.events))
            kept.run = moment.run
            kept.view = kept.view.after(moment.events, moment.run.state)

    def _enqueue(self, kept: Kept) -> None:
        kept.turn = next(self._turns)
        time = 0 if kept.inbox and not kept.run.ending else kept.run.wake_time()
        if time is not None:
            heapq.heappush(self._queue, (max(time, self.time), kept.turn, kept))

    def restart(self) -> None:
        for kept in self.runs.values():
            stored = [(EVENT_FORMAT, dump_events(events)) for _, events in kept.log]
            kept.run = load_run(Run(kept.run.scope, kept.run.id), stored, len(stored))
            kept.view = View(kept.program, kept.run.state)

    def new_id(self) -> str:
        return f"auto-{next(self._ids)}"

    @_at_once
    def now(self) -> int:
        return self.time

    @_at_once
    def graph(self, fingerprint: str) -> Graph:
        return self._programs[fingerprint].graph

    @_at_once
    def latest_graph(self, flow: str) -> Graph | None:
        graphs = (program.graph for program in reversed(self._programs.values()))
        return next((graph for graph in graphs if graph.name == flow), None)

    @_at_once
    def register(self, graph: Graph) -> None:
        if graph.fingerprint not in self._programs:
            raise UnknownFlow(
                f"flow {graph.name!r} was not given to this Runner, or has changed since"
            )

    @_at_once
    def create(self, graph: Graph, moments: Sequence[Moment]) -> list[StoredMoment | None]:
        program, earlier = self._programs[graph.fingerprint], list[StoredMoment | None]()
        for moment in moments:
            key = moment.run.scope, moment.run.id
            earlier.append(_stored(self.runs[key], 0, 1)[0] if key in self.runs else None)
            if key not in self.runs:
                kept = self.runs[key] = Kept(moment.run, program, View(program, moment.run.state))
                self._commit(kept, moment)
                self._enqueue(kept)
        return earlier

    @_at_once
    def header(self, scope: str, id: str) -> Header | None:
        kept = self.runs.get((scope, id))
        return Header(kept.run.flow, kept.run.fingerprint) if kept else None

    @_at_once
    def load(self, scope: str, id: str) -> Loaded | None:
        kept = self.runs.get((scope, id))
        return Loaded(kept.run, self.time, False, tuple(kept.inbox)) if kept else None

    @_at_once
    def moments(self, scope: str, id: str, after: int, limit: int | None) -> list[StoredMoment]:
        return _stored(self.runs[scope, id], after, limit)

    @_at_once
    def send(self, scope: str, id: str, signal: Outgoing) -> Receipt:
        kept = self.runs.get((scope, id))
        if kept is None or kept.run.fingerprint != signal.graph.fingerprint:
            return "stale"
        if signal.id in kept.receipts:
            return "duplicate" if kept.receipts[signal.id] == signal.digest else "conflict"
        if kept.run.ending:
            return "terminal"
        if len(kept.inbox) + len(kept.run.mailbox) >= signal.graph.max_unread:
            return "full"
        kept.receipts[signal.id] = signal.digest
        sent = Sent(signal.name, signal.value, self.time, signal.id)
        kept.inbox.append(Message(len(kept.receipts), sent))
        self._enqueue(kept)
        return "accepted"

    @_at_once
    def command(self, loaded: Loaded, decide: Callable[[Loaded], Moment]) -> None:
        kept = self.runs[loaded.run.scope, loaded.run.id]
        self._commit(kept, decide(loaded))
        self._enqueue(kept)

    @_at_once
    def wait(
        self, scope: str, id: str, timeout: float | None
    ) -> tuple[Header, Outcome | None] | None:
        kept = self.runs.get((scope, id))
        if kept is None:
            return None
        until = None if timeout is None else self.time + round(timeout * SECOND)
        timers = 0
        while not kept.run.ending:
            before = self.time
            if not self.step(until):
                self.time = max(self.time, until or self.time)
                break
            timers += self.time > before
            if until is None and timers > _MOST_TIMERS:
                raise ResultTimeout(f"run {id!r} has not ended after {_MOST_TIMERS:,} timers")
        return Header(kept.run.flow, kept.run.fingerprint), None


def _stored(kept: Kept, after: int, limit: int | None) -> list[StoredMoment]:
    page = kept.log[after : None if limit is None else after + limit]
    return [
        StoredMoment(revision, at, EVENT_FORMAT, dump_events(events))
        for revision, (at, events) in enumerate(page, start=after + 1)
    ]
