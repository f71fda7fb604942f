"""An open worker: wires its parts together on one event loop, and drains them."""

import asyncio
import contextlib
import contextvars
import functools
import os
import socket
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from stepwell.client.observers import ObserverThread
from stepwell.client.store import Header
from stepwell.errors import StepwellError
from stepwell.execution.calls import refuse_namesake
from stepwell.execution.threads import Threads
from stepwell.format import NEWEST
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.graph.lineage import Lineage
from stepwell.graph.parts import Body
from stepwell.logs import log
from stepwell.machine import Moment
from stepwell.machine.gates import capacities
from stepwell.times import SECOND
from stepwell.values.text import dumps
from stepwell_postgres import sql
from stepwell_postgres.store import damage, hints
from stepwell_postgres.store.commits import Entry
from stepwell_postgres.store.identity import identify, new_token
from stepwell_postgres.store.runs import PostgresStore, RunRow, register
from stepwell_postgres.transport.listener import Listener
from stepwell_postgres.transport.loop_thread import end_tasks
from stepwell_postgres.transport.pools import AsyncTransport
from stepwell_postgres.transport.refusals import TimelineChanged
from stepwell_postgres.transport.requests import call
from stepwell_postgres.worker import batches, collector
from stepwell_postgres.worker.after_commit import AfterCommit
from stepwell_postgres.worker.claimer import Claimer
from stepwell_postgres.worker.failover import Failover
from stepwell_postgres.worker.held_run import Claimed, HeldRun
from stepwell_postgres.worker.isolation import Isolation
from stepwell_postgres.worker.options import Options
from stepwell_postgres.worker.parked import ParkedRuns
from stepwell_postgres.worker.pruner import check_may_prune, keep_pruning
from stepwell_postgres.worker.renewer import Renewer
from stepwell_postgres.worker.scheduler import Scheduler
from stepwell_postgres.worker.versions import Versions

_LONGEST_GOODBYE = 5.0
_BUDGET = 1.0
"""Seconds for which a run may keep its slot while others are due."""


