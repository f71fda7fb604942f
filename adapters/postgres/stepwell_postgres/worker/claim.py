"""One claimed run: its attempts under way, and what it has yet to commit."""

import asyncio
import logging
import time
from typing import Protocol

import psycopg

from stepwell.errors import DecodeError, InvalidValue
from stepwell.graph.compiler import Program
from stepwell.machine import Disposition, Moment, Run, Task, decide, plan
from stepwell.machine.commands import Advance, Message, Report
from stepwell.machine.stored import LoadCost
from stepwell.runtime.attempt import Attempt, Submit
from stepwell.runtime.results import failed
from stepwell.runtime.view import View
from stepwell.times import SECOND
from stepwell_postgres import hints
from stepwell_postgres.commits import Entry, Verdict, entry_of
from stepwell_postgres.identity import Clock
from stepwell_postgres.loading import Reading

log = logging.getLogger("stepwell")


class Host(Protocol):
    """What a claim needs of its worker."""

    clock: Clock
    resources: object
    submit: Submit
    draining: bool

    def wants_room(self, claim: "Claim") -> bool: ...
    def load(self, claim: "Claim") -> None: ...
    def commit(self, claim: "Claim") -> None: ...
    def snapshot(self, run: Run, text: str) -> None: ...
    def forget(self, claim: "Claim", released: Moment | None, has_mail: bool) -> None: ...


