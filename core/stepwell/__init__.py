"""Durable workflows: graphs of plain functions over one typed state."""

from stepwell import errors, events, reducers
from stepwell.errors import Fail, Failure, RunFailed, StepwellError
from stepwell.graph.flow import Flow
from stepwell.graph.parts import END, START, Signal
from stepwell.graph.refs import changed, exists, refs
from stepwell.graph.retry import Retry
from stepwell.graph.returns import Ask, Replace, Route, Sleep, Wait
from stepwell.runtime.context import Context
from stepwell.runtime.descriptions import Description, HistoryEntry, Question, Waiting
from stepwell.runtime.handle import AsyncHandle, Handle
from stepwell.values.custom import register_type

__all__ = [
    "END",
    "START",
    "Ask",
    "AsyncHandle",
    "Context",
    "Description",
    "Fail",
    "Failure",
    "Flow",
    "Handle",
    "HistoryEntry",
    "Question",
    "Replace",
    "Retry",
    "Route",
    "RunFailed",
    "Signal",
    "Sleep",
    "StepwellError",
    "Wait",
    "Waiting",
    "changed",
    "errors",
    "events",
    "exists",
    "reducers",
    "refs",
    "register_type",
]
