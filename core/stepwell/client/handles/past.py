"""A handle's operations on its run's past: reading it, branching from it and going back to it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from stepwell.client.handles.base import BaseHandle, O, S
from stepwell.client.handles.reads import state_of
from stepwell.client.handles.versions import adopter_for
from stepwell.client.ops import Op
from stepwell.client.options import StartArguments, options_of
from stepwell.client.starts import create
from stepwell.errors import CannotFork, CannotRetry, Compacted, InvalidArgument
from stepwell.execution.inputs import check_own_id
from stepwell.execution.results import writes_of
from stepwell.execution.workflows.states import with_writes
from stepwell.format import StoredMoment, load_events, load_run
from stepwell.format.exports import Export, dump_export
from stepwell.graph.graph import Graph
from stepwell.graph.refs import field_name
from stepwell.graph.transition import transition
from stepwell.limits import check_actor, check_count, check_reason
from stepwell.machine import Moment, Run, decide
from stepwell.machine.lifecycle.adoption import Stranded, carried
from stepwell.machine.lifecycle.fork import children_since, effect_name, effects_since, undone_since
from stepwell.machine.lifecycle.retry import check_retriable, retry_point
from stepwell.machine.model.commands import Fork, RetryRun
from stepwell.machine.model.events import Adopted, Baseline, ChildrenStarted, Event, Started
from stepwell.machine.model.run import Origin
from stepwell.times import to_datetime

H = TypeVar("H", bound=BaseHandle[Any, Any])


def run_at(blank: Run, moments: Sequence[StoredMoment], revision: int) -> tuple[Run, int]:
    """The run at `revision`, and the time of that moment."""
    if check_count("a revision", revision) > moments[-1].revision:
        raise InvalidArgument(f"run {blank.id!r} ends at revision {moments[-1].revision}")
    kept = [moment for moment in moments if moment.revision <= revision]
    if kept[-1].revision != revision:
        raise Compacted(
            f"the history of run {blank.id!r} has been compacted up to revision "
            f"{moments[len(kept)].revision}; of those before it, only the first is left"
        )
    return load_run(blank, [(m.format, m.events) for m in kept], revision), kept[-1].at


def _at(self: BaseHandle[S, O], revision: int) -> Op[tuple[Graph, Run, int]]:
    check_count("a revision", revision)
    yield from self._header()
    moments = yield from self._store.moments(self.scope, self.id, 0, revision)
    run, at = run_at(Run(self.scope, self.id), moments, revision)
    return (yield from self._graph(run.fingerprint)), run, at


def state_at(self: BaseHandle[S, O], revision: int) -> Op[S]:
    """The state after a revision. Revision 1 has the input."""
    graph, run, _ = yield from _at(self, revision)
    return state_of(self, graph, run, (yield from adopter_for(self, graph)))


def fork(
    self: H,
    revision: int,
    writes: Mapping[Any, Any] | None,
    id: str | None,
    accept: Collection[str] | str,
    options: StartArguments,
) -> Op[H]:
    store, is_named = self._store, id is not None
    id = store.new_id() if id is None else check_own_id("a run's id", id)
    if not isinstance(writes, Mapping | None):
        raise InvalidArgument("fork takes a mapping as writes=")
    accepted = [accept] if isinstance(accept, str) else accept
    if not isinstance(accepted, Collection) or not all(isinstance(n, str) for n in accepted):
        raise InvalidArgument("fork takes the names of nodes as accept=")
    check_count("a revision", revision)
    yield from self._header()
    moments = yield from store.moments(self.scope, self.id, 0, None)
    source, at = run_at(Run(self.scope, self.id), moments, revision)
    graph = yield from self._graph(source.fingerprint)
    now = yield from store.now()
    inherited: StartArguments = {
        "priority": source.options.priority,
        "labels": source.options.labels,
    }
    inherited["at"] = None if source.options.at is None else to_datetime(source.options.at)
    checked = attrs.evolve(options_of(inherited | options, now), origin=Origin(self.id, revision))
    new, moved = yield from _for_writes(self, graph, source, writes or {})
    if writes and new.kind.is_workflow:
        moved, writes = (
            attrs.evolve(moved, state=with_writes(new, self._program, moved.state, writes)),
            {},
        )
    command = Fork(moved, at, writes_of(new, self._program, writes or {}), checked)
    # A repeat of a call that has made its fork starts nothing, whatever has happened since.
    if not is_named or (yield from store.header(self.scope, id)) is None:
        later = _events_after(moments, revision)
        command.undone = yield from _undone(self, source, later)
        command.repeated = yield from _repeated(self, graph, source, later)
        command.accepted = accepted
    [created] = yield from create(store, new, [decide(new, Run(self.scope, id), command, now)])
    handle = self._relative(id, self._program or self.flow)
    handle.created = created
    return handle


def _for_writes(
    self: BaseHandle[S, O], graph: Graph, source: Run, writes: Mapping[Any, Any]
) -> Op[tuple[Graph, Run]]:
    """The source in the handle's flow, if an upgrade would convert that flow's values again."""
    adopter = (yield from adopter_for(self, graph)) if writes else None
    if adopter is None or source.closing or source.ending:
        return graph, source
    new, names = adopter.move.new, set(map(field_name, writes))
    is_alike = names <= graph.fields.keys() and not adopter.may_reinterpret
    if not graph.kind.is_workflow and (is_alike or not names <= new.fields.keys()):
        return graph, source
    # A fork keeps no result and owes no undo, so those need not fit.
    visits = {node: attrs.evolve(visit, result=None) for node, visit in source.visits.items()}
    bare = attrs.evolve(source, visits=visits, pending_undos=())
    try:
        moved = decide(new, bare, adopter.command(bare, ()), source.started_at).run
    except Stranded as reason:
        raise CannotFork(
            f"a fork of run {source.id!r} must be adopted to take these writes, but {reason}"
        ) from None
    return new, attrs.evolve(moved, revision=source.revision)


def _events_after(moments: Sequence[StoredMoment], revision: int) -> list[Event]:
    return [e for m in moments if m.revision > revision for e in load_events(m.format, m.events)]


def _undone(self: BaseHandle[S, O], source: Run, later: Sequence[Event]) -> Op[set[str]]:
    """A source that is itself a fork relies on the work of its own source too."""
    undone, seen = undone_since(source, later), {source.id}
    while (origin := source.options.origin) and origin.run_id not in seen:
        seen.add(origin.run_id)
        if (yield from self._store.header(self.scope, origin.run_id)) is None:
            break
        moments = yield from self._store.moments(self.scope, origin.run_id, 0, None)
        # It may have been pruned, and its id used again.
        if not moments or moments[0].at > source.started_at:
            break
        # If that revision has been compacted, the baseline owes all that it did.
        revision = next((m.revision for m in moments if m.revision >= origin.revision), None)
        if revision is None:
            break
        source, _ = run_at(Run(self.scope, origin.run_id), moments, revision)
        undone |= undone_since(source, _events_after(moments, revision))
    return undone


def _repeated(
    self: BaseHandle[S, O], graph: Graph, source: Run, later: Sequence[Event]
) -> Op[set[str]]:
    """The once-effects of the run and its descendants that a fork of `source` could repeat."""
    store, repeated = self._store, effects_since(graph, source, later)
    families, graphs = [(source.id, children_since(source, later))], dict[str, Graph]()
    for parent, children in families:
        if not children:
            continue
        for fingerprint in set(children.values()) - graphs.keys():
            graphs[fingerprint] = yield from self._graph(fingerprint)
        ids = [id for id, _ in (yield from store.children(self.scope, parent)) if id in children]
        histories = dict(zip(ids, (yield from store.histories(self.scope, ids)), strict=True))
        for id, fingerprint in children.items():
            graph = graphs[fingerprint]
            nodes: Collection[str] = graph.once  # Of a pruned child, nothing more is known.
            if moments := histories.get(id):
                child, _ = run_at(Run(self.scope, id), moments, 1)
                events = _events_after(moments, 1)
                nodes = effects_since(graph, child, events)
                families.append((id, children_since(child, events)))
            repeated |= {effect_name(graph, node) for node in nodes}
    return repeated


def retry(
    self: BaseHandle[S, O], reason: str | None = None, *, actor: str | None = None
) -> Op[None]:
    """Let a failed run go on from the superstep that failed. Committed nodes do not run again.

    Its children that failed, or were cancelled for the failure, go on in the same way. Raises
    `CannotRetry`, and changes nothing, if it or any of them has undone a node.
    """
    signed = check_reason(reason), check_actor(actor)
    while True:
        run = (yield from self._load()).run
        check_retriable(run)
        if (yield from self._store.retry_run((yield from _retries(self, run, signed)))):
            return


def _retries(
    self: BaseHandle[S, O], root: Run, signed: tuple[str | None, str | None]
) -> Op[list[tuple[Graph, Moment]]]:
    store, runs, retries = self._store, [root], []
    now = yield from store.now()
    for run in runs:
        stored = yield from store.moments(self.scope, run.id, 0, run.revision)
        history = [(m.at, load_events(m.format, m.events)) for m in stored]
        found, children = retry_point(Run(self.scope, run.id), history, now), set()
        loaded = yield from store.load(self.scope, list(found.failed_children))
        for (id, place), child in zip(found.failed_children.items(), loaded, strict=True):
            if child is None:
                raise CannotRetry(f"its child {id!r} has been pruned; fork it instead")
            if not child.run.ending:
                check_retriable((yield from self._load()).run)  # Another caller has retried it.
                raise CannotRetry(f"its child {id!r} has not ended")
            if child.run.ending != "completed":
                runs.append(child.run)
                children.add(place)
        graph = yield from self._graph(run.fingerprint)
        before = yield from _in_graph(self, found.before, graph)
        retries.append((graph, decide(graph, run, RetryRun(before, children, *signed), now)))
    return retries


def _in_graph(self: BaseHandle[S, O], before: Run, graph: Graph) -> Op[Run]:
    """A run may have been adopted after it failed and before it ended."""
    if before.fingerprint == graph.fingerprint:
        return before
    old, lineage = (
        (yield from self._graph(before.fingerprint)),
        (yield from self._store.lineage(graph.name)),
    )
    move = transition(lineage, old, graph)
    try:
        if move.upgrades and any(v.result and v.result.writes for v in before.visits.values()):
            raise Stranded("the upgrade has missed a node's write; fork it instead")
        return carried(move, before, ())[0]
    except Stranded as reason:
        raise CannotRetry(f"run {before.id!r} was adopted as it failed, and {reason}") from None


def export(self: BaseHandle[S, O]) -> Op[str]:
    """The histories of the run and its descendants, as JSON text for `Runner.load`.

    It holds all of their values.
    """
    yield from self._header()
    store, generation, graphs = self._store, [self.id], {}
    histories: dict[str, list[StoredMoment]] = {}
    while generation:
        found = dict(
            zip(generation, (yield from store.histories(self.scope, generation)), strict=True)
        )
        histories, generation = histories | found, []
        for id, moments in found.items():
            events = [event for m in moments for event in load_events(m.format, m.events)]
            for event in events:
                named = (
                    event if isinstance(event, Started | Adopted) else getattr(event, "run", None)
                )
                if named and named.fingerprint not in graphs:
                    graphs[named.fingerprint] = yield from self._graph(named.fingerprint)
            if any(isinstance(event, ChildrenStarted | Baseline) for event in events):
                generation += [child for child, _ in (yield from store.children(self.scope, id))]
    return dump_export(Export(self.scope, graphs.values(), histories))
