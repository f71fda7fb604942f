"""A handle's operations that change nothing."""

import contextlib
import functools
from typing import Any

import attrs

from stepwell import errors
from stepwell.client import descriptions
from stepwell.client.descriptions import Description, HistoryEntry
from stepwell.client.handles.base import BaseHandle, O, S
from stepwell.client.handles.versions import adopter_for, as_adopted
from stepwell.client.ops import Op
from stepwell.client.store import LoadedRun
from stepwell.execution.deploys import Adopter
from stepwell.execution.workflows.states import locals_of
from stepwell.format import load_events
from stepwell.graph.compiler import Program
from stepwell.graph.flow import Definition, name_of
from stepwell.graph.graph import Graph
from stepwell.limits import check_count, check_position
from stepwell.machine import Run
from stepwell.machine.lifecycle.adoption import Stranded, can_serve
from stepwell.machine.lifecycle.ending import was_stopped
from stepwell.machine.lifecycle.locals import has_locals
from stepwell.times import Duration, seconds, to_datetime
from stepwell.values import read_back
from stepwell.values.containers import ANY
from stepwell.values.conversion import conversion
from stepwell.values.shape import Json, Misfit

_MOST_SUSPENDED = 100


def result(self: BaseHandle[S, O], timeout: Duration | None = None) -> Op[O]:
    """Wait for the run to end and return its output.

    Raises `RunFailed`, or its subclass `RunCancelled`, if there is none, and `ResultTimeout` if
    `timeout` passes first. A suspended run has not ended.
    """
    limit = None if timeout is None else seconds("timeout", timeout, zero=True)
    header, outcome = (yield from self._store.wait(self.scope, self.id, limit)) or (None, None)
    fingerprint = self._found(header).fingerprint
    if outcome is None:
        loaded = yield from self._load()
        if not loaded.run.ending:
            raise errors.ResultTimeout(descriptions.summary((yield from _describe(self, loaded))))
        fingerprint = loaded.run.fingerprint
        outcome = loaded.run.outcome((yield from self._graph(fingerprint)).output)
    if failure := outcome.failure:
        error = errors.RunCancelled if was_stopped(failure) else errors.RunFailed
        failed = error(self.scope, self.id, failure)
        if failure.traceback:
            failed.add_note("    " + errors.printable(failure.traceback))
        raise failed
    program, stored, newer = self._program, outcome.output, False
    if program and program.graph.fingerprint != fingerprint:
        graph = yield from self._graph(fingerprint)
        if adopter := (yield from adopter_for(self, graph)):
            stored = yield from _adopted_output(self, adopter, stored)
        newer = _only_adds(program, graph)
    output: O = read_back(program.output if program else ANY, stored, "result", newer)
    return output


def _adopted_output(self: BaseHandle[S, O], adopter: Adopter, stored: Json) -> Op[Json]:
    old, new = adopter.move.old, adopter.move.new
    if old.kind.first_node and old.output and new.output:  # Its upgrades do not take its result.
        with contextlib.suppress(Misfit):
            return adopter.move.write(old.output, new.output, stored)
        return stored
    whole = stored if old.output is None else (yield from self._load()).run.state
    if (state := _adopted_state(self, adopter, whole)) is None:
        return stored
    return state if new.output is None else state[new.output]


def _adopted_state(self: BaseHandle[S, O], adopter: Adopter, stored: Json) -> Json:
    """None if it does not convert, and may yet be read as it is, since no upgrade is due."""
    try:
        return adopter.state(stored)
    except Stranded as reason:
        if adopter.may_reinterpret:
            raise errors.DecodeError(
                f"run {self.id!r}: {reason}; {_read_as_json(self)}"
            ) from reason
        return None


def _read_as_json(self: BaseHandle[S, O]) -> str:
    return (
        "it is of another version of the flow, so read it as JSON, with a handle "
        f"from client.run({self.flow!r}, {self.id!r})"
    )


def describe(self: BaseHandle[S, O]) -> Op[Description[S]]:
    """The run's status, revision, state, waits, failure and suspension."""
    return (yield from _describe(self, (yield from self._load())))


