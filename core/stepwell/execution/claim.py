"""The life of one claimed run, for every driver. It does no I/O and keeps no timer.

A driver tells a claim what has happened, runs the attempts that `start_attempts` gives, and then
calls `next_state` and does what that state asks for:

    state        the driver                            and then calls
    idle         waits for an attempt or a message     reported, notify or request_commit
    loading      reads the run and its inbox           loaded
    at_gates     takes the run through its limits      admitted or refused
    suspect      finishes its other runs               isolate
    deciding     waits for room in a batch             propose
    committing   stores the proposed moment            committed, or one of the refusals
    ended        forgets the claim

At most one request is under way at a time, while attempts may run in any state. A report is kept
until a moment that used it has committed, so a lost race or a lost reply costs a new decision and
never a new attempt.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Literal, Protocol, TypeAlias

import attrs

from stepwell.errors import DecodeError, InvalidValue, printable
from stepwell.execution.attempt import Attempt, AttemptHost
from stepwell.execution.deploys import UpgradeFailed, examine, successors
from stepwell.execution.results import failed
from stepwell.execution.validation import validate_inbox
from stepwell.execution.view import View
from stepwell.execution.workflows.attempt import WorkflowAttempt
from stepwell.execution.workflows.view import FrameView
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.graph.lineage import Lineage
from stepwell.logs import log
from stepwell.machine import Moment, Run, decide, plan
from stepwell.machine.gates import ends_admission, needs_admission
from stepwell.machine.lifecycle.adoption import Stranded
from stepwell.machine.lifecycle.takeover import count_stops, gives_up, may_start_nodes
from stepwell.machine.model.commands import Adopt, Advance, AttemptReport
from stepwell.machine.model.messages import Message
from stepwell.machine.plan import due, needs_permit

State: TypeAlias = Literal[
    "idle", "loading", "at_gates", "suspect", "deciding", "committing", "ended"
]
Refusal: TypeAlias = Literal["busy", "claim_lost", "revision_changed", "inbox_changed", "limited"]
"""Why a store refused a moment or a run. `claim_lost` and `limited` end the claim."""

_OF_GRAPHS, _OF_WORKFLOWS = (View, Attempt), (FrameView, WorkflowAttempt)
_AT_REST = ("idle", "suspect")
"""The states in which no request is under way."""


class ClaimHost(AttemptHost, Protocol):
    """What a claim needs of its driver."""

    draining: bool
    """Whether the driver is closing, and wants to start nothing new."""

    def lineage(self, flow: str) -> Lineage: ...


@attrs.define
class Proposal:
    """A moment to be stored, and what its store needs to know besides."""

    graph: Graph
    moment: Moment
    stops: int
    """How many stops the inbox had. If it has more by now, the moment is void."""
    reports: int = 0
    """How many of the claim's reports it took."""
    gives_up: bool = False
    """Whether the claim ends with it."""


