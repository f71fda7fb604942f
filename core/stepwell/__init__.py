"""Durable workflows: ordinary functions, or graphs of them, that are never replayed."""

import importlib
from typing import TYPE_CHECKING

from stepwell import errors, reducers
from stepwell.errors import ChildFailure, Fail, Failure, RunCancelled, RunFailed, StepwellError
from stepwell.graph.activity import Activity, activity
from stepwell.graph.flow import Definition, Flow
from stepwell.graph.limit import Limit
from stepwell.graph.outline import Outline, OutlineEdge
from stepwell.graph.parts import END, START, Signal, Terminal
from stepwell.graph.refs import changed, exists, refs
from stepwell.graph.retry import Retry
from stepwell.graph.returns import All, Ask, Call, Map, Replace, Route, Sleep, Wait, labelled
from stepwell.values.custom import register_type

if TYPE_CHECKING:
    from stepwell import events
    from stepwell.client.descriptions import (
        Counts,
        Description,
        Evidence,
        HistoryEntry,
        Question,
        SourceLine,
        Suspension,
        Waiting,
    )
    from stepwell.client.feed import Committed, FeedEntry
    from stepwell.client.handles import AsyncHandle, Handle
    from stepwell.client.items import Emitted, Item
    from stepwell.client.receivers import AsyncReceiver, Receiver
    from stepwell.client.schedules import AsyncScheduleHandle, ScheduleDescription, ScheduleHandle
    from stepwell.client.search import RunSummary
    from stepwell.client.streams import AsyncStream, Stream
    from stepwell.execution.context import Context, context
    from stepwell.execution.survey import FlowReport, Obstacle
    from stepwell.machine.model.run import Origin
    from stepwell.machine.status import Status
    from stepwell.workflows.steps import Step, step
    from stepwell.workflows.workflow import Workflow, workflow
else:
    _CLIENT = (
        "descriptions",
        "feed",
        "handles",
        "items",
        "receivers",
        "schedules",
        "search",
        "streams",
    )
    _PARTS = (
        "workflows.steps",
        "workflows.workflow",
        "execution.context",
        *(f"client.{module}" for module in _CLIENT),
        "execution.survey",
    )

    def __getattr__(name: str) -> object:
        """Declaring flows needs none of the engine, so its names are imported on first use."""
        if name == "events":
            return importlib.import_module("stepwell.events")
        for part in _PARTS if name in __all__ else ():
            if found := getattr(importlib.import_module(f"stepwell.{part}"), name, None):
                return globals().setdefault(name, found)
        raise AttributeError(f"module 'stepwell' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "END",
    "START",
    "Activity",
    "All",
    "Ask",
    "AsyncHandle",
    "AsyncReceiver",
    "AsyncScheduleHandle",
    "AsyncStream",
    "Call",
    "ChildFailure",
    "Committed",
    "Context",
    "Counts",
    "Definition",
    "Description",
    "Emitted",
    "Evidence",
    "Fail",
    "Failure",
    "FeedEntry",
    "Flow",
    "FlowReport",
    "Handle",
    "HistoryEntry",
    "Item",
    "Limit",
    "Map",
    "Obstacle",
    "Origin",
    "Outline",
    "OutlineEdge",
    "Question",
    "Receiver",
    "Replace",
    "Retry",
    "Route",
    "RunCancelled",
    "RunFailed",
    "RunSummary",
    "ScheduleDescription",
    "ScheduleHandle",
    "Signal",
    "Sleep",
    "SourceLine",
    "Status",
    "Step",
    "StepwellError",
    "Stream",
    "Suspension",
    "Terminal",
    "Wait",
    "Waiting",
    "Workflow",
    "activity",
    "changed",
    "context",
    "errors",
    "events",
    "exists",
    "labelled",
    "reducers",
    "refs",
    "register_type",
    "step",
    "workflow",
]
