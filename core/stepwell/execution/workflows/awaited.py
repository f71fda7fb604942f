"""What a workflow awaits as a stored request, and how that ended as a value or an exception."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from stepwell.errors import Failure, InvalidArgument, InvalidValue, UnknownFlow, WaitTimeout
from stepwell.execution.calls import Callees, each_call
from stepwell.execution.results import wait_request
from stepwell.graph import awaits
from stepwell.graph.compiler import Program
from stepwell.graph.flow import Definition
from stepwell.graph.graph import ERROR, OK, TIMEOUT
from stepwell.graph.returns import All, Ask, Call, Map, Parking
from stepwell.machine import Run
from stepwell.machine.model.results import WaitRequest
from stepwell.values import from_stored, read_given, to_stored
from stepwell.values.shape import Json, Misfit
from stepwell.values.sizes import screen_size
from stepwell.workflows.frames.failures import exception_of
from stepwell.workflows.segment import Code, Stop
from stepwell.workflows.steps import Step

Programs = Callable[[str], Program]
"""Finds a child's flow by its name."""


def finder(code: Code, deployed: Callable[[], Iterable[Program]]) -> Programs:
    def find(name: str) -> Program:
        if flow := code.catalog.flows.get(name):
            return flow.compile()
        if found := [program for program in deployed() if program.graph.name == name]:
            return found[-1]
        raise UnknownFlow(
            f"{name!r} is called, but neither the workflow nor its worker names it; "
            "add it to the worker's list"
        )

    return find


def stored_arguments(step: Step[Any, Any], given: dict[str, Any], max_bytes: int) -> Json:
    """They are checked before they commit, so a step begins only with what it can be given."""
    shape = step.arguments
    if not shape.needs_round_trip and not shape.constrained:
        stored = {}
        try:
            for name, value in given.items():
                screen_size("an argument", value, max_bytes)
                stored[name] = shape.fields[name].encode(value)
            return stored
        except (Misfit, KeyError, RecursionError):
            pass  # The general way says what is wrong.
    screen_size("an argument", given, max_bytes)
    return to_stored(shape, given, step.name)


def copied_arguments(step: Step[Any, Any], stored: Json) -> dict[str, Any]:
    fields = step.arguments.fields
    if step.arguments.are_plain:
        return stored  # type: ignore[no-any-return]
    return {name: from_stored(fields[name], value, name) for name, value in stored.items()}


def request_for(
    program: Program, stop: Stop, awaited: Parking, callees: Callees, find: Programs
) -> tuple[WaitRequest, int, str | None]:
    """The wait, its size, and the field that will have its value."""
    graph, field = program.graph, None
    given = [
        name for name in ("writes", "unless", "into", "errors") if getattr(awaited, name, None)
    ]
    if given:
        raise InvalidArgument(f"{given[0]}= is for nodes; a workflow gets the value from its await")
    if isinstance(awaited, Ask):
        if (field := stop.answer) is None:
            raise InvalidArgument("an Ask must stand right after `await`, where its type is read")
        awaited = awaited._with(into=field, type=None)
    elif isinstance(awaited, Call | All | Map):
        field = awaits.CHILD if isinstance(awaited, Call) else awaits.CHILDREN
        targets = {target for target, _, _ in each_call(awaited) if isinstance(target, Definition)}
        for target in targets:
            find(target.name)
            if getattr(target, "undo", None) and stop.described.name not in graph.undos:
                raise InvalidArgument(f"{target.name!r} has an undo, so the workflow must name it")
    keeps_failures = getattr(awaited, "return_exceptions", False)
    if keeps_failures:
        awaited = awaited._with(return_exceptions=False)
    request, size = wait_request(graph, awaited, callees)
    if request.calls:
        calls = attrs.evolve(request.calls, into=field, errors=field if keeps_failures else None)
        request = attrs.evolve(request, calls=calls)
    return request, size, field


def ending_of(
    program: Program, stop: Stop, run: Run, failure: Failure | None, find: Programs
) -> tuple[Any, BaseException | None]:
    """What the await gives, or else raises."""
    state, catalog = run.state, program.code.catalog
    outcome, field = state[awaits.OUTCOME], state.get(awaits.AWAITED)
    if outcome == awaits.CANCEL:
        return None, asyncio.CancelledError()
    if outcome == ERROR and failure:
        return None, exception_of(catalog, failure, run.scope)
    if outcome == TIMEOUT:
        return None, WaitTimeout(f"{stop.described.name!r} has timed out")
    if stop.step or outcome != OK:
        field = awaits.result_field(stop.step.name) if stop.step else outcome
    if field not in program.fields:
        return None, None
    if field not in (awaits.CHILD, awaits.CHILDREN):
        return from_stored(program.fields[field].shape, state.get(field), field), None
    values = [
        exception_of(catalog, Failure(**child["failure"]), run.scope)
        if "failure" in child
        else _result(find(child["flow"]), child["result"])
        for child in state[field]
    ]
    return values[0] if field == awaits.CHILD else values, None


def _result(callee: Program, stored: Json) -> Any:
    try:
        return read_given(callee.output, stored, "result")
    except InvalidValue as error:
        raise InvalidValue(f"{callee.graph.name!r} has given what does not fit: {error}") from None


def undoable_children(state: Json, find: Programs) -> Iterator[tuple[int, Program, Any, Any]]:
    """Each completed child whose step has an undo, last first: index, flow, input and result."""
    for child in reversed(state[state[awaits.AWAITED]]):
        if "input" in child and (callee := find(child["flow"])).describe_error and callee.undos:
            input = from_stored(
                callee.graph.kind.input_shape(callee.state), child["input"], "input"
            )
            yield child["index"], callee, input, _result(callee, child["result"])
