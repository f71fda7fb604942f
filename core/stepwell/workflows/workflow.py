"""`@workflow`: an async function that is a flow."""

import functools
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Protocol, overload

import attrs

from stepwell.errors import InvalidArgument
from stepwell.graph.compiler import Program
from stepwell.graph.flow import Flow, caller_names
from stepwell.graph.limit import Limit
from stepwell.graph.upgrades import Upgrade
from stepwell.values.annotations import Shapes
from stepwell.workflows.arguments import Parameters
from stepwell.workflows.compiler.program import compile_workflow
from stepwell.workflows.compiler.source import Source
from stepwell.workflows.steps import Function, P, R

_OPTIONS = {"version", "upgrade", "limits", "max_bytes", "max_unread", "max_steps"}
_NO_END = 2**53
"""A workflow's loop may go on for years, so by default its steps are not limited."""


class Workflow(Function[P, R]):
    """What `@workflow` makes of a function. Calling it makes a `Call`, and runs nothing."""

    def __init__(
        self, function: Callable[..., Any], name: str, namespace: Mapping[str, Any], **options: Any
    ) -> None:
        # The source is read now. By the first use, a deploy may have replaced the file.
        self._source = Source.of(function, name)
        options.setdefault("max_steps", _NO_END)
        flow = Flow(name, object, **options)
        super().__init__(attrs.evolve(flow._parts, namespace=namespace))
        functools.update_wrapper(self, function, updated=())
        self.function, self.parameters = function, Parameters(function, name)

    def __repr__(self) -> str:
        return f"<workflow {self.name!r}>"

    def compile(self) -> Program:
        """Check the function, and raise `InvalidFlow` with all its faults. First use does this."""
        if self._program is None:
            shapes = Shapes(self._parts.namespace)
            arguments = self._arguments(shapes)
            self._program = compile_workflow(self, self._parts, self._source, arguments, shapes)
        return self._program


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Workflow[P, R]: ...


@overload
def workflow(function: Callable[P, Coroutine[Any, Any, R]], /) -> Workflow[P, R]: ...
@overload
def workflow(
    *,
    name: str | None = ...,
    version: str | None = ...,
    upgrade: Upgrade | None = ...,
    limits: Limit | Sequence[Limit] = ...,
    max_bytes: int = ...,
    max_unread: int = ...,
    max_steps: int = ...,
) -> _Decorator: ...
def workflow(function: Any = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Make an async function a flow, which goes on after a crash from its last durable await.

    Its state is its position and the locals that it will still read. Nothing is replayed. The
    options are a flow's; `upgrade` converts the locals, by name.
    """
    namespace = caller_names()
    if unknown := options.keys() - _OPTIONS:
        raise InvalidArgument(f"a workflow has no option {min(unknown)!r}")

    def make(function: Callable[..., Any]) -> Workflow[Any, Any]:
        return Workflow(function, name or getattr(function, "__name__", ""), namespace, **options)

    return make if function is None else make(function)
