"""The `ctx` that a node may take."""

import logging
from contextvars import ContextVar
from datetime import datetime
from typing import Any, Generic, Protocol

from typing_extensions import TypeVar

from stepwell.errors import Failure, InvalidArgument
from stepwell.execution.inputs import check_own_id
from stepwell.execution.items import shape_of
from stepwell.graph.signatures import NodeContext
from stepwell.logs import SafeLogger
from stepwell.machine import Task
from stepwell.times import to_datetime
from stepwell.values.shape import Shape

R_co = TypeVar("R_co", covariant=True, default=Any)


class Outlet(Protocol):
    def publish(self, stream: str, value: object, shape: Shape) -> None: ...
    def emit(self, value: object) -> None: ...


def log_fields(task: Task) -> dict[str, object]:
    run, visit = task.run, task.visit
    return {"scope": run.scope, "run_id": run.id, "node": visit.node, "attempt": visit.attempt}


class Context(NodeContext, Generic[R_co]):
    """What a node knows about its attempt. The type argument is the type of `resources`."""

    __slots__ = ("_cancelled", "_config", "_now", "_outlet", "_resources", "_task")

    def __init__(self, task: Task, now: int, config: Any, resources: R_co, outlet: Outlet) -> None:
        self._task, self._now, self._config, self._resources = task, now, config, resources
        self._outlet, self._cancelled = outlet, False

    def publish(self, stream: str, value: Any, type: Any = Any) -> None:
        """Add an item to a named stream of the run's scope, when this node's writes commit.

        So it is added exactly once, or not at all. `value` is JSON, or of the storable `type`.
        """
        self._outlet.publish(check_own_id("a stream's name", stream), value, shape_of(type))

    def emit(self, value: Any) -> None:
        """Send JSON to `run.stream()` now, whatever becomes of this attempt. It does not wait."""
        self._outlet.emit(value)

    @property
    def log(self) -> "logging.LoggerAdapter[logging.Logger]":
        """A logger whose records have `scope`, `run_id`, `node` and `attempt`."""
        return SafeLogger(logging.getLogger("stepwell.node"), log_fields(self._task))

    @property
    def run_id(self) -> str:
        """The id of the run."""
        return self._task.run.id

    @property
    def scope(self) -> str:
        """The scope of the run."""
        return self._task.run.scope

    @property
    def node(self) -> str:
        """The name of the node."""
        return self._task.visit.node

    @property
    def attempt(self) -> int:
        """The number of this attempt, from 1. An attempt that a crash cut short is repeated."""
        return self._task.visit.attempt

    @property
    def key(self) -> str:
        """An idempotency key: one UUID for every attempt of this visit, and for no other visit."""
        return self._task.key

    @property
    def now(self) -> datetime:
        """When the attempt began: the database's time, or virtual time under `Runner`."""
        return to_datetime(self._now)

    @property
    def scheduled_at(self) -> datetime | None:
        """The tick of the schedule that started the run, or the `at=` of its start."""
        at = self._task.run.options.at
        return None if at is None else to_datetime(at)

    @property
    def config(self) -> Any:
        """The node's `config=`."""
        return self._config

    @property
    def resources(self) -> R_co:
        """The `resources=` of the worker or the runner."""
        return self._resources

    @property
    def error(self) -> Failure | None:
        """The failure that an error edge brought to this node. In an undo, the run's."""
        return self._task.visit.error

    @property
    def undone_key(self) -> str | None:
        """In an undo: the `key` of the visit that is being undone."""
        undoes = self._task.visit.undoes
        return (
            None if undoes is None or self._task.child is not None else self._task.run.key(undoes)
        )

    @property
    def cancelled(self) -> bool:
        """Whether the node should stop: its run is cancelled, or its attempt is given up."""
        return self._cancelled

    def __repr__(self) -> str:
        return f"Context(run_id={self.run_id!r}, node={self.node!r}, attempt={self.attempt})"


class HasContext(Protocol):
    def context(self) -> Context[Any]: ...


ATTEMPT: ContextVar[HasContext] = ContextVar("stepwell_attempt")


def context() -> Context[Any]:
    """The `ctx` of the step, the node, the undo or the workflow that is running."""
    if (attempt := ATTEMPT.get(None)) is None:
        raise InvalidArgument(
            "context() was called outside a run; in a test, use `with in_context(make_context()):`"
        )
    return attempt.context()
