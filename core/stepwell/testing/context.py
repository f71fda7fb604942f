"""A `ctx` for calling one node by hand."""

import contextlib
import types
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import attrs

from stepwell.client.clients import DEFAULT_SCOPE
from stepwell.errors import Failure
from stepwell.execution.context import ATTEMPT, Context
from stepwell.execution.items import stored_item
from stepwell.machine import Run, Task
from stepwell.machine.model.run import Visit
from stepwell.times import instant
from stepwell.values.containers import ANY
from stepwell.values.shape import Shape

DEFAULT_NOW = datetime(2030, 1, 1, tzinfo=UTC)


@attrs.frozen
class _Lists:
    published: list[tuple[str, Any]]
    emitted: list[Any]

    def publish(self, stream: str, value: object, shape: Shape) -> None:
        stored_item(shape, value)
        self.published.append((stream, value))

    def emit(self, value: object) -> None:
        self.emitted.append(stored_item(ANY, value)[0])


def make_context(
    *,
    resources: Any = None,
    config: Any = None,
    run_id: str = "run",
    scope: str = DEFAULT_SCOPE,
    node: str = "node",
    attempt: int = 1,
    now: datetime = DEFAULT_NOW,
    error: Failure | None = None,
    published: list[tuple[str, Any]] | None = None,
    emitted: list[Any] | None = None,
) -> Context[Any]:
    """A `ctx` to pass to a node's function. Its `key` depends only on `scope` and `run_id`.

    What the node publishes, as (stream, value), and emits is checked and added to those lists.
    """
    outlet = _Lists([] if published is None else published, [] if emitted is None else emitted)
    task = Task(Run(scope, run_id), Visit(node, 1, error, attempt=attempt))
    return Context(task, instant("now", now), config, resources, outlet)


@contextlib.contextmanager
def in_context(ctx: Context[Any]) -> Iterator[None]:
    """Have `context()` give `ctx`, for calling a step's function by hand."""
    token = ATTEMPT.set(types.SimpleNamespace(context=lambda: ctx))
    try:
        yield
    finally:
        ATTEMPT.reset(token)