class Claim:
    """With no `program` the driver lacks the run's version, and this adopts or suspends it."""

    def __init__(
        self,
        host: ClaimHost,
        run: Run,
        program: Program | None,
        emit: Callable[[Attempt, object], None],
        *,
        holder: int,
        inherited: bool,
        stall: str | None = None,
        always_alone: bool = False,
    ) -> None:
        """`run` is as the driver last saw it.

        An `inherited` run was held by a worker that died, or that stood still because of `stall`.
        """
        self.state: State = "idle"
        self.run, self.program = run, program
        self.graph: Graph | None = program.graph if program else None
        self.view: View | None = None
        """The decoded state of `run`, once an attempt has needed it."""
        self.proposal: Proposal | None = None
        """The moment that is being committed."""
        self.is_leaving = False
        """Set it to have the claim start nothing new, and end when its attempts have."""
        self.needs_load = True
        self._needs_commit = inherited
        self._needs_admission = bool(program and program.graph.limits)
        """Whether the run has yet to pass the gates of its flow's limits."""
        self._host, self._emit, self._always_alone = host, emit, always_alone
        self._attempts: dict[str, Attempt] = {}
        """By node, each from its start until its report has been committed."""
        self.reports: list[AttemptReport] = []
        """Those that no committed moment has taken yet."""
        self._abandoned: set[str] = set()
        self._adoption: tuple[Program, Adopt] | None = None
        self._advance = Advance(
            self.reports,
            holder=holder,
            inherited=inherited,
            stall=stall,
            abandoned=self._abandoned,
            alone=always_alone,
        )
        """The command for the next `decide`."""

    # What to do next.

    def start_attempts(self, *, has_lease: bool = True) -> list[Attempt]:
        """The attempts that the driver is to run now. It passes each one's report to `reported`."""
        host, run, program, started = self._host, self.run, self.program, []
        if self.state not in _AT_REST or self.needs_load or program is None:
            return []
        if not may_start_nodes(self._advance):
            return []
        if run.closing:
            self.interrupt_for_cancel()
        may_start = not (self._needs_admission or host.draining or self.is_leaving)
        for task in (
            plan(program.graph, run, host.time(), self._advance.holder) if has_lease else ()
        ):
            node = task.visit.node
            # A permit that has committed is used even so, or its outcome would be unknown.
            if (may_start or task.visit.permit) and not (
                node in self._attempts or node in self._abandoned
            ):
                view, attempt = _OF_WORKFLOWS if program.code else _OF_GRAPHS
                self.view = self.view or view(program, run.state)
                self._attempts[node] = attempt(host, program, task, self.view, self._emit)
                started.append(self._attempts[node])
        return started

    def next_state(self) -> State | None:
        """Leave a state of rest, if there is anything to do. Returns the state that it entered."""
        if self.state not in _AT_REST:
            return None
        run = self.run
        if self.needs_load:
            self.state, self.needs_load = "loading", False
        elif self.reports or self._needs_commit:
            self.state = "deciding"
        elif self._needs_admission and self._is_ready_for_gates():
            self.state = "at_gates"
        elif run.needs_isolation and self._is_ready_for_trial():
            self.state = "suspect"
        elif not self._attempts or (run.waits and run.can_start_children) or self._needs_permit():
            # With no attempt to wait for, a moment takes what time allows, or gives the run up.
            self.state = "deciding"
        else:
            self.state = "idle"
        return self.state

    def next_timer(self) -> int | None:
        """When a sibling's retry or the deadline falls due, if nodes may be running until then."""
        run = self.run
        if not self._attempts or (len(run.visits) < 2 and not run.options.deadline):
            return None
        now = self._host.time()
        times = [visit.retry_at for visit in run.visits.values() if visit.retry_at > now]
        return min([*times, *filter(None, [run.deadline])], default=None)

    def _is_staying(self) -> bool:
        return not (self._host.draining or self.is_leaving)

    def _is_ready_for_gates(self) -> bool:
        """A run goes to its gates only when no attempt is running and no child can start."""
        assert self.graph
        is_free = not (self._attempts or self.run.can_start_children) and self._is_staying()
        return is_free and needs_admission(self.graph, self.run, self._host.time())

    def _is_ready_for_trial(self) -> bool:
        run = self.run
        return self._is_staying() and not run.suspensions and bool(due(run, self._host.time()))

    def _needs_permit(self) -> bool:
        graph, run = self.graph, self.run
        if (
            not (graph and graph.once and self._is_staying())
            or self._needs_admission
            or run.suspensions
        ):
            return False
        return any(needs_permit(graph, visit) for visit in due(run, self._host.time()))

    # What has happened.

    def notify(self) -> None:
        """Someone else has stored a moment or a message for the run."""
        self.needs_load = True

    def request_commit(self) -> None:
        """A timer has run out, or the driver has something to store along with the next moment."""
        self._needs_commit = True

    def isolate(self) -> None:
        """The driver runs nothing else now, so the trial of a crash suspect can begin."""
        self._advance.alone = self._needs_commit = True

    def reported(self, attempt: Attempt, report: AttemptReport) -> None:
        if report.visit.node in self._abandoned:
            attempt.tell_late(report)
        else:
            self.reports.append(report)

    def loaded(
        self, graph: Graph, run: Run, inbox: Sequence[Message], left_behind: int | None = None
    ) -> None:
        """`left_behind` is the earliest stamp among the messages that are not in `inbox`."""
        if self.state == "ended" or run.ending:
            self.end()
            return
        advance = self._advance
        if run.state is not self.run.state:
            self.view = None
        self.state, self.graph, self.run = "idle", self.graph or graph, run
        advance.messages, advance.left_behind, advance.rejections = inbox, left_behind, None
        if inbox:
            # Notices that came during the load can wait: the commit tells of any more messages.
            self.needs_load, self._needs_commit = False, True
        if self._adoption and self._adoption[0].graph.fingerprint == run.fingerprint:
            self._adopted(self._adoption[0])  # The reply to our commit was lost.
        if run.fingerprint != self.graph.fingerprint:
            raise DecodeError(f"the history of run {run.id!r} names another flow than its row")
        if self.program is None:
            self._examine(self.graph, inbox)
        elif inbox or run.waits:
            advance.rejections = validate_inbox(self.program, run, inbox)
            self._needs_commit |= advance.rejections is not None

    def _examine(self, graph: Graph, inbox: Sequence[Message]) -> None:
        host, run = self._host, self.run
        found = examine(successors(host.lineage(graph.name), graph, host.deployed()), run, inbox)
        if not isinstance(found, Stranded):
            if self._advance.left_behind is not None:
                found[1].inbox_size = None  # Or the messages that did not fit would always void it.
            self._advance.mismatch, self._adoption = None, found
            return
        self._advance.mismatch, self._adoption = str(found), None
        details = f"\n    {found.traceback}" if isinstance(found, UpgradeFailed) else ""
        log.warning("run %r fits no version here: %s%s", run.id, printable(str(found)), details)

    def _adopted(self, program: Program) -> None:
        self.program, self.graph, self._adoption, self.view = program, program.graph, None, None
        self._needs_admission = bool(program.graph.limits)

    def admitted(self) -> None:
        if self.state != "ended":
            self.state, self._needs_admission = "idle", False

    def propose(self, *, crowded: bool = False) -> Proposal:
        """Decide as late as can be, so that the moment has all that has happened.

        If the driver is `crowded`, the claim gives the run up as soon as no node is running.
        """
        graph, advance, now = self.graph, self._advance, self._host.time()
        assert graph
        stops = count_stops(advance.messages) if advance.messages else 0
        if self._adoption:
            graph = self._adoption[0].graph
            proposal = Proposal(graph, decide(graph, self.run, self._adoption[1], now), stops)
        else:
            advance.running = () if len(self._attempts) == len(self.reports) else self._running()
            leaving = self._host.draining or self.is_leaving or (crowded and not advance.running)
            advance.staying = not (leaving or self._needs_admission)
            moment = decide(graph, self.run, advance, now)
            is_last = gives_up(graph, advance, moment, leaving=leaving)
            proposal = Proposal(graph, moment, stops, len(self.reports), is_last)
        self.state, self.proposal, self._needs_commit = "committing", proposal, False
        return proposal

    def committed(self, *, has_messages: bool = False) -> None:
        proposal, advance = self._settle(), self._advance
        moment = proposal.moment
        for report in self.reports[: proposal.reports]:
            del self._attempts[report.visit.node]
        del self.reports[: proposal.reports]
        if proposal.graph.limits and self.program and not self._needs_admission:
            self._needs_admission = ends_admission(
                proposal.graph, self.run, moment.run, moment.events
            )
        self.run = moment.run
        self.needs_load |= has_messages
        if moment.run.ending:
            self.end()
            return
        if self._adoption:
            self._adopted(self._adoption[0])
            self.needs_load = self._needs_commit = True
            return
        self.view = self.view and self.view.after(moment.events, moment.run.state)
        if proposal.gives_up:
            self.end()
            return
        advance.messages, advance.left_behind, advance.rejections = (), None, None
        advance.inherited = advance.history_lost = False
        advance.alone = self._always_alone or (advance.alone and self._needs_commit)
        # The moment may have closed the wait that did not fit, so the run is examined again.
        self.needs_load |= self.program is None

    def refused(self, why: Refusal) -> None:
        """The answer to a commit, or from the gates. After `busy`, the driver pauses a little."""
        maybe_committed = self._settle().reports if self.proposal else 0
        if why in ("claim_lost", "limited") or self.state == "ended":
            self.end(maybe_committed)
            return
        self.state, self._needs_commit = "idle", True
        self.needs_load |= why != "busy"

    def permit_refused(self) -> None:
        """A failover may have lost the same permit, so the next moment suspends the run instead."""
        self._settle()
        self._advance.history_lost = self._needs_commit = True

    def stream_closed(self, name: str) -> None:
        """The moment has an item for a closed stream, so the next fails the node that published."""
        self._settle()
        self._advance.closed_streams = {*self._advance.closed_streams, name}
        self._needs_commit = True

    def results_refused(self, cause: str | None) -> bool:
        """The store cannot hold the moment, so the attempts that it had results of fail instead.

        If some of them wrote, only those fail. Returns False if there was none left to blame.
        """
        refusal, reports = InvalidValue(f"the database refused its result: {cause}"), self.reports
        blamed = [n for n in range(self._settle().reports) if not reports[n].result.failure]
        for n in [n for n in blamed if reports[n].result.size] or blamed:
            reports[n] = AttemptReport(reports[n].visit, failed(reports[n].visit.node, refusal))
        self._needs_commit = True
        return bool(blamed)

    def _settle(self) -> Proposal:
        """The store has answered the proposal."""
        proposal, self.proposal = self.proposal, None
        assert proposal
        if self.state == "committing":
            self.state = "idle"
        return proposal

    # Attempts that are under way.

    @property
    def has_work_in_hand(self) -> bool:
        """Whether ending the claim now would lose a result, or waste a permit."""
        holder, visits = self._advance.holder, self.run.visits.values()
        permitted = (v for v in visits if v.permit == holder and not (v.result or v.stuck))
        return bool(self._attempts) or any(permitted)

    @property
    def is_interrupted(self) -> bool:
        """Whether nodes may have run that no moment has accounted for yet."""
        return bool(self._advance.inherited or self._attempts or self._abandoned)

    def _running(self) -> Collection[str]:
        return self._attempts.keys() - {report.visit.node for report in self.reports}

    def interrupt_for_cancel(self) -> None:
        for node, attempt in self._attempts.items():
            if node in self.run.visits and not self.run.visits[node].must_finish:
                attempt.interrupt()

    def abandon_attempts(self) -> None:
        """Stop waiting for the nodes that have not reported. A once-effect is left to finish."""
        for node in self._running():
            self._abandoned.add(node)
            attempt = self._attempts.pop(node)
            if not attempt.task.visit.permit:
                attempt.interrupt()

    def end(self, maybe_committed: int = 0) -> None:
        """End the claim, and keep the uncommitted results of once-effects as evidence.

        The first `maybe_committed` reports were in a moment whose reply may have been lost.
        """
        if self.state == "ended":
            return
        self.state = "ended"
        self.abandon_attempts()
        for number, report in enumerate(self.reports):
            if report.visit.permit:
                revision = self.run.revision + 1 if number < maybe_committed else 0
                self._host.keep_evidence(self.run, report, revision)
