"""What all of a handle's operations share."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from stepwell.client.ops import Op
from stepwell.client.store import Header, LoadedRun, Store, existing
from stepwell.errors import RunNotFound
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.machine import Moment, decide
from stepwell.machine.model.commands import Command

S = TypeVar("S")
O = TypeVar("O")  # noqa: E741


class _Adopted(Exception):
    """The run moved to another graph while a command was being made for it."""


class BaseHandle(Generic[S, O]):
    """Given the flow, a handle takes and gives its Python types. Given only its name, JSON."""

    def __init__(
        self,
        store: Store,
        drive: Callable[[Op[Any]], Any],
        scope: str,
        id: str,
        flow: Program | str,
        *,
        created: bool = False,
    ) -> None:
        self._store, self._drive = store, drive
        self._program = None if isinstance(flow, str) else flow
        self.flow = flow if isinstance(flow, str) else flow.graph.name
        self.scope, self.id = scope, id
        self.created = created
        """Whether the `start` that gave this handle made the run."""

    def __repr__(self) -> str:
        return f"<run {self.id!r} of {self.flow!r} in scope {self.scope!r}>"

    def _relative(self, id: str, flow: Program | str) -> Self:
        return type(self)(self._store, self._drive, self.scope, id, flow)

    def _found(self, header: Header | None) -> Header:
        header = existing(header, self.scope, self.id)
        if header.flow != self.flow:
            raise RunNotFound(f"run {self.id!r} is of {header.flow!r}, not {self.flow!r}")
        return header

    def _header(self) -> Op[Header]:
        return self._found((yield from self._store.header(self.scope, self.id)))

    def _load(self) -> Op[LoadedRun]:
        [loaded] = yield from self._store.load(self.scope, [self.id])
        self._found(Header.of(loaded.run) if loaded else None)
        assert loaded
        return loaded

    def _graph(self, fingerprint: str) -> Op[Graph]:
        if self._program and self._program.graph.fingerprint == fingerprint:
            return self._program.graph
        return (yield from self._store.graph(fingerprint))

    def _command(self, make: Callable[[Graph, LoadedRun], Command]) -> Op[bool]:
        """Decide and commit what `make` gives for the run as it then is. False if no change."""
        while True:
            loaded = yield from self._load()
            graph = yield from self._graph(loaded.run.fingerprint)

            def decision(fresh: LoadedRun, graph: Graph = graph) -> Moment:
                if fresh.run.fingerprint != graph.fingerprint:
                    raise _Adopted
                return decide(graph, fresh.run, make(graph, fresh), fresh.now)

            try:
                decision(loaded)  # Most refusals need no lock.
                return (yield from self._store.command(graph, loaded, decision))
            except _Adopted:
                continue
