"""Refuses the items that nodes have published to a stream that has been closed."""

from collections.abc import Collection, Sequence

from stepwell.errors import Failure, StreamClosed
from stepwell.graph.graph import ERROR
from stepwell.machine.model.commands import AttemptReport
from stepwell.machine.model.results import NodeResult
from stepwell.machine.model.run import Run


def _refusal(node: str, result: NodeResult, closed: Collection[str]) -> Failure | None:
    for stream, _ in result.published:
        if stream in closed:
            message = f"stream {stream!r} is closed and takes no more items"
            return Failure(StreamClosed.code, message, node, StreamClosed.__name__)
    return None


def refuse_reports(
    reports: Sequence[AttemptReport], closed: Collection[str]
) -> list[AttemptReport]:
    """The reports, with a final failure for each that published to a closed stream."""
    checked = []
    for report in reports:
        if failure := _refusal(report.visit.node, report.result, closed):
            report = AttemptReport(report.visit, NodeResult(ERROR, failure=failure), final=True)
        checked.append(report)
    return checked


def refusal_of_recorded(run: Run, closed: Collection[str]) -> Failure | None:
    """A result that waits for its siblings cannot fail any more, so its run does."""
    failures = (_refusal(v.node, v.result, closed) for v in run.visits.values() if v.result)
    return next(filter(None, failures), None)
