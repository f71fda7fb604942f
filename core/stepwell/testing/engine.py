"""The in-process worker: keeps runs in memory and moves them in virtual time."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from stepwell.errors import RunFailed, UnknownFlow
from stepwell.format import dump_events, load_run
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.graph.parts import Body
from stepwell.limits import MAX_PRIORITY
from stepwell.machine import Disposition, Moment, Run, Task, decide, plan
from stepwell.machine.commands import Advance, Report, Resolve
from stepwell.machine.gates import ends_admission, gates, needs_admission
from stepwell.machine.holding import may_start_nodes
from stepwell.machine.messages import Content, Message, Stop
from stepwell.runtime.attempt import Attempt
from stepwell.runtime.deploys import examine
from stepwell.runtime.items import emitted_text
from stepwell.runtime.store import LateResult, StoredItem, output_stream
from stepwell.runtime.vetting import vet
from stepwell.runtime.view import View
from stepwell.testing.faults import Faults, truth
from stepwell.testing.gates import Gates
from stepwell.testing.kept import Kept, KeptStream, Logged
from stepwell.testing.nodes import Caller, Stubs
from stepwell.testing.schedules import Schedules
from stepwell.values.text import dumps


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
        self.feeds = defaultdict[str, list[tuple[Kept, Logged]]](list)
        """Each scope's moments."""
        self.graphs: dict[str, Graph] = {}
        """Every version that has been deployed."""
        self._given_stubs, self._caller = stubs, Caller()
        self.submit = self._caller.threads.submit
        self.schedules = Schedules(self)
        self.gates = Gates(self.enqueue, self.later)
        self._queue: list[tuple[int, int, bool, int, Kept | Callable[[], None]]] = []
        self._stepping: dict[Kept, list[Attempt]] = {}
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
        for kept in self.runs.values():
            stored = [dump_events(entry.events) for entry in kept.log]
            kept.run = load_run(Run(kept.run.scope, kept.run.id), stored, kept.run.revision)
            kept.view, kept.admitted = None, False
            self.enqueue(kept, now=bool(kept.run.hindrance("definition_mismatch")))
        self.schedules.restart()

    @property
    def stepping(self) -> bool:
        return bool(self._stepping)

    def step(self, until: int | None) -> Moment | None:
        """Commit the next moment that is due by `until`, and move the clock to it."""
        while self._queue and (until is None or self._queue[0][0] <= until):
            time, _, _, turn, kept = heapq.heappop(self._queue)
            if not isinstance(kept, Kept):
                self.clock = max(self.clock, time)
                kept()
                continue
            if turn != kept.turn or kept in self._stepping or kept.run.flow not in self.names:
                continue
            self.clock = max(self.clock, time)
            self._stepping[kept], was_closing = [], kept.run.closing
            try:
                reports: list[Report] = []
                if (moment := self._advance(kept, reports)) and self._try_commit(
                    kept, moment, reports
                ):
                    return moment
            finally:
                del self._stepping[kept]
                # A cancel may have closed the wait that the deployed code did not fit.
                self.enqueue(kept, now=kept.run.closing != was_closing)
        return None

    def _try_commit(self, kept: Kept, moment: Moment, reports: list[Report]) -> bool:
        if not moment.events:
            self.commit(kept, moment)
            kept.inherited = False
            return True
        nodes = [report.visit.node for report in reports]
        crashes = self.faults.crashes
        committed = not (crashes and self.faults.crashes_now("before", self.commits + 1, nodes))
        if committed:
            self.commit(kept, moment)
            self.commits, self.reported, kept.inherited = self.commits + 1, nodes, False
        else:
            for report in reports:
                kept.unheard.setdefault(report.visit.number, report.result)
        if not committed or (crashes and self.faults.crashes_now("after", self.commits, nodes)):
            kept.inherited = not committed or moment.disposition is Disposition.CONTINUE
            self.restart(None)
        return committed

    def _advance(self, kept: Kept, reports: list[Report]) -> Moment | None:
        graph = self.graphs[kept.run.fingerprint]
        advance = Advance(
            reports, kept.inbox, holder=self._holder, inherited=kept.inherited, alone=True
        )
        if program := self.programs.get(graph.fingerprint):
            if may_start_nodes(advance):
                if self._is_admitted(kept, graph):
                    reports += self._attempt(kept, program)
                elif needs_admission(graph, kept.run, self.clock) and not kept.inbox:
                    return None
            advance.staying = not graph.limits or kept.admitted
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

    def _is_admitted(self, kept: Kept, graph: Graph) -> bool:
        if not kept.admitted and needs_admission(graph, kept.run, self.clock):
            kept.admitted = self.gates.admit(kept, graph.name, gates(graph, kept.run), self.clock)
        return kept.admitted or not graph.limits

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
        return (
            [self.faults.heard(kept, r) for r in reports] if self.faults.lost_results else reports
        )

    def resolve_effects(self) -> int:
        stuck = [
            (kept, visit)
            for kept in self.runs.values()
            for visit in kept.run.visits.values()
            if visit.stuck and visit.undoes is None
        ]
        for kept, visit in stuck:
            graph, command = self.graphs[kept.run.fingerprint], Resolve(visit, truth(kept, visit))
            self.commit(kept, decide(graph, kept.run, command, self.clock))
            self.enqueue(kept)
        return len(stuck)

    @property
    def has_due(self) -> bool:
        return any(time <= self.clock for time in self._times())

    def next_timer(self) -> int | None:
        return min((time for time in self._times() if time > self.clock), default=None)

    def _times(self) -> list[int]:
        return [t for t, *_, turn, work in self._queue if getattr(work, "turn", turn) == turn]

    def create(self, moment: Moment) -> Kept:
        kept = self.runs[moment.run.scope, moment.run.id] = Kept(moment.run)
        self.commit(kept, moment)
        self.enqueue(kept)
        return kept

    def commit(self, kept: Kept, moment: Moment) -> None:
        del kept.inbox[: len(moment.taken)]
        graph = self.graphs[moment.run.fingerprint]
        if kept.tickets or kept.admitted:
            goes_on = moment.disposition is Disposition.CONTINUE and not moment.run.hindrances
            if not goes_on:
                self.gates.leave(kept)
            elif ends_admission(graph, kept.run, moment.run, moment.events):
                kept.admitted = False
        if not moment.events:
            return
        kept.log.append(Logged(moment.run.revision, moment.at, moment.events))
        kept.run, scope = moment.run, moment.run.scope
        self.feeds[scope].append((kept, kept.log[-1]))
        for stream, value in moment.items:
            self.add_item(scope, stream, dumps(value))
        kept.view = kept.view and kept.view.after(moment.events, moment.run.state)
        kept.children += map(self.create, moment.children)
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
        run, kept.turn = kept.run, next(self._counter)
        time = run.deadline if kept.is_limited else run.wake_time()
        time = 0 if (now or kept.inbox) and not run.ending else time
        if time is not None:
            place = max(time, self.clock), -run.terms.priority, run.queues_last, kept.turn
            heapq.heappush(self._queue, (*place, kept))

    def later(self, time: int, work: Callable[[], None]) -> None:
        heapq.heappush(self._queue, (time, -MAX_PRIORITY, False, next(self._counter), work))

    def cause(self, raised: RunFailed) -> BaseException | None:
        """The exception behind a run's failure."""
        failure = raised.failure
        kept = self.runs.get((raised.scope, failure.run_id or raised.run_id))
        error = kept.errors.get(failure.node or "") if kept else None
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

    def late(self, task: Task, report: Report) -> None:
        late = LateResult(task.visit.node, task.visit.attempt, self.clock, report.result)
        self.runs[task.run.scope, task.run.id].evidence.append(late)
