"""In one process, DBOS starts workflows directly, which is faster than through its queues."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import attrs
from dbos import DBOS, DBOSClient

from benchmarks.engines import APPENDS, BRANCHES, PARKED, STEPS, chunk, nothing, nothing_blocking

PACKAGES = ["dbos"]
LEVELS = [4, 16, 64]
MAPPING = [16]
"""A map takes long, and starts all of its children at any level."""
APART = [256, 2048]
step, blocking_step = DBOS.step()(nothing), DBOS.step()(nothing_blocking)


@DBOS.workflow()
async def chain(n: int) -> int:
    for _ in range(STEPS):
        await step()
    return n


@DBOS.workflow()
def def_chain(n: int) -> int:
    for _ in range(STEPS):
        blocking_step()
    return n


@DBOS.workflow()
async def single(n: int) -> int:
    await step()
    return n


@DBOS.workflow()
async def fan_out(n: int) -> int:
    await asyncio.gather(*[step() for _ in range(BRANCHES)])
    await step()
    return n


@DBOS.workflow()
async def double(n: int) -> int:
    return 2 * n


@DBOS.workflow()
async def mapping(size: int) -> int:
    children = [await DBOS.start_workflow_async(double, n) for n in range(size)]
    return sum([await child.get_result() for child in children])


@DBOS.step()
async def twice(n: int) -> int:
    return 2 * n


@DBOS.workflow()
async def looping(size: int) -> int:
    return sum([await twice(n) for n in range(size)])


@DBOS.step()
async def add(n: int) -> str:
    return chunk(n)


@DBOS.workflow()
async def appending() -> int:
    return sum([len(await add(n)) for n in range(APPENDS)])


@DBOS.step()
async def stamp() -> float:
    return time.perf_counter()


@DBOS.workflow()
async def waiting() -> float:
    await DBOS.recv_async()
    return await stamp()


@DBOS.workflow()
async def publishing(count: int) -> None:
    for n in range(count):
        await DBOS.write_stream_async("items", n)
    await DBOS.close_stream_async("items")


class Engine:
    chain, single, fan_out, map, loop, append = (
        staticmethod(workflow) for workflow in (chain, single, fan_out, mapping, looping, appending)
    )

    async def def_chain(self, n: int) -> int:
        return await asyncio.to_thread(def_chain, n)

    async def signal(self) -> float:
        run = await DBOS.start_workflow_async(waiting)
        await asyncio.sleep(PARKED)
        began = time.perf_counter()
        await DBOS.send_async(run.workflow_id, "go")
        return await run.get_result() - began

    async def stream(self, count: int, in_flight: int) -> int:
        """A stream has one writer here, so each of those in flight has its own."""

        async def one(share: int) -> int:
            run = await DBOS.start_workflow_async(publishing, share)
            await run.get_result()
            return len([item async for item in DBOS.read_stream_async(run.workflow_id, "items")])

        return sum(
            await asyncio.gather(*[one(len(range(n, count, in_flight))) for n in range(in_flight)])
        )


@attrs.frozen
class Client:
    client: DBOSClient

    async def chain(self, n: int) -> int:
        run = await self.client.enqueue_async({"workflow_name": "chain", "queue_name": "q"}, n)
        return await run.get_result()


def launch(url: str) -> None:
    name = f"worker-{time.time_ns()}"
    DBOS(
        config={
            "name": "bench",
            "system_database_url": url,
            "log_level": "ERROR",
            "executor_id": name,
        }
    )
    DBOS.launch()


def setup(url: str) -> None:
    launch(url)
    DBOS.register_queue("q")
    DBOS.destroy()


@contextlib.asynccontextmanager
async def opened(url: str, in_flight: int, serving: bool) -> AsyncIterator[Engine | Client]:
    if serving:
        launch(url)
    yield Engine() if serving else Client(DBOSClient(system_database_url=url))
