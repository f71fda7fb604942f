"""Starts a run from where another once stood.

The world has moved on since then. The fork takes the work before that point as done, though its
source may have undone it, and it does the work after that point again, once-effects included.
Either is refused unless the caller accepts it by name.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import attrs

from stepwell.errors import CannotFork
from stepwell.graph.graph import Graph
from stepwell.machine.draft import Draft, RunFailure
from stepwell.machine.model import events as e
from stepwell.machine.model.commands import Fork
from stepwell.machine.model.run import OpenWait, Run, Visit
from stepwell.machine.step.children import child_prefix, without_outcomes
from stepwell.machine.step.reducing import write


def fork(draft: Draft, command: Fork) -> None:
    """Start the fork. It owes no undo for its source, and repeats the superstep under way."""
    source, graph, now = command.source, draft.graph, draft.now
    if source.closing or source.ending or source.unwinding:
        raise CannotFork(
            f"at revision {source.revision} run {source.id!r} has "
            f"{source.ending or source.closing or 'cancelled'} already; fork an earlier revision"
        )
    for wait in source.waits.values():
        if wait.node in graph.undos and wait.progress.completed:
            raise CannotFork(
                f"the undo of node {wait.node!r} would take back what children of run "
                f"{source.id!r} have done; fork a revision before or after that node's wait"
            )
    _check_accepted(command)
    written = Draft(graph, source, now)
    try:
        write(written, "fork", command.writes.writes, command.writes.replaced)
    except RunFailure as error:
        raise CannotFork(error.failure.message) from None
    state, delay = written.run.state, now - command.at
    draft.emit(e.Started(graph.name, graph.fingerprint, now, state, options=command.options))
    run = attrs.evolve(
        draft.run,
        state={},
        adopted=source.adopted,
        sealed=written.run.sealed,
        visits={node: Visit(node, v.number, v.error) for node, v in source.visits.items()},
        last_visit=source.last_visit,
        waits={
            visit: attrs.evolve(without_children(wait.later(delay)), forked=True)
            for visit, wait in source.waits.items()
        },
        joins=source.joins,
        mailbox={
            number: attrs.evolve(signal, at=signal.at + delay * (signal.name in graph.unkept))
            for number, signal in source.mailbox.items()
        },
        last_signal=source.last_signal,
        reached_end=source.reached_end,
        dead_end=source.dead_end,
    )
    draft.emit(e.Forked(run))


def _check_accepted(command: Fork) -> None:
    undone = sorted(set(command.undone).difference(command.accepted))
    repeated = sorted(set(command.repeated).difference(command.accepted))
    harms = []
    if undone:
        harms.append(f"take {', '.join(map(repr, undone))} as done, which has been undone since")
    if repeated:
        harms.append(f"repeat the once-effect of {', '.join(map(repr, repeated))}")
    if harms:
        source, names = command.source, sorted({*command.accepted, *undone, *repeated})
        raise CannotFork(
            f"a fork of run {source.id!r} at revision {source.revision} would "
            f"{', and '.join(harms)}; fork another revision, or accept {names}"
        )


def undone_since(source: Run, later: Iterable[e.Event]) -> set[str]:
    """The nodes whose work stood in `source`, and that the `later` events undo or are about to."""
    owed = {undo.visit: undo.node for undo in source.pending_undos if undo.owed}
    undone, closing = set(), False
    for event in later:
        match event:
            case e.Undoing() if event.undoes in owed:
                undone.add(owed[event.undoes])
            case e.Failed() | e.Cancelled():
                closing = True
            case e.Closed() | e.Terminated() | e.Completed():
                closing = False
    return set(owed.values()) if closing else undone


def effects_since(graph: Graph, source: Run, later: Iterable[e.Event]) -> set[str]:
    """The once-effects that may have happened since the superstep under way in `source` began."""
    happened: set[str] = set()
    # A permit counts, unless its attempt turns out to have left the effect undone.
    permitted = {
        node
        for node, visit in source.visits.items()
        if visit.permit is not None and not (visit.result and visit.result.failure)
    }
    for event in later:
        match event:
            case e.Permitted():
                permitted.add(event.node)
            case e.Retrying():
                permitted.discard(event.node)
            case e.Finished() | e.Parked() | e.Returned() | e.Resolved():
                node = event.wait.node if isinstance(event, e.Parked) else event.node
                if node in permitted and _succeeded(event):
                    happened.add(node)
                permitted.discard(node)
            case e.Baseline():  # The history that would tell has been compacted away.
                happened |= graph.once
    return happened | permitted


def _succeeded(event: e.Finished | e.Parked | e.Returned | e.Resolved) -> bool:
    if isinstance(event, e.Returned | e.Resolved):
        return event.result is not None and event.result.failure is None
    return isinstance(event, e.Parked) or event.failure is None


def children_since(source: Run, later: Sequence[e.Event]) -> dict[str, str]:
    """The started children whose work a fork of `source` does again: each id and fingerprint."""
    waits = dict(source.waits)
    started = Counter[int]()
    for event in later:
        if isinstance(event, e.Parked):
            waits[event.wait.visit] = event.wait
        elif isinstance(event, e.ChildrenStarted):
            started[event.visit] += event.count
        elif isinstance(event, e.Baseline):
            waits |= {wait.visit: wait for wait in event.run.all_waits()}
    children = {}
    for visit, wait in waits.items():
        if wait.calls is None:
            continue
        progress, prefix = wait.progress, child_prefix(source, visit)
        kept = without_children(source.waits[visit]).progress if visit in source.waits else None
        done = dict(kept.outcomes() if kept else ())
        ended = (index for index, _ in progress.outcomes())
        for index in (*ended, *progress.running(), *progress.upcoming(started[visit])):
            if index not in done:
                callee = wait.calls.callees[wait.calls.inputs[index][0]]
                children[f"{prefix}{index}"] = callee.fingerprint
    return children


def effect_name(graph: Graph, node: str) -> str:
    """What a caller accepts a descendant's once-effect by."""
    return node if node == graph.name else f"{graph.name}.{node}"


def without_children(wait: OpenWait) -> OpenWait:
    """A copy of the wait that will start its unfinished and its fatally failed children anew."""
    failed = wait.unhandled_failures()
    progress = without_outcomes(wait.progress, failed)
    missing = tuple(sorted([*progress.running(), *progress.missing]))
    return attrs.evolve(
        wait, progress=attrs.evolve(progress, started=progress.ended, missing=missing)
    )


def in_another_store(run: Run) -> Run:
    """The run as it can go on in a store that lacks its children and its worker."""
    waits = {visit: without_children(wait) for visit, wait in run.waits.items()}
    visits = {n: v if v.stuck else attrs.evolve(v, permit=None) for n, v in run.visits.items()}
    return attrs.evolve(run, waits=waits, visits=visits, detached={})
