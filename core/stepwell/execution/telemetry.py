"""What the engine tells a telemetry backend. With none given, it makes none of these calls."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable

from stepwell.errors import InvalidArgument
from stepwell.machine import Task
from stepwell.machine.model.commands import AttemptReport


@runtime_checkable
class Telemetry(Protocol):
    """None of these may raise an error of its own."""

    def starting(
        self, scope: str, flow: str, ids: Sequence[str]
    ) -> AbstractContextManager[str | None]:
        """Surrounds a start, and gives the trace context that its runs keep."""

    async def attempting(
        self, task: Task, run: Callable[[], Awaitable[AttemptReport]]
    ) -> AttemptReport: ...

    def committed(self, verdicts: Sequence[object]) -> None:
        """One group commit."""

    def claimed(self, backlog_age: float) -> None: ...

    def received(self, source: str, stream: str, age: float) -> None:
        """`stream` is empty unless the source is a named stream."""


def check_telemetry(telemetry: Telemetry | None) -> Telemetry | None:
    if isinstance(telemetry, type) or not isinstance(telemetry, Telemetry | None):
        raise InvalidArgument(f"telemetry= takes stepwell.otel.OpenTelemetry(), not {telemetry!r}")
    return telemetry
