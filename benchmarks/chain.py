"""Durable steps a second on a chain of ten async no-op nodes: Stepwell beside Absurd.

Each engine has one process for its client and its workers. The time runs from the first start to
the last result, through the public API, and every result is checked. The server is the one in
STEPWELL_TEST_DATABASE_URL, or else a local one.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import attrs
import psycopg
from absurd_sdk import AsyncAbsurd, AsyncTaskContext
from psycopg.conninfo import make_conninfo

from stepwell import START, Flow
from stepwell_postgres import AsyncClient, Worker, local_database, migrate

STEPS = 10
IN_FLIGHT = 256
OneRun = Callable[[int], Awaitable[int]]
"""Starts a run that carries a number, and returns the number from its result."""


@attrs.frozen
class State:
    number: int


async def nothing(*_: object) -> None:
    pass


@contextlib.asynccontextmanager
async def stepwell(url: str) -> AsyncIterator[OneRun]:
    flow = Flow("chain", State)
    flow.chain(START, *[flow.node(nothing, name=f"step{n}") for n in range(STEPS)])
    migrate(url)
    async with AsyncClient(url) as client, Worker(url, [flow], concurrency=IN_FLIGHT):

        async def one_run(number: int) -> int:
            run = await client.start(flow, State(number))
            return (await run.result()).number

        yield one_run


@contextlib.asynccontextmanager
async def absurd(url: str, workers: int) -> AsyncIterator[OneRun]:
    """An Absurd worker has one connection, so several of them share the runs in flight."""

    async def chain(number: int, ctx: AsyncTaskContext) -> int:
        for n in range(STEPS):
            await ctx.step(f"step{n}", nothing)
        return number

    absurdctl = Path(sys.executable).with_name("absurdctl")
    environment = os.environ | {"ABSURD_DATABASE_URL": url}
    subprocess.run([absurdctl, "init"], env=environment, check=True, capture_output=True)
    client, *apps = [AsyncAbsurd(url) for _ in range(1 + workers)]
    await client.create_queue()
    for app in (client, *apps):
        app.register_task("chain")(chain)
    serving = [asyncio.create_task(a.start_worker(concurrency=IN_FLIGHT // workers)) for a in apps]

    async def one_run(number: int) -> int:
        task = await client.spawn("chain", number)
        return (await client.await_task_result(task["task_id"])).result

    yield one_run
    for app in apps:
        app.stop_worker()
    await asyncio.gather(*serving)
    for app in (client, *apps):
        await app.close()


async def steps_per_second(
    engine: contextlib.AbstractAsyncContextManager[OneRun], runs: int
) -> float:
    async with engine as one_run:
        numbers = iter(range(runs))

        async def keep_one_in_flight() -> None:
            for number in numbers:
                assert await one_run(number) == number

        began = time.perf_counter()
        await asyncio.gather(*[keep_one_in_flight() for _ in range(IN_FLIGHT)])
        return runs * STEPS / (time.perf_counter() - began)


@contextlib.contextmanager
def empty_database(server: str) -> Iterator[str]:
    name = f"stepwell_bench_{os.getpid()}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"create database {name}")
        try:
            yield make_conninfo(server, dbname=name)
        finally:
            connection.execute(f"drop database {name} with (force)")


def compare(server: str, rounds: int, runs: int) -> None:
    with psycopg.connect(server) as connection:
        for setting in ("server_version", "fsync", "synchronous_commit"):
            print(setting, *connection.execute(f"show {setting}").fetchall()[0])
    print(
        f"{runs:,} runs a round, {IN_FLIGHT} in flight, {rounds} rounds, {os.cpu_count()} cores\n"
    )
    engines = {"stepwell": stepwell} | {
        f"absurd-sdk {version('absurd-sdk')}, {n} workers": lambda url, n=n: absurd(url, n)
        for n in (1, 4, 16)
    }
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            with empty_database(server) as url:
                rates[name].append(asyncio.run(steps_per_second(engine(url), runs)))
    print(f"{'steps a second':32}{'median':>8}{'worst':>8}{'best':>8}")
    for name, rate in rates.items():
        print(f"{name:32}{statistics.median(rate):8,.0f}{min(rate):8,.0f}{max(rate):8,.0f}")
    ours, *theirs = map(statistics.median, rates.values())
    print(f"\nStepwell makes {ours / max(theirs):.1f} times the steps of Absurd at its best.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--runs", type=int, default=2048)
    options = parser.parse_args()
    url = os.environ.get("STEPWELL_TEST_DATABASE_URL")
    with contextlib.nullcontext(url) if url else local_database(".stepwell/bench") as server:
        compare(server, options.rounds, options.runs)


if __name__ == "__main__":
    main()
