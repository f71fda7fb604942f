"""What the engine tells a telemetry backend. With none given, it makes none of these calls."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from stepwell.machine import Task
from stepwell.machine.commands import Report

if TYPE_CHECKING:
    from stepwell.runtime.store import Mark


class Telemetry(Protocol):
    def starting(
        self, scope: str, flow: str, ids: Sequence[str]
    ) -> AbstractContextManager[str | None]:
        """Surrounds a start, and gives the trace context that its runs keep."""

    async def attempting(self, task: Task, run: Callable[[], Awaitable[Report]]) -> Report: ...

    def committed(self, verdicts: Sequence[object]) -> None:
        """One group commit."""

    def claimed(self, backlog_age: float) -> None: ...

    def received(self, mark: "Mark", age: float) -> None: ...
