"""The in-process worker: keeps runs in memory and moves them in virtual time."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from stepwell.errors import RunFailed, UnknownFlow
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.graph.parts import Body
from stepwell.machine import Moment, Run, Task, decide, plan
from stepwell.machine.commands import Advance, Report
from stepwell.machine.events import Event
from stepwell.machine.messages import Content, Message, Stop
from stepwell.machine.stored import EVENT_FORMAT, dump_events, load_run
from stepwell.runtime.attempt import Attempt
from stepwell.runtime.deploys import examine
from stepwell.runtime.items import emitted_text
from stepwell.runtime.store import LateResult, StoredItem, output_stream
from stepwell.runtime.vetting import vet
from stepwell.runtime.view import View
from stepwell.testing.nodes import Caller, Stubs
from stepwell.values.text import dumps


@attrs.define(eq=False)
class Kept:
    run: Run
    view: View | None = None
    log: list[tuple[int, Sequence[Event]]] = attrs.Factory(list)
    inbox: list[Message] = attrs.Factory(list)
    receipts: dict[str, str] = attrs.Factory(dict)
    children: list["Kept"] = attrs.Factory(list)
    evidence: list[LateResult] = attrs.Factory(list)
    errors: dict[str, BaseException] = attrs.Factory(dict)
    """What each node last raised."""
    turn: int = 0
    """Its one valid entry in the queue."""


@attrs.define
class KeptStream:
    items: list[StoredItem] = attrs.Factory(list)
    ids: set[str] = attrs.Factory(set)
    consumers: dict[str, int] = attrs.Factory(dict)
    closed: bool = False


class Engine:
    """The `Surroundings` of its attempts."""

    def __init__(
        self,
        programs: dict[str, Program],
        stubs: Mapping[Any, Callable[..., Any]],
        resources: object,
        clock: int,
    ) -> None:
        self.clock, self.resources = clock, resources
        self.runs: dict[tuple[str, str], Kept] = {}
        self.streams = defaultdict[tuple[str, str], KeptStream](KeptStream)
        self.feeds = defaultdict[str, list[tuple[Kept, int]]](list)
        """Each scope's moments, as a run and a revision."""
        self.graphs: dict[str, Graph] = {}
        """Every version that has been deployed."""
        self._given_stubs, self._caller = stubs, Caller()
        self.submit = self._caller.threads.submit
        self._queue: list[tuple[int, int, Kept]] = []
        self._stepping: dict[Kept, list[Attempt]] = {}
        self._counter = itertools.count(1)
        self._holder = 1
        self._deploy(programs)

    def _deploy(self, programs: dict[str, Program]) -> None:
        self.programs, self._stubs = programs, Stubs(programs, self._given_stubs)
        self.graphs |= {fingerprint: program.graph for fingerprint, program in programs.items()}
        self._names = {program.graph.name for program in programs.values()}

    def restart(self, programs: dict[str, Program] | None) -> None:
        self._holder += 1
        if programs is not None:
            self._deploy(programs)
        for kept in self.runs.values():
            stored = [(EVENT_FORMAT, dump_events(events)) for _, events in kept.log]
            kept.run = load_run(Run(kept.run.scope, kept.run.id), stored, len(stored))
            kept.view = None
            self.enqueue(kept, now=bool(kept.run.hindrance("definition_mismatch")))

    @property
    def stepping(self) -> bool:
        return bool(self._stepping)

    def step(self, until: int | None) -> Moment | None:
        """Commit the next moment that is due by `until`, and move the clock to it."""
        while self._queue and (until is None or self._queue[0][0] <= until):
            time, turn, kept = heapq.heappop(self._queue)
            if turn != kept.turn or kept in self._stepping or kept.run.flow not in self._names:
                continue
            self.clock = max(self.clock, time)
            self._stepping[kept], was_closing = [], kept.run.closing
            try:
                if moment := self._advance(kept):
                    self.commit(kept, moment)
                    return moment
            finally:
                del self._stepping[kept]
                # A cancel may have closed the wait that the deployed code did not fit.
                self.enqueue(kept, now=kept.run.closing != was_closing)
        return None

    def _advance(self, kept: Kept) -> Moment | None:
        graph, advance = self.graphs[kept.run.fingerprint], Advance(holder=self._holder)
        if program := self.programs.get(graph.fingerprint):
            if not any(isinstance(message.content, Stop) for message in kept.inbox):
                advance.reports = self._attempt(kept, program)
        elif isinstance(found := examine(self.programs.values(), graph, kept.run, kept.inbox), str):
            advance.mismatch = found
        else:
            kept.view = None
            return decide(found[0].graph, kept.run, found[1], self.clock)
        if kept.run.ending:
            return None  # One of its own nodes has terminated it.
        advance.messages = tuple(kept.inbox)
        if program and (kept.inbox or kept.run.waits):
            advance.objections = vet(program, kept.run, kept.inbox)
        return decide(graph, kept.run, advance, self.clock)

    def _attempt(self, kept: Kept, program: Program) -> list[Report]:
        view = kept.view = kept.view or View(program, kept.run.state)
        tasks = plan(program.graph, kept.run, self.clock, self._holder)
        attempts = self._stepping[kept] = [
            Attempt(self, program, task, view, self._emit) for task in tasks
        ]
        reports = self._caller.attempt(attempts)
        for attempt in attempts:
            if attempt.error and attempt.task.visit.undoes is None:
                kept.errors[attempt.task.visit.node] = attempt.error
        return reports

    def create(self, moment: Moment) -> Kept:
        kept = self.runs[moment.run.scope, moment.run.id] = Kept(moment.run)
        self.commit(kept, moment)
        self.enqueue(kept)
        return kept

    def commit(self, kept: Kept, moment: Moment) -> None:
        del kept.inbox[: len(moment.taken)]
        if not moment.events:
            return
        kept.log.append((moment.at, moment.events))
        kept.run, scope = moment.run, moment.run.scope
        self.feeds[scope].append((kept, moment.run.revision))
        for stream, value in moment.items:
            self.add_item(scope, stream, dumps(value))
        kept.view = kept.view and kept.view.after(moment.events, moment.run.state)
        kept.children += map(self.create, moment.children)
        for id, content in moment.messages:
            self.deliver(self.runs[moment.run.scope, id], content)

    def add_item(self, scope: str, stream: str, text: str) -> None:
        items = self.streams[scope, stream].items
        items.append(StoredItem(len(items) + 1, self.clock, text))

    def _emit(self, attempt: Attempt, value: object) -> None:
        run, limit = attempt.task.run, attempt.program.graph.max_bytes
        text = emitted_text(attempt.task, self._holder, value, limit)
        self.add_item(run.scope, output_stream(run.id), text)

    def deliver(self, kept: Kept, content: Content) -> None:
        if kept.run.ending:
            return
        kept.inbox.append(Message(next(self._counter), self.clock, content))
        if len(kept.inbox) == 1:
            self.enqueue(kept)
        for attempt in self._stepping.get(kept, ()) if isinstance(content, Stop) else ():
            if not attempt.task.visit.must_finish:
                attempt.interrupt()

    def enqueue(self, kept: Kept, *, now: bool = False) -> None:
        kept.turn = next(self._counter)
        time = 0 if (now or kept.inbox) and not kept.run.ending else kept.run.wake_time()
        if time is not None:
            heapq.heappush(self._queue, (max(time, self.clock), kept.turn, kept))

    def cause(self, failed: RunFailed) -> BaseException | None:
        """The exception behind a run's failure."""
        failure = failed.failure
        kept = self.runs[failed.scope, failure.run_id or failed.run_id]
        error = kept.errors.get(failure.node or "")
        return error if type(error).__name__ == failure.type else None

    def time(self) -> int:
        return self.clock

    def body(self, program: Program, node: str, *, undo: bool) -> Body | None:
        stub = node in program.nodes and self._stubs.bodies.get((program.nodes[node], undo))
        return stub or (program.undos if undo else program.bodies).get(node)

    def callee(self, program: Program) -> Program:
        program = self._stubs.callees.get(program.graph.fingerprint, program)
        self.check_deployed(program.graph)
        return program

    def check_deployed(self, graph: Graph) -> None:
        if graph.fingerprint not in self.programs:
            raise UnknownFlow(f"{graph.name!r} was not given to this Runner, or has changed since")

    def late(self, task: Task, report: Report) -> None:
        late = LateResult(task.visit.node, task.visit.attempt, self.clock, report.result)
        self.runs[task.run.scope, task.run.id].evidence.append(late)
