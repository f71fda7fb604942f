"""The crashes and failures that a test has asked for, each of which happens once."""

from collections.abc import Callable, Collection
from typing import Any, Literal

import attrs

from stepwell.errors import Fail, InvalidArgument
from stepwell.execution.attempt import Attempt
from stepwell.execution.results import failed
from stepwell.graph.compiler import Program
from stepwell.graph.flow import Definition
from stepwell.graph.graph import ERROR
from stepwell.graph.parts import Body
from stepwell.machine.model.commands import AttemptReport
from stepwell.machine.model.results import NodeResult
from stepwell.machine.model.run import Visit
from stepwell.testing.records import MemoryRun

When = Literal["before", "after"]
NodeGiven = str | Callable[..., Any]
"""A node's name or function, or an activity."""


def node_name(programs: Collection[Program], node: NodeGiven) -> str:
    wanted = node.name if isinstance(node, Definition) else node
    names = {
        found.name
        for program in programs
        for found in program.nodes.values()
        if found.matches(wanted)
    }
    if len(names) != 1:
        raise InvalidArgument(f"{node!r} must be one node of these flows, not {sorted(names)}")
    return names.pop()


def _refuse(_: object) -> None:
    raise Fail("the test made it fail")


@attrs.define
class Faults:
    crashes: list[tuple[When, int | str]] = attrs.Factory(list)
    """Each at the commit with this number, or at the next with this node's result."""
    failures: list[str] = attrs.Factory(list)
    lost_results: list[str] = attrs.Factory(list)

    def crashes_now(self, when: When, commit: int, nodes: Collection[str]) -> bool:
        for crash in self.crashes:
            if crash[0] == when and (crash[1] == commit or crash[1] in nodes):
                self.crashes.remove(crash)
                return True
        return False

    def failing_body(self, node: str) -> Body | None:
        return Body(_refuse, False, False) if _take(self.failures, node) else None

    def heard(self, record: MemoryRun, attempt: Attempt, report: AttemptReport) -> AttemptReport:
        """The report, or a failure in its place if its result is to be lost."""
        if not self.lost_results:
            return report
        visit = report.visit
        may_lose = not report.result.failure and visit.undoes is None
        if not (may_lose and _take(self.lost_results, visit.node)):
            return report
        record.unheard[visit.number] = report.result
        error = ConnectionResetError("the test had its result lost")
        return AttemptReport(visit, failed(visit.node, error), not attempt.is_worth_retrying(error))


def truth(record: MemoryRun, visit: Visit) -> NodeResult | None:
    """What really became of a stuck once-effect. None if it never began."""
    result = record.unheard.pop(visit.number, None)
    if result is None and visit.stuck and visit.stuck.code != "effect_unknown":
        return NodeResult(ERROR, failure=visit.stuck)  # It raised by itself.
    return result


def _take(nodes: list[str], node: str) -> bool:
    if found := node in nodes:
        nodes.remove(node)
    return found
