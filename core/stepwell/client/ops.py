"""Operations, which let one piece of code serve blocking and async callers.

An operation is a generator. It yields whatever its store's transport understands (for PostgreSQL,
queries) and is sent the replies.
"""

import functools
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

T = TypeVar("T")


P = ParamSpec("P")


Op: TypeAlias = Generator[Any, Any, T]


Self = TypeVar("Self")


def blocking(op: Callable[Concatenate[Self, P], Op[T]]) -> Callable[Concatenate[Self, P], T]:
    """An operation as a method of a class whose `_drive` blocks."""

    @functools.wraps(op)
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._drive(op(self, *args, **kwargs))  # type: ignore[no-any-return]

    return method


def awaiting(
    op: Callable[Concatenate[Self, P], Op[T]],
) -> Callable[Concatenate[Self, P], Coroutine[Any, Any, T]]:
    """An operation as a method of a class whose `_drive` is awaited."""

    @functools.wraps(op)
    async def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._drive(op(self, *args, **kwargs))  # type: ignore[no-any-return]

    return method
