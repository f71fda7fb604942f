"""The `Store` of a `Runner`."""

import bisect
import functools
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, ParamSpec, TypeVar

from stepwell.client.ops import Op
from stepwell.client.search import RunSummary, Search
from stepwell.client.store import (
    CANCEL_ID,
    AckVerdict,
    FeedPage,
    Header,
    LoadedRun,
    Mark,
    Outgoing,
    Receipt,
    StoredItems,
    StoredSchedule,
    run_of_stream,
)
from stepwell.execution.telemetry import Telemetry
from stepwell.format import StoredMoment, dump_events
from stepwell.graph.graph import Graph
from stepwell.graph.lineage import Lineage
from stepwell.machine import Moment, Run
from stepwell.machine.model.commands import Terminate
from stepwell.machine.model.messages import Message, RunOutcome, Signalled, Stop, UnreadMessage
from stepwell.machine.schedules import Schedule
from stepwell.testing.records import MemoryMoment, MemoryRun
from stepwell.testing.worker import MemoryWorker
from stepwell.times import SECOND, to_datetime

T = TypeVar("T")
P = ParamSpec("P")
_MOST_TIMERS = 100_000


def _at_once(function: Callable[P, T]) -> Callable[P, Op[T]]:
    """An operation that has nothing to ask of a transport."""

    @functools.wraps(function)
    def op(*args: P.args, **kwargs: P.kwargs) -> Op[T]:
        yield from ()
        return function(*args, **kwargs)

    return op


