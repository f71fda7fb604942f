"""Runs a workflow's function from an await to the next, and says what is to be stored."""

import asyncio
import itertools
from collections.abc import Iterator
from typing import Any

from stepwell.errors import Failure, InvalidWorkflow, StepwellError
from stepwell.execution.attempt import AttemptHost
from stepwell.execution.calls import check_depth
from stepwell.execution.results import failed, stored_write
from stepwell.execution.workflows.awaited import (
    copied_arguments,
    finder,
    request_for,
    stored_arguments,
)
from stepwell.execution.workflows.view import FrameView
from stepwell.graph import awaits
from stepwell.graph.activity import INPUT, OUTPUT
from stepwell.graph.awaiting import SEGMENT
from stepwell.graph.compiler import Program
from stepwell.machine import Run
from stepwell.machine.model.patches import Change
from stepwell.machine.model.results import Onward
from stepwell.values import from_stored
from stepwell.values.shape import Json
from stepwell.values.text import dumps, over_limit
from stepwell.workflows.compiler.touches import DEEP, SET_IN
from stepwell.workflows.frames.catalog import LONGEST_INLINE
from stepwell.workflows.frames.failures import dump_exception, with_origin
from stepwell.workflows.frames.frame import CELL, UNTOUCHED, Frame, Touched, UnstorableLocal
from stepwell.workflows.frames.loading import ARGUMENT
from stepwell.workflows.segment import Code, Segment, Stop

_MOST_RESOURCES = 100
_SMALL = 200
"""The bytes of a result that stays in the state until the step's next, to spare a patch."""


