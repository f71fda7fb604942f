"""Spans and metrics for OpenTelemetry. It needs the `otel` extra."""

import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from stepwell.logs import log
from stepwell.machine import Task
from stepwell.machine.model.commands import AttemptReport

_HEADERS = ("traceparent", "tracestate")
"""A run's `trace` is these with a space between them, or the first alone."""
_PROPAGATOR = TraceContextTextMapPropagator()
_FENCES: dict[object, str] = {
    "claim_lost": "claim",
    "revision_changed": "revision",
    "inbox_changed": "beaten",
}
"""The metric's name for each verdict that is a lost fence."""


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    """A provider runs the user's samplers and processors, which must not stop a run."""
    try:
        yield
    except Exception:
        log.exception("OpenTelemetry failed")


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
        self._attempts = meter.create_counter("stepwell.attempts", "{attempt}", "Attempts at nodes")
        self._batch = meter.create_histogram("stepwell.batch.size", "{moment}", "Moments a commit")
        self._lost = meter.create_counter("stepwell.fences.lost", "{moment}", "Refused moments")
        self._backlog = meter.create_gauge("stepwell.backlog.age", "s", "The oldest due run's wait")
        self._lag = meter.create_gauge("stepwell.receiver.lag", "s", "The age of what was read")

    @contextlib.contextmanager
    def starting(self, scope: str, flow: str, ids: Sequence[str]) -> Iterator[str | None]:
        """For clients: the span of a start. It gives the trace context that the runs store."""
        which = {"stepwell.run_id": ids[0]} if len(ids) == 1 else {}
        attributes = {"stepwell.scope": scope, "stepwell.flow": flow, **which}
        with self._span(f"start {flow}", None, trace.SpanKind.PRODUCER, attributes) as span:
            yield _trace_of(span)

    async def attempting(
        self, task: Task, run: Callable[[], Awaitable[AttemptReport]]
    ) -> AttemptReport:
        """For workers: `run` an attempt in its span."""
        visit = task.visit
        where = {"stepwell.flow": task.run.flow, "stepwell.node": visit.node}
        which = {"stepwell.scope": task.run.scope, "stepwell.run_id": task.run.id}
        name = f"{'node' if visit.undoes is None else 'undo'} {visit.node}"
        # From an empty context: the worker's own span is not this run's.
        headers = dict(zip(_HEADERS, (task.run.trace or "").split(" ", 1), strict=False))
        parent = _PROPAGATOR.extract(headers, Context())
        attributes = {**where, **which, "stepwell.attempt": visit.attempt}
        with (
            self._span(name, parent, trace.SpanKind.CONSUMER, attributes) as span,
            trace.use_span(span),
        ):
            report = await run()
            result = report.result
            if result.failure:
                span.set_status(trace.StatusCode.ERROR, result.failure.type)
        with _harmless():
            self._attempts.add(1, {**where, "stepwell.failed": result.failure is not None})
        if result.wait and result.wait.calls:
            calls = attrs.evolve(result.wait.calls, trace=_trace_of(span))
            report.result = attrs.evolve(result, wait=attrs.evolve(result.wait, calls=calls))
        return report

    @contextlib.contextmanager
    def _span(
        self, name: str, parent: Context | None, kind: trace.SpanKind, attributes: Mapping[str, Any]
    ) -> Iterator[trace.Span]:
        span: trace.Span = trace.INVALID_SPAN
        with _harmless():
            span = self._tracer.start_span(name, parent, kind, attributes)
        try:
            yield span
        except Exception as error:
            span.set_status(trace.StatusCode.ERROR, type(error).__name__)
            raise
        finally:
            with _harmless():
                span.end()

    @_harmless()
    def committed(self, verdicts: Sequence[object]) -> None:
        """For workers: count a group commit."""
        self._batch.record(len(verdicts))
        for fence, count in Counter(filter(None, map(_FENCES.get, verdicts))).items():
            self._lost.add(count, {"stepwell.fence": fence})

    @_harmless()
    def claimed(self, backlog_age: float) -> None:
        """For workers: note the backlog that a claim has left."""
        self._backlog.set(backlog_age)

    @_harmless()
    def received(self, source: str, stream: str, age: float) -> None:
        """For receivers: note the age of what has been read."""
        self._lag.set(age, {"stepwell.source": source, "stepwell.stream": stream})


def _trace_of(span: trace.Span) -> str | None:
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier, trace.set_span_in_context(span))
    return " ".join(carrier[name] for name in _HEADERS if name in carrier) or None
