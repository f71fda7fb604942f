"""A handle's operations that change nothing."""

from typing import Any

from stepwell import errors
from stepwell.graph.flow import Definition
from stepwell.limits import check_count, check_id
from stepwell.machine.adoption import can_serve
from stepwell.machine.stored import load_events
from stepwell.runtime import descriptions
from stepwell.runtime.descriptions import Description, HistoryEntry
from stepwell.runtime.handles.base import BaseHandle, O, S
from stepwell.runtime.store import Loaded, Op
from stepwell.times import Duration, seconds, to_datetime
from stepwell.values import from_stored
from stepwell.values.containers import ANY

_MOST_SUSPENDED = 100


def result(self: BaseHandle[S, O], timeout: Duration | None = None) -> Op[O]:
    """Wait for the run to end and return its output.

    Raises `RunFailed`, or its subclass `RunCancelled`, if there is none, and `ResultTimeout` if
    `timeout` passes first. A suspended run has not ended.
    """
    limit = None if timeout is None else seconds("timeout", timeout, zero=True)
    header, outcome = (yield from self._store.wait(self.scope, self.id, limit)) or (None, None)
    self._found(header)
    if outcome is None:
        loaded = yield from self._load()
        if not loaded.run.ending:
            raise errors.ResultTimeout(descriptions.summary((yield from _describe(self, loaded))))
        outcome = loaded.run.outcome((yield from self._graph(loaded.run.fingerprint)).output)
    if failure := outcome.failure:
        stopped = failure.code in ("cancelled", "terminated") and not failure.run_id
        failed = (errors.RunCancelled if stopped else errors.RunFailed)(
            self.scope, self.id, failure
        )
        if failure.traceback:
            failed.add_note("    " + errors.printable(failure.traceback))
        raise failed
    output: O = from_stored(
        self._program.output if self._program else ANY, outcome.output, "result"
    )
    return output


def describe(self: BaseHandle[S, O]) -> Op[Description[S]]:
    """The run's status, revision, state, waits, failure and suspension."""
    return (yield from _describe(self, (yield from self._load())))


def _describe(self: BaseHandle[S, O], loaded: Loaded) -> Op[Description[S]]:
    run, program = loaded.run, self._program
    graph = yield from self._graph(run.fingerprint)
    served = bool(run.ending) or can_serve((yield from self._store.deployed(run.flow)), graph, run)
    suspended = yield from descendants(self, loaded, "suspended", _MOST_SUSPENDED)

    def state() -> Any:
        if graph.input is None:
            return from_stored(program.state if program else ANY, run.state, "state")
        shape = program.fields[graph.input].shape if program else ANY
        return from_stored(shape, run.state[graph.input], "input")

    return descriptions.describe(graph, loaded, state, served, suspended)


def descendants(
    self: BaseHandle[Any, Any], loaded: Loaded, which: Any, limit: int | None = None
) -> Op[list[Loaded]]:
    run = loaded.run
    if not run.detached and not any(wait.calls for wait in run.waits.values()):
        return []
    ids = yield from self._store.descendants(run, which, limit)
    return [found for found in (yield from self._store.load(self.scope, ids)) if found]


def history(
    self: BaseHandle[S, O], *, after: int = 0, limit: int | None = None
) -> Op[list[HistoryEntry]]:
    """The committed moments after the revision `after`, oldest first; at most `limit` of them."""
    if type(after) is not int or after < 0:
        raise errors.InvalidArgument(f"after must be a revision or 0, not {after!r}")
    if limit is not None:
        check_count("limit", limit)
    yield from self._header()
    moments = yield from self._store.moments(self.scope, self.id, after, limit)
    return [
        HistoryEntry(m.revision, to_datetime(m.at), tuple(load_events(m.format, m.events)))
        for m in moments
    ]


def children(self: BaseHandle[S, O], flow: Definition[Any, Any] | str | None) -> Op[list[Any]]:
    program = flow.compile() if isinstance(flow, Definition) else None
    wanted = program.graph.name if program else flow and check_id("a flow's name", flow)
    yield from self._header()
    found = yield from self._store.children(self.scope, self.id)
    return [self._relative(id, program or name) for id, name in found if wanted in (None, name)]
