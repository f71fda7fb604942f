"""Durable workflows: graphs of plain functions over one typed state."""

from stepwell import errors, events, reducers
from stepwell.errors import ChildFailure, Fail, Failure, RunCancelled, RunFailed, StepwellError
from stepwell.graph.activity import Activity, activity
from stepwell.graph.flow import Definition, Flow
from stepwell.graph.limit import Limit
from stepwell.graph.parts import END, START, Signal
from stepwell.graph.refs import changed, exists, refs
from stepwell.graph.retry import Retry
from stepwell.graph.returns import All, Ask, Call, Map, Replace, Route, Sleep, Wait
from stepwell.runtime.context import Context
from stepwell.runtime.descriptions import (
    Counts,
    Description,
    Evidence,
    HistoryEntry,
    Question,
    Suspension,
    Waiting,
)
from stepwell.runtime.feed import Committed, FeedEntry
from stepwell.runtime.handles import AsyncHandle, Handle
from stepwell.runtime.items import Emitted, Item
from stepwell.runtime.receivers import AsyncReceiver, Receiver
from stepwell.runtime.schedules import AsyncScheduleHandle, ScheduleDescription, ScheduleHandle
from stepwell.runtime.search import RunSummary
from stepwell.runtime.streams import AsyncStream, Stream
from stepwell.values.custom import register_type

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
    "Handle",
    "HistoryEntry",
    "Item",
    "Limit",
    "Map",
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
    "StepwellError",
    "Stream",
    "Suspension",
    "Wait",
    "Waiting",
    "activity",
    "changed",
    "errors",
    "events",
    "exists",
    "reducers",
    "refs",
    "register_type",
]
