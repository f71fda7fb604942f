"""What a node can observe under `Runner`, with a timeout and without."""

import asyncio
import contextvars
import threading

import pytest

from stepwell import Retry
from stepwell.testing import Runner
from tests.support.flows import State, boom, line

VARIABLE = contextvars.ContextVar("variable", default="unset")
either = pytest.mark.parametrize("timeout", [None, 30])


def as_async(node):
    async def wrapper(state, ctx):
        return node(state, ctx)

    return wrapper


@either
def test_a_def_node_stays_on_the_tests_thread(timeout):
    flow = line(lambda state: {"n": threading.get_ident()}, timeout=timeout)
    assert Runner([flow]).start(flow, State()).result().n == threading.get_ident()


@either
def test_a_def_node_finds_no_running_loop_in_an_async_test(timeout):
    flow = line(lambda state: {"n": asyncio.run(asyncio.sleep(0, 7))}, timeout=timeout)

    async def test():
        assert Runner([flow]).start(flow, State()).result().n == 7
        asyncio.get_running_loop()

    asyncio.run(test())


@either
@pytest.mark.parametrize("kind", [lambda node: node, as_async])
def test_an_attempt_inherits_only_the_variables_that_its_driver_began_with(timeout, kind):
    seen = []

    def node(state, ctx):
        seen.append(VARIABLE.get())
        VARIABLE.set("node")
        return boom(state) if ctx.attempt == 1 else None

    def test():
        flow = line(kind(node), kind(node), timeout=timeout, retry=Retry(delay=0))
        VARIABLE.set("driver")
        runner = Runner([flow])
        VARIABLE.set("client")
        runner.start(flow, State()).result()
        assert (seen, VARIABLE.get()) == (["driver"] * 4, "client")

    contextvars.Context().run(test)


@either
@pytest.mark.parametrize("kind", [lambda node: node, as_async])
def test_a_failure_of_the_test_gets_out_of_a_node(timeout, kind):
    flow = line(kind(lambda state, ctx: pytest.fail("from the node")), timeout=timeout)
    with pytest.raises(pytest.fail.Exception):
        Runner([flow]).start(flow, State())


@pytest.mark.parametrize(("on", "status"), [(OSError, "completed"), (KeyError, "failed")])
def test_a_lost_result_is_retried_only_as_the_node_allows(on, status):
    flow = line(lambda state: None, retry=Retry(delay=0, on=[on]))
    runner = Runner([flow])
    runner.fail("n1", after=True)
    assert runner.start(flow, State()).describe().status == status