class MemoryStore:
    telemetry: Telemetry | None = None

    def __init__(self, worker: MemoryWorker) -> None:
        self._worker, self._runs = worker, worker.runs
        self._ids = itertools.count(1)

    def within(self, conn: Any, op: Op[T]) -> Op[T]:
        """There is no transaction to join, so code under test may pass any `conn`."""
        return op

    def new_id(self) -> str:
        return f"auto-{next(self._ids)}"

    @_at_once
    def now(self) -> int:
        return self._worker.clock

    recent_time = now

    def stopwatch(self) -> int:
        return self._worker.clock

    def terminate_damaged(self, scope: str, id: str, command: Terminate) -> Op[bool]:
        raise AssertionError("a run in memory is never damaged")

    @_at_once
    def graph(self, fingerprint: str) -> Graph:
        return self._worker.graphs[fingerprint]

    @_at_once
    def deployed(self, flow: str) -> list[Graph]:
        return [p.graph for p in self._worker.programs.values() if p.graph.name == flow]

    @_at_once
    def lineage(self, flow: str) -> Lineage:
        return self._worker.lineage(flow)

    @_at_once
    def messages(self, scope: str, id: str) -> Sequence[Message]:
        return tuple(self._runs[scope, id].inbox)

    @_at_once
    def adopt(self, graph: Graph, moment: Moment) -> bool:
        return self._worker.adopt(self._runs[moment.run.scope, moment.run.id], moment)

    def latest_graph(self, flow: str) -> Op[Graph | None]:
        graphs = yield from self.deployed(flow)
        return graphs[-1] if graphs else None

    @_at_once
    def register(self, graph: Graph) -> None:
        self._worker.check_deployed(graph)

    @_at_once
    def create(self, graph: Graph, moments: Sequence[Moment]) -> list[StoredMoment | None]:
        earlier: list[StoredMoment | None] = []
        for moment in moments:
            record = self._runs.get((moment.run.scope, moment.run.id))
            earlier.append(_stored(record.log[0]) if record else None)
            if record is None:
                self._worker.create(moment)
        return earlier

    @_at_once
    def header(self, scope: str, id: str) -> Header | None:
        record = self._runs.get((scope, id))
        return Header.of(record.run) if record else None

    @_at_once
    def load(
        self, scope: str, ids: Sequence[str], *, readable: bool = False
    ) -> list[LoadedRun | None]:
        def loaded(record: MemoryRun) -> LoadedRun:
            inbox = [UnreadMessage(m.at, getattr(m.content, "name", None)) for m in record.inbox]
            return LoadedRun(
                record.run,
                self._worker.clock,
                False,
                inbox,
                tuple(record.evidence),
                record.is_limited,
            )

        return [loaded(record) if (record := self._runs.get((scope, id))) else None for id in ids]

    @_at_once
    def children(self, scope: str, id: str) -> list[tuple[str, str]]:
        runs = sorted((child.run for child in self._runs[scope, id].children), key=_birth)
        return [(run.id, run.flow) for run in runs]

    @_at_once
    def descendants(
        self, run: Run, which: Literal["asking", "suspended"], limit: int | None
    ) -> list[str]:
        def below(record: MemoryRun) -> Iterator[Run]:
            for child in record.children:
                yield child.run
                yield from below(child)

        runs = sorted(
            below(self._runs[run.scope, run.id]), key=lambda run: (run.started_at, _birth(run))
        )
        return [r.id for r in runs if (r.is_asking if which == "asking" else r.suspensions)][:limit]

    @_at_once
    def moments(self, scope: str, id: str, after: int, limit: int | None) -> list[StoredMoment]:
        log = self._runs[scope, id].log
        start = bisect.bisect(log, after, key=lambda logged: logged.revision)
        return list(map(_stored, log[start : None if limit is None else start + limit]))

    def histories(self, scope: str, ids: Sequence[str]) -> Op[list[list[StoredMoment]]]:
        found = []
        for id in ids:
            found.append((yield from self.moments(scope, id, 0, None)))
        return found

    @_at_once
    def send(self, scope: str, id: str, message: Outgoing) -> Receipt:
        record = self._runs.get((scope, id))
        if record is None or record.run.fingerprint != message.graph.fingerprint:
            return "stale"
        if message.id in record.receipts:
            return "duplicate" if record.receipts[message.id] == message.digest else "conflict"
        if record.run.ending:
            return "terminal"
        unread = len(record.run.mailbox) + sum(type(m.content) is Signalled for m in record.inbox)
        if isinstance(message.content, Signalled) and unread >= message.graph.max_unread:
            return "full"
        record.receipts[message.id] = message.digest
        self._worker.deliver(record, message.content)
        return "accepted"

    @_at_once
    def command(
        self, graph: Graph, loaded: LoadedRun, decide: Callable[[LoadedRun], Moment]
    ) -> bool:
        record, moment = self._runs[loaded.run.scope, loaded.run.id], decide(loaded)
        self._worker.commit(record, moment)
        return bool(moment.events)

    @_at_once
    def retry_run(self, moments: Sequence[tuple[Graph, Moment]]) -> bool:
        for _, moment in moments:
            record = self._runs[moment.run.scope, moment.run.id]
            record.inbox = [
                message for message in record.inbox if type(message.content) is not Stop
            ]
            record.receipts.pop(CANCEL_ID, None)
            self._worker.commit(record, moment)
        return True

    def find(self, scope: str, search: Search) -> Op[list[RunSummary]]:
        found = []
        for record in self._runs.values():
            run, summary = record.run, None
            if (
                run.scope == scope
                and (search.since, "") <= (run.started_at, run.id) < search.before
                and search.flow in (None, run.flow)
                and search.parent in (None, run.parent_id)
                and not (search.top_level and run.parent)
                and (run.is_asking or not search.asking)
                and search.labels.items() <= run.options.labels.items()
            ):
                [loaded] = yield from self.load(scope, [run.id])
                assert loaded
                ended_at = to_datetime(record.log[-1].at) if run.ending else None
                summary = RunSummary(
                    *(run.id, run.flow, loaded.status, run.revision, run.parent_id),
                    *(dict(run.options.labels), to_datetime(run.started_at), ended_at),
                )
            if summary and summary.status in search.statuses:
                found.append(summary)
        return heapq.nlargest(search.limit, found, key=lambda run: (run.started_at, run.id))

    @_at_once
    def schedules(self, scope: str, name: str | None) -> list[StoredSchedule]:
        stored = self._worker.schedules.stored
        keys = [(scope, name)] if name else sorted(key for key in stored if key[0] == scope)
        return [stored[key] for key in keys if key in stored]

    @_at_once
    def save_schedule(
        self,
        schedule: Schedule,
        token: int | None,
        started: tuple[Graph, Sequence[Moment]] | None,
    ) -> bool:
        self._worker.schedules.save(schedule, started[1] if started else ())
        return True

    @_at_once
    def delete_schedule(self, scope: str, name: str) -> None:
        self._worker.schedules.stored.pop((scope, name), None)

    @_at_once
    def publish(self, scope: str, stream: str, id: str, text: str) -> Receipt:
        record = self._worker.streams[scope, stream]
        if id in record.ids or record.closed:
            return "duplicate" if id in record.ids else "terminal"
        record.ids.add(id)
        self._worker.add_item(scope, stream, text)
        return "accepted"

    @_at_once
    def close_stream(self, scope: str, stream: str) -> None:
        self._worker.streams[scope, stream].closed = True

    @_at_once
    def items(self, scope: str, stream: str, after: int, limit: int) -> StoredItems:
        items = self._worker.streams[scope, stream].items
        return StoredItems(items[after : after + limit], len(items), self._is_closed(scope, stream))

    def _is_closed(self, scope: str, stream: str) -> bool:
        if id := run_of_stream(stream):
            return bool(self._runs[scope, id].run.ending)
        return self._worker.streams[scope, stream].closed

    @_at_once
    def position(self, scope: str, stream: str, consumer: str) -> int | None:
        return self._worker.streams[scope, stream].consumers.get(consumer)

    @_at_once
    def forget_consumer(self, scope: str, stream: str, consumer: str) -> None:
        self._worker.streams[scope, stream].consumers.pop(consumer, None)

    @_at_once
    def ack(
        self, scope: str, stream: str, consumer: str, item: tuple[int, int], base: int
    ) -> AckVerdict:
        consumers = self._worker.streams[scope, stream].consumers
        before = consumers.get(consumer, 0)
        consumers[consumer] = max(before, item[0])
        return "moved" if item[0] > before else "passed"

    @_at_once
    def feed(self, mark: Mark, limit: int) -> FeedPage:
        page, rows = self._worker.feeds[mark.scope][mark.position : mark.position + limit], []
        for position, (record, logged) in enumerate(page, start=mark.position + 1):
            place = Mark("feed", mark.scope, record.run.id, logged.revision, position)
            rows.append((place, record.run.flow, _stored(logged)))
        return FeedPage(rows)

    @_at_once
    def park(self, mark: Mark, timeout: float | None) -> bool:
        def has_news() -> bool:
            if mark.kind == "feed":
                return len(self._worker.feeds[mark.scope]) > mark.position
            if mark.kind == "moments":
                return self._runs[mark.scope, mark.name].run.revision > mark.after
            count = len(self._worker.streams[mark.scope, mark.name].items)
            return count > mark.after or self._is_closed(mark.scope, mark.name)

        return self._run_until(has_news, timeout)

    @_at_once
    def wait(
        self, scope: str, id: str, timeout: float | None
    ) -> tuple[Header, RunOutcome | None] | None:
        if record := self._runs.get((scope, id)):
            # A timer of another run or a schedule could still bring a parked run a signal. That is
            # unlikely, so fewer timers are fired for it.
            def patience() -> int:
                is_parked = record.run.wake_time() is None and not record.run.awaits_children
                return _MOST_TIMERS // 100 if is_parked else _MOST_TIMERS

            self._run_until(lambda: bool(record.run.ending), timeout, patience)
            return Header.of(record.run), None
        return None

    def _run_until(
        self,
        condition: Callable[[], bool],
        timeout: float | None,
        patience: Callable[[], int] = lambda: _MOST_TIMERS,
    ) -> bool:
        """Wait in virtual time. With no `timeout`, give up if the timers run out or never do."""
        worker, timers = self._worker, 0
        until = None if timeout is None else worker.clock + round(timeout * SECOND)
        while not condition():
            before = worker.clock
            if (until is None and timers > patience()) or not worker.step(until):
                worker.clock = max(worker.clock, until or worker.clock)
                return False
            timers += worker.clock > before
        return True


def _birth(run: Run) -> int:
    return run.parent.birth if run.parent else 0


def _stored(logged: MemoryMoment) -> StoredMoment:
    return StoredMoment(logged.revision, logged.at, *dump_events(logged.events))
