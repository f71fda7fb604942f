"""What asyncio lets out of a task, through its loop, fails only the run whose node made it."""

import asyncio
import threading

import pytest

from stepwell import activity
from tests.support.flows import failure, result


async def leave(how):
    raise {"exit": SystemExit(3), "interrupt": KeyboardInterrupt()}[how]


async def leave_in_a_group(how):
    async with asyncio.TaskGroup() as group:
        group.create_task(leave(how))


async def gather(how: str) -> str:
    if how != "fine":
        await asyncio.gather(asyncio.wait_for(leave_in_a_group(how), 30), asyncio.sleep(0))
    return how


FLOWS = [activity(gather), activity(name="timed", timeout=30)(gather)]


def use(client):
    for flow in FLOWS:
        for how, name in [("exit", "SystemExit"), ("interrupt", "KeyboardInterrupt")]:
            failed = failure(client.start(flow, how))
            assert name in failed.type + failed.traceback
            assert result(client.start(flow, "fine")) == "fine"


def test_with_a_worker(db):
    db.serve(FLOWS)
    use(db.client())


def test_under_run(db):
    worker = db.worker(FLOWS)
    thread = threading.Thread(target=worker.run)
    thread.start()
    db.callback(thread.join), db.callback(worker.stop)
    use(db.client())


def test_on_the_applications_loop_whose_own_tasks_may_still_exit(db):
    made = []

    def factory(loop, work, **options):
        made.append(work)
        return asyncio.Task(work, loop=loop, **options)

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_task_factory(factory)
        async with db.worker(FLOWS):
            async with db.worker([]):
                made.clear()
            await asyncio.to_thread(use, db.client())
            await asyncio.create_task(own := asyncio.sleep(0))
            assert own in made
        assert loop.get_task_factory() is factory
        async with db.worker([]):
            await asyncio.create_task(leave("exit"))

    with pytest.raises(SystemExit):
        asyncio.run(main())
