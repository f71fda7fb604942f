"""How Stepwell's costs grow: each thing at a usual size and at ten times that."""

import argparse
import asyncio
import contextlib
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import psutil
import psycopg

from benchmarks.engines import STEPS, nothing
from benchmarks.engines import on_stepwell as flows
from benchmarks.server import database, server
from benchmarks.trial import runs_a_second
from stepwell import END, START, Flow, Wait, refs
from stepwell_postgres import Admin, AsyncClient, Client, Worker, migrate

IN_FLIGHT = 256


@attrs.frozen
class Counter:
    goal: int
    count: int = 0
    ballast: str = ""


F = refs(Counter)
counting = Flow("counting", Counter, max_steps=10**9)
go = counting.signal("go")


@counting.node
async def count(state: Counter) -> dict[str, int]:
    return {"count": state.count + 1}


@counting.node
async def wait(state: Counter) -> Wait:
    return Wait(go, timeout=10**7)


counting.edge(START, count)
counting.edge(count, count, when=F.count < F.goal)
counting.edge(count, wait, otherwise=True)
counting.edge(wait, END)


def milliseconds(call: Callable[[], object], times: int = 1) -> float:
    def once() -> float:
        began = time.perf_counter()
        call()
        return 1000 * (time.perf_counter() - began)

    return statistics.median(once() for _ in range(times))


def megabytes() -> float:
    return float(psutil.Process().memory_info().rss / 2**20)


def sql(url: str, *statements: str) -> None:
    with psycopg.connect(url, autocommit=True, options="-c search_path=stepwell") as connection:
        for statement in statements:
            connection.execute(statement.encode())


def multiply(url: str, size: int, scopes: int = 1) -> None:
    """Makes `size` copies of the one run in the store, each with its last moment."""
    scope = f"case when {scopes} = 1 then scope else 'scope' || n % {scopes} end"
    runs = "revision, wake_at, ended_at, status, flow, fingerprint"
    sql(
        url,
        f"insert into runs (scope, id, created_at, {runs}) "
        f"select {scope}, 'copy' || n, created_at - n * interval '1 s', {runs} "
        f"from runs, generate_series(1, {size}) n",
        f"insert into moments select {scope}, 'copy' || n, revision, at, token, format, events "
        f"from (select * from moments order by revision desc limit 1) m, "
        f"generate_series(1, {size}) n",
        "vacuum analyze",
        "checkpoint",
    )


async def chain_rate(url: str, scopes: int = 1) -> float:
    async with (
        AsyncClient(url) as client,
        Worker(url, [flows.chain, counting], concurrency=IN_FLIGHT),
    ):
        engines = [flows.Engine(client.scoped(f"scope{n}")) for n in range(scopes)]
        return STEPS * await runs_a_second(lambda n: engines[n % scopes].chain(n), IN_FLIGHT)


def beside(url: str, scopes: int = 1) -> dict[str, float]:
    """What the rest of the store does to a worker and to a list."""
    rate = asyncio.run(chain_rate(url, scopes))
    with Client(url) as client, Worker(url, [flows.single, counting]):
        return {
            "chain, steps/s": rate,
            "one run, start to result, ms": milliseconds(
                lambda: client.start(flows.single, flows.State(1)).result(), 200
            ),
            "a page of runs, ms": milliseconds(client.runs, 20),
            "MB": megabytes(),
        }


def parked_runs(url: str, size: int, scopes: int = 1) -> dict[str, float]:
    with Client(url) as client:
        client.start(counting, Counter(1))
    Worker(url, [counting]).step()
    multiply(url, size, scopes)
    return beside(url, scopes)


def finished_runs(url: str, size: int) -> dict[str, float]:
    with Client(url) as client, Worker(url, [flows.single]):
        client.start(flows.single, flows.State(1)).result()
    multiply(url, size)
    found = beside(url)
    with Admin(url) as admin:
        deleted = [0]

        def stop_early(pruned: Any) -> None:
            deleted[0] = pruned.runs
            if pruned.runs >= 20_000:
                raise KeyboardInterrupt

        began = time.perf_counter()
        with contextlib.suppress(KeyboardInterrupt):
            admin.prune(runs=0, progress=stop_early)
    return found | {"pruning, runs/s": deleted[0] / (time.perf_counter() - began)}