class Claim:
    """Every event calls `proceed`, which asks for at most one load or commit at a time.

    Reports are kept until a moment that used them has committed, so a lost race or a lost reply
    costs a new decision and never a new attempt.
    """

    def __init__(
        self, host: Host, program: Program, scope: str, id: str, token: int, expires: float
    ) -> None:
        self.host, self.program, self.token = host, program, token
        self.key = hints.run_key(scope, id)
        self.run, self.cost = Run(scope, id), LoadCost()
        self.since, self.expires = time.monotonic(), expires
        """The lease lasts at least until `expires`."""
        self._view = View(program, None)
        self._attempts: dict[str, tuple[Attempt, asyncio.Task[None]]] = {}
        """By node, from the launch until the report is committed."""
        self._reports: list[Report] = []
        self._messages: list[Message] = []
        self._left_behind: int | None = None
        self._proposal: tuple[Moment, Entry, int, bool] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._stale, self._busy, self._gone = True, False, False
        self._setbacks = 0

    def proceed(self) -> None:
        if self._busy or self._gone:
            return
        host = self.host
        if self._stale:
            self._busy, self._stale = True, False
            host.load(self)
            return
        if time.monotonic() < self.expires and not host.draining:
            self._launch()
        if self._reports or self._messages or not self._attempts:
            self._busy = True
            host.commit(self)

    def hint(self) -> None:
        """Something has been stored for this run."""
        self._stale = True
        self.proceed()

    def _launch(self) -> None:
        now = self.host.clock.now()
        for task in plan(self.program.graph, self.run, now):
            if task.visit.node not in self._attempts:
                self._start(task)
        if self._attempts and len(self.run.visits) > 1:
            # A sibling's retry may fall due while the others run.
            pauses = [v.retry_at - now for v in self.run.visits.values() if v.retry_at > now]
            if pauses:
                self._after(min(pauses) / SECOND)

    def _after(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self.proceed)

    def _start(self, task: Task) -> None:
        host, node = self.host, task.visit.node
        body = self.program.bodies[node]
        attempt = Attempt(self.program, task, self._view, body, host.clock.now, host.resources)
        self._attempts[node] = attempt, asyncio.create_task(self._attempt(attempt))

    async def _attempt(self, attempt: Attempt) -> None:
        try:
            report = await attempt.run(self.host.submit)
        except Exception as error:
            self.give_up(error)
            return
        if self._attempts.get(report.visit.node, (None,))[0] is attempt:
            self._reports.append(report)
            if not self._busy and len(self._attempts) == 1:
                self._busy = True
                self.host.commit(self)
            else:
                self.proceed()

    def loaded(self, reading: Reading | DecodeError | None) -> None:
        self._busy = False
        if isinstance(reading, DecodeError):
            self.give_up(reading)
        elif reading is None or reading.run.ending:
            self.drop()
        else:
            if reading.run.state is not self.run.state:
                self._view = View(self.program, reading.run.state)
            self.run, self.cost, self._messages = reading.run, reading.cost, reading.messages
            self._left_behind = min([m.signal.at for m in reading.left_behind], default=None)
            # Hints that came during the load can wait: the commit tells of any more mail.
            self._stale = self._stale and not self._messages
            self.proceed()

    def propose(self) -> Entry | None:
        """Decide now, as the batch leaves, so that the moment has all that has happened."""
        if self._gone:
            return None
        host, graph, used = self.host, self.program.graph, len(self._reports)
        try:
            advance = Advance(self._reports, self._messages, self._left_behind)
            moment = decide(graph, self.run, advance, host.clock.now())
            release = len(self._attempts) == used and (
                moment.disposition is not Disposition.CONTINUE or host.wants_room(self)
            )
            entry = entry_of(graph, moment, self.token, release=release)
        except Exception as error:
            self.give_up(error)
            return None
        self._proposal = moment, entry, used, release
        return entry

    def judged(self, verdict: Verdict | psycopg.Error, expires: float) -> None:
        assert self._proposal
        moment, entry, used, release = self._proposal
        self._busy, self._proposal = False, None
        if verdict == "ok" or verdict == "mail":
            self._stale |= verdict == "mail"
            self._committed(moment, entry, used, release, expires)
        elif verdict == "busy":
            self._setbacks += 1
            self._after(min(0.001 * 2 ** min(self._setbacks, 10), 0.25))
        elif verdict == "claim":
            self.drop()
        elif isinstance(verdict, psycopg.Error):
            self._refused(verdict, used)
        else:
            self.hint()

    def _committed(
        self, moment: Moment, entry: Entry, used: int, release: bool, expires: float
    ) -> None:
        self.cost.add(entry.events)
        if snapshot := self.cost.snapshot(moment.run):
            self.host.snapshot(moment.run, snapshot)
        for report in self._reports[:used]:
            self._attempts.pop(report.visit.node, None)
        if release or moment.run.ending:
            self.drop(moment)
            return
        del self._reports[:used]
        self._messages, self._left_behind, self._setbacks = [], None, 0
        self.run, self._view = moment.run, self._view.after(moment.events, moment.run.state)
        self.expires = max(self.expires, expires)
        self.proceed()

    def _refused(self, error: psycopg.Error, used: int) -> None:
        """The database will not store the moment, so the nodes that wrote to it have failed."""
        refusal = InvalidValue(f"the database refused its result: {error.diag.message_primary}")
        reports = self._reports
        blamed = [n for n in range(used) if not reports[n].result.failure]
        for n in [n for n in blamed if reports[n].result.size] or blamed:
            reports[n] = Report(reports[n].visit, failed(reports[n].visit.node, refusal))
        if blamed:
            self.proceed()
        else:
            self.give_up(error)

    def abandon_attempts(self) -> None:
        """Stop waiting for the nodes that have not reported."""
        for node in self._attempts.keys() - {report.visit.node for report in self._reports}:
            attempt, task = self._attempts.pop(node)
            attempt.abandon()
            task.cancel()

    def lost(self) -> None:
        """A renewal found the claim gone. A commit under way may have released it."""
        if self._proposal is None:
            self.drop()

    def give_up(self, error: Exception) -> None:
        """Leave the claim to lapse, so that the run is tried again after a lease, not at once."""
        log.error("run %r in scope %r cannot go on", self.run.id, self.run.scope, exc_info=error)
        self.drop()

    def drop(self, released: Moment | None = None) -> None:
        if self._gone:
            return
        self._gone = True
        if self._attempts:
            self.abandon_attempts()
        if self._timer:
            self._timer.cancel()
        self.host.forget(self, released, self._stale)
