"""Commits a superstep once all of its nodes have their final results."""

from stepwell.errors import Failure
from stepwell.graph.graph import ERROR
from stepwell.machine.draft import Draft, RunFailure
from stepwell.machine.model import events as e
from stepwell.machine.model.results import NodeResult
from stepwell.machine.step.doubts import give_up_visit
from stepwell.machine.step.reducing import write
from stepwell.machine.step.routing import route
from stepwell.machine.step.waits import open_wait
from stepwell.values.text import same


def record_results(draft: Draft, results: dict[str, NodeResult]) -> None:
    for node, result in results.items():
        draft.emit(e.Returned(node, result))


def commit_superstep(draft: Draft, fresh: dict[str, NodeResult]) -> bool:
    """Cross the barrier if every node has a result, and return whether it did.

    If the superstep cannot commit, none of its writes apply and this raises `RunFailure`.
    """
    results = []
    for node, visit in draft.run.visits.items():
        if result := visit.result or fresh.get(node):
            results.append((node, result))
    if len(results) < len(draft.run.visits):
        record_results(draft, fresh)
        return False
    mark = len(draft.events)
    try:
        cross(draft, sorted(results) if len(results) > 1 else results)
    except RunFailure:
        draft.rewind(mark)
        record_results(draft, fresh)
        raise
    return True


def cross(draft: Draft, results: list[tuple[str, NodeResult]]) -> None:
    before = draft.run.state
    for node, result in results:
        if result.failure and (node, ERROR) not in draft.graph.exits:
            raise RunFailure(result.failure)
    if len(results) > 1:
        _check_conflicts(draft, results)
    for node, result in results:
        if result.writes:
            write(draft, node, result.writes, result.replaced)
        if result.failure:
            give_up_visit(draft, draft.run.visits[node])
        elif node in draft.graph.undos:
            draft.emit(e.Owed(node, draft.run.visits[node].number))
        if result.wait:
            draft.emit(e.Parked(open_wait(draft, draft.run.visits[node], result.wait)))
        else:
            draft.emit(e.Finished(node, result.outcome, result.failure))
    # Error edges fire first, so that a handler gets `ctx.error` even if another edge reaches it.
    for node, result in results:
        if result.failure:
            route(draft, node, ERROR, before, result.failure)
    for node, result in results:
        if not result.wait and not result.failure:
            route(draft, node, result.outcome, before)
    # Items are published last, when the superstep can no longer fail.
    for _, result in results:
        draft.items += result.published


def _check_conflicts(draft: Draft, results: list[tuple[str, NodeResult]]) -> None:
    writers: dict[str, tuple[str, NodeResult]] = {}
    for node, result in results:
        for name, value in result.writes.items():
            has_reducer = draft.graph.fields[name].reducer is not None
            if has_reducer and name not in result.replaced:
                continue
            other, theirs = writers.setdefault(name, (node, result))
            if not same(theirs.writes[name], value):
                remedy = "let only one Replace it" if has_reducer else "give the field a reducer"
                message = (
                    f"nodes {other!r} and {node!r} wrote different values to {name!r} in one "
                    f"superstep; {remedy}"
                )
                raise RunFailure(Failure("write_conflict", message, node))