def scopes(url: str, size: int) -> dict[str, float]:
    return parked_runs(url, 100_000, size)


def history_length(url: str, size: int) -> dict[str, float]:
    with Client(url) as client:
        runs = client.start_many(counting, [Counter(size)] * 5)
        with Worker(url, [counting]):
            while any(found.status != "waiting" for found in client.runs()):
                time.sleep(0.1)
        with Worker(url, [counting]):
            resume = iter([lambda run=run: (run.signal(go), run.result()) for run in runs])
            return {"signal to result, ms": milliseconds(lambda: next(resume)(), len(runs))}


def state_size(url: str, size: int) -> dict[str, float]:
    with Client(url) as client, Worker(url, [counting]):
        run = client.start(counting, Counter(1000, ballast="x" * size))
        run.signal(go)
        run.result()
        times = [entry.at for entry in run.history(after=1)]
    steps = [(b - a).total_seconds() for a, b in itertools.pairwise(times)]
    return {"a small write, mean ms": 1000 * statistics.mean(steps)}


def graph_size(url: str, size: int) -> dict[str, float]:
    flow = flows.line("long", nothing, size)
    compiling = milliseconds(flow.compile)
    with Client(url) as client, Worker(url, [flow]):
        step = milliseconds(lambda: client.start(flow, flows.State(1)).result(), 3) / size
    return {"compiling, ms": compiling, "a step, ms": step}


def in_flight(url: str, size: int) -> dict[str, float]:
    """A worker whose runs are all inside a node."""
    entered = []

    async def hold(state: flows.State) -> None:
        entered.append(state.number)
        await asyncio.sleep(60)

    flow = flows.line("hold", hold, 1)
    with Client(url) as client, Worker(url, [flow], concurrency=size, grace=0):
        client.start_many(flow, map(flows.State, range(size)))
        while len(entered) < size:
            time.sleep(0.05)
        return {"MB": megabytes()}


def steady_load(url: str, minutes: int) -> dict[str, float]:
    async def keep_going() -> dict[str, float]:
        found = {}
        async with flows.opened(url, IN_FLIGHT, True) as engine:
            for minute in range(1, minutes + 1):
                rate = STEPS * await runs_a_second(engine.chain, IN_FLIGHT, 60)
                found |= {f"minute {minute}, steps/s": rate, f"minute {minute}, MB": megabytes()}
        return found

    return asyncio.run(keep_going())


def importing(url: str, times: int) -> dict[str, float]:
    code = "import time; t = time.perf_counter(); import stepwell; print(time.perf_counter() - t)"
    found = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(times)]
    return {"median ms": 1000 * statistics.median(found)}


GROWTHS: dict[Callable[[str, int], dict[str, float]], list[int]] = {
    parked_runs: [100_000, 1_000_000],
    finished_runs: [100_000, 1_000_000],
    scopes: [1_000, 10_000],
    history_length: [1_000, 10_000],
    state_size: [1_000_000, 10_000_000],
    graph_size: [100, 1_000],
    in_flight: [1_000, 10_000],
    importing: [9],
    steady_load: [10],
}


def each_in_a_process(names: list[str]) -> Iterator[str]:
    """So that one's memory is not counted for the next."""
    with server() as url:
        for growth, sizes in GROWTHS.items():
            for size in sizes if growth.__name__ in names or not names else ():
                with database(url) as own:
                    command = ["-m", __spec__.name, growth.__name__, "--at", str(size), own]
                    yield subprocess.check_output([sys.executable, *command], text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(growth.__name__ for growth in GROWTHS))
    parser.add_argument("--at", nargs=2, metavar=("SIZE", "URL"), help="one, in an empty database")
    options = parser.parse_args()
    if options.at:
        [name], (size, url) = options.names, options.at
        migrate(url)
        found = globals()[name](url, int(size))
        print(
            f"{name} {int(size):,}:",
            "; ".join(f"{k} {v:,.{2 * (v < 100)}f}" for k, v in found.items()),
        )
    else:
        for line in each_in_a_process(options.names):
            print(line, end="", flush=True)


if __name__ == "__main__":
    main()