class Continuation:
    def __init__(self, host: AttemptHost, program: Program, run: Run, view: FrameView) -> None:
        self._host, self._program, self._run, self._view = host, program, run, view
        self._code: Code = program.code
        self.error: BaseException | None = None
        self.size = 0
        self._given: dict[str, Json] = {}
        self._origins: dict[int, Json] | None = None

    async def go_on(
        self, stop: Stop | None, segment: Segment, given: dict[str, Json], size: int, caught: Any
    ) -> Onward:
        """`given` has the field that the await's value came from, which takes `size` bytes."""
        self._given = given
        try:
            frame = self._view.take_frame() if stop else Frame(self._code.catalog)
            values = self._values(stop, frame)
            token = SEGMENT.set(segment)
            try:
                returned = await self._code.function(
                    segment, stop.number if stop else 0, values, locals
                )
            finally:
                SEGMENT.reset(token)
            if segment.stop is None or not segment.has_left:
                return self._end(segment, returned)
            return self._stop(segment, segment.stop, frame, values, is_small=size < _SMALL)
        except caught as error:
            return Onward(failure=self._failure(segment.refusal or error))

    def _values(self, stop: Stop | None, frame: Frame) -> dict[str, Any]:
        if stop:
            roots = frame.roots
            return {name: roots[key] for name, key in stop.variables.items() if key in roots}
        program, stored = self._program, self._run.state[INPUT]
        return self._code.workflow.parameters.complete(read_input(program, stored))

    def _end(self, segment: Segment, returned: Any) -> Onward:
        segment.check(lambda call: False)
        output, self.size = stored_write(
            self._program.graph, self._program, OUTPUT, returned, "result"
        )
        return Onward(changes=(Change("set", OUTPUT, output),))

    def _stop(
        self, segment: Segment, stop: Stop, frame: Frame, before: dict[str, Any], *, is_small: bool
    ) -> Onward:
        graph, awaited, variables = self._program.graph, segment.awaited, segment.variables
        roots = {key: variables[name] for name, key in stop.variables.items() if name in variables}
        request = arguments = field = None
        try:
            if stop.step is None:
                request, field = self._request(stop, awaited)
            elif type(awaited) is dict:
                arguments = stored_arguments(stop.step, awaited, graph.max_bytes)
                for name, value in awaited.items():
                    roots[ARGUMENT + name] = value
                    if self._code.catalog.is_constant(value):  # By its name, it could change.
                        roots[ARGUMENT + name] = copied_arguments(stop.step, arguments)[name]
            else:
                raise InvalidWorkflow("the name of its step has been given to something else")
            touched = self._touched(segment, before) if frame.has_cells else UNTOUCHED
            changes = frame.save(
                roots, touched, stop.optional, self._origin_of, sweeps=bool(request)
            )
            if frame.has_cells:
                self._measure(changes)
        except UnstorableLocal as error:
            raise segment.refuse(
                f"{_subject(error.name)}, but {error.problem}", stop.place
            ) from None
        except InvalidWorkflow as error:
            raise segment.refuse(str(error), stop.place) from None
        except StepwellError as error:
            raise type(error)(f"{stop.place}: {error}") if len(error.args) == 1 else error from None
        segment.check(frame.holds)
        if self._host.resources is not None and frame.has_cells:
            self._check_resources(segment, stop, frame)
        state, name = self._run.state, stop.described.name
        if state.get(awaits.AT) != name:
            changes.append(Change("set", awaits.AT, name))
        if state.get(awaits.AWAITED) != field:
            changes.append(Change("set", awaits.AWAITED, field))
        if not is_small:
            changes += [Change("drop", given) for given in self._given if given != INPUT]
        onward = Onward(name, tuple(changes), request)
        self._view.offer(onward.changes, frame, arguments)
        return onward

    def _check_resources(self, segment: Segment, stop: Stop, frame: Frame) -> None:
        """After a restart, the function would go on with a copy, and the worker would not know."""
        resources = self._host.resources
        members = resources if type(resources) is dict else getattr(resources, "__dict__", {})
        for value in [resources, *itertools.islice(members.values(), _MOST_RESOURCES)]:
            if frame.holds(value) and not isinstance(value, str | bytes | tuple | frozenset):
                raise segment.refuse(
                    "a local that is read after this await has the worker's resources, or a part "
                    "of them; take that from context().resources again after the await",
                    stop.place,
                )

    def _request(self, stop: Stop, awaited: Any) -> tuple[Any, str | None]:
        find = finder(self._code, self._host.deployed)
        request, self.size, field = request_for(
            self._program, stop, awaited, self._host.callee, find
        )
        check_depth(self._run, request)
        return request, field

    def _touched(self, segment: Segment, before: dict[str, Any]) -> Touched:
        mask, bits = segment.variables["_sw_touched"], self._code.bits
        touched = Touched(segment.taken, [], [])
        for item in touched.deep:  # `zip` and the like give tuples that are no cells.
            if type(item) is tuple:
                touched.deep.extend(item)
        for name, value in before.items():
            bit = bits.get(name, 0)
            if mask & DEEP * bit or isinstance(value, BaseException):
                touched.deep.append(value)
            elif mask & SET_IN * bit or hasattr(value, "__next__"):
                touched.shallow.append(value)
            elif mask & bit:
                touched.added_to.append(value)
        return touched

    def _origin_of(self, text: str) -> Json:
        if self._origins is None:
            self._origins = dict(_strings(self._given, []))
        return self._origins.get(id(text))

    def _measure(self, changes: list[Change]) -> None:
        cells = [change.value for change in changes if change.field[0] == CELL]
        self.size += len(dumps(cells)) if cells else 0
        if self.size > (limit := self._program.graph.max_bytes):
            raise over_limit("what has changed in its locals", self.size, limit)

    def _failure(self, error: BaseException) -> Failure:
        if isinstance(error, asyncio.CancelledError) and self._run.unwinding:
            return self._run.unwinding
        self.error, self.size = error, 0
        _hide_own_frames(error)
        failure = failed(awaits.RESUME, error).failure
        assert failure
        described = dump_exception(self._code.catalog, error) if self._run.parent else None
        failure = Failure(
            failure.code,
            failure.message,
            self._program.graph.name,
            failure.type,
            failure.traceback,
            None,
            described,
        )
        return with_origin(failure, error)


def read_input(program: Program, stored: Json) -> dict[str, Any]:
    arguments: dict[str, Any] = from_stored(program.state.fields[INPUT], stored, INPUT)
    return arguments


def _hide_own_frames(error: BaseException) -> None:
    """`failed` takes the first frame for the engine's. Here it has more of them."""
    frames = error.__traceback__
    while (
        frames
        and frames.tb_next
        and frames.tb_next.tb_frame.f_globals.get("__name__", "").startswith("stepwell.")
    ):
        frames = frames.tb_next
    error.__traceback__ = frames


def _subject(name: str) -> str:
    if name.startswith(".for"):
        return "the loop around this await must keep its place"
    if name.startswith((".", ":")):
        return "a value from before this await is needed after it"
    return f"the local {name!r} is read after this await"


def _strings(stored: Json, path: list[Any]) -> Iterator[tuple[int, Json]]:
    if type(stored) is str:
        yield id(stored), path
    elif type(stored) in (list, dict):
        for step, part in stored.items() if type(stored) is dict else enumerate(stored):
            if type(part) in (list, dict) or (type(part) is str and len(part) > LONGEST_INLINE):
                yield from _strings(part, [*path, step])
