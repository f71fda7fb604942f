"""`Worker`: the ways to open, run and stop one."""

import contextlib
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any, Self

import attrs

from stepwell.client.observers import Observer, check_observers
from stepwell.errors import InvalidArgument
from stepwell.execution.attempt import Attempt
from stepwell.execution.telemetry import Telemetry, check_telemetry
from stepwell.graph.flow import Definition, programs
from stepwell.limits import check_count
from stepwell.times import Duration, seconds
from stepwell_postgres.store.identity import StoreOptions
from stepwell_postgres.store.retention import Retention, check_retention
from stepwell_postgres.transport.address import DEFAULT_SCHEMA, Address, Url
from stepwell_postgres.transport.exits import exits_contained
from stepwell_postgres.transport.forks import PerProcess, handlers_not_inherited
from stepwell_postgres.transport.loop_thread import LoopThread
from stepwell_postgres.worker.engine import Engine
from stepwell_postgres.worker.options import Options


@attrs.define
class _Life:
    """A worker in one process. In a forked child it is not open, whatever it was in the parent."""

    engine: Engine | None = None
    thread: LoopThread | None = None
    stop: threading.Event = attrs.Factory(threading.Event)
    on_callers_loop: contextlib.ExitStack = attrs.Factory(contextlib.ExitStack)


class Worker:
    """Runs the nodes and the schedules of `flows`, for every scope, while it is open.

    `with` opens it on a thread of its own, `async with` on the caller's event loop, and `run()`
    in the foreground. It holds up to `concurrency` runs at once, each under a `lease` that it
    renews; if it dies, others take its runs when their leases end. `def` nodes run on `executor`,
    or on threads of its own. Closing gives running nodes most of `grace` to finish.

    It uses up to `connections` connections, one more for leases, and one that listens for hints,
    to `listen_url` if that is given. Without hints it finds work every `poll`.

    Each of `observers` is called with the moments that this worker commits, as a best effort.
    With `retention` it also prunes the whole store.
    """

    def __init__(
        self,
        url: Url,
        flows: Sequence[Definition[Any, Any]],
        *,
        resources: object = None,
        concurrency: int = 100,
        lease: Duration = 30.0,
        executor: Executor | None = None,
        grace: Duration = 25.0,
        schema: str = DEFAULT_SCHEMA,
        options: StoreOptions | None = None,
        connections: int = 4,
        poll: Duration = 1.0,
        listen_url: Url | None = None,
        observers: Sequence[Observer] = (),
        telemetry: Telemetry | None = None,
        retention: Retention | None = None,
    ) -> None:
        if isinstance(executor, ProcessPoolExecutor) or not isinstance(executor, Executor | None):
            raise InvalidArgument("executor= takes a thread pool; for more cores, run more workers")
        self._options = Options(
            address=Address(url, schema),
            store=options,
            listen=Address(listen_url or url, schema),
            programs=programs(flows),
            resources=resources,
            executor=executor,
            concurrency=check_count("concurrency", concurrency),
            connections=check_count("connections", connections),
            lease=seconds("lease", lease),
            poll=seconds("poll", poll),
            grace=seconds("grace", grace, zero=True),
            observers=check_observers(observers),
            telemetry=check_telemetry(telemetry),
            retention=check_retention(retention),
        )
        self._lives = PerProcess(_Life)

    @property
    def _engine(self) -> Engine | None:
        return self._lives.get().engine

    @property
    def _thread(self) -> LoopThread | None:
        return self._lives.get().thread

    @property
    def _stop(self) -> threading.Event:
        return self._lives.get().stop

    async def __aenter__(self) -> Self:
        await self._open(by_hand=False)
        self._lives.get().on_callers_loop.enter_context(exits_contained(Engine, Attempt))
        return self

    async def __aexit__(self, *_: object) -> None:
        life = self._lives.get()
        engine, life.engine = life.engine, None
        with life.on_callers_loop:
            if engine:
                await engine.close()

    def __enter__(self) -> Self:
        self._open_on_thread(by_hand=False)
        return self

    def __exit__(self, *_: object) -> None:
        life = self._lives.get()
        thread, life.thread = self._thread, None
        if thread is None:
            return
        try:
            # An async node that blocks the loop must not hold up the exit.
            with contextlib.suppress(TimeoutError):
                thread.submit(self.__aexit__()).result(max(self._options.grace, 1))
        finally:
            life.engine = None
            thread.close()

    def run(self, *, ready: Callable[[], object] | None = None) -> None:
        """Work until SIGTERM, SIGINT or `stop()`, then drain. A second signal acts as usual.

        `ready` is called once the worker is open.
        """
        in_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if in_main else ()
        received: list[int] = []
        # A process that a node forks must still end on SIGTERM, which `multiprocessing` waits for.
        with handlers_not_inherited(*numbers), self, contextlib.ExitStack() as handlers:
            for number in numbers:
                earlier = signal.signal(number, lambda number, _: received.append(number))
                handlers.callback(signal.signal, number, earlier)
            if ready:
                ready()
            # A signal that another thread receives does not end a wait of this one.
            while not received and not self._stop.wait(0.05):
                pass
        self._stop.clear()

    def stop(self) -> None:
        """Make `run()` drain and return. Any thread may call it."""
        self._stop.set()

    def step(self) -> int:
        """One pass, on a worker that is not open. Returns how many runs it claimed.

        Each goes on until it parks or ends, or for about a second.
        """
        thread, engine = self._open_on_thread(by_hand=True)
        try:
            return thread.submit(engine.step()).result()
        finally:
            self.__exit__()

    async def _open(self, *, by_hand: bool) -> Engine:
        if self._engine:
            raise InvalidArgument("this worker is open already")
        engine = Engine(self._options, self.stop, by_hand=by_hand)
        await engine.open()
        self._lives.get().engine = engine
        return engine

    def _open_on_thread(self, *, by_hand: bool) -> tuple[LoopThread, Engine]:
        thread = LoopThread("stepwell-worker")
        try:
            engine = thread.submit(self._open(by_hand=by_hand)).result()
        except BaseException:
            thread.close()
            raise
        self._lives.get().thread = thread
        return thread, engine
