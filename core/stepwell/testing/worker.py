"""The worker of a `Runner`: keeps runs in memory and moves them in virtual time."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from stepwell.client.store import LateResult, StoredItem, output_stream
from stepwell.errors import RunFailed, UnknownFlow
from stepwell.execution.attempt import Attempt
from stepwell.execution.calls import refuse_namesake
from stepwell.execution.claim import Claim
from stepwell.execution.items import emitted_text
from stepwell.format import dump_events, load_run
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.graph.lineage import Lineage
from stepwell.graph.parts import Body
from stepwell.limits import MAX_PRIORITY
from stepwell.machine import Moment, Run, decide
from stepwell.machine.gates import gates
from stepwell.machine.model.commands import AttemptReport, Resolve
from stepwell.machine.model.messages import Content, Message, Stop
from stepwell.testing.faults import Faults, truth
from stepwell.testing.gates import Gates
from stepwell.testing.nodes import Caller, Stubs
from stepwell.testing.records import MemoryMoment, MemoryRun, MemoryStream
from stepwell.testing.schedules import Schedules
from stepwell.values.text import dumps


class MemoryWorker:
    """The `ClaimHost` of its runs. It holds each until it parks, and moves them in turn."""

    def __init__(
        self,
        programs: dict[str, Program],
        stubs: Mapping[Any, Callable[..., Any]],
        resources: object,
        clock: int,
    ) -> None:
        self.clock, self.resources, self.draining = clock, resources, False
        self.runs: dict[tuple[str, str], MemoryRun] = {}
        self.streams = defaultdict[tuple[str, str], MemoryStream](MemoryStream)
        self.feeds = defaultdict[str, list[tuple[MemoryRun, MemoryMoment]]](list)
        """Each scope's moments."""
        self.graphs: dict[str, Graph] = {}
        """Every version that has been deployed."""
        self._lineages = defaultdict[str, Lineage](Lineage)
        self._given_stubs, self._caller = stubs, Caller()
        self.submit = self._caller.threads.submit
        self.schedules = Schedules(self)
        self.gates = Gates(self.enqueue, self.later)
        self._queue: list[tuple[int, int, bool, int, MemoryRun | Callable[[], None]]] = []
        self._stepping: set[MemoryRun] = set()
        """The runs whose nodes are being called. A node may call the runner in turn."""
        self._counter = itertools.count(1)
        self._holder = 1
        self.faults, self.commits = Faults(), 0
        self.reported: Collection[str] = ()
        """The nodes whose results the last commit of the worker had."""
        self._deploy(programs)

    def _deploy(self, programs: dict[str, Program]) -> None:
        self.programs, self._stubs = programs, Stubs(programs, self._given_stubs)
        for program in programs.values():
            self.store_graph(program.graph)
        self.names = {program.graph.name for program in programs.values()}

    def store_graph(self, graph: Graph, *, as_first: bool = False) -> None:
        self.graphs[graph.fingerprint] = graph
        self._lineages[graph.name] = self._lineages[graph.name].with_graph(graph, as_first=as_first)

    def lineage(self, flow: str) -> Lineage:
        return self._lineages[flow]

    def _serves(self, run: Run) -> bool:
        """A worker leaves the runs of other flows, and those of newer versions."""
        deployed = (program.graph for program in self.programs.values())
        return run.fingerprint in self.programs or bool(
            self.lineage(run.flow).successors(self.graphs[run.fingerprint], deployed)
        )

    def restart(self, programs: dict[str, Program] | None) -> None:
        self._holder += 1
        if programs is not None:
            self._deploy(programs)
            self.gates.change_rules(program.graph for program in programs.values())
        for record in self.runs.values():
            stored = [dump_events(entry.events) for entry in record.log]
            record.run = load_run(Run(record.run.scope, record.run.id), stored, record.run.revision)
            record.claim = None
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
            if turn != record.turn or record in self._stepping or not self._serves(record.run):
                continue
            self.clock = max(self.clock, time)
            self._stepping.add(record)
            try:
                moment = self._next_moment(record)
            except BaseException:
                record.claim = None  # Its attempts will never report.
                raise
            finally:
                self._stepping.remove(record)
                self.enqueue(record, now=record.is_held)
            if moment and moment.events:
                return moment
        return None

    def _next_moment(self, record: MemoryRun) -> Moment | None:
        """Do what the run's claim asks for, until that commits a moment or ends."""
        claim = record.claim
        if claim is None or claim.state == "ended":
            claim = self._claim(record)
        while claim.state != "ended":
            if attempts := claim.start_attempts():
                self._run_attempts(record, claim, attempts)
            match claim.next_state():
                case "loading":
                    claim.loaded(
                        self.graphs[record.run.fingerprint], record.run, tuple(record.inbox)
                    )
                case "at_gates":
                    graph = self.graphs[record.run.fingerprint]
                    if self.gates.admit(record, graph.name, gates(graph, record.run), self.clock):
                        claim.admitted()
                    else:
                        claim.refused("limited")
                case "suspect":
                    claim.isolate()
                case "deciding":
                    return self._commit_or_crash(record, claim)
        if record.run.ending:  # One of its own nodes has terminated it.
            self.gates.leave(record)
        return None

    def _claim(self, record: MemoryRun) -> Claim:
        last, run = record.claim, record.run
        program = self.programs.get(run.fingerprint)
        claim = record.claim = Claim(
            self,
            run,
            program,
            self._emit,
            holder=self._holder,
            inherited=record.inherited,
            always_alone=True,
        )
        claim.view = last.view if last and last.run.state is run.state else None
        return claim

    def _run_attempts(self, record: MemoryRun, claim: Claim, attempts: list[Attempt]) -> None:
        for attempt, report in self._caller.attempt(attempts):
            report = self._caller.go_on(attempt, self.faults.heard(record, attempt, report))
            if attempt.error and report.visit.undoes is None:
                # What a workflow's own code raises goes by the flow's name.
                is_own = attempt.program.code and (report.result.onward or not attempt.node)
                name = record.run.flow if is_own else report.visit.node
                record.errors[name] = attempt.error
            claim.reported(attempt, report)

    def _commit_or_crash(self, record: MemoryRun, claim: Claim) -> Moment | None:
        """Commit the claim's next moment, unless the test has asked for a crash before it."""
        moment, reports = claim.propose().moment, claim.reports
        for stream, _ in moment.items:
            if self.streams[moment.run.scope, stream].closed:
                claim.stream_closed(stream)
                return None
        nodes = [report.visit.node for report in reports]
        may_crash = moment.events and self.faults.crashes
        if may_crash and self.faults.crashes_now("before", self.commits + 1, nodes):
            for report in reports:
                record.unheard.setdefault(report.visit.number, report.result)
            record.inherited = True
            self.restart(None)
            return None
        claim.committed()
        record.inherited = False
        if claim.state == "ended":
            self.gates.leave(record)
        self._store(record, moment)
        if moment.events:
            self.commits, self.reported = self.commits + 1, nodes
        if may_crash and self.faults.crashes_now("after", self.commits, nodes):
            record.inherited = moment.goes_on
            self.restart(None)
        return moment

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
        self._store(record, moment)
        self.enqueue(record)
        return record

    def adopt(self, record: MemoryRun, moment: Moment) -> bool:
        """Store a move that a client has decided, unless the worker is in the midst of the run."""
        if record in self._stepping or (
            record.claim and record.claim.has_work_in_hand and record.is_held
        ):
            return False
        if record.claim:
            record.claim.end()
        self.gates.leave(record)
        self.commit(record, moment)
        return True

    def commit(self, record: MemoryRun, moment: Moment) -> None:
        """Store a moment that a client has decided."""
        if record.claim:
            record.claim.notify()
        if not moment.goes_on and record not in self._stepping:
            if record.claim:
                record.claim.end()
            self.gates.leave(record)
        self._store(record, moment)
        self.enqueue(record)

    def _store(self, record: MemoryRun, moment: Moment) -> None:
        if moment.taken:
            taken = {message.number for message in moment.taken}
            record.inbox = [message for message in record.inbox if message.number not in taken]
        if not moment.events:
            return
        record.log.append(MemoryMoment(moment.run.revision, moment.at, moment.events))
        record.run, scope = moment.run, moment.run.scope
        self.feeds[scope].append((record, record.log[-1]))
        for stream, value in moment.items:
            self.add_item(scope, stream, dumps(value))
        if moment.run.ending:
            record.claim = None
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
        if record.claim:
            record.claim.notify()
            if isinstance(content, Stop):  # No moment can take it before the running nodes return.
                record.claim.interrupt_for_cancel()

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
        if stand_in := self._stubs.callees.get(program.graph.fingerprint):
            return stand_in
        self.check_deployed(program.graph)
        refuse_namesake(program, self.programs)
        return program

    def check_deployed(self, graph: Graph) -> None:
        if graph.fingerprint not in self.programs:
            raise UnknownFlow(f"{graph.name!r} was not given to this Runner, or has changed since")

    def keep_evidence(self, run: Run, report: AttemptReport, revision: int = 0) -> None:
        late = LateResult(report.visit.node, report.visit.attempt, self.clock, report.result)
        self.runs[run.scope, run.id].evidence.append(late)

    def deployed(self) -> Iterable[Program]:
        return self.programs.values()
