"""Handles on runs. Each method is written once, as an operation on a store."""

from collections.abc import Collection, Mapping
from typing import Any, Self, Unpack, overload

from typing_extensions import TypeVar

from stepwell.client.descriptions import HistoryEntry
from stepwell.client.handles import answers, commands, past, reads
from stepwell.client.handles.base import BaseHandle, O, S
from stepwell.client.handles.following import HistorySource, OutputSource
from stepwell.client.items import Emitted
from stepwell.client.ops import awaiting, blocking
from stepwell.client.options import StartArguments
from stepwell.client.receivers import AsyncReceiver, Receiver
from stepwell.graph.flow import Definition
from stepwell.graph.parts import Signal

V = TypeVar("V")
ChildState = TypeVar("ChildState", default=Any)
ChildOutput = TypeVar("ChildOutput", default=Any)


class Handle(BaseHandle[S, O]):
    """A run, from `Runner` or `Client`. It has `id`, `scope`, `flow` and `created`."""

    result = blocking(reads.result)
    describe = blocking(reads.describe)
    history = blocking(reads.history)
    questions = blocking(answers.questions)
    answer = blocking(answers.answer)
    cancel = blocking(commands.cancel)
    terminate = blocking(commands.terminate)
    suspend = blocking(commands.suspend)
    release = blocking(commands.release)
    resolve = blocking(commands.resolve)
    state_at = blocking(past.state_at)
    retry = blocking(past.retry)
    export = blocking(past.export)

    @overload
    def signal(
        self, signal: Signal[None] | str, *, id: str | None = None, conn: Any = None
    ) -> bool: ...
    @overload
    def signal(
        self, signal: Signal[V] | str, value: V, *, id: str | None = None, conn: Any = None
    ) -> bool: ...
    def signal(
        self, signal: Signal | str, value: Any = None, *, id: str | None = None, conn: Any = None
    ) -> bool:
        """Send a signal, which is stored when this returns, or with `conn` when the caller commits.

        Returns False if a signal with this `id` and content was sent before.
        """
        return self._drive(commands.signal(self, signal, value, id=id, conn=conn))  # type: ignore[no-any-return]

    def fork(
        self,
        revision: int,
        *,
        writes: Mapping[Any, Any] | None = None,
        id: str | None = None,
        accept: Collection[str] | str = (),
        **options: Unpack[StartArguments],
    ) -> Self:
        """Start a new run from where this one stood at `revision`, after `writes` like a node's.

        It has keys and children of its own, and undoes only what it does itself. It takes this
        run's labels, priority and `at`, unless others are given.

        Raises `CannotFork` if it would take as done a node that has been undone since, or could
        repeat a once-effect, unless `accept` names each such node.
        """
        return self._drive(past.fork(self, revision, writes, id, accept, options))  # type: ignore[no-any-return]

    def watch(self, *, after: int = 0) -> Receiver[HistoryEntry]:
        """The run's moments after a revision, as they commit, until it ends."""
        return Receiver(self._store, self._drive, HistorySource(self, after))

    def stream(self, *, after: int | None = 0) -> Receiver[Emitted]:
        """What the run's nodes emit, after an offset or from the oldest kept, until it ends."""
        return Receiver(self._store, self._drive, OutputSource(self, after))

    def children(
        self, flow: Definition[ChildState, ChildOutput] | str | None = None
    ) -> "list[Handle[ChildState, ChildOutput]]":
        """The run's children, oldest first; with `flow`, only those of that flow or activity.

        The handles use JSON, unless `flow` is the flow itself.
        """
        return self._drive(reads.children(self, flow))  # type: ignore[no-any-return]


class AsyncHandle(BaseHandle[S, O]):
    """A run, from `AsyncClient`: the methods of `Handle`, awaited."""

    result = awaiting(reads.result)
    describe = awaiting(reads.describe)
    history = awaiting(reads.history)
    questions = awaiting(answers.questions)
    answer = awaiting(answers.answer)
    cancel = awaiting(commands.cancel)
    terminate = awaiting(commands.terminate)
    suspend = awaiting(commands.suspend)
    release = awaiting(commands.release)
    resolve = awaiting(commands.resolve)
    state_at = awaiting(past.state_at)
    retry = awaiting(past.retry)
    export = awaiting(past.export)

    @overload
    async def signal(
        self, signal: Signal[None] | str, *, id: str | None = None, conn: Any = None
    ) -> bool: ...
    @overload
    async def signal(
        self, signal: Signal[V] | str, value: V, *, id: str | None = None, conn: Any = None
    ) -> bool: ...
    async def signal(
        self, signal: Signal | str, value: Any = None, *, id: str | None = None, conn: Any = None
    ) -> bool:
        """`Handle.signal`, awaited."""
        return await self._drive(commands.signal(self, signal, value, id=id, conn=conn))  # type: ignore[no-any-return]

    async def fork(
        self,
        revision: int,
        *,
        writes: Mapping[Any, Any] | None = None,
        id: str | None = None,
        accept: Collection[str] | str = (),
        **options: Unpack[StartArguments],
    ) -> Self:
        """`Handle.fork`, awaited."""
        return await self._drive(past.fork(self, revision, writes, id, accept, options))  # type: ignore[no-any-return]

    def watch(self, *, after: int = 0) -> AsyncReceiver[HistoryEntry]:
        """`Handle.watch`, for `async for`."""
        return AsyncReceiver(self._store, self._drive, HistorySource(self, after))

    def stream(self, *, after: int | None = 0) -> AsyncReceiver[Emitted]:
        """`Handle.stream`, for `async for`."""
        return AsyncReceiver(self._store, self._drive, OutputSource(self, after))

    async def children(
        self, flow: Definition[ChildState, ChildOutput] | str | None = None
    ) -> "list[AsyncHandle[ChildState, ChildOutput]]":
        """`Handle.children`, awaited."""
        return await self._drive(reads.children(self, flow))  # type: ignore[no-any-return]
