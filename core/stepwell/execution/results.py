"""Turns what a node returned or raised into a `Result` that can be stored."""

import traceback
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from stepwell.errors import (
    Fail,
    Failure,
    InvalidArgument,
    InvalidValue,
    StepwellError,
    UnknownSignal,
)
from stepwell.execution.calls import Callees, calls_of
from stepwell.execution.inputs import check_own_id
from stepwell.graph.compiler import Program
from stepwell.graph.graph import ERROR, OK, Graph
from stepwell.graph.parts import Signal
from stepwell.graph.returns import All, Ask, Call, Map, Parking, Replace, Route, Sleep, Wait
from stepwell.limits import check_id, without_surrogates
from stepwell.machine.model.results import Deadline, NodeResult, StoredQuestion, WaitRequest
from stepwell.times import Duration, instant, span
from stepwell.values import converted, from_outside, to_stored
from stepwell.values.containers import ANY
from stepwell.values.scalars import STR
from stepwell.values.shape import Json
from stepwell.values.sizes import screen_size
from stepwell.values.text import measure

_NOTHING = NodeResult()
_LONGEST_MESSAGE = 4_000
_LONGEST_TRACEBACK = 32_000
_MOST_INNER_ERRORS = 10


def result_of(
    graph: Graph,
    program: Program | None,
    node: str,
    returned: object,
    callees: Callees | None = None,
) -> NodeResult:
    """Raises a `StepwellError` if `returned` is not something that a node may return."""
    if field := graph.kind.result_field_of(node):
        if returned is None and graph.needed_result:
            raise InvalidValue(f"result: expected {graph.needed_result}, got None")
        output, size = stored_write(graph, program, field, returned, "result")
        return NodeResult(writes={field: output}, size=size)
    if returned is None:
        return _NOTHING
    outcome, wait, size = OK, None, 0
    writes: object = returned
    if isinstance(returned, Route):
        outcome, writes = check_id("a route's label", returned.label), returned.writes
    elif isinstance(returned, Parking):
        (wait, size), writes = wait_request(graph, returned, callees), returned.writes
    if writes is None:
        writes = {}
    elif type(writes) is not dict and not isinstance(writes, Mapping):
        raise InvalidValue(
            "a node returns None, a mapping of the fields that it writes, Route, Sleep, Wait, "
            f"Ask, Call, All or Map, not a {type(writes).__name__}"
        )
    return writes_of(graph, program, writes, outcome, wait, size)


def writes_of(
    graph: Graph,
    program: Program | None,
    writes: Mapping[Any, Any],
    outcome: str = OK,
    wait: WaitRequest | None = None,
    size: int = 0,
) -> NodeResult:
    stored, replaced = {}, []
    for key, value in writes.items():
        name, whole = graph.field(key).name, type(value) is Replace
        if whole:
            replaced.append(name)
            value = value.value
        stored[name], length = stored_write(graph, program, name, value, name, whole=whole)
        size += length
    return NodeResult(outcome, stored, tuple(replaced), wait, None, size)


def stored_write(
    graph: Graph, program: Program | None, name: str, value: Any, place: str, *, whole: bool = False
) -> tuple[Json, int]:
    """`value` as a write to a field of `graph`, and its size.

    It is a Python value of `program`, which may be of another version, or with no program JSON.
    """
    screen_size(place, value, graph.max_bytes)
    if program and (field := program.fields.get(name)):
        shape = field.shape if whole else field.write
        if name in program.state.constrained and (whole or field.reducer is None):
            shape = program.state.constrained[name]
        value = to_stored(shape, value, place)
        if program.graph is not graph:
            own, other = program.graph.fields[name], graph.fields[name]
            shapes = (own.shape, other.shape) if whole else (own.write, other.write)
            value = converted(*shapes, value, place)
    if not program or program.graph is not graph:
        field = graph.fields[name]
        value = from_outside(field.shape if whole else field.write, value, place)
    return value, measure(place, value, graph.max_bytes)


