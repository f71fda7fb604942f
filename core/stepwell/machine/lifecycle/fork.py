"""Starts a run from where another once stood."""

import attrs

from stepwell.errors import CannotFork
from stepwell.machine.draft import Draft, RunFailure
from stepwell.machine.model import events as e
from stepwell.machine.model.commands import Fork
from stepwell.machine.model.run import OpenWait, Run, Visit
from stepwell.machine.step.children import without_outcomes
from stepwell.machine.step.reducing import write


def fork(draft: Draft, command: Fork) -> None:
    """Start the fork. It owes no undo for its source, and repeats the superstep under way."""
    source, graph, now = command.source, draft.graph, draft.now
    if source.closing or source.ending:
        raise CannotFork(
            f"at revision {source.revision} run {source.id!r} has "
            f"{source.ending or source.closing} already; fork an earlier revision"
        )
    for wait in source.waits.values():
        if wait.node in graph.undos and wait.progress.completed:
            raise CannotFork(
                f"the undo of node {wait.node!r} would take back what children of run "
                f"{source.id!r} have done; fork a revision before or after that node's wait"
            )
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
