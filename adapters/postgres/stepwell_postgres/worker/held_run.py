"""One claimed run: when to load it, launch its nodes, commit, and give it up."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable
from typing import Protocol

import attrs
import psycopg

from stepwell.errors import DecodeError
from stepwell.execution.attempt import Attempt, AttemptHost
from stepwell.execution.deploys import examine
from stepwell.execution.telemetry import Telemetry
from stepwell.execution.validation import validate_inbox
from stepwell.execution.view import View
from stepwell.format import LoadCost, load_content, load_run
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.machine import Moment, Run, Task, decide, plan
from stepwell.machine.gates import ends_admission, gates, needs_admission
from stepwell.machine.lifecycle.takeover import count_stops, gives_up, may_start_nodes
from stepwell.machine.model.commands import Adopt, Advance, AttemptReport
from stepwell.machine.model.messages import Message
from stepwell.machine.plan import due, needs_permit
from stepwell.times import SECOND
from stepwell_postgres.store import hints
from stepwell_postgres.store.commits import Entry, Verdict, add_emitted, entry_of
from stepwell_postgres.store.loading import RunWithInbox
from stepwell_postgres.worker.attempts import Attempts
from stepwell_postgres.worker.output import Output

log = logging.getLogger("stepwell")


@attrs.define
class Claimed:
    """A run as a claim statement gave it. The lease lasts at least until `expires`."""

    scope: str
    id: str
    fingerprint: str
    inherited: bool
    created_at: int
    token: int
    emitted: int
    revision: int
    first: tuple[str, str] | None
    """The format and the events of its moment, if it has only one, and that is small."""
    inbox: list[tuple[int, int, str, str]] | None
    """All of it, if it is small: each message's number, time, kind and text."""
    expires: float


class Host(AttemptHost, Protocol):
    """What a claim needs of its worker."""

    draining: bool
    telemetry: Telemetry | None

    @property
    def programs(self) -> Iterable[Program]: ...
    def wants_room(self, claim: "Claim") -> bool: ...
    def load(self, claim: "Claim", /) -> None: ...
    def commit(self, claim: "Claim", /) -> None: ...
    def gate(self, claim: "Claim", /) -> None: ...
    def isolate(self, claim: "Claim", /) -> None: ...
    def committed(self, claim: "Claim", moment: Moment, entry: Entry) -> None: ...
    def keep_evidence(self, run: Run, report: AttemptReport, revision: int, token: int) -> None: ...
    def forget(self, claim: "Claim", released: Moment | None, has_mail: bool) -> None: ...


@attrs.define
class _Proposal:
    moment: Moment
    entry: Entry
    used: int
    """How many of the reports it took."""
    release: bool
    emitted: int = 0


