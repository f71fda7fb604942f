"""What the engine tells a telemetry backend. With none given, it makes none of these calls."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from stepwell.errors import InvalidArgument
from stepwell.machine import Task
from stepwell.machine.commands import Report

if TYPE_CHECKING:
    from stepwell.runtime.store import Mark


@runtime_checkable
class Telemetry(Protocol):
    """None of these may raise an error of its own."""

    def starting(
        self, scope: str, flow: str, ids: Sequence[str]
    ) -> AbstractContextManager[str | None]:
        """Surrounds a start, and gives the trace context that its runs keep."""

    async def attempting(self, task: Task, run: Callable[[], Awaitable[Report]]) -> Report: ...

    def committed(self, verdicts: Sequence[object]) -> None:
        """One group commit."""

    def claimed(self, backlog_age: float) -> None: ...

    def received(self, mark: "Mark", age: float) -> None: ...


def check_telemetry(telemetry: Telemetry | None) -> Telemetry | None:
    if isinstance(telemetry, type) or not isinstance(telemetry, Telemetry | None):
        raise InvalidArgument(f"telemetry= takes stepwell.otel.OpenTelemetry(), not {telemetry!r}")
    return telemetry
