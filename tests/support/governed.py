"""Flows for worker processes under schedules, limits and a backlog. They write to the ledger."""

import asyncio
import os
import time

from stepwell import Limit, activity
from tests.support.flows import State, line


@activity(limits=[Limit(concurrency=4), Limit(concurrency=1, key="text")])
async def exclusive(state: State, ctx) -> None:
    began = time.monotonic()
    await asyncio.sleep(0.003)
    ctx.resources.record("span", state.text, began, time.monotonic())


@activity(limits=Limit(concurrency=2))
def blocked(n: int, ctx) -> None:
    ctx.resources.record("entered", n, os.getpid())
    ctx.resources.wait("finish")


@activity(limits=Limit(rate=10, per=0.25))
async def paced(n: int, ctx) -> None:
    ctx.resources.record("paced", n, ctx.now.timestamp())


async def note(state, ctx):
    ctx.resources.record("ran", ctx.scope, ctx.run_id)


plain = line(note, name="plain")
FLOWS = [exclusive, blocked, paced, plain]
