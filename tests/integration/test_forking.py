"""Clients, admins and workers across `os.fork`. Each scene has a fresh process to fork."""

import asyncio
import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback

import pytest

from stepwell import activity
from stepwell_postgres import Admin, AsyncClient, Client, Worker
from stepwell_postgres.transport.requests import Query
from tests.support.flows import result
from tests.support.processes import spawn
from tests.support.waiting import DEADLINE, until


@activity
def where(tag: str) -> tuple[str, int]:
    return tag, os.getpid()


@activity
def abandon_pools(count: int) -> int:
    for _ in range(count):
        # Leaving the block sends SIGTERM, to some children before they have begun.
        with multiprocessing.get_context("fork").Pool(3) as pool:
            pool.apply_async(time.sleep, (600,))
    return count


@activity
def terminate_newborns(count: int) -> set[int]:
    codes = set()
    for _ in range(count):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(DEADLINE,))
        child.start(), child.terminate(), child.join()
        codes.add(child.exitcode)
    return codes


@activity
async def fork_and_return(_: int) -> int:
    if child := os.fork():
        await asyncio.to_thread(os.waitpid, child, 0)
    return os.getpid()


FLOWS = [where, abandon_pools, terminate_newborns, fork_and_return]


def in_children(count, work):
    children = []
    for number in range(count):
        if not (child := os.fork()):
            signal.alarm(DEADLINE)
            try:
                work(str(number))
                gc.collect()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * count


def backend(transport):
    return transport.reply_to(Query("select pg_backend_pid()"))


def blocking_scene(**address):
    parent = os.getpid()
    with Worker(flows=FLOWS, **address) as worker, Client(**address) as client:
        admin = Admin(**address)
        result(client.start(where, "before"))
        ours = backend(admin._transport)

        def child(tag):
            for _ in range(30):
                assert result(client.scoped(tag).start(where, tag)) == (tag, parent)
            assert backend(admin._transport) != ours
            assert gc.get_threshold()[0] < 50_000
            worker.stop(), worker.__exit__(), client.close(), admin.close()

        with client._session._background.get().lock:  # As if another thread were in a call.
            in_children(3, child)
        assert result(client.start(where, "after")) == ("after", parent)
        assert (backend(admin._transport), len(admin.status().workers)) == (ours, 1)


def async_scene(**address):
    client, loop = AsyncClient(**address), asyncio.new_event_loop()

    async def use(tag):
        for _ in range(30):
            run = await client.scoped(tag).start(where, tag)
            assert (await run.result(timeout=DEADLINE))[0] == tag

    async def child(tag):
        async with client:
            await use(tag)

    with Worker(flows=FLOWS, **address):
        loop.run_until_complete(use("before"))
        in_children(3, lambda tag: asyncio.run(child(tag)))
        loop.run_until_complete(child("after"))


def own_worker_scene(**address):
    worker, client = Worker(flows=FLOWS, **address), Client(**address)

    def child(_):
        with worker:
            until(lambda: len(Admin(**address).status().workers) == 2)

    with worker:
        in_children(1, child)
        assert result(client.start(fork_and_return, 0)) == os.getpid()
        assert result(client.start(where, "after"))[1] == os.getpid()


def serving_scene(**address):
    Worker(flows=FLOWS, **address).run()


@pytest.mark.parametrize("scene", ["blocking_scene", "async_scene", "own_worker_scene"])
def test_a_child_works_on_connections_of_its_own_and_disturbs_nothing(db, scene):
    assert spawn(db, "-m", __name__, scene, db.url, db.schema).wait(2 * DEADLINE) == 0


@pytest.mark.parametrize("form", ["run", "command"])
def test_a_nodes_children_end_on_sigterm_and_the_worker_still_drains_on_it(db, form):
    if form == "run":
        worker = spawn(db, "-m", __name__, "serving_scene", db.url, db.schema)
    else:
        where = "--url", db.url, "--schema", db.schema
        worker = spawn(db, "-m", "stepwell_console", "worker", f"{__name__}:FLOWS", *where)
    client = db.client()
    assert result(client.start(terminate_newborns, 20)) == {-signal.SIGTERM}
    assert result(client.start(abandon_pools, 5)) == 5
    worker.terminate()
    assert worker.wait(DEADLINE) == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_returns_from_its_node_ends(db):
    @activity
    def split(_: int) -> int:
        child = os.fork()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 7

    db.serve([split])
    assert result(db.client().start(split, 0)) == 0


if __name__ == "__main__":
    globals()[sys.argv[1]](url=sys.argv[2], schema=sys.argv[3])
