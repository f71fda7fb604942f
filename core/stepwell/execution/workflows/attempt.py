"""An attempt at a workflow's await: its step, if it has one, and then the function's code."""

import inspect
import types
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import attrs

from stepwell.errors import StepwellError
from stepwell.execution.attempt import Attempt, AttemptHost
from stepwell.execution.context import ATTEMPT
from stepwell.execution.view import View
from stepwell.execution.workflows.awaited import (
    copied_arguments,
    ending_of,
    finder,
    stored_arguments,
    undoable_children,
)
from stepwell.execution.workflows.continuing import Continuation
from stepwell.execution.workflows.view import FrameView
from stepwell.graph import awaits
from stepwell.graph.activity import INPUT
from stepwell.graph.compiler import Program
from stepwell.graph.graph import ERROR
from stepwell.graph.parts import Body
from stepwell.machine import Task
from stepwell.machine.model.commands import AttemptReport
from stepwell.machine.model.results import NodeResult
from stepwell.values import from_stored
from stepwell.values.shape import Json, Unstorable
from stepwell.workflows.frames.failures import dump_exception
from stepwell.workflows.frames.frame import Frame
from stepwell.workflows.frames.loading import arguments_in, load_frame, only_arguments
from stepwell.workflows.segment import Segment, Stop

_NO_STEP = Body(lambda _: None, False, False)
_NOTHING = NodeResult()


class WorkflowAttempt(Attempt):
    __slots__ = ("_stop",)
    _view: FrameView

    def __init__(
        self,
        host: AttemptHost,
        program: Program,
        task: Task,
        view: View,
        emit: Callable[[Attempt, object], None],
    ) -> None:
        self._stop: Stop | None = program.code.stops.get(task.visit.node)
        super().__init__(host, program, task, view, emit)

    def _find_body(self) -> Body | None:
        stop, is_undo = self._stop, self.task.visit.undoes is not None
        if stop and stop.step:
            return self._host.body(stop.step.compile(), stop.step.name, undo=is_undo)
        return Body(self._undo_children, False, False) if is_undo else _NO_STEP

    def call(self, caught: Any = BaseException) -> Any:
        if self.body is _NO_STEP:
            return AttemptReport(self.task.visit, _NOTHING)
        return super().call(caught)

    async def run(self, current: Any = None) -> AttemptReport:
        report = self.call() if self.body is _NO_STEP else await super().run(current)
        return await self.go_on(report) if self.goes_on(report) else report

    def goes_on(self, report: AttemptReport) -> bool:
        # After a cancel, the result is stored as it is, and the await raises in its place.
        is_wanted = self.body is _NO_STEP or not self._interrupted
        return is_wanted and not report.result.failure and report.visit.undoes is None

    async def go_on(self, report: AttemptReport, caught: Any = BaseException) -> AttemptReport:
        """No timeout and no cancel interrupts the function's own code."""
        result, program = report.result, self.program
        continuation = Continuation(self._host, program, self.task.run, self._view)
        try:
            stop, segment, given, size = self._entry(result)
        except (StepwellError, Unstorable) as error:
            return report if result.writes else self._fail(error)
        ATTEMPT.set(self)
        self._reported = False
        onward = await continuation.go_on(stop, segment, given, size, caught)
        self._reported, self._context = True, None
        if continuation.error:
            self.tell_of(continuation.error, onward.failure)
        if onward.failure and not result.writes:
            return AttemptReport(report.visit, NodeResult(ERROR, failure=onward.failure), True)
        published = result.published if onward.failure else tuple(self._published)
        # Each has been held to the limit. Together they must not cost a step its result.
        size = max(result.size, continuation.size)
        return AttemptReport(
            report.visit,
            NodeResult(writes=result.writes, size=size, published=published, onward=onward),
        )

    def _entry(self, result: NodeResult) -> tuple[Stop | None, Segment, dict[str, Json], int]:
        program, run, visit = self.program, self.task.run, self.task.visit
        if result.writes:
            [(field, stored)] = result.writes.items()
            value = from_stored(program.fields[field].shape, stored, "result")
            return self._stop, Segment(program.code, value), result.writes, result.size
        if visit.node == awaits.BEGIN:
            return None, Segment(program.code), {INPUT: run.state[INPUT]}, 0
        stop: Stop = program.code.stops[run.state[awaits.AT]]
        find = finder(program.code, self._host.deployed)
        segment = Segment(program.code, *ending_of(program, stop, run, visit.error, find))
        given = {k: v for k, v in run.state.items() if k in program.fields and k != INPUT}
        return stop, segment, given, program.graph.max_bytes

    def _argument(self) -> Any:
        stop, run = self._stop, self.task.run
        if stop is None or stop.step is None:
            return run.undo_state
        if self.task.visit.undoes is None:
            stored = self._view.arguments
            return copied_arguments(
                stop.step, self._arguments(self._view.frame()) if stored is None else stored
            )
        field, state = awaits.result_field(stop.step.name), run.undo_state
        frame = load_frame(self.program.code.catalog, only_arguments(state))
        has_failed = state.get(field) is None
        return types.SimpleNamespace(
            input=copied_arguments(stop.step, self._arguments(frame)),
            output=None
            if has_failed
            else from_stored(self.program.fields[field].shape, state[field], "result"),
        )

    def _arguments(self, frame: Frame) -> Json:
        assert self._stop
        assert self._stop.step
        return stored_arguments(self._stop.step, arguments_in(frame), self.program.graph.max_bytes)

    def _describe(self, error: BaseException) -> Json:
        return dump_exception(self.program.code.catalog, error)

    def _undo_children(self, state: Json) -> Awaitable[None] | None:
        """It stays on its thread until an undo is async."""
        undos = self._child_undos(state)
        for called in undos:
            if inspect.isawaitable(called):
                return self._finish_undos(called, undos)
        return None

    async def _finish_undos(self, first: Awaitable[Any], rest: Iterator[Any]) -> None:
        await first
        for called in rest:
            if inspect.isawaitable(called):
                await called

    def _child_undos(self, state: Json) -> Iterator[Any]:
        find, task = finder(self.program.code, self._host.deployed), self.task
        for index, callee, input, output in undoable_children(state, find):
            body = self._host.body(callee, callee.graph.name, undo=True)
            assert body
            # Each has keys of its own, since one idempotency key must not stand for two refunds.
            self.task, self._context = attrs.evolve(task, child=index), None
            try:
                yield body.function(types.SimpleNamespace(input=input, output=output))
            finally:
                self.task = task