def signal_name(graph: Graph, signal: Signal | str) -> str:
    """The name of a signal that `graph` declares."""
    name = signal.name if isinstance(signal, Signal) else check_id("a signal's name", signal)
    if isinstance(signal, Signal) and signal.flow not in (None, graph.name):
        raise UnknownSignal(f"signal {name!r} belongs to flow {signal.flow!r}, not {graph.name!r}")
    if name not in graph.signals and (name := graph.signal_named(name)) not in graph.signals:
        known = sorted(graph.signals) or "none"
        hint = ". A workflow has those whose Signal(...) it names" * graph.kind.is_workflow
        raise UnknownSignal(f"flow {graph.name!r} has no signal {name!r}; it has {known}{hint}")
    return name


def wait_request(
    graph: Graph, parking: Parking, callees: Callees | None
) -> tuple[WaitRequest, int]:
    def names(signals: Sequence[Signal | str] | Signal | str) -> tuple[str, ...]:
        several = [signals] if isinstance(signals, Signal | str) else signals
        return tuple(signal_name(graph, signal) for signal in several)

    signals: tuple[str, ...] = ()
    question = calls = sleep = None
    size = 0
    if isinstance(parking, Sleep):
        sleep = _deadline("the time to sleep", parking.until)
    elif isinstance(parking, Wait):
        signals = names(parking.signals)
        if not signals:
            raise InvalidArgument("Wait needs a signal; to wait for a time, return Sleep")
    elif isinstance(parking, Ask):
        if parking.into is None or parking.type is not None:
            raise InvalidArgument("a node's Ask takes into=, a field, whose type the answer has")
        screen_size("the question", [parking.prompt, parking.data], graph.max_bytes)
        question = StoredQuestion(
            None if parking.id is None else check_own_id("a question's id", parking.id),
            graph.field(parking.into).name,
            to_stored(STR, parking.prompt, "prompt"),
            to_stored(ANY, parking.data, "data"),
        )
        size = measure("the question", [question.prompt, question.data], graph.max_bytes)
    elif isinstance(parking, Call | All | Map):
        if callees is None:
            raise InvalidValue("only a running node can start children")
        calls, size = calls_of(graph, parking, callees)
    timeout = None if parking.timeout is None else _deadline("a wait's timeout", parking.timeout)
    return WaitRequest(signals, names(parking.unless), question, calls, sleep, timeout), size


def _deadline(what: str, time: Duration | datetime) -> Deadline:
    if isinstance(time, datetime):
        return Deadline(instant(what, time))
    return Deadline(span(what, time), relative=True)


def inner_errors(error: BaseException) -> list[BaseException]:
    """The exceptions in a group, however deep, each once. Any other exception stands for itself."""
    found, seen, pending = [], set(), [error]
    while pending:
        if id(error := pending.pop()) in seen:
            continue
        seen.add(id(error))
        if isinstance(error, BaseExceptionGroup):
            pending += reversed(error.exceptions)
        else:
            found.append(error)
    return found


def deciding_error(error: BaseException) -> BaseException:
    """The `Fail` in a group, if it has one, since that ends the attempts. Otherwise `error`."""
    return next((inner for inner in inner_errors(error) if isinstance(inner, Fail)), error)


def _message(error: BaseException) -> str:
    message = str(traceback.TracebackException(type(error), error, None, lookup_lines=False))
    if not isinstance(error, BaseExceptionGroup):
        return message
    shown = inner_errors(error)[:_MOST_INNER_ERRORS]
    return f"{message}: " + "; ".join(f"{type(e).__name__}: {_message(e)}" for e in shown)


def failed(node: str, error: BaseException) -> NodeResult:
    """This cannot fail: `traceback` copes with any exception, and the text is cut to size."""
    # The first frame is the engine's own call.
    frames = error.__traceback__ and error.__traceback__.tb_next
    report = traceback.TracebackException(type(error), error, frames)
    error = deciding_error(error)
    failure = Failure(
        code=error.code if isinstance(error, StepwellError) else "node_failed",
        message=storable(_message(error)),
        node=node,
        type=storable(type(error).__name__),
        traceback=storable("".join(report.format()), _LONGEST_TRACEBACK),
    )
    return NodeResult(ERROR, failure=failure)


def storable(text: str, length: int = _LONGEST_MESSAGE) -> str:
    if len(text) > length:
        text = f"{text[: length // 2]} [...] {text[-length // 2 :]}"
    return without_surrogates(text)
