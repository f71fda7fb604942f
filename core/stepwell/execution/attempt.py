"""The node executor: one attempt at a task, from the state object to a `Report`."""

import asyncio
import contextvars
import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Protocol, TypeAlias

import attrs

from stepwell.errors import Fail, Failure, InvalidArgument, NodeTimeout, printable
from stepwell.execution.calls import check_depth
from stepwell.execution.context import ATTEMPT, Context, log_fields
from stepwell.execution.items import stored_item
from stepwell.execution.results import deciding_error, failed, inner_errors, result_of
from stepwell.execution.threads import returns_to
from stepwell.execution.upgrades import plain_upgrade, upgraded_state
from stepwell.execution.validation import check_state_accepts
from stepwell.execution.view import View
from stepwell.graph.compiler import Program
from stepwell.graph.parts import Body
from stepwell.graph.returns import Parking
from stepwell.logs import log
from stepwell.machine import Run, Task
from stepwell.machine.model.commands import AttemptReport
from stepwell.machine.model.results import NodeResult
from stepwell.values.shape import Json, Shape
from stepwell.values.text import over_limit

Called: TypeAlias = AttemptReport | Awaitable[object]

_OVERDUE: set[asyncio.Task[AttemptReport]] = set()
"""The attempts that outlive their timeouts. An event loop holds its tasks only weakly."""


class AttemptHost(Protocol):
    """What an attempt needs of its driver."""

    resources: object

    def time(self) -> int: ...

    def submit(self, job: Callable[[], object], /) -> object:
        """Run `job` on another thread."""

    def body(self, program: Program, node: str, *, undo: bool) -> Body | None: ...

    def deployed(self) -> Iterable[Program]: ...

    def callee(self, program: Program) -> Program:
        """See `Callees`. It may be called on any thread."""

    def keep_evidence(self, run: Run, report: AttemptReport, revision: int = 0) -> None:
        """Keep the report of a once-effect that its run has stopped waiting for.

        With a `revision`, keep it only if the holder of its permit did not commit that revision.
        """


