"""Observers, logs, spans and metrics."""

import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from stepwell import Call, Retry, Sleep, activity, errors
from stepwell.events import Patched
from stepwell.otel import OpenTelemetry
from tests.support.flows import State, boom, line, result
from tests.support.receiving import receive
from tests.support.waiting import DEADLINE, until


def test_observers_that_raise_hang_or_meddle_change_nothing(db, caplog):
    seen, release = [], threading.Event()

    def meddling(moment):
        for event in moment.events:
            if isinstance(event, Patched):
                event.changes[0].value.clear()
        raise SystemExit

    async def recording(moment):
        seen.append((moment.run_id, moment.flow, moment.revision))

    flow = line(
        lambda s: {"anything": [1]}, lambda s: Sleep(0.05), lambda s: {"trail": [str(s.anything)]}
    )
    with db.worker([flow], observers=[meddling, lambda _: release.wait(DEADLINE), recording]):
        assert result(db.client().start(flow, State(), id="r")).trail == ("[1]",)
        until(lambda: len(seen) == 4 and "failed on run 'r'" in caplog.text)
    release.set()
    assert seen == [("r", "flow", revision) for revision in (2, 3, 4, 5)]


def test_log_records_have_the_run_the_node_and_the_attempt(db, caplog):
    def node(state, ctx):
        return boom(state) if ctx.attempt == 1 else ctx.log.warning("mine", extra={"own": 1})

    flow = line(node, retry=Retry(delay=0))
    db.serve([flow])
    result(db.client(scope="acme").start(flow, State(), id="r"))
    fields = [
        (r.name, r.scope, r.run_id, r.node, r.attempt) for r in caplog.records if hasattr(r, "node")
    ]
    assert fields == [("stepwell", "acme", "r", "n1", 1), ("stepwell.node", "acme", "r", "n1", 2)]
    assert caplog.records[-1].own == 1


def test_spans_link_a_start_its_nodes_and_its_children_across_workers_and_waits(db):
    exporter, reader, traces = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    traces.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = traces.get_tracer("app")
    telemetry = OpenTelemetry(tracer_provider=traces, meter_provider=MeterProvider([reader]))

    @activity(retry=Retry(delay=0))
    def child(text: str, ctx) -> None:
        with tracer.start_as_current_span("query"):
            ctx.publish("news", text)
        assert ctx.attempt == 2, text

    def suspending(state, ctx):
        run.suspend("to lose a fence"), run.release()

    flow = line(lambda state: Sleep(0.01), lambda state: Call(child, "a secret"), suspending)
    client = db.client(telemetry=telemetry)
    with tracer.start_as_current_span("request"):
        run = client.start(flow, State())
    workers = [db.worker([served], telemetry=telemetry) for served in (flow, child)]
    until(lambda: [worker.step() for worker in workers] and run.describe().status == "completed")
    receive(client.stream("news").subscribe())

    spans = exporter.get_finished_spans()
    names = {span.context.span_id: span.name for span in spans}
    assert {(span.name, span.parent and names[span.parent.span_id]) for span in spans} == {
        *[("request", None), ("start flow", "request"), ("node child", "node n2")],
        *[("query", "node child"), *((f"node n{n}", "start flow") for n in (1, 2, 3))],
    }
    assert [s.status.description for s in spans if s.name == "node child"] == [
        "AssertionError",
        None,
    ]
    assert not any("secret" in span.to_json() for span in spans)

    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name[9:]: metric.data.data_points for metric in scope.metrics}
    assert sum(point.value for point in points["attempts"]) == 5
    assert [(p.attributes["stepwell.fence"], p.value) for p in points["fences.lost"]] == [
        ("revision", 1)
    ]
    assert points["receiver.lag"][0].attributes["stepwell.stream"] == "news"
    assert (points["batch.size"][0].max, len(points["backlog.age"])) == (1, 1)


def test_a_provider_that_raises_changes_nothing(db, caplog):
    broken = Mock(
        **{f"{call}.side_effect": RuntimeError for call in ("start_span", "add", "record", "set")}
    )
    for make in ("get_tracer", "get_meter", "create_counter", "create_histogram", "create_gauge"):
        getattr(broken, make).return_value = broken
    telemetry, flow = (
        OpenTelemetry(tracer_provider=broken, meter_provider=broken),
        line(lambda s: {"n": 1}),
    )
    db.serve([flow], telemetry=telemetry)
    assert result(db.client(telemetry=telemetry).start(flow, State())).n == 1
    assert "OpenTelemetry failed" in caplog.text
    with pytest.raises(errors.InvalidArgument):
        db.worker([flow], telemetry=OpenTelemetry)


def test_without_telemetry_opentelemetry_is_not_even_imported():
    code = "import sys, stepwell_postgres; sys.exit('opentelemetry' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_callers_tracestate_reaches_nodes_and_children(db):
    telemetry = OpenTelemetry(tracer_provider=TracerProvider())

    @activity
    def child(_: None) -> str:
        return trace.get_current_span().get_span_context().trace_state.to_header()

    flow = line(lambda state: Call(child, into="text"))
    state = trace.TraceState([("ot", "th:c"), ("vendor", "a b")])
    caller = trace.NonRecordingSpan(trace.SpanContext(1, 2, True, trace.TraceFlags(1), state))
    with db.worker([flow, child], telemetry=telemetry):
        with trace.use_span(caller):
            run = db.client(telemetry=telemetry).start(flow, State())
        assert result(run).text == state.to_header()
