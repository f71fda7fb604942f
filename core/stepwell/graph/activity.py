"""An activity is a flow of one node, made from a function of one input."""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import (
    Annotated,
    Any,
    Literal,
    Optional,
    Protocol,
    TypeVar,
    get_args,
    get_origin,
    overload,
)

import attrs

from stepwell.errors import InvalidArgument, InvalidFlow
from stepwell.graph.compiler import Program
from stepwell.graph.flow import Definition, Flow, caller_names
from stepwell.graph.limit import Limit
from stepwell.graph.parts import START, Body
from stepwell.graph.retry import Retry
from stepwell.graph.signatures import asks_for_context, module_of, names_for
from stepwell.graph.upgrades import Upgrade
from stepwell.times import Duration
from stepwell.values.annotations import Shapes
from stepwell.values.hints import read_hints, read_signature
from stepwell.values.shape import Misfit, Unstorable

I = TypeVar("I")  # noqa: E741
O = TypeVar("O")  # noqa: E741
INPUT, OUTPUT = "input", "output"
_FLOW_OPTIONS = ("version", "upgrade", "limits", "max_bytes")
ACTIVITY_OPTIONS = {*_FLOW_OPTIONS, "retry", "timeout", "effect", "safe_errors"}


class Activity(Definition[I, O]):
    """What `@activity` makes of a function. Calling it calls the function."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        types: Mapping[str, Any] | None,
        namespace: Mapping[str, Any],
        **options: Any,
    ) -> None:
        """Without `types` for its input and its output, it has those of the function."""
        functools.update_wrapper(self, function, updated=())
        # The state is made when it compiles: annotations may name classes that come later.
        own = {key: options.pop(key) for key in _FLOW_OPTIONS if key in options}
        flow = Flow(name, object, output=OUTPUT, **own)
        flow.edge(START, flow.node(name=name, **options)(function))
        super().__init__(attrs.evolve(flow._parts, input=INPUT, namespace=namespace))
        self.function, self._types = function, types

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<activity {self.name!r}>"

    def compile(self) -> Program:
        """Check its annotations, and raise `InvalidFlow` for any fault. First use does this."""
        if self._program is None:
            shapes = Shapes(self._parts.namespace)
            body = {
                "__annotations__": dict(self._types or _types_of(self.function)),
                "__module__": module_of(self.function),
            }
            try:
                names = names_for(self.function, self._parts.namespace)
                hints = read_hints(type(self.name, (), body), names)
                output = shapes.of(hints[OUTPUT])
            except Unstorable as error:
                raise InvalidFlow(self.name, [str(error)]) from None
            # The field has to be optional, since it is empty until the function has returned.
            try:
                output.encode(None)
            except Misfit:
                self._parts.needed_result = output.name
            body["__annotations__"] = hints | {OUTPUT: Optional[hints[OUTPUT]]}  # noqa: UP045
            self._parts.state = attrs.frozen(type("Activity", (), body | {OUTPUT: None}))
            self._program = attrs.evolve(super().compile(), output=output)
        return self._program


def _types_of(function: Callable[..., Any]) -> dict[str, Any]:
    signature = read_signature(function)
    given = next(iter(signature.parameters.values())).annotation, signature.return_annotation
    types = [Any if annotation is signature.empty else annotation for annotation in given]
    return {INPUT: types[0], OUTPUT: types[1]}


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[[I], Awaitable[O]], /) -> Activity[I, O]: ...
    @overload
    def __call__(self, function: Callable[[I, Any], Awaitable[O]], /) -> Activity[I, O]: ...
    @overload
    def __call__(self, function: Callable[[I], O], /) -> Activity[I, O]: ...
    @overload
    def __call__(self, function: Callable[[I, Any], O], /) -> Activity[I, O]: ...


@overload
def activity(function: Callable[[I], Awaitable[O]], /) -> Activity[I, O]: ...
@overload
def activity(function: Callable[[I, Any], Awaitable[O]], /) -> Activity[I, O]: ...
@overload
def activity(function: Callable[[I], O], /) -> Activity[I, O]: ...
@overload
def activity(function: Callable[[I, Any], O], /) -> Activity[I, O]: ...
@overload
def activity(
    *,
    name: str | None = ...,
    version: str | None = ...,
    upgrade: Upgrade | None = ...,
    limits: Limit | Sequence[Limit] = ...,
    max_bytes: int = ...,
    retry: Retry | None = ...,
    timeout: Duration | None = ...,
    effect: Literal["once"] | None = ...,
    safe_errors: Sequence[type[BaseException]] | type[BaseException] = ...,
) -> _Decorator: ...
def activity(function: Any = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Make a function of `(input)` or `(input, ctx)` a flow of one node, for `Call` and `Map`.

    Its annotations are the types of its input and its result. `version`, `upgrade`, `limits` and
    `max_bytes` are a flow's options, and the others a node's. Its upgrades convert the input.
    """
    namespace = caller_names()
    if unknown := options.keys() - ACTIVITY_OPTIONS:
        raise InvalidArgument(f"an activity has no option {min(unknown)!r}")

    def make(function: Callable[..., Any]) -> Activity[Any, Any]:
        chosen = name or getattr(function, "__name__", "<lambda>")
        try:
            takes_two = Body.of(function, namespace).takes_context
        except InvalidArgument as error:
            problem = str(error).replace("(state", "(input")
            raise InvalidArgument(f"activity {chosen!r}: {problem}") from None
        if chosen == "<lambda>":
            raise InvalidArgument(f"{function!r} has no name: give the activity one with name=")
        if takes_two and not asks_for_context(function, namespace):
            signature = read_signature(function)
            raise InvalidArgument(
                f"activity {chosen!r} must take (input) or (input, ctx), not {signature}; "
                "put several arguments into a tuple or a class"
            )
        return Activity(function, chosen, None, namespace, **options)

    return make if function is None else make(function)


def stand_in(flow: Definition[Any, Any], function: Callable[..., Any]) -> Activity[Any, Any]:
    """An activity with the name, the input and the result of `flow`."""
    parts, output = flow._parts, flow.compile().graph.output
    result = parts.state if output is None else Shapes(parts.namespace).hints(parts.state)[output]
    while get_origin(result) is Annotated:  # Without its reducer.
        result = get_args(result)[0]
    types = {INPUT: parts.state, OUTPUT: result}
    return Activity(function, flow.name, types, parts.namespace, max_bytes=parts.max_bytes)
