import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

import attrs

from benchmarks.engines import APPENDS, BRANCHES, PARKED, STEPS, chunk, nothing, nothing_blocking
from stepwell import END, START, Flow, Map, Wait, activity, reducers, refs, step, workflow
from stepwell.testing import Runner
from stepwell_postgres import AsyncClient, Worker, migrate

PACKAGES = ["stepwell"]
LEVELS = [64, 256, 1024]


@attrs.frozen
class State:
    number: int


@attrs.frozen
class Gathering:
    number: int = 0
    at: float = 0
    doubles: tuple[int, ...] = ()
    chunks: Annotated[tuple[str, ...], reducers.append()] = ()


def line(name: str, function: Callable[..., Any], length: int) -> Flow[State, State]:
    flow = Flow(name, State)
    flow.chain(START, *[flow.node(function, name=f"step{n}") for n in range(length)])
    return flow


chain, def_chain = line("chain", nothing, STEPS), line("def", nothing_blocking, STEPS)
single, fan_out = line("single", nothing, 1), Flow("fan-out", State)
fan_out.chain(
    START,
    [fan_out.node(nothing, name=f"branch{n}") for n in range(BRANCHES)],
    fan_out.node(nothing, name="join"),
)

F = refs(Gathering)
mapping, appending, waiting = (Flow(name, Gathering) for name in ("map", "append", "wait"))
go = waiting.signal("go")


@activity
async def double(n: int) -> int:
    return 2 * n


@mapping.node
async def spread(state: Gathering) -> Map:
    return Map(double, range(state.number), into=F.doubles)


@appending.node
async def add(state: Gathering) -> dict[str, Any]:
    return {"chunks": [chunk(state.number)], "number": state.number + 1}


@waiting.node
async def wait(state: Gathering) -> Wait:
    return Wait(go)


@waiting.node
async def stamp(state: Gathering) -> dict[str, float]:
    return {"at": time.perf_counter()}


mapping.edge(START, spread)
appending.edge(START, add)
appending.edge(add, add, when=F.number < APPENDS)
appending.edge(add, END, otherwise=True)
waiting.chain(START, wait, stamp)


@step
async def idle() -> None:
    pass


@step
async def twice(n: int) -> int:
    return 2 * n


@workflow
async def stepping(n: int) -> int:
    for _ in range(STEPS):
        await idle()
    return n


@workflow
async def looping(size: int) -> int:
    return sum([await twice(n) for n in range(size)])


FLOWS = [chain, def_chain, single, fan_out, mapping, double, appending, waiting, stepping, looping]


@attrs.frozen
class Engine:
    client: AsyncClient

    async def _carry(self, flow: Flow[State, State], n: int) -> int:
        return (await (await self.client.start(flow, State(n))).result()).number

    async def chain(self, n: int) -> int:
        return await self._carry(chain, n)

    async def workflow(self, n: int) -> int:
        return await (await self.client.start(stepping(n))).result()

    async def loop(self, size: int) -> int:
        return await (await self.client.start(looping(size))).result()

    async def def_chain(self, n: int) -> int:
        return await self._carry(def_chain, n)

    async def single(self, n: int) -> int:
        return await self._carry(single, n)

    async def fan_out(self, n: int) -> int:
        return await self._carry(fan_out, n)

    async def map(self, size: int) -> int:
        return sum((await (await self.client.start(mapping, Gathering(size))).result()).doubles)

    async def append(self) -> int:
        run = await self.client.start(appending, Gathering())
        return sum(map(len, (await run.result()).chunks))

    async def signal(self) -> float:
        run = await self.client.start(waiting, Gathering())
        await asyncio.sleep(PARKED)
        began = time.perf_counter()
        await run.signal(go)
        return (await run.result()).at - began

    async def stream(self, count: int, in_flight: int) -> int:
        stream, numbers = self.client.stream(f"s{time.time_ns()}"), iter(range(count))

        async def publish() -> None:
            for n in numbers:
                await stream.publish(n)

        await asyncio.gather(*[publish() for _ in range(in_flight)])
        return len(await stream.read(limit=count))


def setup(url: str) -> None:
    migrate(url)


@contextlib.asynccontextmanager
async def opened(url: str, in_flight: int, serving: bool) -> AsyncIterator[Engine]:
    worker = Worker(url, FLOWS, concurrency=in_flight) if serving else contextlib.nullcontext()
    async with AsyncClient(url) as client, worker:
        yield Engine(client)


def in_memory() -> Callable[[int], int]:
    runner = Runner([def_chain])
    return lambda n: runner.start(def_chain, State(n)).result().number
