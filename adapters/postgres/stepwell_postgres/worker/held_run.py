"""A run that this worker holds: carries out what its `Claim` asks for, on the event loop."""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import Callable
from typing import Any, Protocol, cast

import attrs
import psycopg

from stepwell.errors import DecodeError
from stepwell.execution.attempt import Attempt
from stepwell.execution.claim import Claim, ClaimHost, Refusal
from stepwell.execution.telemetry import Telemetry
from stepwell.format import LoadCost, load_content, load_run
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.logs import log
from stepwell.machine import Moment, Run
from stepwell.machine.gates import gates
from stepwell.machine.model.messages import Message
from stepwell.times import SECOND
from stepwell_postgres.store import hints
from stepwell_postgres.store.commits import Entry, Verdict, add_emitted, entry_of
from stepwell_postgres.store.loading import RunWithInbox
from stepwell_postgres.worker.output import Output

_LARGE = 65_536
"""As in `counted_bytes`: a smaller run counts for nothing in the budget of claims."""
_ABANDONED: set[asyncio.Task[None]] = set()
"""The attempts that outlive their claims. An event loop holds its tasks only weakly."""


@attrs.define
class Claimed:
    """A run as `claim_runs` gave it. The lease lasts at least until `expires`."""

    scope: str
    id: str
    fingerprint: str
    inherited: bool
    stall: str | None
    """Why the last holder stood still, if that is how the run was inherited."""
    created_at: int
    token: int
    emitted: int
    revision: int
    bytes: int
    """About how much a load of it reads, or 0 if that is little."""
    first: tuple[str, str] | None
    """The format and the events of its moment, if it has only one, and that is small."""
    inbox: list[tuple[int, int, str, str]] | None
    """All of it, if it is small: each message's number, time, kind and text."""
    expires: float


class Host(ClaimHost, Protocol):
    """What a held run needs of its worker."""

    telemetry: Telemetry | None
    loop: asyncio.AbstractEventLoop
    variables: contextvars.Context
    """As they were when the worker opened. An attempt inherits none from whoever set it off."""
    queues: "dict[str, Callable[[HeldRun], None]]"
    """For each state of a claim that asks for something: how to wait in line for that."""

    def suspend_damaged(self, held: "HeldRun", error: Exception) -> None: ...
    def is_crowded(self, held: "HeldRun") -> bool: ...
    def committed(self, held: "HeldRun", moment: Moment, entry: Entry) -> None: ...
    def note_permits(self, held: "HeldRun", moment: Moment, nodes: list[str]) -> None: ...
    def forget(self, held: "HeldRun", last: Moment | None) -> None: ...