class Engine:
    """The `Host` of the runs that it holds.

    `on_failure` is called if the worker cannot go on. `close` then raises the reason.
    """

    def __init__(
        self, options: Options, on_failure: Callable[[], None], *, by_hand: bool = False
    ) -> None:
        self._options, self._on_failure, self._by_hand = options, on_failure, by_hand
        patience = 10 if by_hand else None
        silence = min(max(options.lease / 6, 1), 10)
        self._transport = AsyncTransport(options.address, options.connections, patience, silence)
        self._threads = Threads()
        self.submit: Callable[[Callable[[], object]], object] = (
            options.executor.submit if options.executor else self._threads.submit
        )
        self.resources, self.telemetry = options.resources, options.telemetry
        self.draining = False
        self._held: set[HeldRun] = set()
        self._by_key: dict[str, HeldRun] = {}
        self._idle = asyncio.Event()
        self._loads, self._commits, self._gates = batches.Queue(), batches.Queue(), batches.Queue()
        self.queues: dict[str, Callable[[HeldRun], None]] = {
            "loading": self._loads.add,
            "at_gates": self._gates.add,
            "deciding": self._commits.add,
        }
        self._due_hints = {hints.due(fingerprint) for fingerprint in options.programs} | {
            hints.ANY_DUE
        }
        self._id = new_token()
        self._callees: dict[str, Graph] = {}
        self._stored = set(options.programs)
        self._parked, self._versions = ParkedRuns(), Versions(options.programs)
        self._tasks: set[asyncio.Task[None]] = set()
        self._claiming: asyncio.Task[None] | None = None
        self._listener: Listener | None = None
        self._failure: BaseException | None = None
        self._cleanup = contextlib.ExitStack()

    async def open(self) -> None:
        options, transport = self._options, self._transport
        store = PostgresStore()
        store.identity = identity = await transport.first_contact(
            identify(options.address.schema, options.store)
        )
        self.time, self.loop = identity.clock.now, asyncio.get_running_loop()
        self._identity, self.variables = identity, contextvars.copy_context()
        try:
            identity.timeline = await self._register()
            rules = capacities(program.graph for program in self.deployed())
            gated = await transport.reply_to(call("change_gates", identity.epoch, dumps(rules)))
            if options.retention:
                await check_may_prune(transport)
        except BaseException:
            await transport.close()
            raise
        all_held = self._held
        self._cleanup.enter_context(collector.relaxed())
        self._observers = [ObserverThread(observer) for observer in options.observers]
        self._limited = {flow for flow in rules if rules[flow]} | {flow for (flow,) in gated}
        self._failover = Failover(transport, identity, self._id, all_held, self._register)
        rejoin = self._failover.rejoin
        self._claimer = Claimer(
            *(options, transport, identity, self._id, all_held),
            self._hold,
            self._hint,
            self._limited,
            self._announce_due,
            rejoin,
            self._versions,
        )
        look = functools.partial(self._claimer.due_in, 0)
        self._scheduler = Scheduler(options, transport, store, look)
        self._renewer = Renewer(options, identity, self._id, all_held)
        self._after_commit = AfterCommit(transport, identity, self._spawn)
        isolation = Isolation(all_held, self._claimer, min(options.lease, 5))
        self.queues["suspect"], self.keep_evidence = (
            isolation.add,
            self._after_commit.keep_evidence,
        )
        self._spawn(isolation.serve())
        self._spawn(batches.serve_loads(self._loads, transport, store, rejoin))
        self._spawn(batches.serve_gates(self._gates, transport, store, self._id, look))
        for _ in range(batches.LANES):
            lane = batches.serve_commits(
                self._commits, all_held, self._callees, transport, store, options, rejoin
            )
            self._spawn(lane)
        if not self._by_hand:
            self._claiming = self._spawn(self._claimer.serve())
            self._spawn(self._scheduler.serve())
            if options.retention:
                self._spawn(keep_pruning(options.retention, transport, identity))
            self._listener = Listener(
                options.listen, options.address, identity.channel, options.poll, self._hear
            )
            self._after_commit.sender = self._listener.hear_locally

    async def _register(self) -> int:
        """Store this worker and its flows, and empty its caches. Returns the server's timeline."""
        options, graphs = self._options, [program.graph for program in self.deployed()]
        self._parked, self._stored = ParkedRuns(), set(options.programs)
        for graph in graphs:
            await self._transport.reply_to(register(graph, serving=True))
        await self._transport.run(self._versions.read())
        query = call(
            "register_worker",
            *(self._identity.epoch, self._id, f"{socket.gethostname()}:{os.getpid()}"),
            *(dumps(list(options.programs)), options.lease_micros, sql.version(), NEWEST),
            any(graph.once for graph in graphs),
        )
        [(timeline,)] = await self._transport.reply_to(query)
        return int(timeline)

    async def step(self) -> int:
        await self._scheduler.start_due()
        count = await self._claimer.claim()
        await self._until_idle()
        return count

    async def close(self) -> None:
        began, grace = time.monotonic(), self._options.grace
        self.draining = True
        self._claimer.stop()
        self._scheduler.stop()
        for held in list(self._held):
            held.proceed()
        try:
            # Nodes get most of the grace period. The rest is for handing back their runs.
            patience = grace - min(grace / 4, 2)
            await self._drain(began + min(patience, 1))
            if self._held and patience > 1:
                log.warning("closing: waiting up to %g s for %d run(s)", patience, len(self._held))
                await self._drain(began + patience)
            for held in list(self._held):
                held.abandon_attempts()
            leaving = self._spawn(self._leave())
            await self._drain(
                max(began + grace - min(grace / 8, 1), time.monotonic() + 0.1), leaving
            )
        finally:
            await self._shut_down()
            await self._let_observers_finish(min(began + grace, time.monotonic() + 1))
        if self._failure:
            raise self._failure

    async def _leave(self) -> None:
        """After a failover, a worker that has not said goodbye puts all older runs in doubt."""
        identity = self._identity
        with contextlib.suppress(TimeoutError, StepwellError):
            async with asyncio.timeout(_LONGEST_GOODBYE):
                while True:
                    query = call("unregister_worker", identity.epoch, identity.timeline, self._id)
                    query.best_effort = not any(program.graph.once for program in self.deployed())
                    try:
                        await self._transport.reply_to(query)
                        return
                    except TimelineChanged:
                        await self._failover.rejoin()

    async def _drain(self, deadline: float, *tasks: asyncio.Task[None]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                if self._claiming:
                    await asyncio.wait([self._claiming])
                await self._until_idle()
                self._after_commit.flush()
                for task in filter(None, [self._after_commit.task, *tasks]):
                    await asyncio.wait([task])

    async def _until_idle(self) -> None:
        while self._held and not self._failure:
            self._idle.clear()
            await self._idle.wait()

    async def _shut_down(self) -> None:
        self._after_commit.closed = True
        self._drop_all()
        self._renewer.close()
        self._threads.close()
        self._cleanup.close()
        tasks, self._tasks = self._tasks, set()
        await self._transport.close()
        if self._listener:
            await self._listener.close()
        await end_tasks(tasks)

    async def _let_observers_finish(self, deadline: float) -> None:
        for observer in self._observers:
            observer.close()
        while time.monotonic() < deadline and any(o.thread.is_alive() for o in self._observers):
            await asyncio.sleep(0.002)

    def _drop_all(self) -> None:
        for held in list(self._held):
            held.drop()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        expected = task not in self._tasks
        self._tasks.discard(task)
        if task.cancelled() or not task.exception() or expected or self._failure:
            return
        self._failure, self.draining = task.exception(), True
        log.error("the worker has stopped", exc_info=self._failure)
        self._claimer.stop()
        self._scheduler.stop()
        self._renewer.close()  # Otherwise the worker would still count as live.
        self._drop_all()
        self._idle.set()
        self._on_failure()

    def _hear(self, heard: Iterable[str] | None, _: object) -> None:
        if heard is None:
            self._claimer.sweep_soon()
            self._scheduler.look_again()
        else:
            self._heed(heard)

    def _heed(self, heard: Iterable[str]) -> None:
        for hint in heard:
            if hint in self._due_hints:
                self._claimer.due_in(0)
            elif hint == hints.SCHEDULE:
                self._scheduler.look_again()
            elif hint[0] == hints.MESSAGE and not self._hint(hint[1:]):
                self._claimer.sweep_soon()

    def _announce_due(self) -> None:
        self._after_commit.announce(hints.ANY_DUE)

    def _hint(self, key: str) -> bool:
        if held := self._by_key.get(key):
            held.hint()
        return held is not None

    def _hold(self, claimed: Claimed) -> None:
        if self._failure:
            return
        program = self._options.programs.get(claimed.fingerprint)
        held = HeldRun(self, claimed, program, self._parked.take(claimed))
        self._held.add(held)
        self._by_key[held.key] = held
        try:
            held.begin()
        except Exception as error:  # Whatever one run's rows hold, the others go on.
            held.damaged(error)

    def deployed(self) -> Iterable[Program]:
        return self._options.programs.values()

    def lineage(self, flow: str) -> Lineage:
        return self._versions.lineages.get(flow) or Lineage()

    def body(self, program: Program, node: str, *, undo: bool) -> Body | None:
        return (program.undos if undo else program.bodies).get(node)

    def callee(self, program: Program) -> Program:
        refuse_namesake(program, self._options.programs)
        if program.graph.fingerprint not in self._stored:
            self._callees[program.graph.fingerprint] = program.graph
            self._stored.add(program.graph.fingerprint)
        return program

    def note_permits(self, held: HeldRun, moment: Moment, nodes: list[str]) -> None:
        self._failover.note_permits(held, moment, nodes)

    def committed(self, held: HeldRun, moment: Moment, entry: Entry) -> None:
        held.cost.add(entry.events)
        if "permits" in entry.row:
            self.note_permits(held, moment, entry.row["permits"])
        if snapshot := held.cost.snapshot(moment.run):
            self._after_commit.snapshot(moment.run, held.claimed.created_at, snapshot)
        self._after_commit.announce_soon(held.hints)
        for observer in self._observers if moment.events else ():
            observer.tell(moment, entry.events)
        if (run := moment.run).ending:
            found = (run.scope, run.id), RunRow(Header.of(run), entry.row.get("outcome"))
            # A failure may have been retried by the time that this is heard.
            self._after_commit.announce(hints.ENDED + held.key, None if run.failure else found)
        if entry.hints:
            self._heed(entry.hints)
            for hint in entry.hints:
                self._after_commit.announce(hint)

    def suspend_damaged(self, held: HeldRun, error: Exception) -> None:
        claimed = held.claimed
        self._after_commit.send(
            damage.suspension(self._identity, claimed.scope, claimed.id, claimed.token, error)
        )

    def is_crowded(self, held: HeldRun) -> bool:
        """Whether the run has had its turn, and others wait for its slot."""
        crowded = self._by_hand or (self._claimer.backlog and self._claimer.room <= 0)
        return crowded and time.monotonic() - held.since > _BUDGET

    def forget(self, held: HeldRun, last: Moment | None) -> None:
        self._held.remove(held)
        if self._by_key.get(held.key) is held:
            del self._by_key[held.key]
        if not self._held:
            self._idle.set()
        self._claimer.made_room()
        if last is None:
            return
        if last.run.flow in self._limited:  # It may have given back tickets.
            self._claimer.due_in(0)
            if self.draining:
                self._announce_due()
        if last.run.ending:
            return
        self._parked.keep(held)
        if held.claim.needs_load:  # It has messages.
            self._claimer.sweep_soon()
        if (wake_time := last.run.wake_time()) is not None:
            self._claimer.due_in((wake_time - self.time()) / SECOND)
            if wake_time <= last.at:
                self._after_commit.announce(hints.due(last.run.fingerprint))
