"""How a handle treats a run of another version than its own flow.

Newer code reads a run as it would adopt it, and changes nothing by that. It sends a value in the
run's own terms where that means the same, so that any worker can take it and a rollback stays
possible. Only where it does not, the handle adopts the run first.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from stepwell.client.handles.base import BaseHandle
from stepwell.client.ops import Op
from stepwell.client.store import LoadedRun, Mark
from stepwell.errors import DefinitionMismatch, InvalidValue
from stepwell.execution.deploys import Adopter
from stepwell.execution.results import signal_name
from stepwell.graph.awaits import AT
from stepwell.graph.graph import Graph
from stepwell.graph.transition import transition
from stepwell.machine import Moment, Run, decide
from stepwell.machine.lifecycle.adoption import Stranded, carried
from stepwell.machine.model.messages import Message
from stepwell.machine.model.results import NodeResult
from stepwell.values.shape import Json, Misfit

_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.5)
"""Seconds between the tries to adopt a run that a worker holds."""


class NeedsAdoption(Exception):
    """A value has no form in the run's version that means the same."""


def adopter_for(self: BaseHandle[Any, Any], graph: Graph) -> Op[Adopter | None]:
    """If the handle's flow is newer than `graph`."""
    program = self._program
    if program is None or program.graph.fingerprint == graph.fingerprint:
        return None
    lineage = yield from self._store.lineage(self.flow)
    return Adopter.of(lineage, graph, program) if lineage.is_older(graph, program.graph) else None


def as_adopted(adopter: Adopter | None, graph: Graph, run: Run) -> tuple[Graph, Run]:
    """The run's place in the handle's flow, if it has one there. Its state is left as it is."""
    if adopter and not run.ending:
        with contextlib.suppress(Stranded):
            moved = carried(adopter.move, run, ())[0]
            if graph.kind.is_workflow and AT in run.state:
                moved.state = run.state | {AT: adopter.move.node(run.state[AT])}
            return adopter.move.new, moved
    return graph, run


def signal_for(
    self: BaseHandle[Any, Any], own: Graph, graph: Graph, name: str, value: Json
) -> Op[tuple[str, Json]]:
    """A signal of the sender's graph `own`, as one for a run of `graph`."""
    lineage = yield from self._store.lineage(self.flow)
    move = transition(lineage, own, graph)
    is_newer, theirs = lineage.is_older(graph, own), move.signal(name)
    if is_newer and theirs not in graph.signals:
        return name, value  # No wait takes it until the run has been adopted.
    signal_name(graph, theirs)
    try:
        converted = move.signal_value(name, value)
    except Misfit as misfit:
        if not (is_newer and self._program):
            raise InvalidValue(f"signal {name!r}{misfit.path}: {misfit.problem}") from None
        if (yield from self._header()).ended:
            return theirs, value
        raise NeedsAdoption from None
    field, own_field = graph.signals[theirs], own.signals[name]
    if is_newer and self._program and field and own_field:
        adopter = Adopter.of(lineage, graph, self._program)
        if adopter.may_reinterpret:
            run = (yield from self._load()).run
            check_meaning(adopter, run, {field: converted}, {own_field: value})
    return theirs, converted


def check_meaning(adopter: Adopter, run: Run, write: Json, own_write: Json) -> None:
    """Raise `NeedsAdoption` if the upgrade would change a value that is in the new form already."""
    writes = [NodeResult(writes=write)], [NodeResult(writes=own_write)]
    try:
        if run.ending or not adopter.may_reinterpret or adopter.keeps_meaning(run, *writes):
            return
    except Stranded:
        pass
    raise NeedsAdoption


def adopt(self: BaseHandle[Any, Any], expected_revision: int | None = None) -> Op[int | None]:
    """Move the run to the handle's flow, or raise `DefinitionMismatch`.

    A run that is not at `expected_revision` is left alone. Returns the revision to expect next.
    """
    store = self._store
    for pause in _PAUSES:
        loaded = yield from self._load()
        adopter = yield from adopter_for(self, (yield from self._graph(loaded.run.fingerprint)))
        has_changed = expected_revision not in (None, loaded.run.revision)
        if adopter is None or loaded.run.ending or has_changed:
            return expected_revision
        yield from store.register(adopter.move.new)
        inbox = (yield from store.messages(self.scope, self.id)) if loaded.inbox else ()
        if (yield from store.adopt(adopter.move.new, _adoption(adopter, loaded, inbox))):
            return None if expected_revision is None else expected_revision + 1
        yield from store.park(Mark("moments", self.scope, self.id, loaded.run.revision), pause)
    raise DefinitionMismatch(
        f"run {self.id!r} must be adopted to take this value, and a worker of an older version is "
        "running it; send the value again when the run has parked"
    )


def _adoption(adopter: Adopter, loaded: LoadedRun, inbox: Sequence[Message]) -> Moment:
    try:
        command = adopter.command(loaded.run, inbox)
    except Stranded as reason:
        raise DefinitionMismatch(
            f"run {loaded.run.id!r} must be adopted to take this value, but {reason}"
        ) from None
    return decide(adopter.move.new, loaded.run, command, loaded.now)