class Attempt:
    """One call of a node. It gives a report whatever the node does. `error` is what it raised."""

    __slots__ = (
        *("_host", "_awaiting", "_begun", "_context", "_emit", "_interrupted", "_published"),
        *("_published_size", "_reported", "_view", "body", "error", "node", "program", "task"),
    )

    def __init__(
        self,
        host: AttemptHost,
        program: Program,
        task: Task,
        view: View,
        emit: Callable[["Attempt", object], None],
    ) -> None:
        self._host, self.program, self.task, self._view = host, program, task, view
        self._emit, self._reported = emit, False
        self._published: list[tuple[str, Json]] = []
        self._published_size = 0
        self.node = program.nodes.get(task.visit.node)
        self.body = self._find_body()
        self.error: BaseException | None = None
        self._context: Context[Any] | None = None
        self._awaiting: asyncio.Task[Any] | None = None
        self._begun = self._interrupted = False

    def _find_body(self) -> Body | None:
        visit = self.task.visit
        return self._host.body(self.program, visit.node, undo=visit.undoes is not None)

    def context(self) -> Context[Any]:
        if self._context is None:
            host, config = self._host, self.node.config if self.node else None
            self._context = Context(self.task, host.time(), config, host.resources, self)
            self._context._cancelled = self._interrupted
        return self._context

    def goes_on(self, report: AttemptReport) -> bool:
        """Whether more code follows the node's, as in a workflow. `run` runs that too."""
        return False

    async def go_on(self, report: AttemptReport, caught: Any = BaseException) -> AttemptReport:
        return report

    @property
    def timeout(self) -> float | None:
        return self.node.timeout if self.node else None

    def publish(self, stream: str, value: object, shape: Shape) -> None:
        if self._reported:
            raise InvalidArgument("ctx.publish was called after its node had returned")
        limit = self.program.graph.max_bytes
        stored, size = stored_item(shape, value, limit)
        if (size := self._published_size + size + len(stream)) > limit:
            raise over_limit("what this attempt has published", size, limit)
        self._published.append((stream, stored))
        self._published_size = size

    def emit(self, value: object) -> None:
        if not self._reported:
            self._emit(self, value)

    def interrupt(self) -> None:
        """Cancel an async node, tell a `def` node through `ctx`, and skip one not yet begun."""
        if self._interrupted:
            return
        self._interrupted = True
        if self._context:
            self._context._cancelled = True
        if self._awaiting:
            self._awaiting.cancel()

    def call(self, caught: Any = BaseException) -> Called:
        """Call the node on this thread. If that gives an awaitable, `finish` takes it."""
        body = self.body
        ATTEMPT.set(self)
        try:
            if body is None:
                raise Fail("the deployed flow has no undo function for this node")
            arguments = [self._argument()]
            if body.takes_context:
                arguments.append(self.context())
            if self._interrupted:
                return self._fail(asyncio.CancelledError())
            self._begun = True
            returned = body.function(*arguments)
            if body.is_async or (returned is not None and _is_unfinished(returned)):
                return returned  # type: ignore[no-any-return]
        except caught as error:
            return self._fail(error)
        return self._succeed(returned)

    async def finish(
        self, called: Called, caught: Any = BaseException, current: asyncio.Task[Any] | None = None
    ) -> AttemptReport:
        if isinstance(called, AttemptReport):
            return called
        self._awaiting = current or asyncio.current_task()
        try:
            returned = await called
        except caught as error:
            return self._fail(error)
        finally:
            self._awaiting = None
        return self._succeed(returned)

    def run(self, current: asyncio.Task[Any] | None = None) -> Awaitable[AttemptReport]:
        """Call the node: on this loop if it is async, else on another thread.

        `current` is the task that awaits this, if known. Looking it up takes a system call.
        """
        if self.node and self.node.timeout is not None:
            return self._run_for(self.node.timeout)
        if self.body and self.body.is_async:
            return self.finish(self.call(), BaseException, current)
        return self._run_apart()

    async def _run_apart(self) -> AttemptReport:
        ATTEMPT.set(self)  # For an awaitable that the node returns.
        return await self.finish(await self._on_thread())

    async def _run_for(self, timeout: float) -> AttemptReport:
        # A task of its own, so that a node that ignores its cancellation still times out.
        begun = asyncio.Event()
        running = asyncio.create_task(self._run_and_tell(begun))
        await begun.wait()
        return await self.wait_for(running, timeout)

    async def wait_for(self, running: asyncio.Task[AttemptReport], seconds: float) -> AttemptReport:
        """The report of the task that runs this attempt, or else after `seconds` a timeout."""
        await asyncio.wait([running], timeout=seconds)
        if running.done():
            return running.result()
        report = self.time_out()
        if not self._awaiting:
            running.cancel()  # It waits for a thread, which will tell of its own result.
        _OVERDUE.add(running)
        running.add_done_callback(self._overdue)
        return report

    def time_out(self) -> AttemptReport:
        """Give the attempt up. Whatever it reports afterwards is for `tell_late`."""
        report = self._fail(NodeTimeout(f"the attempt took longer than {self.timeout:g} s"))
        self.interrupt()
        return report

    def _overdue(self, running: asyncio.Task[AttemptReport]) -> None:
        _OVERDUE.discard(running)
        if not running.cancelled():
            self.tell_late(running.result())

    def tell_late(self, report: AttemptReport) -> None:
        failure = report.result.failure
        if self.task.visit.permit and not (failure and failure.type == "CancelledError"):
            self._host.keep_evidence(self.task.run, report)

    async def _run_and_tell(self, begun: asyncio.Event) -> AttemptReport:
        ATTEMPT.set(self)
        try:
            if self.body and self.body.is_async:
                begun.set()
                return await self.finish(self.call())
            # Time spent in a busy executor's queue is not the node's.
            return await self.finish(await self._on_thread(begun.set))
        finally:
            begun.set()

    def _on_thread(self, begun: Callable[[], None] | None = None) -> asyncio.Future[Called]:
        loop, variables = asyncio.get_running_loop(), contextvars.copy_context()
        future: asyncio.Future[Called] = loop.create_future()
        returns = returns_to(loop)

        def deliver(called: Called) -> None:
            if not future.done():
                future.set_result(called)
            elif isinstance(called, AttemptReport):
                self.tell_late(called)

        def job() -> None:
            if begun:
                returns.add(loop, begun)
            process, called = os.getpid(), variables.run(self.call)
            if os.getpid() != process:  # The node forked, and its child must take no other job.
                os._exit(self.error is not None)
            returns.add(loop, functools.partial(deliver, called))

        self._host.submit(job)
        return future

    def _argument(self) -> Any:
        run = self.task.run
        if self.task.visit.undoes is not None:
            is_outdated = len(run.pending_undos) <= run.outdated_undos
            steps = [plain_upgrade(self.program)] if is_outdated else []
            return upgraded_state(self.program, run.undo_state, steps)
        return self.program.graph.kind.argument(self._view.state())

    def _succeed(self, returned: object) -> AttemptReport:
        self._reported, self._context = True, None  # The context refers back to us.
        if self.task.visit.undoes is not None:
            return self._report(NodeResult())
        try:
            result = self._result_of(returned)
        except Exception as error:
            return self._fail(error, returned=True)
        return self._report(result)

    def _result_of(self, returned: object) -> NodeResult:
        program, run = self.program, self.task.run
        node = self.task.visit.node
        result = result_of(program.graph, program, node, returned, self._host.callee)
        if result.writes and program.state.runs_code:
            check_state_accepts(program, run, self._view, result)
        if result.wait:
            check_depth(run, result.wait)
        return result

    def _describe(self, error: BaseException) -> Json:
        """What a workflow that awaits this attempt needs to raise the error again."""
        describe = self.program.describe_error
        return describe(error) if describe and self.task.run.parent else None

    def _report(self, result: NodeResult) -> AttemptReport:
        if self._published:
            size = result.size + self._published_size
            result = attrs.evolve(result, published=tuple(self._published), size=size)
        return AttemptReport(self.task.visit, result)

    def _fail(self, error: BaseException, *, returned: bool = False) -> AttemptReport:
        visit = self.task.visit
        result, self._reported = failed(visit.node, error), True
        assert result.failure
        if visit.undoes is None and (described := self._describe(deciding_error(error))):
            result = NodeResult(
                result.outcome, failure=attrs.evolve(result.failure, exception=described)
            )
        if not self._interrupted:
            self.tell_of(error, result.failure)
        # Only the node can vouch that nothing happened. A timeout or a bad return cannot.
        # Nor can a safe error in a group, whose other tasks may have been cancelled half way.
        refusals = [isinstance(inner, Fail) for inner in inner_errors(error)]
        vouched = all(refusals) or isinstance(error, self.node.safe_errors if self.node else ())
        harmless = not self._begun or (vouched and not returned)
        final = any(refusals) or not (self._interrupted or self.is_worth_retrying(error))
        return AttemptReport(visit, result, final, harmless and not isinstance(error, NodeTimeout))

    def tell_of(self, error: BaseException, failure: Failure | None) -> None:
        run, visit, self.error = self.task.run, self.task.visit, deciding_error(error)
        log.warning(
            "%s %d of run %r failed: %s\n    %s",
            *("attempt" if visit.undoes is None else "undo attempt", visit.attempt, run.id),
            *(failure, printable(failure.traceback if failure else "")),
            extra=log_fields(self.task),
        )

    def is_worth_retrying(self, error: BaseException) -> bool:
        node, is_undo = self.node, self.task.visit.undoes is not None
        retry = node and (node.undo_retry if is_undo else node.retry)
        if not retry or isinstance(error, retry.on):
            return True
        return all(isinstance(inner, retry.on) for inner in inner_errors(error))


def _is_unfinished(returned: object) -> bool:
    """A wait is awaitable too, but a node that returns one has finished."""
    return not isinstance(returned, Parking) and inspect.isawaitable(returned)
