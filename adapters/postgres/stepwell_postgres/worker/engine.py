"""An open worker: wires its parts together on one event loop, and drains them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from stepwell.machine import Moment, Run
from stepwell.machine.stored import SNAPSHOT_FORMAT
from stepwell.runtime.attempt import Submit
from stepwell.runtime.threads import Threads
from stepwell.times import SECOND
from stepwell_postgres import hints
from stepwell_postgres.identity import identify
from stepwell_postgres.io.driver import AsyncDriver, end_tasks
from stepwell_postgres.io.requests import Query, call
from stepwell_postgres.store import register
from stepwell_postgres.worker import committer
from stepwell_postgres.worker.claim import Claim
from stepwell_postgres.worker.claimer import Claimer
from stepwell_postgres.worker.options import Options
from stepwell_postgres.worker.renewer import Renewer

log = logging.getLogger("stepwell")

_BUDGET = 1.0
"""Seconds for which a run may keep its slot while others are due."""


class Engine:
    """`on_failure` is called if the worker cannot go on. `close` then raises the reason."""

    def __init__(
        self, options: Options, on_failure: Callable[[], None], *, by_hand: bool = False
    ) -> None:
        self._options, self._on_failure, self._by_hand = options, on_failure, by_hand
        patience = 10 if by_hand else None
        silence = max(options.lease, 5)
        self._driver = AsyncDriver(options.address, options.connections, patience, silence)
        self._threads = Threads()
        self.submit: Submit = options.executor.submit if options.executor else self._threads.submit
        self.resources = options.resources
        self.draining = False
        self._held: set[Claim] = set()
        self._by_key: dict[str, Claim] = {}
        self._idle = asyncio.Event()
        self._loads, self._commits = committer.Queue(), committer.Queue()
        self.load: Callable[[Claim], None] = self._loads.add
        self.commit: Callable[[Claim], None] = self._commits.add
        self._due_hints = {hints.due(fingerprint) for fingerprint in options.programs}
        self._unsent_hints: set[str] = set()
        self._unsaved: dict[tuple[str, str], Query] = {}
        self._chores: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._claiming: asyncio.Task[None] | None = None
        self._listener: hints.Listener | None = None
        self._failure: BaseException | None = None

    async def open(self) -> None:
        options, driver = self._options, self._driver
        self._identity = identity = await driver.first_contact(identify(options.address.schema))
        self.clock = identity.clock
        try:
            for program in options.programs.values():
                await driver.reply_to(register(program.graph, serving=True))
        except BaseException:
            await driver.close()
            raise
        self._claimer = Claimer(options, driver, identity, self._held, self._hold)
        self._renewer = Renewer(options, identity, self._held)
        self._spawn(committer.serve_loads(self._loads, driver))
        for _ in range(committer.LANES):
            self._spawn(
                committer.serve_commits(self._commits, self._held, driver, identity, options)
            )
        if not self._by_hand:
            self._claiming = self._spawn(self._claimer.serve())
            self._listener = hints.Listener(
                options.listen, identity.channel, options.poll, self._hear
            )

    async def step(self) -> int:
        count = await self._claimer.claim()
        await self._until_idle()
        return count

    async def close(self) -> None:
        began, grace = time.monotonic(), self._options.grace
        self.draining = True
        self._claimer.stop()
        try:
            # Nodes get most of the grace period. The rest is for handing back their runs.
            await self._drain(began + grace - min(grace / 4, 2))
            for claim in list(self._held):
                claim.abandon_attempts()
                claim.proceed()
            await self._drain(max(began + grace - min(grace / 8, 1), time.monotonic() + 0.1))
        finally:
            await self._shut_down()
        if self._failure:
            raise self._failure

    async def _drain(self, deadline: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                if self._claiming:
                    await asyncio.wait([self._claiming])
                await self._until_idle()
                if self._chores:
                    await asyncio.wait([self._chores])

    async def _until_idle(self) -> None:
        while self._held and not self._failure:
            self._idle.clear()
            await self._idle.wait()

    async def _shut_down(self) -> None:
        self._drop_all()
        self._renewer.close()
        self._threads.close()
        tasks, self._tasks = self._tasks, set()
        await self._driver.close()
        if self._listener:
            await self._listener.close()
        await end_tasks(tasks)

    def _drop_all(self) -> None:
        for claim in list(self._held):
            claim.drop()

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
        self._drop_all()
        self._idle.set()
        self._on_failure()

    def _hear(self, heard: list[str] | None) -> None:
        if heard is None:
            self._claimer.sweep_soon()
        for hint in heard or ():
            if hint in self._due_hints:
                self._claimer.due_in(0)
            elif hint[0] == hints.MAIL:
                if claim := self._by_key.get(hint[1:]):
                    claim.hint()
                else:
                    self._claimer.sweep_soon()

    def _hold(self, scope: str, id: str, fingerprint: str, token: int, expires: float) -> None:
        if self._failure:
            return
        claim = Claim(self, self._options.programs[fingerprint], scope, id, token, expires)
        self._held.add(claim)
        self._by_key[claim.key] = claim
        claim.proceed()

    def wants_room(self, claim: Claim) -> bool:
        crowded = self._by_hand or (self._claimer.backlog and self._claimer.room <= 0)
        return self.draining or (crowded and time.monotonic() - claim.since > _BUDGET)

    def forget(self, claim: Claim, released: Moment | None, has_mail: bool) -> None:
        self._held.remove(claim)
        if self._by_key.get(claim.key) is claim:
            del self._by_key[claim.key]
        if not self._held:
            self._idle.set()
        self._claimer.made_room()
        if released is None:
            return
        if released.run.ending:
            self._announce(hints.ENDED + claim.key)
            return
        if has_mail:
            self._claimer.sweep_soon()
        if (wake_time := released.run.wake_time()) is not None:
            self._claimer.due_in((wake_time - self.clock.now()) / SECOND)
            if wake_time <= released.at:
                self._announce(hints.due(released.run.fingerprint))

    def snapshot(self, run: Run, text: str) -> None:
        arguments = run.scope, run.id, run.revision, SNAPSHOT_FORMAT, text
        query = self._unsaved[run.scope, run.id] = call(
            "save_snapshot", self._identity.epoch, *arguments
        )
        query.best_effort = True
        self._do_chores()

    def _announce(self, hint: str) -> None:
        self._unsent_hints.add(hint)
        self._do_chores()

    def _do_chores(self) -> None:
        if self._chores is None:
            self._chores = self._spawn(self._send_hints_and_snapshots())

    async def _send_hints_and_snapshots(self) -> None:
        """Both follow a commit, and either may be lost."""
        while self._unsent_hints or self._unsaved:
            unsent, self._unsent_hints = self._unsent_hints, set()
            await self._driver.run(hints.announce(self._identity.channel, unsent))
            if self._unsaved:
                await self._driver.reply_to(self._unsaved.popitem()[1])
        self._chores = None
