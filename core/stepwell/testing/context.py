"""A `ctx` for calling one node by hand."""

from datetime import UTC, datetime
from typing import Any

from stepwell.errors import Failure
from stepwell.machine import Run, Task
from stepwell.machine.run import Visit
from stepwell.runtime.client import DEFAULT_SCOPE
from stepwell.runtime.context import Context
from stepwell.times import instant

DEFAULT_NOW = datetime(2030, 1, 1, tzinfo=UTC)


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
) -> Context[Any]:
    """A `ctx` to pass to a node's function. Its `key` depends only on `scope` and `run_id`."""
    task = Task(Run(scope, run_id), Visit(node, 1, error, attempt=attempt))
    return Context(task, instant("now", now), config, resources)
