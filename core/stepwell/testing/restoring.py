"""Puts the runs of an export into the in-process driver."""

import attrs

from stepwell.errors import InvalidArgument, StartConflict
from stepwell.format import load_events
from stepwell.format.exports import Export
from stepwell.machine import Run
from stepwell.machine.children import child_prefix, report_to_parent
from stepwell.machine.events import Baseline
from stepwell.machine.forking import alone
from stepwell.machine.messages import Stop
from stepwell.runtime.handles.past import run_at
from stepwell.testing.engine import Engine
from stepwell.testing.kept import Kept, Logged


def restore(engine: Engine, export: Export, revision: int | None, flow: str) -> Run:
    """Returns the first of them."""
    family: dict[str, Kept] = {}
    for id, moments in export.histories.items():
        last = moments[-1].revision if revision is None else revision
        run, at = run_at(Run(export.scope, id), moments, last)
        log = [
            Logged(m.revision, m.at, load_events(m.format, m.events))
            for m in moments
            if m.revision <= last
        ]
        family[id] = kept = Kept(run, log=log)
        if revision is not None:
            if alone(run) != run:
                kept.run = attrs.evolve(alone(run), revision=last + 1)
                log.append(Logged(last + 1, at, [Baseline(kept.run)]))
            break
    root = next(iter(family.values())).run
    if root.flow != flow:
        raise InvalidArgument(f"the export is of flow {root.flow!r}, not {flow!r}")
    if (root.scope, root.id) in engine.runs:
        raise StartConflict(f"this runner has a run {root.id!r} already; load it into a new one")
    time = max(kept.log[-1].at for kept in family.values())
    engine.clock = max(time, engine.clock) if engine.runs else time
    engine.graphs = {graph.fingerprint: graph for graph in export.graphs} | engine.graphs
    for id, kept in family.items():
        engine.runs[export.scope, id] = kept
        if parent := family.get(kept.run.parent_id or ""):
            parent.children.append(kept)
        engine.enqueue(kept, now=bool(kept.run.hindrance("definition_mismatch")))
    for kept in family.values():
        _send_again(engine, kept, family)
    return root


def _send_again(engine: Engine, parent: Kept, family: dict[str, Kept]) -> None:
    """An export has no inboxes, but the histories tell what a family's members had yet to hear."""
    run = parent.run
    for wait in run.all_waits():
        for index in wait.progress.running():
            child = family[f"{child_prefix(run, wait.visit)}{index}"]
            if child.run.ending:
                graph = engine.graphs[child.run.fingerprint]
                engine.deliver(parent, report_to_parent(graph, child.run)[1])
            elif wait.visit in run.detached:
                engine.deliver(child, Stop("its parent no longer waits for it"))
