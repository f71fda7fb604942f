"""One suite, three drivers: `Runner`, `Client` with a worker, and both of those async."""

import contextlib
import inspect

import pytest
from psycopg.conninfo import make_conninfo

from stepwell import AsyncHandle, AsyncReceiver, AsyncScheduleHandle, AsyncStream
from stepwell.testing import Runner
from stepwell_postgres import AsyncClient
from stepwell_postgres.transport.loop_thread import LoopThread


class InProcess:
    def open(self, *flows, resources=None, poll=None, concurrency=None):
        self._runner = Runner(flows, resources=resources)
        return self._runner

    def reach(self, time):
        """Let the clock pass `time`, though nothing runs if the world is paused."""
        if self._runner._auto:
            self._runner.advance(time)
        else:
            self._runner._worker.clock = int(time.timestamp() + 1) * 10**6

    @contextlib.contextmanager
    def paused(self):
        """No worker runs inside, and a new one comes after."""
        self._runner._auto = False
        yield
        self._runner._auto = True
        self._runner.restart()
        self._runner.advance()

    def deploy(self, *flows):
        self._runner.restart(flows)

    def restart(self):
        with self.paused():
            pass


class OnPostgres(InProcess):
    def __init__(self, db):
        self._db, self.reach = db, db.reach

    def open(self, *flows, resources=None, poll=600, concurrency=100):
        # With no poll to fall back on, a lost wake-up shows.
        self._options = {"resources": resources, "poll": poll, "concurrency": concurrency}
        self._worker = self._db.worker(flows, **self._options)
        client = self._client()
        self._start()
        self._db.callback(self._stop)
        return client

    @contextlib.contextmanager
    def paused(self):
        self._stop()
        yield
        self._start()

    def deploy(self, *flows):
        with self.paused():
            self._worker = self._db.worker(flows, **self._options)

    def _client(self):
        # At an address of its own, so that its hints go by NOTIFY and not within the process.
        address = self._db.address()
        url = make_conninfo(address["url"], application_name="apart")
        return self._db.client(url, poll=600, listen_url=address.get("listen_url"))

    def _start(self):
        self._worker.__enter__()

    def _stop(self):
        self._worker.__exit__()


class Awaited:
    """An `AsyncClient` or an `AsyncHandle`, called from a blocking test."""

    def __init__(self, target, thread):
        self._target, self._thread = target, thread

    def __getattr__(self, name):
        member = getattr(self._target, name)
        return (lambda *a, **k: self._wrap(member(*a, **k))) if callable(member) else member

    def __iter__(self):
        async def drain():
            return [item async for item in self._target]

        return iter(self._wrap(drain()))

    def _wrap(self, value):
        if inspect.iscoroutine(value):
            value = self._thread.submit(value).result()
        if isinstance(value, list) and value and isinstance(value[0], AsyncHandle):
            return [self._wrap(item) for item in value]
        return (
            Awaited(value, self._thread)
            if isinstance(
                value, AsyncHandle | AsyncClient | AsyncStream | AsyncReceiver | AsyncScheduleHandle
            )
            else value
        )


class OnPostgresAsync(OnPostgres):
    def _client(self):
        self._thread = LoopThread("test")
        self._db.callback(self._thread.close)
        client = Awaited(self._db.async_client(poll=600), self._thread)
        self._db.callback(client.close)
        return client

    def _start(self):
        self._thread.submit(self._worker.__aenter__()).result()

    def _stop(self):
        self._thread.submit(self._worker.__aexit__()).result()


@pytest.fixture(params=["runner", "postgres", "postgres-async"])
def world(request):
    if request.param == "runner":
        return InProcess()
    driver = OnPostgres if request.param == "postgres" else OnPostgresAsync
    return driver(request.getfixturevalue("db"))
