"""Spans and metrics for OpenTelemetry. It needs the `otel` extra."""

import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence

import attrs
from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from stepwell.machine import Task
from stepwell.machine.commands import Report
from stepwell.machine.run import CHILD_MARK
from stepwell.runtime.store import Mark

_HEADER = "traceparent"
_PROPAGATOR = TraceContextTextMapPropagator()
_LOST = ("claim", "revision", "beaten")


class OpenTelemetry:
    """Give one to clients and workers as `telemetry=`. By default it uses the global providers.

    Spans carry ids, names and the types of failures, never values or messages.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self._tracer = trace.get_tracer("stepwell", tracer_provider=tracer_provider)
        meter = metrics.get_meter("stepwell", meter_provider=meter_provider)
        self._steps = meter.create_counter("stepwell.steps", "{attempt}", "Attempts at nodes")
        self._batch = meter.create_histogram("stepwell.batch.size", "{moment}", "Moments a commit")
        self._lost = meter.create_counter("stepwell.fences.lost", "{moment}", "Refused moments")
        self._backlog = meter.create_gauge("stepwell.backlog.age", "s", "The oldest due run's wait")
        self._lag = meter.create_gauge("stepwell.receiver.lag", "s", "The age of what was read")

    @contextlib.contextmanager
    def starting(self, scope: str, flow: str, ids: Sequence[str]) -> Iterator[str | None]:
        which = {"stepwell.run_id": ids[0]} if len(ids) == 1 else {}
        attributes = {"stepwell.scope": scope, "stepwell.flow": flow, **which}
        span = self._tracer.start_span(f"start {flow}", None, trace.SpanKind.PRODUCER, attributes)
        try:
            yield _traceparent(span)
        except Exception as error:
            span.set_status(trace.StatusCode.ERROR, type(error).__name__)
            raise
        finally:
            span.end()

    async def attempting(self, task: Task, run: Callable[[], Awaitable[Report]]) -> Report:
        visit = task.visit
        where = {"stepwell.flow": task.run.flow, "stepwell.node": visit.node}
        with self._tracer.start_as_current_span(
            f"{'node' if visit.undoes is None else 'undo'} {visit.node}",
            # From an empty context: the worker's own span is not this run's.
            _PROPAGATOR.extract({_HEADER: task.run.trace or ""}, Context()),
            trace.SpanKind.CONSUMER,
            {**where, "stepwell.scope": task.run.scope, "stepwell.run_id": task.run.id},
        ) as span:
            span.set_attribute("stepwell.attempt", visit.attempt)
            report = await run()
            result = report.result
            if result.failure:
                span.set_status(trace.StatusCode.ERROR, result.failure.type)
        self._steps.add(1, {**where, "stepwell.failed": result.failure is not None})
        if result.wait and result.wait.calls:
            calls = attrs.evolve(result.wait.calls, trace=_traceparent(span))
            report.result = attrs.evolve(result, wait=attrs.evolve(result.wait, calls=calls))
        return report

    def committed(self, verdicts: Sequence[object]) -> None:
        self._batch.record(len(verdicts))
        for fence, count in Counter(verdict for verdict in verdicts if verdict in _LOST).items():
            self._lost.add(count, {"stepwell.fence": str(fence)})

    def claimed(self, backlog_age: float) -> None:
        self._backlog.set(backlog_age)

    def received(self, mark: Mark, age: float) -> None:
        # Only named streams are few enough to be told apart.
        named = mark.kind == "items" and not mark.name.startswith(CHILD_MARK)
        self._lag.set(age, {"stepwell.source": mark.kind, "stepwell.stream": mark.name * named})


def _traceparent(span: trace.Span) -> str | None:
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier, trace.set_span_in_context(span))
    return carrier.get(_HEADER)
