"""`Runner`: a client and a worker in one, with no database and no real waiting."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from stepwell.client.clients import DEFAULT_SCOPE, BlockingClient, O, S
from stepwell.client.handles import Handle
from stepwell.client.ops import Op
from stepwell.errors import InvalidArgument, RunFailed
from stepwell.format.exports import load_export
from stepwell.graph.flow import Definition, name_of, programs
from stepwell.limits import check_count
from stepwell.machine import Moment
from stepwell.testing.context import DEFAULT_NOW
from stepwell.testing.faults import NodeGiven, node_name
from stepwell.testing.restoring import restore
from stepwell.testing.store import MemoryStore
from stepwell.testing.worker import MemoryWorker
from stepwell.times import Duration, instant, span, to_datetime

T = TypeVar("T")


class Runner(BlockingClient):
    """Runs `flows` in this process. It has the methods of `Client`, and the same handles.

    After every call, all runs go on until they park or end; with `auto=False` only `step`,
    `advance` and `result` move them. Time starts at `now`, and moves only in `advance` and while
    a handle's `result` waits. `stubs` maps a node's function or name, an undo function, an
    activity, or a flow that nodes call, to a function to call instead.
    """

    def __init__(
        self,
        flows: Sequence[Definition[Any, Any]],
        *,
        stubs: Mapping[Any, Callable[..., Any]] | None = None,
        resources: object = None,
        now: datetime = DEFAULT_NOW,
        scope: str = DEFAULT_SCOPE,
        auto: bool = True,
    ) -> None:
        if not isinstance(stubs, Mapping | None):
            raise InvalidArgument("stubs= takes a dict, from what to replace to a function")
        self._worker = MemoryWorker(programs(flows), stubs or {}, resources, instant("now", now))
        self._auto = auto
        super().__init__(MemoryStore(self._worker), self._perform, scope)

    @property
    def now(self) -> datetime:
        """The virtual time."""
        return to_datetime(self._worker.clock)

    def advance(self, time: Duration | datetime = 0) -> None:
        """Move the virtual time by a duration, or to a datetime, running all that falls due."""
        worker = self._worker
        is_time = isinstance(time, datetime)
        until = instant("time", time) if is_time else worker.clock + span("time", time)  # type: ignore[arg-type]
        if until < worker.clock:
            raise InvalidArgument(f"time cannot go back from {self.now} by advance({time!r})")
        while worker.step(until):
            pass
        worker.clock = until

    def step(self, *, until: NodeGiven | None = None) -> Moment | None:
        """Commit one moment of the run that is first in line, and return a copy, or else None.

        With `until`, go on up to the moment that has a result of that node or activity.
        """
        worker = self._worker
        node = None if until is None else node_name(worker.programs.values(), until)
        while (
            (moment := worker.step(worker.clock))
            and node
            and not (moment.events and node in worker.reported)
        ):
            pass
        return copy.deepcopy(moment)

    def crash(
        self, *, before: int | NodeGiven | None = None, after: int | NodeGiven | None = None
    ) -> None:
        """Have the worker die, and another take over, just `before` or `after` a commit.

        That is the next with a result of this node or activity, or for a number n the worker's nth
        from now. Before it, the nodes have run and their results are lost.
        """
        worker, commit = self._worker, after if before is None else before
        if commit is None or (before is not None and after is not None):
            raise InvalidArgument("crash takes exactly one of before= and after=")
        worker.faults.crashes.append(
            (
                "after" if before is None else "before",
                worker.commits + check_count("a commit's number", commit)
                if isinstance(commit, int)
                else node_name(worker.programs.values(), commit),
            )
        )

    def fail(self, node: NodeGiven, *, after: bool = False) -> None:
        """Have the next attempt at a node or an activity raise `Fail` without running.

        With `after` it runs and then raises `ConnectionResetError`, as if a reply were lost.
        """
        faults, name = self._worker.faults, node_name(self._worker.programs.values(), node)
        (faults.lost_results if after else faults.failures).append(name)

    def resolve_effects(self) -> int:
        """Resolve every unknown effect as one who knows the truth would. Returns how many."""
        count = self._worker.resolve_effects()
        if self._auto:
            self.advance()
        return count

    def restart(self, flows: Sequence[Definition[Any, Any]] | None = None) -> None:
        """Forget all but the stored histories, as a new process would. With `flows`, a deploy."""
        self._worker.restart(None if flows is None else programs(flows))
        if self._auto:
            self.advance()

    def load(
        self,
        flow: Definition[S, O] | str,
        export: str | bytes | os.PathLike[str],
        *,
        revision: int | None = None,
    ) -> Handle[S, O]:
        """Take over a run from its `export()`, or a file of that, with the same id and keys.

        With `revision` it stands as it did then, and starts its unfinished children anew. An empty
        runner's time moves to that of the last moment.
        """
        text = Path(export).read_bytes() if isinstance(export, os.PathLike) else export
        if not isinstance(text, str | bytes):
            raise InvalidArgument(f"load takes the text of run.export(), or its Path, not {text!r}")
        run = restore(self._worker, load_export(text), revision, name_of(flow))
        if self._auto:
            self.advance()
        return self.scoped(run.scope).run(flow, run.id)

    def _perform(self, op: Op[T]) -> T:
        try:
            next(op)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        except RunFailed as failed:
            # With the exception itself, a test runner shows the node's source and locals.
            if cause := self._worker.cause(failed):
                failed.__cause__, failed.__notes__ = cause, []
            raise
        finally:
            # A node may call the runner; its own superstep must end first.
            if self._auto and not self._worker.stepping:
                self.advance()
        raise AssertionError("the in-process store has no queries")
