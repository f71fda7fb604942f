"""Calls nodes for `Runner`: stubs in place of functions, and async nodes from blocking code."""

import asyncio
import contextvars
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stepwell.errors import InvalidArgument
from stepwell.execution.attempt import Attempt
from stepwell.execution.threads import Threads
from stepwell.graph.activity import Activity, stand_in
from stepwell.graph.compiler import Program
from stepwell.graph.flow import Flow
from stepwell.graph.parts import Body, Node, identity
from stepwell.machine.model.commands import AttemptReport

# Others, such as KeyboardInterrupt and pytest's own, are meant for the test.
_NODE_ERRORS = (Exception, SystemExit, asyncio.CancelledError)


class Stubs:
    """Functions in place of nodes, undo functions, activities, and flows that nodes call."""

    def __init__(
        self, programs: dict[str, Program], stubs: Mapping[Any, Callable[..., Any]]
    ) -> None:
        """Adds to `programs` what the stubs for activities and flows need."""
        self.bodies: dict[tuple[Node, bool], Body] = {}
        self.callees: dict[str, Program] = {}
        for key, stub in stubs.items():
            try:
                self._add(programs, key, stub)
            except InvalidArgument as error:
                raise InvalidArgument(f"the stub for {key!r}: {error}") from None

    def _add(self, programs: dict[str, Program], key: Any, stub: Callable[..., Any]) -> None:
        body = Body.of(stub)
        if isinstance(key, Flow):
            self.callees[key.fingerprint] = program = stand_in(key, stub).compile()
            programs[program.graph.fingerprint] = program
            return
        if isinstance(key, Activity):
            nodes = programs.setdefault(key.fingerprint, key.compile()).nodes.values()
            self.bodies |= {(node, False): body for node in nodes}
            return
        found = {}
        for node in (node for program in programs.values() for node in program.nodes.values()):
            if node.matches(key):
                found[node, False] = body
            if node.undo and identity(key) == identity(node.undo):
                found[node, True] = body
        if not found:
            raise InvalidArgument("it matches no node of these flows")
        self.bodies |= found


class Caller:
    """Runs one superstep's attempts to their end.

    `def` nodes run on the test's thread, one after another, so that a debugger and a mock work as
    usual; only one with a timeout needs a thread. Async nodes run together on a private loop.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self.threads = Threads()
        weakref.finalize(self, self.threads.close)

    def attempt(self, attempts: list[Attempt]) -> list[tuple[Attempt, AttemptReport]]:
        done: list[tuple[Attempt, AttemptReport]] = []
        later: dict[Attempt, Awaitable[AttemptReport]] = {}
        for attempt in attempts:
            if attempt.timeout is not None:
                later[attempt] = attempt.run()
            elif isinstance(called := attempt.call(_NODE_ERRORS), AttemptReport):
                done.append((attempt, called))
            else:
                later[attempt] = attempt.finish(called, _NODE_ERRORS)
        if later:
            done += zip(later, self._complete(_gather([*later.values()])), strict=True)
        return done

    def _complete(self, work: Coroutine[Any, Any, list[AttemptReport]]) -> list[AttemptReport]:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, self._loop.close)
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            in_loop = False
        else:
            in_loop = True
        if not in_loop:
            return self._loop.run_until_complete(work)
        # One thread cannot run two loops.
        with ThreadPoolExecutor(1) as thread:
            run = contextvars.copy_context().run
            return thread.submit(run, self._loop.run_until_complete, work).result()


async def _gather(attempts: list[Awaitable[AttemptReport]]) -> list[AttemptReport]:
    if len(attempts) == 1:
        return [await attempts[0]]
    return await asyncio.gather(*attempts)
