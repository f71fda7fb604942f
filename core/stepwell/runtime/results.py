"""Turns what a node returned or raised into a `Result` that can be stored."""

import reprlib
import traceback
from collections.abc import Mapping, Sequence
from datetime import datetime

from stepwell.errors import Failure, InvalidArgument, InvalidValue, StepwellError, UnknownSignal
from stepwell.graph.compiler import Program
from stepwell.graph.graph import ERROR, OK, Graph
from stepwell.graph.parts import Signal
from stepwell.graph.refs import field_name
from stepwell.graph.returns import Ask, Parking, Replace, Route, Sleep, Wait
from stepwell.limits import check_id
from stepwell.machine.run import Asked, Deadline, Result, WaitRequest
from stepwell.times import Duration, instant, span
from stepwell.values import to_stored
from stepwell.values.containers import ANY
from stepwell.values.scalars import STR
from stepwell.values.text import measure

_NOTHING = Result()
_LONGEST_MESSAGE = 4_000
_LONGEST_TRACEBACK = 32_000


def result_of(program: Program, returned: object) -> Result:
    """Raises a `StepwellError` if `returned` is not something that a node may return."""
    if returned is None:
        return _NOTHING
    outcome, wait = OK, None
    writes: object = returned
    if isinstance(returned, Route):
        outcome, writes = check_id("a route's label", returned.label), returned.writes
    elif isinstance(returned, Parking):
        wait, writes = _request(program.graph, returned), returned.writes
    if writes is None:
        writes = {}
    elif type(writes) is not dict and not isinstance(writes, Mapping):
        raise InvalidValue(
            "a node returns None, a mapping of the fields that it writes, Route, Sleep, Wait or "
            f"Ask, not a {type(writes).__name__}"
        )
    stored, replaced, size = {}, [], 0
    for key, value in writes.items():
        name = _known_field(program.graph, key)
        field = program.fields[name]
        if type(value) is Replace:
            replaced.append(name)
            stored[name] = to_stored(field.shape, value.value, name)
        else:
            stored[name] = to_stored(field.write, value, name)
        size += measure(f"the write to {name!r}", stored[name], program.graph.max_bytes)
    if wait and (question := wait.question):
        for part in (question.prompt, question.data):
            size += measure("the question", part, program.graph.max_bytes)
    return Result(outcome, stored, tuple(replaced), wait, None, size)


def _known_field(graph: Graph, field: object) -> str:
    name = field_name(field)
    if name not in graph.fields:
        known = ", ".join(graph.fields)
        raise InvalidValue(f"the state has no field {reprlib.repr(name)}; its fields are {known}")
    return name


def signal_name(graph: Graph, signal: Signal | str) -> str:
    """The name of a signal that `graph` declares."""
    name = signal.name if isinstance(signal, Signal) else check_id("a signal's name", signal)
    if isinstance(signal, Signal) and signal.flow != graph.name:
        raise UnknownSignal(f"signal {name!r} belongs to flow {signal.flow!r}, not {graph.name!r}")
    if name not in graph.signals:
        known = sorted(graph.signals)
        raise UnknownSignal(f"flow {graph.name!r} has no signal {name!r}; it has {known}")
    return name


def _request(graph: Graph, parking: Parking) -> WaitRequest:
    def names(signals: Sequence[Signal | str] | Signal | str) -> tuple[str, ...]:
        several = [signals] if isinstance(signals, Signal | str) else signals
        return tuple(signal_name(graph, signal) for signal in several)

    signals: tuple[str, ...] = ()
    question = sleep = None
    if isinstance(parking, Sleep):
        sleep = _deadline("the time to sleep", parking.until)
    elif isinstance(parking, Wait):
        signals = names(parking.signals)
        if not signals:
            raise InvalidArgument("Wait needs a signal; to wait for a time, return Sleep")
    elif isinstance(parking, Ask):
        question = Asked(
            None if parking.id is None else check_id("a question's id", parking.id),
            _known_field(graph, parking.into),
            to_stored(STR, parking.prompt, "prompt"),
            to_stored(ANY, parking.data, "data"),
        )
    timeout = None if parking.timeout is None else _deadline("a wait's timeout", parking.timeout)
    return WaitRequest(signals, names(parking.unless), question, sleep, timeout)


def _deadline(what: str, time: Duration | datetime) -> Deadline:
    if isinstance(time, datetime):
        return Deadline(instant(what, time))
    return Deadline(span(what, time), relative=True)


def failed(node: str, error: BaseException) -> Result:
    """This cannot fail: `traceback` copes with any exception, and the text is cut to size."""
    # The first frame is the engine's own call.
    frames = error.__traceback__ and error.__traceback__.tb_next
    report = traceback.TracebackException(type(error), error, frames)
    failure = Failure(
        code=error.code if isinstance(error, StepwellError) else "node_failed",
        message=_storable(str(report), _LONGEST_MESSAGE),
        node=node,
        type=_storable(type(error).__name__, _LONGEST_MESSAGE),
        traceback=_storable("".join(report.format()), _LONGEST_TRACEBACK),
    )
    return Result(ERROR, failure=failure)


def _storable(text: str, length: int) -> str:
    if len(text) > length:
        text = f"{text[: length // 2]} [...] {text[-length // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
