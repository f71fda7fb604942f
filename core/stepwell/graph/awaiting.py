"""What happens when a call or a wait is awaited by other code than a workflow's own."""

import inspect
import sys
from collections.abc import Generator
from contextvars import ContextVar
from typing import Any, Protocol

from stepwell.errors import InvalidWorkflow


class RunningSegment(Protocol):
    """A workflow's code between two durable awaits."""

    def made(self, call: Any) -> None:
        """The call must be awaited, started or kept before the next durable await."""

    def used(self, call: Any) -> None: ...

    def refuse(self, problem: str, place: str) -> InvalidWorkflow:
        """Fail the run, even if its code catches the error that this returns."""


SEGMENT: ContextVar[RunningSegment | None] = ContextVar("stepwell_segment", default=None)


def await_elsewhere(awaited: Any, what: str) -> Generator[Any, Any, Any]:
    """A compiled workflow never awaits a durable thing itself: it leaves the function there."""
    if segment := SEGMENT.get():
        caller = sys._getframe(2)
        is_wrapped = caller.f_globals.get("__name__", "").startswith("asyncio")
        place = "" if is_wrapped else f"{caller.f_code.co_filename}:{caller.f_lineno}"
        raise segment.refuse(not_durable_here(what, is_wrapped=is_wrapped), place)
    run = getattr(getattr(awaited, "target", None), "run_plainly", None)
    if run is None:
        raise InvalidWorkflow(
            f"{what} can be awaited only in a @workflow; a node returns it, and client.start() "
            "takes the call of a workflow"
        )
    return _plainly(run, awaited.input)


def not_durable_here(what: str, *, is_wrapped: bool) -> str:
    if is_wrapped:
        return (
            f"{what} is given to asyncio, which would run it without storing anything; write "
            "`await All([...])` for several at once, and timeout= on the step or the wait"
        )
    return (
        f"{what} is awaited where the workflow cannot stop: in a plain helper, a generator or an "
        "open `with` block. Make a helper a @workflow or a @step, and close the block before"
    )


def _plainly(run: Any, input: object) -> Generator[Any, Any, Any]:
    result = run(input)
    return (yield from result.__await__()) if inspect.isawaitable(result) else result
