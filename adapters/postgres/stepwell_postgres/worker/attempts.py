"""A claimed run's attempts, each from its launch until its report has been committed."""

import asyncio
from collections.abc import Callable, Collection

from stepwell.errors import InvalidValue
from stepwell.execution.attempt import Attempt
from stepwell.execution.results import failed
from stepwell.execution.telemetry import Telemetry
from stepwell.machine import Run
from stepwell.machine.model.commands import AttemptReport


class Attempts:
    __slots__ = ("_by_node", "_loop", "abandoned", "reports")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        # With its task, which the event loop holds only weakly.
        self._by_node: dict[str, tuple[Attempt, asyncio.Task[None]]] = {}
        self.reports: list[AttemptReport] = []
        self.abandoned: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._by_node)

    def has_begun(self, node: str) -> bool:
        return node in self._by_node or node in self.abandoned

    def running(self) -> Collection[str]:
        if len(self._by_node) == len(self.reports):
            return ()
        return self._by_node.keys() - {report.visit.node for report in self.reports}

    def launch(
        self,
        attempt: Attempt,
        telemetry: Telemetry | None,
        done: Callable[[Exception | None], None],
    ) -> None:
        """`done` is called once the report is in, or with what kept the node from running."""
        task = self._loop.create_task(self._run(attempt, telemetry, done))
        self._by_node[attempt.task.visit.node] = attempt, task

    async def _run(
        self,
        attempt: Attempt,
        telemetry: Telemetry | None,
        done: Callable[[Exception | None], None],
    ) -> None:
        try:
            report = await (
                telemetry.attempting(attempt.task, attempt.run) if telemetry else attempt.run()
            )
        except Exception as error:
            done(error)
            return
        if report.visit.node in self.abandoned:
            attempt.tell_late(report)
        else:
            self.reports.append(report)
            done(None)

    def committed(self, count: int) -> None:
        """The first `count` reports have been committed."""
        for report in self.reports[:count]:
            del self._by_node[report.visit.node]
        del self.reports[:count]

    def refused(self, count: int, cause: str | None) -> bool:
        """Fail the first `count` reports, or only those that wrote. False if all have failed."""
        refusal, reports = InvalidValue(f"the database refused its result: {cause}"), self.reports
        blamed = [n for n in range(count) if not reports[n].result.failure]
        for n in [n for n in blamed if reports[n].result.size] or blamed:
            reports[n] = AttemptReport(reports[n].visit, failed(reports[n].visit.node, refusal))
        return bool(blamed)

    def interrupt_for_cancel(self, run: Run) -> None:
        for node, (attempt, _) in self._by_node.items():
            if node in run.visits and not run.visits[node].must_finish:
                attempt.interrupt()

    def abandon(self) -> None:
        """Stop waiting for the nodes that have not reported. A once-effect is left to finish."""
        for node in self.running():
            self.abandoned.add(node)
            attempt, _ = self._by_node.pop(node)
            if not attempt.task.visit.permit:
                attempt.interrupt()
