"""The `Store` of a `Runner`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, ParamSpec, TypeVar

from stepwell.errors import ResultTimeout
from stepwell.graph.graph import Graph
from stepwell.machine import Moment, Run
from stepwell.machine.messages import Outcome, Pending, Signalled
from stepwell.machine.stored import EVENT_FORMAT, dump_events
from stepwell.runtime.store import Header, Loaded, Op, Outgoing, Receipt, StoredMoment
from stepwell.testing.engine import Engine, Kept
from stepwell.times import SECOND

T = TypeVar("T")
P = ParamSpec("P")
_MOST_TIMERS = 100_000


def _at_once(function: Callable[P, T]) -> Callable[P, Op[T]]:
    """An operation that has nothing to ask of a driver."""

    @functools.wraps(function)
    def op(*args: P.args, **kwargs: P.kwargs) -> Op[T]:
        yield from ()
        return function(*args, **kwargs)

    return op


class MemoryStore:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._runs = engine, engine.runs
        self._ids = itertools.count(1)

    def new_id(self) -> str:
        return f"auto-{next(self._ids)}"

    @_at_once
    def now(self) -> int:
        return self._engine.clock

    @_at_once
    def graph(self, fingerprint: str) -> Graph:
        return self._engine.graphs[fingerprint]

    @_at_once
    def deployed(self, flow: str) -> list[Graph]:
        return [p.graph for p in self._engine.programs.values() if p.graph.name == flow]

    def latest_graph(self, flow: str) -> Op[Graph | None]:
        graphs = yield from self.deployed(flow)
        return graphs[-1] if graphs else None

    @_at_once
    def register(self, graph: Graph) -> None:
        self._engine.check_deployed(graph)

    @_at_once
    def create(self, graph: Graph, moments: Sequence[Moment]) -> list[StoredMoment | None]:
        earlier: list[StoredMoment | None] = []
        for moment in moments:
            kept = self._runs.get((moment.run.scope, moment.run.id))
            earlier.append(_stored(kept, 0, 1)[0] if kept else None)
            if kept is None:
                self._engine.create(moment)
        return earlier

    @_at_once
    def header(self, scope: str, id: str) -> Header | None:
        kept = self._runs.get((scope, id))
        return Header(kept.run.flow, kept.run.fingerprint) if kept else None

    @_at_once
    def load(self, scope: str, ids: Sequence[str]) -> list[Loaded | None]:
        def loaded(kept: Kept) -> Loaded:
            inbox = [Pending(m.at, getattr(m.content, "name", None)) for m in kept.inbox]
            return Loaded(kept.run, self._engine.clock, False, inbox, tuple(kept.evidence))

        return [loaded(kept) if (kept := self._runs.get((scope, id))) else None for id in ids]

    @_at_once
    def children(self, scope: str, id: str) -> list[tuple[str, str]]:
        runs = sorted((child.run for child in self._runs[scope, id].children), key=_birth)
        return [(run.id, run.flow) for run in runs]

    @_at_once
    def descendants(
        self, run: Run, which: Literal["asking", "suspended"], limit: int | None
    ) -> list[str]:
        def below(kept: Kept) -> Iterator[Run]:
            for child in kept.children:
                yield child.run
                yield from below(child)

        runs = sorted(
            below(self._runs[run.scope, run.id]), key=lambda run: (run.started_at, _birth(run))
        )
        return [r.id for r in runs if (r.is_asking if which == "asking" else r.hindrances)][:limit]

    @_at_once
    def moments(self, scope: str, id: str, after: int, limit: int | None) -> list[StoredMoment]:
        return _stored(self._runs[scope, id], after, limit)

    @_at_once
    def send(self, scope: str, id: str, message: Outgoing) -> Receipt:
        kept = self._runs.get((scope, id))
        if kept is None or kept.run.fingerprint != message.graph.fingerprint:
            return "stale"
        if message.id in kept.receipts:
            return "duplicate" if kept.receipts[message.id] == message.digest else "conflict"
        if kept.run.ending:
            return "terminal"
        unread = len(kept.run.mailbox) + sum(type(m.content) is Signalled for m in kept.inbox)
        if isinstance(message.content, Signalled) and unread >= message.graph.max_unread:
            return "full"
        kept.receipts[message.id] = message.digest
        self._engine.deliver(kept, message.content)
        return "accepted"

    @_at_once
    def command(self, graph: Graph, loaded: Loaded, decide: Callable[[Loaded], Moment]) -> bool:
        kept, moment = self._runs[loaded.run.scope, loaded.run.id], decide(loaded)
        self._engine.commit(kept, moment)
        self._engine.enqueue(kept)
        return bool(moment.events)

    @_at_once
    def wait(
        self, scope: str, id: str, timeout: float | None
    ) -> tuple[Header, Outcome | None] | None:
        kept, engine = self._runs.get((scope, id)), self._engine
        if kept is None:
            return None
        until = None if timeout is None else engine.clock + round(timeout * SECOND)
        timers = 0
        while not kept.run.ending:
            before = engine.clock
            if not engine.step(until):
                engine.clock = max(engine.clock, until or engine.clock)
                break
            timers += engine.clock > before
            if until is None and timers > _MOST_TIMERS:
                raise ResultTimeout(f"run {id!r} has not ended after {_MOST_TIMERS:,} timers")
        return Header(kept.run.flow, kept.run.fingerprint), None


def _birth(run: Run) -> int:
    return run.parent.birth if run.parent else 0


def _stored(kept: Kept, after: int, limit: int | None) -> list[StoredMoment]:
    page = kept.log[after : None if limit is None else after + limit]
    return [
        StoredMoment(revision, at, EVENT_FORMAT, dump_events(events))
        for revision, (at, events) in enumerate(page, start=after + 1)
    ]
