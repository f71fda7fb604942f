"""Calls nodes for `Runner`: stubs in place of functions, and async nodes from blocking code."""

import asyncio
import contextlib
import contextvars
import functools
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stepwell.errors import InvalidArgument
from stepwell.execution.attempt import Attempt, Called
from stepwell.execution.threads import Threads
from stepwell.graph.activity import Activity, stand_in
from stepwell.graph.compiler import Program
from stepwell.graph.flow import Flow
from stepwell.graph.parts import Body, Node, identity
from stepwell.machine.model.commands import AttemptReport
from stepwell.workflows.steps import Step
from stepwell.workflows.workflow import Workflow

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
        if isinstance(key, Step):
            for program in (programs.setdefault(key.fingerprint, key.compile()), key.compile()):
                self.bodies[program.nodes[key.name], False] = Body.of(key.as_node(stub))
            return
        if isinstance(key, Workflow):
            self.callees[key.fingerprint] = program = _stand_in(key, stub).compile()
            programs[program.graph.fingerprint] = program
            return
        if self._add_for_steps(programs, key, stub):
            return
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

    def _add_for_steps(
        self, programs: dict[str, Program], key: Any, stub: Callable[..., Any]
    ) -> bool:
        """For a step's name, or its undo. The stub takes the step's own arguments."""
        adapters = (
            node.function for program in programs.values() for node in program.nodes.values()
        )
        found = {}
        for step in filter(None, (getattr(adapter, "step", None) for adapter in adapters)):
            node = step.compile().nodes[step.name]
            if key == step.name:
                found[node, False] = Body.of(step.as_node(stub))
            elif step.undo and identity(key) == identity(step.undo):
                found[node, True] = Body.of(step.as_undo(stub))
        self.bodies |= found
        return bool(found)


def _stand_in(workflow: Workflow[Any, Any], stub: Callable[..., Any]) -> Step[Any, Any]:
    """A step with the name, the parameters and the result of `workflow`."""
    function = functools.wraps(workflow.function)(functools.partial(stub))
    return Step(function, workflow.name, workflow._parts.namespace)


class Caller:
    """Runs one superstep's attempts to their end.

    `def` nodes run on the test's thread, one after another, so that a debugger, a mock and the
    test's transaction work as usual. Async nodes run together on a private loop.

    As on a worker, each attempt starts from the context variables that its driver began with, and
    so sees none that a client or another attempt has set.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._variables = contextvars.copy_context()
        self.threads = Threads()
        weakref.finalize(self, self.threads.close)

    def attempt(self, attempts: list[Attempt]) -> list[tuple[Attempt, AttemptReport]]:
        done: list[tuple[Attempt, AttemptReport]] = []
        later: dict[Attempt, Coroutine[Any, Any, AttemptReport]] = {}
        for attempt in attempts:
            variables, began = self._variables.copy(), time.monotonic()
            called = variables.run(_call, attempt)
            if isinstance(called, AttemptReport):
                done.append((attempt, called))
            else:
                later[attempt] = _finish(attempt, called, variables, time.monotonic() - began)
        if later:
            done += zip(later, self._complete(_gather([*later.values()])), strict=True)
        return done

    def go_on(self, attempt: Attempt, report: AttemptReport) -> AttemptReport:
        """Run the code of a workflow that follows its step."""

        async def in_own_context() -> list[AttemptReport]:
            work = attempt.go_on(report, _NODE_ERRORS)
            return [await asyncio.create_task(work, context=self._variables.copy())]

        return self._complete(in_own_context())[0] if attempt.goes_on(report) else report

    def _complete(self, work: Coroutine[Any, Any, list[AttemptReport]]) -> list[AttemptReport]:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, self._loop.close)
        if asyncio._get_running_loop() is None:
            return self._loop.run_until_complete(work)
        # One thread cannot run two loops.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._loop.run_until_complete, work).result()


def _call(attempt: Attempt) -> Called:
    if loop := asyncio._get_running_loop():
        with _outside(loop):
            return _call(attempt)
    if attempt.timeout is None or (attempt.body and attempt.body.is_async):
        return attempt.call(_NODE_ERRORS)
    return _call_for(attempt, attempt.timeout)


@contextlib.contextmanager
def _outside(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Hide an async test's loop. On a worker a `def` node has none, and may call `asyncio.run`."""
    # Since Python 3.14 the current task is the thread's, and no other loop's can run beside it.
    if task := asyncio.current_task(loop):
        asyncio._leave_task(loop, task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
        if task:
            asyncio._enter_task(loop, task)


def _call_for(attempt: Attempt, timeout: float) -> Called:
    """Call a `def` node on this thread, while another gives the attempt up at its timeout."""
    timeouts: list[AttemptReport] = []
    timer = threading.Timer(
        min(timeout, threading.TIMEOUT_MAX), lambda: timeouts.append(attempt.time_out())
    )
    timer.start()
    try:
        called = attempt.call(_NODE_ERRORS)
    finally:
        timer.cancel()
        timer.join()
    if not timeouts:
        return called
    if isinstance(called, AttemptReport):
        attempt.tell_late(called)
    elif isinstance(called, Coroutine):
        called.close()
    return timeouts[0]


async def _finish(
    attempt: Attempt, called: Called, variables: contextvars.Context, spent: float
) -> AttemptReport:
    running = asyncio.create_task(attempt.finish(called, _NODE_ERRORS), context=variables)
    if attempt.timeout is None:
        return await running
    return await attempt.wait_for(running, attempt.timeout - spent)


async def _gather(attempts: Sequence[Awaitable[AttemptReport]]) -> list[AttemptReport]:
    if len(attempts) == 1:
        return [await attempts[0]]
    return await asyncio.gather(*attempts)
