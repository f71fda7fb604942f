"""`@step`: a function of any signature whose calls a workflow awaits. It is an activity."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    Never,
    ParamSpec,
    Protocol,
    TypeVar,
    overload,
)

import attrs

from stepwell.errors import InvalidArgument, InvalidFlow
from stepwell.graph.activity import ACTIVITY_OPTIONS, INPUT, OUTPUT, Activity
from stepwell.graph.awaiting import SEGMENT
from stepwell.graph.compiler import Program
from stepwell.graph.flow import Definition, caller_names
from stepwell.graph.limit import Limit
from stepwell.graph.parts import is_async
from stepwell.graph.retry import Retry
from stepwell.graph.returns import Call
from stepwell.graph.upgrades import Upgrade
from stepwell.times import Duration
from stepwell.values.annotations import Shapes
from stepwell.values.shape import Unstorable
from stepwell.workflows.arguments import RETURN, Arguments, Parameters
from stepwell.workflows.frames.catalog import Catalog
from stepwell.workflows.frames.failures import dump_exception

P = ParamSpec("P")
R = TypeVar("R")
_OPTIONS = {*ACTIVITY_OPTIONS, "undo", "undo_retry", "undo_on_failure"}


class Function(Definition[dict[str, Any], R], Generic[P, R]):
    """What steps and workflows share. Their input is their arguments, by name."""

    function: Callable[..., Any]
    parameters: Parameters

    if TYPE_CHECKING:
        # An item of a `Map` is the function's one argument, and never its input by name.
        def _result_for(self, input: Never, /) -> R: ...  # type: ignore[override]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Make a call, which runs when a workflow awaits it or a client starts it."""
        call = Call(self, self.parameters.bind(args, kwargs))
        if segment := SEGMENT.get():
            segment.made(call)
        return call

    def __set_name__(self, owner: type, name: str) -> None:
        if next(iter(self.parameters.signature.parameters), None) in ("self", "cls"):
            raise InvalidArgument(
                f"{owner.__name__}.{name} is a method, and `self` cannot be stored; make it a "
                "function, and take what it needs from context().resources"
            )

    def input_for(self, value: Any) -> Any:
        """The input for one item of a `Map`, which is the function's one argument."""
        return self.parameters.bind((value,), {})

    @functools.cached_property
    def hints(self) -> dict[str, Any]:
        """The types of its parameters and of its result."""
        try:
            return self.parameters.hints(self._parts.namespace)
        except Unstorable as error:
            raise InvalidFlow(self.name, [str(error)]) from None

    def _arguments(self, shapes: Shapes) -> Arguments:
        try:
            return Arguments(self.parameters, self.hints, shapes)
        except Unstorable as error:
            raise InvalidFlow(self.name, [str(error)]) from None


class Step(Function[P, R], Activity[dict[str, Any], R]):
    """What `@step` makes of a function. Calling it makes a `Call`, and runs nothing."""

    def __init__(
        self, function: Callable[..., Any], name: str, namespace: Mapping[str, Any], **options: Any
    ) -> None:
        self.parameters, self.undo = Parameters(function, name), options.get("undo")
        if self.undo is not None:
            _check_undo(name, self.undo, self.parameters)
            options["undo"] = self.as_undo(self.undo)
        vars(node := self.as_node(function))["step"] = self
        Activity.__init__(self, node, name, None, namespace, **options)
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __repr__(self) -> str:
        return f"<step {self.name!r}>"

    def compile(self) -> Program:
        """Check its annotations, and raise `InvalidFlow` for any fault. First use does this."""
        if self._program is None:
            arguments = self._arguments(Shapes(self._parts.namespace))
            self._types, self.arguments = {INPUT: arguments, OUTPUT: self.hints[RETURN]}, arguments
            describe = functools.partial(
                dump_exception, Catalog.of(self, {}, self._parts.namespace)
            )
            self._program = attrs.evolve(super().compile(), describe_error=describe)
        return self._program

    def as_node(self, function: Callable[..., Any]) -> Callable[[Any], Any]:
        """The step's function, or a stub for it, as a function of its input."""
        return _Adapter(function, functools.partial(self.parameters.call, function))

    def as_undo(self, undo: Callable[..., Any]) -> Callable[[Any], Any]:
        """An undo function as one of the activity's state."""
        return _Adapter(undo, lambda state: self.parameters.call(undo, state.input, state.output))

    def run_plainly(self, input: Any) -> Any:
        """For a call that is awaited outside a workflow."""
        return self.parameters.call(self.function, input)


class _Adapter(functools.partial[Any]):
    """Calls `call` with one value. It has the place of `function`, and is async if that is."""

    def __new__(cls, function: Callable[..., Any], call: Callable[[Any], Any]) -> "_Adapter":
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidArgument(f"{function!r} is a generator; return a list instead")
        adapter = super().__new__(cls, call)
        vars(adapter).update(
            __wrapped__=function, __signature__=_OF_ONE, is_async=is_async(function)
        )
        return adapter


_OF_ONE = inspect.signature(lambda input: None)


def _check_undo(name: str, undo: Any, parameters: Parameters) -> None:
    try:
        signature = Parameters(undo, name).signature
        parameters.call(
            signature.bind, {name: {} for name in parameters.signature.parameters}, None
        )
    except (TypeError, InvalidArgument):
        wanted = ", ".join(["result", *parameters.signature.parameters])
        raise InvalidArgument(f"the undo of step {name!r} must take ({wanted})") from None


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Step[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Step[P, R]: ...


@overload
def step(function: Callable[P, Coroutine[Any, Any, R]], /) -> Step[P, R]: ...
@overload
def step(function: Callable[P, R], /) -> Step[P, R]: ...
@overload
def step(
    *,
    name: str | None = ...,
    retry: Retry | None = ...,
    timeout: Duration | None = ...,
    effect: Literal["once"] | None = ...,
    safe_errors: Sequence[type[BaseException]] | type[BaseException] = ...,
    undo: Callable[..., object] | None = ...,
    undo_retry: Retry | None = ...,
    undo_on_failure: bool = ...,
    limits: Limit | Sequence[Limit] = ...,
    version: str | None = ...,
    upgrade: Upgrade | None = ...,
    max_bytes: int = ...,
) -> _Decorator: ...
def step(function: Any = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Make a function a step, whose result is stored before the workflow that awaits it goes on.

    Its annotations are the types of its arguments and its result, and it gets copies of them. The
    options are a node's and an activity's. `undo` gets the result, and then the step's arguments.
    """
    namespace = caller_names()
    if unknown := options.keys() - _OPTIONS:
        raise InvalidArgument(f"a step has no option {min(unknown)!r}")

    def make(function: Callable[..., Any]) -> Step[Any, Any]:
        if not callable(function):
            raise InvalidArgument(f"a step is a function, not {function!r}; a name is name=")
        if (chosen := name or getattr(function, "__name__", "<lambda>")) == "<lambda>":
            raise InvalidArgument(f"{function!r} has no name: give the step one with name=")
        return Step(function, chosen, namespace, **options)

    return make if function is None else make(function)
