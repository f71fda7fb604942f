"""What an operation may yield to a transport, and the loop that feeds it the replies."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import attrs

from stepwell.client.ops import Op
from stepwell_postgres import sql

Rows: TypeAlias = list[tuple[Any, ...]]


@attrs.define
class Query:
    """One statement, which commits by itself. The reply is its rows.

    `{schema}` in `sql` stands for the schema. A transport sends it again if the connection fails,
    so it must be safe to repeat.
    """

    sql: str
    params: tuple[Any, ...] = ()
    best_effort: bool = False
    """Try once, and give no rows if that fails."""


def call(function: str, *params: Any) -> Query:
    """A call of one of the functions in `sql/`."""
    return Query(_call_sql(function, len(params)), params)


@functools.cache
def _call_sql(function: str, count: int) -> str:
    return f"select * from {{schema}}.{function}_{sql.version()}({', '.join(['%s'] * count)})"


def array(words: Iterable[str]) -> str:
    """The literal of an array whose items need no quotes."""
    return "{" + ",".join(words) + "}"


@attrs.define
class Transaction:
    """Run the queries of `op()` in one transaction. The reply is what the operation returns."""

    op: Callable[[], Op[Any]]


@attrs.define
class Batch:
    """Run `op(items)`, which returns a list as long as `items`. That list is the reply.

    `AsyncClient` may put the items of several callers into one call, if their `scope` is equal.
    """

    op: Callable[[list[Any]], Op[list[Any]]]
    items: list[Any]
    size: int = 0
    scope: str | None = None


MOST_ITEMS = 1_000
MOST_BYTES = 4 * 2**20
"""A batch takes no more once it has either."""


@attrs.define
class InTransaction:
    """Run `op` in the caller's transaction. The reply is what it returns."""

    connection: object
    op: Op[Any]


@attrs.define
class Watch:
    """Park until `probe` has a reply for `subject`. Raises `TimeoutError` after `timeout`.

    A probe takes many subjects, and gives replies by their positions. It is run at once, whenever
    `hint` is heard, and at each poll. A `label` is logged if only a poll finds the reply.
    """

    hint: str
    probe: Callable[[list[Any]], Op[Mapping[int, Any]]]
    subject: Hashable
    timeout: float | None
    label: str = ""


T = TypeVar("T")


def perform(op: Op[T], reply_to: Callable[[Any], Any]) -> T:
    """Run an operation to its end. What a request raises is raised inside the operation."""
    resume: Callable[[Any], Any] = op.send
    reply = None
    while True:
        try:
            request = resume(reply)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            resume, reply = op.send, reply_to(request)
        except Exception as error:
            resume, reply = op.throw, error


async def perform_async(op: Op[T], reply_to: Callable[[Any], Any]) -> T:
    resume: Callable[[Any], Any] = op.send
    reply = None
    while True:
        try:
            request = resume(reply)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            resume, reply = op.send, await reply_to(request)
        except Exception as error:
            resume, reply = op.throw, error