class Claim:
    """Every event calls `proceed`, which asks for at most one load or commit at a time.

    Reports are kept until a moment that used them has committed, so a lost race or a lost reply
    costs a new decision and never a new attempt. With no `program`, the run is of a version that
    this worker lacks: the loader finds its `graph`, and the claim adopts or suspends it.
    """

    def __init__(self, host: Host, claimed: Claimed, program: Program | None) -> None:
        self.host, self.claimed, self.program = host, claimed, program
        self.graph: Graph | None = program.graph if program else None
        self.key, self.since = hints.run_key(claimed.scope, claimed.id), time.monotonic()
        self.run, self.cost = Run(claimed.scope, claimed.id), LoadCost()
        self.gone = False
        self._view: View | None = None
        self._attempts = attempts = Attempts()
        self._next = Advance(
            attempts.reports,
            holder=claimed.token,
            inherited=claimed.inherited,
            abandoned=attempts.abandoned,
        )
        """All that the next moment must be told."""
        self._adoption: tuple[Program, Adopt] | None = None
        self._output = Output(claimed.emitted, claimed.token, self._decide_again)
        self._proposal: _Proposal | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._stale, self._busy, self._has_news = True, False, claimed.inherited
        self._setbacks = 0
        self._admitted = False
        """Whether it has passed the gates of its flow's limits."""

    def begin(self) -> None:
        """Go without a load if the run as last seen, and what came with the claim, are all."""
        claimed, run = self.claimed, self.run
        if self.program and claimed.inbox is not None:
            with contextlib.suppress(DecodeError):  # The load meets it again, and reports it.
                if claimed.first and not run.revision:
                    run = load_run(run, [(int(claimed.first[0]), claimed.first[1])], 1)
                    self.cost.add(claimed.first[1])
                if run.revision == claimed.revision:
                    self._take(
                        run, [Message(n, at, load_content(*m)) for n, at, *m in claimed.inbox]
                    )
                    self._stale = False
        claimed.first = claimed.inbox = None
        self.proceed()

    def proceed(self) -> None:
        if self._busy or self.gone:
            return
        host, run = self.host, self.run
        if self._stale:
            self._busy, self._stale = True, False
            host.load(self)
            return
        if self.program and may_start_nodes(self._next):
            self._launch(self.program)
        if self._attempts.reports or self._has_news:
            self._commit()
        elif not self._may_run() and self._applies():
            self._busy = True
            host.gate(self)
        elif (
            run.needs_isolation and not (run.suspensions or host.draining) and due(run, host.time())
        ):
            host.isolate(self)
        elif not self._attempts or (run.waits and run.can_start_children) or self._lacks_permit():
            self._commit()

    def _may_run(self) -> bool:
        return self._admitted or not (self.program and self.program.graph.limits)

    def _applies(self) -> bool:
        """Whether nothing is left to do before the gates, where it may have to wait."""
        host, run = self.host, self.run
        assert self.graph
        return (
            needs_admission(self.graph, run, host.time())
            and not (self._attempts or run.can_start_children)
            and not host.draining
        )

    def application(self) -> dict[str, object]:
        run = self.run
        assert self.graph
        found = [attrs.asdict(gate) for gate in gates(self.graph, run)]
        key = {
            "scope": run.scope,
            "id": run.id,
            "token": self.claimed.token,
            "revision": run.revision,
        }
        return key | {"flow": run.flow, "wake": run.deadline, "gates": found}

    def gated(self, verdict: str) -> None:
        self._busy = False
        if verdict == "admitted":
            self._admitted = True
            self.proceed()
        else:
            self._set_back("claim_lost" if verdict == "limited" else verdict)

    def _lacks_permit(self) -> bool:
        graph, run = self.graph, self.run
        if (
            not graph
            or not graph.once
            or run.suspensions
            or self.host.draining
            or not self._may_run()
        ):
            return False
        return any(needs_permit(graph, visit) for visit in due(run, self.host.time()))

    def _commit(self) -> None:
        self._busy = True
        self.host.commit(self)

    def hint(self) -> None:
        """Something has been stored for this run."""
        self._stale = True
        self.proceed()

    def go_alone(self) -> None:
        self._next.alone = True
        self._decide_again()

    def _decide_again(self) -> None:
        self._has_news = True
        self.proceed()

    def _launch(self, program: Program) -> None:
        host, run, now = self.host, self.run, self.host.time()
        if run.closing:
            self._attempts.interrupt_for_cancel(run)
        if time.monotonic() >= self.claimed.expires:
            return
        for task in plan(program.graph, run, now, self.claimed.token):
            if not self._attempts.has_begun(task.visit.node) and (
                task.visit.permit or (not host.draining and self._may_run())
            ):
                self._start(program, task)
        if self._attempts and (len(run.visits) > 1 or run.options.deadline):
            # A sibling's retry, or the deadline, may fall due while nodes run.
            times = [visit.retry_at for visit in run.visits.values() if visit.retry_at > now]
            if times := [*times, *filter(None, [run.deadline])]:
                self._after(max(min(times) - now, 0) / SECOND)

    def _after(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds + 0.001, self._decide_again)

    def _start(self, program: Program, task: Task) -> None:
        if self._view is None:
            self._view = View(program, self.run.state)
        attempt = Attempt(self.host, program, task, self._view, self._output.emit)
        self._attempts.launch(attempt, self.host.telemetry, self._reported)

    def _reported(self, error: Exception | None) -> None:
        if error:
            self.give_up(error)
        elif not self._busy:
            self._commit()

    def loaded(self, reading: RunWithInbox | DecodeError | None) -> None:
        self._busy = False
        if isinstance(reading, DecodeError):
            self.give_up(reading)
        elif reading is None or reading.loaded.run.ending:
            self.drop()
        else:
            self._take(reading.loaded.run, reading.messages)
            self.cost = reading.cost
            self._next.left_behind = min([left.at for left in reading.loaded.inbox], default=None)
            self.proceed()

    def _take(self, run: Run, inbox: list[Message]) -> None:
        if run.state is not self.run.state:
            self._view = None
        self.run, self._next.messages, self._next.rejections = run, inbox, None
        if inbox:
            # Hints that came during the load can wait: the commit tells of any more mail.
            self._stale, self._has_news = False, True
        if self._adoption and self._adoption[0].graph.fingerprint == run.fingerprint:
            self._adopted(self._adoption[0])  # The reply to our commit was lost.
        if self.program is None:
            assert self.graph
            found = examine(self.host.programs, self.graph, run, inbox)
            self._next.mismatch = found if isinstance(found, str) else None
            self._adoption = None if isinstance(found, str) else found
        elif inbox or run.waits:
            self._next.rejections = validate_inbox(self.program, run, inbox)
            self._has_news |= self._next.rejections is not None

    def _adopted(self, program: Program) -> None:
        self.program, self.graph, self._adoption, self._view = program, program.graph, None, None

    def propose(self) -> Entry | None:
        """Decide now, as the batch leaves, so that the moment has all that has happened."""
        if self.gone:
            return None
        try:
            self._proposal = self._decide()
        except Exception as error:
            self.give_up(error)
            return None
        if texts := self._output.texts.copy():
            add_emitted(self._proposal.entry, self._output.emitted, texts)
            self._proposal.emitted = len(texts)
        self._has_news = False
        return self._proposal.entry

    def _decide(self) -> _Proposal:
        host, graph, token, advance = self.host, self.graph, self.claimed.token, self._next
        assert graph
        stops = count_stops(advance.messages)
        if self._adoption:
            graph = self._adoption[0].graph
            moment = decide(graph, self.run, self._adoption[1], host.time())
            return _Proposal(moment, entry_of(graph, moment, token, False, stops), 0, False)
        used, advance.running = len(advance.reports), self._attempts.running()
        leaving = host.draining if advance.running else host.wants_room(self)
        advance.staying = not leaving and self._may_run()
        moment = decide(graph, self.run, advance, host.time())
        release = gives_up(graph, advance, moment, leaving=leaving)
        return _Proposal(moment, entry_of(graph, moment, token, release, stops), used, release)

    def judged(self, verdict: Verdict | psycopg.Error, expires: float) -> None:
        proposal, self._proposal, self._busy = self._proposal, None, False
        assert proposal
        if verdict == "ok" or verdict == "has_messages":
            self._stale |= verdict == "has_messages"
            self.claimed.expires = max(self.claimed.expires, expires)
            self._committed(proposal)
            return
        if not isinstance(verdict, psycopg.Error):
            self._set_back(verdict, proposal.used)
        elif self._attempts.refused(proposal.used, verdict.diag.message_primary):
            self._decide_again()
        else:
            self.give_up(verdict)

    def _set_back(self, verdict: str, doubtful: int = 0) -> None:
        self._has_news = True
        if verdict == "busy":
            self._setbacks += 1
            self._after(min(0.001 * 2 ** min(self._setbacks, 10), 0.25))
        elif verdict == "claim_lost":
            self.drop(doubtful=doubtful)
        else:
            self.hint()

    def _committed(self, proposal: _Proposal) -> None:
        moment, advance = proposal.moment, self._next
        self._attempts.committed(proposal.used)
        if proposal.emitted:
            self._output.stored(proposal.emitted)
        if self._admitted and self.graph:
            self._admitted = not ends_admission(self.graph, self.run, moment.run, moment.events)
        self.run, self._setbacks = moment.run, 0
        self.host.committed(self, moment, proposal.entry)
        if proposal.release or moment.run.ending:
            self.drop(moment)
            return
        if self._adoption:
            self._adopted(self._adoption[0])
            self._stale = self._has_news = True
        else:
            advance.messages, advance.left_behind, advance.inherited = (), None, False
            advance.rejections = None
            advance.alone = advance.alone and self._has_news
            self._view = self._view and self._view.after(moment.events, moment.run.state)
            if self.program is None:
                self._stale = True
        self.proceed()

    def abandon_attempts(self) -> None:
        """Give the run up without the nodes that are still running."""
        self._attempts.abandon()
        self.proceed()

    def lost(self) -> None:
        """A renewal found the claim gone. A commit under way may have released it."""
        if self._proposal is None:
            self.drop()

    def give_up(self, error: Exception) -> None:
        """Leave the claim to lapse, so that the run is tried again after a lease, not at once."""
        scope, id = self.run.scope, self.run.id
        extra = {"scope": scope, "run_id": id}
        log.error("run %r in scope %r cannot go on", id, scope, exc_info=error, extra=extra)
        self.drop()

    def drop(self, released: Moment | None = None, doubtful: int = 0) -> None:
        """The first `doubtful` reports were in a moment that may have committed unheard."""
        if self.gone:
            return
        self.gone = True
        self._output.close()
        self._attempts.abandon()
        for number, report in enumerate(self._attempts.reports):
            if report.visit.permit:
                revision = self.run.revision + 1 if number < doubtful else 0
                self.host.keep_evidence(self.run, report, revision, self.claimed.token)
        if self._timer:
            self._timer.cancel()
        self.host.forget(self, released, self._stale)