def _describe(self: BaseHandle[S, O], loaded: LoadedRun) -> Op[Description[S]]:
    run = loaded.run
    graph = yield from self._graph(run.fingerprint)
    unserved = [] if run.ending else (yield from _unserved(self, graph, run))
    suspended = yield from descendants(self, loaded, "suspended", _MOST_SUSPENDED)
    adopter = yield from adopter_for(self, graph)
    state = functools.partial(state_of, self, graph, run, adopter)
    graph, run = as_adopted(adopter, graph, run)
    return descriptions.describe(graph, attrs.evolve(loaded, run=run), state, unserved, suspended)


def state_of(self: BaseHandle[S, O], graph: Graph, run: Run, adopter: Adopter | None) -> S:
    program, stored = self._program, run.state
    if has_locals(graph, stored):
        return _locals(self, run, adopter)  # type: ignore[no-any-return]
    if adopter:
        # An activity's result is no part of what is shown.
        stored = graph.kind.state_for(graph.kind.input_of(stored))
        stored = _adopted_state(self, adopter, stored) or stored
    state, place = graph.kind.input_of(stored), graph.kind.input_name
    shape = program.graph.kind.input_shape(program.state) if program else ANY
    try:
        decoded: S = read_back(shape, state, place, _only_adds(program, graph))
    except errors.DecodeError as error:
        if program is None or program.graph.fingerprint == graph.fingerprint:
            raise
        raise errors.DecodeError(f"{error}; {_read_as_json(self)}") from None
    return decoded


def _locals(self: BaseHandle[S, O], run: Run, adopter: Adopter | None) -> Any:
    try:
        return locals_of(
            self._program, adopter.state_of(run) if adopter and adopter.steps else run.state
        )
    except (Stranded, errors.DecodeError) as error:
        raise errors.DecodeError(f"run {self.id!r}: {error}; {_read_as_json(self)}") from None


def _unserved(self: BaseHandle[S, O], graph: Graph, run: Run) -> Op[list[str]]:
    deployed = yield from self._store.deployed(run.flow)
    served = any(found.fingerprint == graph.fingerprint for found in deployed) or can_serve(
        (yield from self._store.lineage(run.flow)), deployed, graph, run
    )
    names = [] if served else [run.flow]
    waits = run.all_waits()
    for name in sorted({callee.flow for w in waits if w.calls for callee in w.calls.callees}):
        if name not in names and not (yield from self._store.deployed(name)):
            names.append(name)
    return names


def _only_adds(program: Program | None, graph: Graph) -> bool:
    """Whether the run's graph is ours with more fields, as it is in the course of a deploy."""
    if program is None or program.graph is graph:
        return False
    return not conversion(program.graph.state, graph.state).differs


def descendants(
    self: BaseHandle[Any, Any], loaded: LoadedRun, which: Any, limit: int | None = None
) -> Op[list[LoadedRun]]:
    run = loaded.run
    if not run.awaits_children:
        return []
    ids = yield from self._store.descendants(run, which, limit)
    return [
        found for found in (yield from self._store.load(self.scope, ids, readable=True)) if found
    ]


def history(
    self: BaseHandle[S, O], *, after: int = 0, limit: int | None = None
) -> Op[list[HistoryEntry]]:
    """The committed moments after the revision `after`, oldest first; at most `limit` of them."""
    check_position("after", after)
    if limit is not None:
        check_count("limit", limit)
    yield from self._header()
    return (yield from entries(self, after, limit))


def entries(self: BaseHandle[S, O], after: int, limit: int | None) -> Op[list[HistoryEntry]]:
    moments = yield from self._store.moments(self.scope, self.id, after, limit)
    return [
        HistoryEntry(m.revision, to_datetime(m.at), tuple(load_events(m.format, m.events)))
        for m in moments
    ]


def children(self: BaseHandle[S, O], flow: Definition[Any, Any] | str | None) -> Op[list[Any]]:
    program = flow.compile() if isinstance(flow, Definition) else None
    wanted = None if flow is None else name_of(flow)
    yield from self._header()
    found = yield from self._store.children(self.scope, self.id)
    return [self._relative(id, program or name) for id, name in found if wanted in (None, name)]