class HeldRun:
    def __init__(
        self,
        host: Host,
        claimed: Claimed,
        program: Program | None,
        known: tuple[Run, LoadCost] | None,
    ) -> None:
        """`known` is the run as this worker left it, if it remembers that."""
        self._host, self.claimed = host, claimed
        self.key, self.since = hints.run_key(claimed.scope, claimed.id), time.monotonic()
        self.hints = hints.CHANGED + self.key, hints.feed(claimed.scope)
        """What each of its commits announces."""
        run, self.cost = known or (Run(claimed.scope, claimed.id), LoadCost())
        self._output = Output(claimed.emitted, claimed.token, self._request_commit)
        self.claim = Claim(
            host,
            run,
            program,
            self._output.emit,
            holder=claimed.token,
            inherited=claimed.inherited,
            stall=claimed.stall,
        )
        self._tasks: dict[str, asyncio.Task[None]] = {}
        """Each node's latest attempt."""
        self._last_revision = 0
        """That of the last moment that was committed under this claim."""
        self._unanswered: tuple[Moment, list[str]] | None = None
        """A moment with permits for these nodes, which may have committed with its reply lost."""
        self._distrusts_run = False
        self._entry: Entry | None = None
        self._emitted = 0
        """How many emitted items `_entry` carries."""
        self._timer: asyncio.TimerHandle | None = None
        self._busy_count = 0
        self._is_forgotten = False

    def begin(self) -> None:
        """Skip the load if the run as last seen, and what came with the claim, are all there is."""
        claimed, claim, run = self.claimed, self.claim, self.claim.run
        if claim.graph and claimed.inbox is not None:
            with contextlib.suppress(DecodeError):  # The load meets it again, and reports it.
                if claimed.first and not run.revision:
                    run = load_run(run, [(int(claimed.first[0]), claimed.first[1])], 1)
                    self.cost.add(claimed.first[1])
                if run.revision == claimed.revision:
                    inbox = [Message(n, at, load_content(*m)) for n, at, *m in claimed.inbox]
                    claim.needs_load = False
                    claim.loaded(claim.graph, run, inbox)
        claimed.first = claimed.inbox = None
        self.proceed()

    def proceed(self) -> None:
        """Start the attempts that are due, and queue the claim's next request."""
        claim, host = self.claim, self._host
        if claim.state == "ended":
            self._forget()
            return
        for attempt in claim.start_attempts(has_lease=time.monotonic() < self.claimed.expires):
            self._tasks[attempt.task.visit.node] = host.loop.create_task(
                self._run(attempt), context=host.variables.copy()
            )
        if state := claim.next_state():
            if (timer := claim.next_timer()) is not None:
                self._commit_in(max(timer - host.time(), 0) / SECOND)
            if state != "idle":
                host.queues[state](self)

    async def _run(self, attempt: Attempt) -> None:
        telemetry = self._host.telemetry
        try:
            report = await (
                telemetry.attempting(attempt.task, attempt.run)
                if telemetry
                else attempt.run(self._tasks[attempt.task.visit.node])
            )
        except Exception as error:  # It is the engine's or the executor's, not the node's.
            self.fail(error)
            return
        self.claim.reported(attempt, report)
        if (state := self.claim.next_state()) and state != "idle":
            self._host.queues[state](self)

    def hint(self) -> None:
        """Something has been stored for this run."""
        self.claim.notify()
        self.proceed()

    def progress(self) -> dict[str, int]:
        """What the store must have, if it has all that was committed under this claim."""
        seen, emitted = self.claim.run.revision, self._output.emitted
        return {"revision": self._last_revision, "seen": seen, "emitted": emitted}

    def reload(self) -> None:
        """After a failover: read the run from its beginning, since others' moments may be lost."""
        self._distrusts_run = True
        self.hint()

    def known(self) -> tuple[Run, LoadCost]:
        """What a load need not read again."""
        if self._distrusts_run:
            return Run(self.claimed.scope, self.claimed.id), LoadCost()
        return self.claim.run, self.cost

    def isolate(self) -> None:
        self.claim.isolate()
        self.proceed()

    def abandon_attempts(self) -> None:
        """Give the run up without the nodes that are still running."""
        self.claim.abandon_attempts()
        self.proceed()

    def _request_commit(self) -> None:
        self.claim.request_commit()
        self.proceed()

    def _commit_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._host.loop.call_later(seconds + 0.001, self._request_commit)

    def loaded(self, graph: Graph, found: RunWithInbox) -> None:
        left_behind = min([left.at for left in found.loaded.inbox], default=None)
        self.cost, self._distrusts_run = found.cost, False
        if self._unanswered:
            (moment, nodes), self._unanswered = self._unanswered, None
            visits = found.loaded.run.visits.values()
            if any(visit.node in nodes and visit.permit == self.claimed.token for visit in visits):
                self._last_revision = moment.run.revision
                self._host.note_permits(self, moment, nodes)
        self.claim.loaded(graph, found.loaded.run, found.messages, left_behind)
        self.proceed()

    def keys(self) -> dict[str, Any]:
        """What names the claim in a batch."""
        return {"scope": self.claimed.scope, "id": self.claimed.id, "token": self.claimed.token}

    def request_at_gates(self) -> dict[str, Any]:
        graph, run = self.claim.graph, self.claim.run
        assert graph
        found = [
            {"id": gate.id, "rule": gate.rule, "capacity": gate.capacity, "period": gate.period}
            for gate in gates(graph, run)
        ]
        facts = {"revision": run.revision, "flow": run.flow, "wake": run.deadline, "gates": found}
        return self.keys() | facts

    def admitted(self) -> None:
        self.claim.admitted()
        self.proceed()

    def propose(self) -> Entry | None:
        """Called as its batch leaves."""
        if self.claim.state == "ended":
            return None
        try:
            proposal = self.claim.propose(crowded=self._host.is_crowded(self))
            entry = self._entry = entry_of(
                proposal.graph,
                proposal.moment,
                self.claimed.token,
                proposal.gives_up,
                proposal.stops,
            )
        except Exception as error:
            self.damaged(error)
            return None
        if self.cost.cost + len(entry.events) >= _LARGE or self.claimed.bytes:
            size = self.cost.cost + len(entry.events)
            entry.row["bytes"] = self.claimed.bytes = size if size >= _LARGE else 0
        self._emitted = len(self._output.texts)
        if self._emitted:
            add_emitted(entry, self._output.emitted, self._output.texts[: self._emitted])
        return entry

    def answered(self, verdict: Verdict | psycopg.Error, expires: float) -> None:
        """The verdict on the proposed moment. If it committed, the lease lasts until `expires`."""
        claim, entry, self._entry = self.claim, self._entry, None
        assert claim.proposal
        assert entry
        if verdict == "ok" or verdict == "has_messages":
            moment, self._busy_count = claim.proposal.moment, 0
            self.claimed.expires = max(self.claimed.expires, expires)
            if moment.events:
                self._last_revision = moment.run.revision
            if self._emitted:
                self._output.stored(self._emitted)
            claim.committed(has_messages=verdict == "has_messages")
            self._host.committed(self, moment, entry)
            if claim.state == "ended":
                self._forget(moment)
            else:
                self.proceed()
            return
        if isinstance(verdict, psycopg.Error):
            if not claim.results_refused(verdict.diag.message_primary):
                self.damaged(verdict)
                return
        elif verdict == "history_lost":
            claim.permit_refused()
        elif verdict.startswith("stream_closed"):
            claim.stream_closed(verdict.partition("\n")[2])
        else:
            if verdict == "revision_changed" and "permits" in entry.row:
                self._unanswered = claim.proposal.moment, entry.row["permits"]
            self.refused(cast(Refusal, verdict))
            return
        self.proceed()

    def refused(self, why: Refusal) -> None:
        self.claim.refused(why)
        if why == "busy" and self.claim.state != "ended":
            self._busy_count += 1
            self._commit_in(min(0.001 * 2 ** min(self._busy_count, 10), 0.25))
        else:
            self.proceed()

    def lost(self) -> None:
        """A renewal found the claim gone. A commit under way may be what ended it."""
        if self.claim.state != "committing":
            self.drop()

    def fail(self, error: Exception) -> None:
        """Leave the claim to lapse, so that the run is tried again after a lease, not at once."""
        scope, id = self.claimed.scope, self.claimed.id
        extra = {"scope": scope, "run_id": id}
        log.error("run %r in scope %r cannot go on", id, scope, exc_info=error, extra=extra)
        self.drop()

    def damaged(self, error: Exception) -> None:
        """What is stored for the run cannot be read or decided on, so another try is useless."""
        scope, id = self.claimed.scope, self.claimed.id
        extra = {"scope": scope, "run_id": id}
        log.error(
            "run %r in scope %r is suspended as damaged", id, scope, exc_info=error, extra=extra
        )
        self._host.suspend_damaged(self, error)
        self.drop()

    def drop(self) -> None:
        self.claim.end()
        self._forget()

    def _forget(self, last: Moment | None = None) -> None:
        """`last` is the moment that gave the run up, if one did."""
        if self._is_forgotten:
            return
        self._is_forgotten = True
        self._output.close()
        for task in self._tasks.values():
            if not task.done():
                _ABANDONED.add(task)
                task.add_done_callback(_ABANDONED.discard)
        if self._timer:
            self._timer.cancel()
        self._host.forget(self, last)
