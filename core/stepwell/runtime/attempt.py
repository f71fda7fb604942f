"""The node executor: one attempt at a task, from the state object to a `Report`."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from stepwell.errors import Fail, InvalidValue, NodeTimeout, printable
from stepwell.graph.compiler import Program
from stepwell.graph.parts import Body
from stepwell.machine import Task
from stepwell.machine.commands import Report
from stepwell.machine.reduce import preview
from stepwell.machine.run import Result
from stepwell.runtime.context import Context
from stepwell.runtime.results import failed, result_of
from stepwell.runtime.view import View

log = logging.getLogger("stepwell")

Submit = Callable[[Callable[[], object]], object]
"""Runs a job on another thread."""


class Attempt:
    """Whatever the node does, an attempt comes to a report. `error` is what it raised."""

    __slots__ = ("_abandoned", "body", "clock", "error", "program", "resources", "task", "view")

    def __init__(
        self,
        program: Program,
        task: Task,
        view: View,
        body: Body,
        clock: Callable[[], int],
        resources: object,
    ) -> None:
        self.program, self.task, self.view, self.body = program, task, view, body
        self.clock, self.resources = clock, resources
        self.error: BaseException | None = None
        self._abandoned = False

    @property
    def timeout(self) -> float | None:
        return self.program.nodes[self.task.visit.node].timeout

    def call(self, caught: Any = BaseException) -> Report | Awaitable[object]:
        """Call the node on this thread. If that gives an awaitable, `finish` takes it."""
        try:
            state = self.view.state()
            if self.body.takes_context:
                config = self.program.nodes[self.task.visit.node].config
                context = Context(self.task, self.clock(), config, self.resources)
                returned = self.body.function(state, context)
            else:
                returned = self.body.function(state)
            if self.body.is_async or (returned is not None and inspect.isawaitable(returned)):
                return returned  # type: ignore[no-any-return]
            return self._succeed(returned)
        except caught as error:
            return self._fail(error)

    async def finish(
        self, called: Report | Awaitable[object], caught: Any = BaseException
    ) -> Report:
        if isinstance(called, Report):
            return called
        try:
            return self._succeed(await called)
        except caught as error:
            return self._fail(error)

    async def run(self, submit: Submit) -> Report:
        """Call the node: on this loop if it is async, else through `submit`."""
        timeout = self.timeout
        if timeout is None:
            return await self.finish(self.call() if self.body.is_async else await self._on(submit))
        # A task of its own, so that a node that ignores its cancellation still times out.
        begun = asyncio.Event()
        running = asyncio.create_task(self._run_and_tell(submit, begun))
        try:
            await begun.wait()
            await asyncio.wait([running], timeout=timeout)
            if running.done():
                return running.result()
            report = self._fail(NodeTimeout(f"the attempt took longer than {timeout:g} s"))
            self.abandon()
            return report
        finally:
            running.cancel()

    def abandon(self) -> None:
        """Nobody wants the report: do not call the node if it is queued, and do not log."""
        self._abandoned = True

    async def _run_and_tell(self, submit: Submit, begun: asyncio.Event) -> Report:
        if self.body.is_async:
            begun.set()
            return await self.finish(self.call())
        # Time spent in a busy executor's queue is not the node's.
        return await self.finish(await self._on(submit, begun.set))

    def _on(
        self, submit: Submit, begun: Callable[[], None] | None = None
    ) -> asyncio.Future[Report | Awaitable[object]]:
        loop, variables = asyncio.get_running_loop(), contextvars.copy_context()
        future: asyncio.Future[Report | Awaitable[object]] = loop.create_future()

        def deliver(called: Report | Awaitable[object]) -> None:
            if not future.done():
                future.set_result(called)

        def job() -> None:
            if self._abandoned:
                return
            # The loop may have closed while the node ran.
            with contextlib.suppress(RuntimeError):
                if begun:
                    loop.call_soon_threadsafe(begun)
                loop.call_soon_threadsafe(deliver, variables.run(self.call))

        submit(job)
        return future

    def _succeed(self, returned: object) -> Report:
        result = result_of(self.program, returned)
        if result.writes and self.program.state.runs_code:
            self._check_state_accepts(result)
        return Report(self.task.visit, result)

    def _check_state_accepts(self, result: Result) -> None:
        """A write that the state's validators refuse must fail its writer, not the next node."""
        events, stored = preview(self.program.graph, self.task.run, self.task.visit.node, result)
        try:
            self.view.after(events, stored).state()
        except Exception as error:
            raise InvalidValue(f"{self.program.state.name} refuses the write: {error}") from error

    def _fail(self, error: BaseException) -> Report:
        run, visit = self.task.run, self.task.visit
        result = failed(visit.node, error)
        if not self._abandoned and result.failure:
            self.error = error
            log.warning(
                "attempt %d of run %r failed: %s\n    %s",
                *(visit.attempt, run.id, result.failure, printable(result.failure.traceback)),
                extra={"scope": run.scope, "run": run.id, "node": visit.node},
            )
        return Report(visit, result, final=isinstance(error, Fail))
