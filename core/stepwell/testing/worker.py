"""The in-process worker: keeps runs in memory and moves them in virtual time."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from stepwell.client.store import LateResult, StoredItem, output_stream
from stepwell.errors import RunFailed, UnknownFlow
from stepwell.execution.attempt import Attempt
from stepwell.execution.deploys import examine
from stepwell.execution.items import emitted_text
from stepwell.execution.validation import validate_inbox
from stepwell.execution.view import View
from stepwell.format import dump_events, load_run
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.graph.parts import Body
from stepwell.limits import MAX_PRIORITY
from stepwell.machine import Disposition, Moment, Run, Task, decide, plan
from stepwell.machine.gates import ends_admission, gates, needs_admission
from stepwell.machine.lifecycle.takeover import may_start_nodes
from stepwell.machine.model.commands import Advance, AttemptReport, Resolve
from stepwell.machine.model.messages import Content, Message, Stop
from stepwell.testing.faults import Faults, truth
from stepwell.testing.gates import Gates
from stepwell.testing.nodes import Caller, Stubs
from stepwell.testing.records import MemoryMoment, MemoryRun, MemoryStream
from stepwell.testing.schedules import Schedules
from stepwell.values.text import dumps


class MemoryWorker:
    """The `Surroundings` of its attempts."""

    def __init__(
        self,
        programs: dict[str, Program],
        stubs: Mapping[Any, Callable[..., Any]],
        resources: object,
        clock: int,
    ) -> None:
        self.clock, self.resources = clock, resources
        self.runs: dict[tuple[str, str], MemoryRun] = {}
        self.streams = defaultdict[tuple[str, str], MemoryStream](MemoryStream)
        self.feeds = defaultdict[str, list[tuple[MemoryRun, MemoryMoment]]](list)
        """Each scope's moments."""
        self.graphs: dict[str, Graph] = {}
        """Every version that has been deployed."""
        self._given_stubs, self._caller = stubs, Caller()
        self.submit = self._caller.threads.submit
        self.schedules = Schedules(self)
        self.gates = Gates(self.enqueue, self.later)
        self._queue: list[tuple[int, int, bool, int, MemoryRun | Callable[[], None]]] = []
        self._stepping: dict[MemoryRun, list[Attempt]] = {}
        self._counter = itertools.count(1)
        self._holder = 1
        self.faults, self.commits = Faults(), 0
        self.reported: Collection[str] = ()
        """The nodes whose results the last commit of the worker had."""
        self._deploy(programs)

    def _deploy(self, programs: dict[str, Program]) -> None:
        self.programs, self._stubs = programs, Stubs(programs, self._given_stubs)
        self.graphs |= {fingerprint: program.graph for fingerprint, program in programs.items()}
        self.names = {program.graph.name for program in programs.values()}

    def restart(self, programs: dict[str, Program] | None) -> None:
        self._holder += 1
        if programs is not None:
            self._deploy(programs)
            self.gates.change_rules(program.graph for program in programs.values())
        for record in self.runs.values():
            stored = [dump_events(entry.events) for entry in record.log]
            record.run = load_run(Run(record.run.scope, record.run.id), stored, record.run.revision)
            record.view, record.admitted = None, False
            self.enqueue(record, now=bool(record.run.suspension("definition_mismatch")))
        self.schedules.restart()

    @property
    def stepping(self) -> bool:
        return bool(self._stepping)

    def step(self, until: int | None) -> Moment | None:
        """Commit the next moment that is due by `until`, and move the clock to it."""
        while self._queue and (until is None or self._queue[0][0] <= until):
            time, _, _, turn, record = heapq.heappop(self._queue)
            if not isinstance(record, MemoryRun):
                self.clock = max(self.clock, time)
                record()
                continue
            if turn != record.turn or record in self._stepping or record.run.flow not in self.names:
                continue
            self.clock = max(self.clock, time)
            self._stepping[record], was_closing = [], record.run.closing
            try:
                reports: list[AttemptReport] = []
                if (moment := self._advance(record, reports)) and self._try_commit(
                    record, moment, reports
                ):
                    return moment
            finally:
                del self._stepping[record]
                # A cancel may have closed the wait that the deployed code did not fit.
                self.enqueue(record, now=record.run.closing != was_closing)
        return None

    def _try_commit(self, record: MemoryRun, moment: Moment, reports: list[AttemptReport]) -> bool:
        if not moment.events:
            self.commit(record, moment)
            record.inherited = False
            return True
        nodes = [report.visit.node for report in reports]
        crashes = self.faults.crashes
        committed = not (crashes and self.faults.crashes_now("before", self.commits + 1, nodes))
        if committed:
            self.commit(record, moment)
            self.commits, self.reported, record.inherited = self.commits + 1, nodes, False
        else:
            for report in reports:
                record.unheard.setdefault(report.visit.number, report.result)
        if not committed or (crashes and self.faults.crashes_now("after", self.commits, nodes)):
            record.inherited = not committed or moment.disposition is Disposition.CONTINUE
            self.restart(None)
        return committed

    def _advance(self, record: MemoryRun, reports: list[AttemptReport]) -> Moment | None:
        graph = self.graphs[record.run.fingerprint]
        advance = Advance(
            reports, record.inbox, holder=self._holder, inherited=record.inherited, alone=True
        )
        if program := self.programs.get(graph.fingerprint):
            if may_start_nodes(advance):
                if self._is_admitted(record, graph):
                    reports += self._attempt(record, program)
                elif needs_admission(graph, record.run, self.clock) and not record.inbox:
                    return None
            advance.staying = not graph.limits or record.admitted
        elif isinstance(
            found := examine(self.programs.values(), graph, record.run, record.inbox), str
        ):
            advance.mismatch = found
        else:
            record.view = None
            return decide(found[0].graph, record.run, found[1], self.clock)
        if record.run.ending:
            return None  # One of its own nodes has terminated it.
        advance.messages = tuple(record.inbox)
        if program and (record.inbox or record.run.waits):
            advance.rejections = validate_inbox(program, record.run, record.inbox)
        return decide(graph, record.run, advance, self.clock)

    def _is_admitted(self, record: MemoryRun, graph: Graph) -> bool:
        if not record.admitted and needs_admission(graph, record.run, self.clock):
            record.admitted = self.gates.admit(
                record, graph.name, gates(graph, record.run), self.clock
            )
        return record.admitted or not graph.limits

    def _attempt(self, record: MemoryRun, program: Program) -> list[AttemptReport]:
        view = record.view = record.view or View(program, record.run.state)
        tasks = plan(program.graph, record.run, self.clock, self._holder)
        attempts = self._stepping[record] = [
            Attempt(self, program, task, view, self._emit) for task in tasks
        ]
        reports = self._caller.attempt(attempts)
        for attempt in attempts:
            if attempt.error and attempt.task.visit.undoes is None:
                record.errors[attempt.task.visit.node] = attempt.error
        return (
            [self.faults.heard(record, r) for r in reports] if self.faults.lost_results else reports
        )

    def resolve_effects(self) -> int:
        stuck = [
            (record, visit)
            for record in self.runs.values()
            for visit in record.run.visits.values()
            if visit.stuck and visit.undoes is None
        ]
        for record, visit in stuck:
            graph, command = (
                self.graphs[record.run.fingerprint],
                Resolve(visit, truth(record, visit)),
            )
            self.commit(record, decide(graph, record.run, command, self.clock))
            self.enqueue(record)
        return len(stuck)

    @property
    def has_due(self) -> bool:
        return any(time <= self.clock for time in self._times())

    def next_timer(self) -> int | None:
        return min((time for time in self._times() if time > self.clock), default=None)

    def _times(self) -> list[int]:
        return [t for t, *_, turn, work in self._queue if getattr(work, "turn", turn) == turn]

    def create(self, moment: Moment) -> MemoryRun:
        record = self.runs[moment.run.scope, moment.run.id] = MemoryRun(moment.run)
        self.commit(record, moment)
        self.enqueue(record)
        return record

    def commit(self, record: MemoryRun, moment: Moment) -> None:
        del record.inbox[: len(moment.taken)]
        graph = self.graphs[moment.run.fingerprint]
        if record.tickets or record.admitted:
            goes_on = moment.disposition is Disposition.CONTINUE and not moment.run.suspensions
            if not goes_on:
                self.gates.leave(record)
            elif ends_admission(graph, record.run, moment.run, moment.events):
                record.admitted = False
        if not moment.events:
            return
        record.log.append(MemoryMoment(moment.run.revision, moment.at, moment.events))
        record.run, scope = moment.run, moment.run.scope
        self.feeds[scope].append((record, record.log[-1]))
        for stream, value in moment.items:
            self.add_item(scope, stream, dumps(value))
        record.view = record.view and record.view.after(moment.events, moment.run.state)
        record.children += map(self.create, moment.children)
        for id, content in moment.messages:
            if receiver := self.runs.get((scope, id)):  # A loaded run may lack its parent.
                self.deliver(receiver, content)

    def add_item(self, scope: str, stream: str, text: str) -> None:
        items = self.streams[scope, stream].items
        items.append(StoredItem(len(items) + 1, self.clock, text))

    def _emit(self, attempt: Attempt, value: object) -> None:
        run, limit = attempt.task.run, attempt.program.graph.max_bytes
        text = emitted_text(attempt.task, self._holder, value, limit)
        self.add_item(run.scope, output_stream(run.id), text)

    def deliver(self, record: MemoryRun, content: Content) -> None:
        if record.run.ending:
            return
        record.inbox.append(Message(next(self._counter), self.clock, content))
        if len(record.inbox) == 1:
            self.enqueue(record)
        for attempt in self._stepping.get(record, ()) if isinstance(content, Stop) else ():
            if not attempt.task.visit.must_finish:
                attempt.interrupt()

    def enqueue(self, record: MemoryRun, *, now: bool = False) -> None:
        run, record.turn = record.run, next(self._counter)
        time = run.deadline if record.is_limited else run.wake_time()
        time = 0 if (now or record.inbox) and not run.ending else time
        if time is not None:
            place = max(time, self.clock), -run.options.priority, run.queues_last, record.turn
            heapq.heappush(self._queue, (*place, record))

    def later(self, time: int, work: Callable[[], None]) -> None:
        heapq.heappush(self._queue, (time, -MAX_PRIORITY, False, next(self._counter), work))

    def cause(self, raised: RunFailed) -> BaseException | None:
        """The exception behind a run's failure."""
        failure = raised.failure
        record = self.runs.get((raised.scope, failure.run_id or raised.run_id))
        error = record.errors.get(failure.node or "") if record else None
        return error if type(error).__name__ == failure.type else None

    def time(self) -> int:
        return self.clock

    def body(self, program: Program, node: str, *, undo: bool) -> Body | None:
        if self.faults.failures and not undo and (failing := self.faults.failing_body(node)):
            return failing
        stub = node in program.nodes and self._stubs.bodies.get((program.nodes[node], undo))
        return stub or (program.undos if undo else program.bodies).get(node)

    def callee(self, program: Program) -> Program:
        program = self._stubs.callees.get(program.graph.fingerprint, program)
        self.check_deployed(program.graph)
        return program

    def check_deployed(self, graph: Graph) -> None:
        if graph.fingerprint not in self.programs:
            raise UnknownFlow(f"{graph.name!r} was not given to this Runner, or has changed since")

    def late(self, task: Task, report: AttemptReport) -> None:
        late = LateResult(task.visit.node, task.visit.attempt, self.clock, report.result)
        self.runs[task.run.scope, task.run.id].evidence.append(late)
