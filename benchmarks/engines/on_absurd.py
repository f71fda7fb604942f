"""An Absurd worker has one connection, so a process has several, which share the runs in flight."""

import asyncio
import contextlib
import itertools
import os
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from absurd_sdk import Absurd, AsyncAbsurd, AsyncTaskContext, TaskContext

from benchmarks.engines import APPENDS, BRANCHES, PARKED, STEPS, chunk, nothing, nothing_blocking

PACKAGES = ["absurd-sdk"]
LEVELS = [64, 256, 1024]
WORKERS = 16


async def chain(n: int, ctx: AsyncTaskContext) -> int:
    for step in range(STEPS):
        await ctx.step(f"step{step}", nothing)
    return n


def def_chain(n: int, ctx: TaskContext) -> int:
    for step in range(STEPS):
        ctx.step(f"step{step}", nothing_blocking)
    return n


async def single(n: int, ctx: AsyncTaskContext) -> int:
    await ctx.step("step", nothing)
    return n


async def fan_out(n: int, ctx: AsyncTaskContext) -> int:
    await asyncio.gather(*[ctx.step(f"branch{n}", nothing) for n in range(BRANCHES)])
    await ctx.step("join", nothing)
    return n


async def double(n: int, ctx: AsyncTaskContext) -> int:
    return 2 * n


async def loop(size: int, ctx: AsyncTaskContext) -> int:
    async def twice() -> int:
        return 2 * len(results)

    results: list[int] = []
    for n in range(size):
        results.append(await ctx.step(f"step{n}", twice))
    return sum(results)


async def append(_: int, ctx: AsyncTaskContext) -> int:
    async def add() -> str:
        return chunk(len(chunks))

    chunks: list[str] = []
    for n in range(APPENDS):
        chunks.append(await ctx.step(f"step{n}", add))
    return sum(map(len, chunks))


async def wait(event: str, ctx: AsyncTaskContext) -> float:
    await ctx.await_event(event)
    return time.perf_counter()


class Engine:
    def __init__(self, url: str, in_flight: int, client: AsyncAbsurd) -> None:
        self._url, self._in_flight, self._client = url, in_flight, client
        self.threads: list[Absurd] = []

    async def _run(self, task: str, n: int, queue: str = "default") -> Any:
        client = self._client
        id = (await client.spawn(task, n, queue=queue))["task_id"]
        return (await client.await_task_result(id, queue_name=queue)).result

    async def chain(self, n: int) -> int:
        return await self._run("chain", n)

    async def def_chain(self, n: int) -> int:
        while len(self.threads) < WORKERS:
            self.threads.append(app := Absurd(self._url, queue_name="blocking"))
            app.register_task("def_chain")(def_chain)
            threading.Thread(target=app.start_worker, daemon=True).start()
        return await self._run("def_chain", n, "blocking")

    async def single(self, n: int) -> int:
        return await self._run("single", n)

    async def fan_out(self, n: int) -> int:
        return await self._run("fan_out", n)

    async def map(self, size: int) -> int:
        """From the client, which spares it a parent's checkpoints."""
        numbers = iter(range(size))

        async def some() -> int:
            return sum([await self._run("double", n) for n in numbers])

        return sum(await asyncio.gather(*[some() for _ in range(self._in_flight)]))

    async def loop(self, size: int) -> int:
        return await self._run("loop", size)

    async def append(self) -> int:
        return await self._run("append", 0)

    async def signal(self) -> float:
        client, event = self._client, str(time.time_ns())
        id = (await client.spawn("wait", event, queue="default"))["task_id"]
        while (await client.fetch_task_result(id)).state != "sleeping":
            await asyncio.sleep(PARKED)
        began = time.perf_counter()
        await client.emit_event(event)
        return (await client.await_task_result(id)).result - began


def setup(url: str) -> None:
    absurdctl = Path(sys.executable).with_name("absurdctl")
    environment = os.environ | {"ABSURD_DATABASE_URL": url}
    subprocess.run([absurdctl, "init"], env=environment, check=True, capture_output=True)
    for queue in ("default", "blocking"):
        Absurd(url).create_queue(queue)


@contextlib.asynccontextmanager
async def opened(url: str, in_flight: int, serving: bool) -> AsyncIterator[Engine]:
    client = AsyncAbsurd(url)
    workers = [AsyncAbsurd(url) for _ in range(WORKERS * serving)]
    tasks = [chain, single, fan_out, double, loop, append, wait]
    for app, task in itertools.product(workers, tasks):
        app.register_task(task.__name__)(task)
    await client.list_queues()  # Concurrent first calls would each connect.
    share = max(in_flight // WORKERS, 1)
    serve = [asyncio.create_task(app.start_worker(concurrency=share)) for app in workers]
    yield Engine(url, in_flight, client)
    for task in serve:
        task.cancel()
