"""Decides what the report of an attempt leads to: a retry, a stuck node, or a final result."""

from collections.abc import Sequence

from stepwell.errors import Failure, TooLarge
from stepwell.graph.graph import ERROR
from stepwell.graph.retry import pause
from stepwell.machine.draft import Draft
from stepwell.machine.lifecycle.suspension import mark_stuck
from stepwell.machine.model import events as e
from stepwell.machine.model.commands import AttemptReport
from stepwell.machine.model.results import NodeResult
from stepwell.machine.model.run import Visit
from stepwell.machine.step.doubts import doubt_attempt


def take_reports(draft: Draft, reports: Sequence[AttemptReport]) -> dict[str, NodeResult]:
    """Record retries, finished undos and stuck nodes. Returns the final results, unrecorded."""
    run, limit = draft.run, draft.graph.max_bytes
    final: dict[str, NodeResult] = {}
    size = 0
    for stored in run.visits.values():
        size += stored.result.size if stored.result else 0
    for report in sorted(reports, key=_node) if len(reports) > 1 else reports:
        node, visit = report.visit.node, run.visits.get(report.visit.node)
        if not visit or node in final or visit.result or visit.stuck:
            continue
        if visit.number != report.visit.number or visit.attempt != report.visit.attempt:
            continue
        if size + report.result.size > limit:
            message = f"its superstep's writes would pass the limit of {limit:,} bytes"
            failure = Failure(TooLarge.code, message, node, TooLarge.__name__)
            report = AttemptReport(visit, NodeResult(ERROR, failure=failure), final=True)
        if report.result.failure:
            if not _is_final_failure(draft, visit, report, report.result.failure):
                continue
        elif visit.undoes is not None:
            draft.emit(e.Undone(node, visit.undoes))
            draft.items += report.result.published
            continue
        final[node] = report.result
        size += report.result.size
    return final


def _node(report: AttemptReport) -> str:
    return report.visit.node


def _is_final_failure(draft: Draft, visit: Visit, report: AttemptReport, failure: Failure) -> bool:
    """Whether a failure is the visit's result. If not, this records a retry or a stuck node."""
    run, is_undo = draft.run, visit.undoes is not None
    retry = (draft.graph.undos if is_undo else draft.graph.retries).get(visit.node)
    may_retry = retry and visit.attempt < retry.attempts and not report.final
    if not report.harmless:
        doubt_attempt(draft, visit)
    if visit.permit and not report.harmless:
        mark_stuck(draft, visit, failure)
    elif retry and may_retry and (is_undo or visit.interrupted or not run.closing):
        at = draft.now + pause(retry, visit.attempt, run.key(visit.number))
        draft.emit(e.Retrying(visit.node, failure, at, is_undo))
    elif is_undo:
        mark_stuck(draft, visit, failure)
    else:
        return True
    return False
