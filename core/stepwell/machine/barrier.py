"""Takes the results of attempts, and commits the superstep once all of them are final."""

from collections.abc import Sequence

from stepwell.errors import Failure, TooLarge
from stepwell.graph.graph import ERROR
from stepwell.machine import events as e
from stepwell.machine.commands import Report
from stepwell.machine.moment import Draft, Halt
from stepwell.machine.reduce import write
from stepwell.machine.routing import route
from stepwell.machine.run import Result
from stepwell.machine.waits import open_wait
from stepwell.values.text import same


def take_reports(draft: Draft, reports: Sequence[Report]) -> bool:
    """Whether the superstep committed. If it cannot, none of it applies and `Halt` is raised."""
    fresh = _final_results(draft, reports)
    results = {
        node: result
        for node, visit in draft.run.visits.items()
        if (result := visit.result or fresh.get(node))
    }
    if len(results) < len(draft.run.visits):
        _store(draft, fresh)
        return False
    mark = len(draft.events)
    try:
        _cross(draft, sorted(results.items()))
    except Halt:
        draft.rewind(mark)
        _store(draft, fresh)
        raise
    return True


def _store(draft: Draft, results: dict[str, Result]) -> None:
    for node, result in results.items():
        draft.emit(e.Returned(node, result))


def _final_results(draft: Draft, reports: Sequence[Report]) -> dict[str, Result]:
    """Schedule the retries that are left, and return the other results."""
    run, graph = draft.run, draft.graph
    final: dict[str, Result] = {}
    size = sum([visit.result.size for visit in run.visits.values() if visit.result])
    for report in sorted(reports, key=_node) if len(reports) > 1 else reports:
        node, result = report.visit.node, report.result
        visit = run.visits.get(node)
        if node in final or (visit is not report.visit and visit != report.visit):
            continue
        retry = graph.retries.get(node)
        if result.failure and retry and visit.attempt < retry.attempts and not report.final:
            pause = retry.pause(visit.attempt, run.key(visit.number))
            draft.emit(e.Retrying(node, result.failure, draft.now + pause))
        elif size + result.size > graph.max_bytes:
            message = f"its superstep's writes would pass the limit of {graph.max_bytes:,} bytes"
            failure = Failure(TooLarge.code, message, node, TooLarge.__name__)
            final[node] = Result(ERROR, failure=failure)
        else:
            final[node] = result
            size += result.size
    return final


def _node(report: Report) -> str:
    return report.visit.node


def _cross(draft: Draft, results: list[tuple[str, Result]]) -> None:
    before = draft.run.state
    failures = [(node, result.failure) for node, result in results if result.failure]
    for node, failure in failures:
        if (node, ERROR) not in draft.graph.exits:
            raise Halt(failure)
    if len(results) > 1:
        _check_conflicts(draft, results)
    for node, result in results:
        if result.writes:
            write(draft, node, result.writes, result.replaced)
        if result.wait:
            draft.emit(e.Parked(open_wait(draft, draft.run.visits[node], result.wait)))
        else:
            draft.emit(e.Finished(node, result.outcome, result.failure))
    # Errors first, so that a handler that another edge reaches too still gets `ctx.error`.
    for node, failure in failures:
        route(draft, node, ERROR, before, failure)
    for node, result in results:
        if not result.wait and not result.failure:
            route(draft, node, result.outcome, before)


def _check_conflicts(draft: Draft, results: list[tuple[str, Result]]) -> None:
    writers: dict[str, tuple[str, Result]] = {}
    for node, result in results:
        for name, value in result.writes.items():
            other, theirs = writers.setdefault(name, (node, result))
            if draft.graph.fields[name].reducer is None and not same(theirs.writes[name], value):
                message = (
                    f"nodes {other!r} and {node!r} wrote different values to {name!r} in one "
                    "superstep; give the field a reducer"
                )
                raise Halt(Failure("write_conflict", message, node))
