"""How long `check`, `adopt` and `status` take over parked runs, and a new handle's calls on one."""

import argparse
import asyncio
import subprocess
import sys
import time
from collections.abc import Callable

import attrs

from benchmarks.growth import milliseconds
from benchmarks.server import database, server
from stepwell import START, Flow, Wait
from stepwell_postgres import Admin, AsyncClient, Client, Worker, migrate


@attrs.frozen
class Order:
    amount: int
    items: tuple[str, ...] = ("book", "pen", "lamp")


def order(*nodes: str, **options: object) -> Flow[Order, Order]:
    flow = Flow("order", Order, **options)  # type: ignore[call-overload]
    flow.signal("go"), flow.signal("note")

    async def step(state: Order, ctx) -> Wait | None:  # type: ignore[no-untyped-def]
        return Wait("go") if ctx.node == "wait" else None

    flow.chain(START, *(flow.node(step, name=name, undo=repr) for name in nodes))
    return flow  # type: ignore[no-any-return]


OLD = order("reserve", "wait", "mail", "ship", version="1")
REROUTED = order("reserve", "wait", "screen", "ship", version="2")
UPGRADED = order(
    *("reserve", "wait", "ship"),
    version="3",
    upgrade={"1": lambda state: state | {"amount": state["amount"] * 100}, "2": None},
)


def seconds(call: Callable[[], object]) -> float:
    return milliseconds(call) / 1000


async def describe_async(url: str, id: str) -> float:
    async with AsyncClient(url) as client:
        run, began = client.run(UPGRADED, id), time.perf_counter()
        for _ in range(100):
            assert (await run.describe()).state.amount == 0
        return (time.perf_counter() - began) * 10


def measure(url: str, size: int) -> dict[str, float]:
    migrate(url)
    with Client(url) as client, Admin(url) as admin:
        id = client.start_many(OLD, map(Order, range(size)))[0].id
        with Worker(url, [OLD], concurrency=500):
            while client.runs(status=["ready", "running"], limit=1):
                time.sleep(0.1)
        old, new = client.run(OLD, id), client.run(UPGRADED, id)
        command = [sys.executable, "-m", "stepwell_console", "check", "--url", url]
        found = {
            "check, s": seconds(lambda: admin.check([REROUTED])),
            "check with an upgrade, s": seconds(lambda: admin.check([UPGRADED])),
            "stepwell check, s": seconds(
                lambda: subprocess.check_output([*command, f"{__spec__.name}:REROUTED"])
            ),
            "describe by the old code, ms": milliseconds(lambda: old.describe().state, 100),
            "describe by the new code, ms": milliseconds(lambda: new.describe().state, 100),
            "the same, async, ms": asyncio.run(describe_async(url, id)),
            "signal by the old code, ms": milliseconds(lambda: old.signal("note"), 20),
            "signal by the new code, ms": milliseconds(lambda: new.signal("note"), 20),
        }
        with Worker(url, [REROUTED]):
            found["status, s"] = seconds(admin.status)
            found["status again, s"] = seconds(admin.status)
        found["adopt with an upgrade, s"] = seconds(lambda: admin.adopt([UPGRADED]))
        assert admin.check([UPGRADED])[0].current == size
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[10_000, 100_000])
    with server() as url:
        for size in parser.parse_args().sizes:
            with database(url) as own:
                found = measure(own, size)
            print(f"{size:,} runs:", "; ".join(f"{k} {v:.2f}" for k, v in found.items()))


if __name__ == "__main__":
    main()
