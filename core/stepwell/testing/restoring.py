"""Puts the runs of an export into the in-process driver."""

import attrs

from stepwell.client.handles.past import run_at
from stepwell.errors import InvalidArgument, StartConflict
from stepwell.format import load_events
from stepwell.format.exports import Export
from stepwell.machine import Run
from stepwell.machine.lifecycle.fork import in_another_store
from stepwell.machine.model.events import Baseline
from stepwell.machine.model.messages import Stop
from stepwell.machine.step.children import child_prefix, report_to_parent
from stepwell.testing.records import MemoryMoment, MemoryRun
from stepwell.testing.worker import MemoryWorker


def restore(worker: MemoryWorker, export: Export, revision: int | None, flow: str) -> Run:
    """Returns the run that was exported, which is the root of the others."""
    family: dict[str, MemoryRun] = {}
    for id, moments in export.histories.items():
        last = moments[-1].revision if revision is None else revision
        run, at = run_at(Run(export.scope, id), moments, last)
        log = [
            MemoryMoment(m.revision, m.at, load_events(m.format, m.events))
            for m in moments
            if m.revision <= last
        ]
        family[id] = record = MemoryRun(run, log=log)
        if revision is not None:
            if in_another_store(run) != run:
                record.run = attrs.evolve(in_another_store(run), revision=last + 1)
                log.append(MemoryMoment(last + 1, at, [Baseline(record.run)]))
            break
    root = next(iter(family.values())).run
    if root.flow != flow:
        raise InvalidArgument(f"the export is of flow {root.flow!r}, not {flow!r}")
    if (root.scope, root.id) in worker.runs:
        raise StartConflict(f"this runner has a run {root.id!r} already; load it into a new one")
    time = max(record.log[-1].at for record in family.values())
    worker.clock = max(time, worker.clock) if worker.runs else time
    # Its versions were deployed before the runner's. They stand in the order in which it had them.
    for graph in reversed(list(export.graphs)):
        if graph.fingerprint not in worker.graphs:
            worker.store_graph(graph, as_first=True)
    for id, record in family.items():
        worker.runs[export.scope, id] = record
        if parent := family.get(record.run.parent_id or ""):
            parent.children.append(record)
        worker.enqueue(record, now=bool(record.run.suspension("definition_mismatch")))
    for record in family.values():
        _send_again(worker, record, family)
    return root


def _send_again(worker: MemoryWorker, parent: MemoryRun, family: dict[str, MemoryRun]) -> None:
    """An export has no inboxes, but the histories tell what a family's members had yet to hear."""
    run = parent.run
    for wait in run.all_waits():
        for index in wait.progress.running():
            child = family[f"{child_prefix(run, wait.visit)}{index}"]
            if child.run.ending:
                graph = worker.graphs[child.run.fingerprint]
                worker.deliver(parent, report_to_parent(graph, child.run)[1])
            elif wait.visit in run.detached:
                worker.deliver(child, Stop("its parent no longer waits for it"))
