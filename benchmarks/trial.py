"""One process of one engine: `python -m benchmarks.trial ENGINE URL WORKLOAD IN_FLIGHT`.

It prints the figure. Every result is checked, and the time runs from the first start to the last
result. The workload `setup` makes the engine's tables, and `serve` is a worker for another process.
"""

import asyncio
import importlib
import itertools
import os
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

import psycopg

from benchmarks.engines import APPENDS, STEPS

SECONDS = float(os.environ.get("STEPWELL_BENCH_SECONDS", "6"))
"""Shorter rounds would wrong an engine that polls, whose last results come late."""
CHILDREN = 10_000
TURNS = 10_000


async def runs_a_second(
    one_run: Callable[[int], Awaitable[int]], in_flight: int, seconds: float = SECONDS
) -> float:
    async def keep_busy(seconds: float) -> float:
        numbers, began = itertools.count(), time.perf_counter()

        async def one_at_a_time() -> None:
            while time.perf_counter() - began < seconds:
                assert await one_run(number := next(numbers)) == number

        await asyncio.gather(*[one_at_a_time() for _ in range(in_flight)])
        return next(numbers) / (time.perf_counter() - began)

    await keep_busy(0.2)  # Pools fill, and plans are made.
    return await keep_busy(seconds)


async def median_ms(measure: Callable[[], Awaitable[float]]) -> float:
    times, began = [await measure()], time.perf_counter()
    while time.perf_counter() - began < SECONDS / 3 or len(times) < 6:
        times.append(await measure())
    return 1000 * statistics.median(times[1:])


async def timed(work: Awaitable[int], expected: int) -> float:
    began = time.perf_counter()
    assert await work == expected
    return time.perf_counter() - began


def stored_bytes(url: str) -> int:
    """Tables, indexes and TOAST. No vacuum runs in between."""
    sizes = "select sum(pg_total_relation_size(relid)) from pg_stat_user_tables"
    with psycopg.connect(url) as connection:
        return int(connection.execute(sizes).fetchall()[0][0])


async def measure(engine: Any, url: str, workload: str, in_flight: int) -> float:
    match workload:
        case "chain" | "def_chain":
            return STEPS * await runs_a_second(getattr(engine, workload), in_flight)
        case "workflow":
            return STEPS * await runs_a_second(getattr(engine, "workflow", engine.chain), in_flight)
        case "loop":
            await timed(engine.loop(STEPS), STEPS * (STEPS - 1))  # Pools fill, and plans are made.
            return 1000 * await timed(engine.loop(TURNS), TURNS * (TURNS - 1))
        case "apart":
            return STEPS * await runs_a_second(engine.chain, in_flight)
        case "single" | "fan_out":
            return await runs_a_second(getattr(engine, workload), in_flight)
        case "alone":
            return await median_ms(lambda: timed(engine.chain(7), 7))
        case "signal":
            return await median_ms(engine.signal)
        case "map":
            return CHILDREN / await timed(engine.map(CHILDREN), CHILDREN * (CHILDREN - 1))
        case "stream":
            count = 5 * in_flight
            while (seconds := await timed(engine.stream(count, in_flight), count)) < SECONDS / 5:
                count *= 2
            return count / seconds
        case "append":
            await engine.append()  # An empty table's first pages are not the run's.
            before = stored_bytes(url)
            for _ in range(3):
                await timed(engine.append(), 1000 * APPENDS)
            return (stored_bytes(url) - before) / 3000
    print("serving", flush=True)
    return await asyncio.Future()


def microseconds_a_step(one_run: Callable[[int], int]) -> float:
    began, numbers = time.perf_counter(), itertools.count()
    while time.perf_counter() - began < SECONDS / 3:
        assert one_run(number := next(numbers)) == number
    return 1e6 * (time.perf_counter() - began) / (STEPS * next(numbers))


async def trial(module: Any, url: str, workload: str, in_flight: int) -> None:
    async with module.opened(url, in_flight, workload != "apart") as engine:
        print(await measure(engine, url, workload, in_flight), flush=True)


def main() -> None:
    name, url, workload, in_flight = sys.argv[1:]
    module = importlib.import_module(f"benchmarks.engines.on_{name}")
    if workload == "setup":
        module.setup(url)
    elif workload == "memory":
        print(microseconds_a_step(module.in_memory()), flush=True)
    else:
        asyncio.run(trial(module, url, workload, int(in_flight)))
    os._exit(0)  # Some engines' threads would linger.


if __name__ == "__main__":
    main()
