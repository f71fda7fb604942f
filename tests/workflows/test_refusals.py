"""What a workflow must not do. Each message has a remedy, and the line that is marked `# here`."""

import asyncio
import contextlib
import functools
import inspect
import threading
import time
from asyncio import sleep as nap

import pytest

from stepwell import All, Ask, Context, Sleep, Wait, context, errors, labelled, step, workflow
from tests.workflows.running import echo, go, restarting

AT_COMPILE_TIME, AT_RUN_TIME = [], []
begun = []


@step
def next_step() -> None:
    begun.append(1)


def refused(table, told):
    return lambda function: table.append(pytest.param(function, told, id=function.__name__))


compiled, run = (functools.partial(refused, table) for table in (AT_COMPILE_TIME, AT_RUN_TIME))


@compiled(r"echo\(...\) is never awaited.*add `await`")
async def unawaited_step():
    echo()  # here


@compiled(r"Sleep\(...\) is never awaited")
async def unawaited_sleep():
    Sleep(1)  # here


@compiled(r"given to asyncio.*await All")
async def gather():
    await asyncio.gather(*[echo(n) for n in range(2)])  # here


@compiled("given to asyncio")
async def create_task():
    return asyncio.create_task(echo())  # here


@compiled("given to asyncio.*timeout=")
async def wait_for():
    await asyncio.wait_for(Wait(go), 5)  # here


@compiled(r"asyncio.sleep would not outlast a restart; write `await Sleep")
async def asyncio_sleep():
    await asyncio.sleep(1)  # here


@compiled("nap would not outlast")
async def sleep_by_another_name():
    await nap(1)  # here


@compiled("time.sleep would not outlast")
async def time_sleep():
    time.sleep(1)  # here


@compiled("in a plain helper.*@workflow or a @step")
async def inner_helper():
    async def helper():
        await echo()  # here

    await helper()


@compiled("an open `with` block cannot span a durable await; close it")
async def open_with():
    with contextlib.nullcontext():
        await echo()  # here


@compiled("`async for` cannot be stored; collect")
async def async_for(items):
    async for _ in items:
        await echo()  # here


@compiled("a generator cannot be stored; write a list")
async def generator_expression():
    return (await echo(n) for n in range(2))  # here


@compiled(r"cannot stand in an `except\*`; await it before")
async def except_star():
    try:
        pass
    except* ValueError:
        await echo()  # here


@compiled("cannot stand in a target")
async def in_a_target(table):
    del table[await echo()]  # here


@compiled("`except kind` is around a durable await")
async def except_a_local(kind):
    try:
        await echo()
    except kind:  # here
        return


@compiled(r"locals\(\) would see only the stored locals")
async def reading_locals():
    return locals()  # here


@compiled("`:=` cannot stand in a definition's head; assign before")
async def assigning_in_a_default():
    def scaled(n=(factor := 3)):  # here
        return n

    await echo(scaled())
    return factor


@compiled("type of an Ask must not depend on a local")
async def ask_for_a_local(kind):
    await Ask("?", kind)  # here


@compiled("Lock.* cannot be stored|not a type that can be stored|lock cannot be stored")
async def ask_for_a_lock():
    await Ask("?", type(threading.Lock()))  # here


@compiled("takes a constant name")
async def label_of_a_local(name):
    await labelled(name, Sleep(1))  # here


@compiled("label 'a' is taken")
async def two_labels():
    await labelled("a", Sleep(1))
    await labelled("a", Sleep(1))  # here


async def helper():
    await echo()  # in the helper


def numbers():
    yield 1


class Unnamed:
    pass


def make_unnamed():
    return Unnamed()


@run(r"echo\(...\) is never awaited")
async def forgotten_call():
    _ = echo()  # here
    await next_step()


@run("is never awaited")
async def returned_too_soon():
    calls = [echo(n) for n in range(2)]  # here
    return len(calls)


@run("given to asyncio")
async def gather_of_a_local():
    calls = [echo()]  # here
    await asyncio.gather(*calls, return_exceptions=True)
    await next_step()


@run("asyncio.sleep would not outlast")
async def sleep_in_a_local():
    wait = nap
    await wait(1)  # here


@run(r"loop around this await must keep its place, but a generator .*wrap it in list\(\)")
async def loop_over_a_generator():
    for _ in numbers():
        await next_step()  # here


@run("local 'lock' is read after this await, but a lock cannot be stored; make it again")
async def unstorable_local():
    lock = threading.Lock()
    await next_step()  # here
    lock.acquire()


@run("local 'things'.*class Unnamed is not one that the workflow knows; name it")
async def unnamed_class():
    things = []
    await echo()
    things.append(make_unnamed())
    await next_step()  # here
    return len(things)


@run("local 'f'.*a function")
async def closure_across_an_await():
    for n in range(2):
        f = functools.partial(abs, n).__call__ if n else lambda: 0
        await next_step()  # here
        f()


@run("awaited where the workflow cannot stop.*open `with` block")
async def call_in_a_local_in_a_with():
    call = echo()
    with contextlib.suppress(Exception):
        await call  # here
    await next_step()


@run("echo.n: expected int, got str")
async def wrong_argument():
    with contextlib.suppress(Exception):
        text = "5"
    await echo(text)  # here


@run("unless= is for nodes")
async def option_of_a_node():
    await Sleep(1, unless=go)  # here


@run("Ask must stand right after `await`")
async def ask_in_a_local():
    question = Ask("?", int)
    await question  # here


@run(r"local 'ctx'.*call context\(\) again")
async def context_across_an_await():
    ctx: Context = context()
    await next_step()  # here
    return ctx.key


@run(r"worker's resources.*take that from context\(\).resources again")
async def resources_across_an_await():
    seen = context().resources["seen"]
    await next_step()  # here
    seen.append(1)


def line_of(function, mark="# here"):
    lines, first = inspect.getsourcelines(function)
    return first + next(n for n, line in enumerate(lines) if line.rstrip().endswith(mark))


@pytest.mark.parametrize(("function", "told"), AT_COMPILE_TIME)
def test_it_does_not_compile(function, told):
    with pytest.raises(
        errors.InvalidFlow, match=f"test_refusals.py:{line_of(function)}: .*({told})"
    ):
        workflow(function).compile()


@pytest.mark.parametrize(("function", "told"), AT_RUN_TIME)
def test_the_run_fails_before_the_next_step(function, told):
    begun.clear()
    with pytest.raises(errors.RunFailed, match=f"test_refusals.py:{line_of(function)}: .*{told}"):
        restarting(workflow(function)(), resources={"seen": []}).result()
    assert begun == []


def test_a_durable_await_in_a_helper_fails_the_run_though_it_is_caught():
    @workflow
    async def flow():
        with contextlib.suppress(Exception):
            await helper()
        await next_step()

    line = line_of(helper, "# in the helper")
    with pytest.raises(errors.RunFailed, match=f":{line}: echo.* in a plain helper"):
        restarting(flow()).result()


def test_a_function_that_cannot_be_compiled_says_why():
    async def generator():
        yield 1

    exec("async def typed_in(): pass", namespace := {})
    for function, told in [
        (lambda: None, "must be `async def`"),
        (generator, "must not yield"),
        (namespace["typed_in"], "no source to read.*define it in a file"),
        (functools.wraps(helper)(lambda: None), "no other decorator may stand below it"),
    ]:
        with pytest.raises(errors.StepwellError, match=told):
            workflow(function)


def test_a_mistaken_step_says_what_it_must_be():
    def takes_ctx(ctx: Context) -> None: ...
    def takes_a_lock(lock: threading.Event) -> None: ...

    with pytest.raises(
        errors.InvalidArgument, match=r"undo of step 'f' must take \(result, a, b\)"
    ):
        step(name="f", undo=lambda result: None)(lambda a, b: None)
    with pytest.raises(errors.InvalidFlow, match=r"call context\(\) instead"):
        step(takes_ctx).compile()
    with pytest.raises(errors.InvalidFlow, match="parameter 'lock': Event cannot be stored"):
        step(takes_a_lock).compile()
    with pytest.raises((errors.InvalidArgument, RuntimeError)):  # Python 3.11 wraps it.
        type("Shop", (), {"pay": step(name="pay")(lambda self: None)})
    with pytest.raises(TypeError, match=r"echo\(\): too many positional"):
        echo(1, 2)


def test_two_steps_of_one_name_are_refused():
    other = step(name="echo")(lambda: None)

    @workflow
    async def flow():
        await All([echo(), other()])

    with pytest.raises(errors.InvalidFlow, match="two steps or flows called 'echo'"):
        flow.compile()


def test_outside_a_workflow_only_a_steps_call_can_be_awaited():
    async def awaiting(thing):
        return await thing

    assert asyncio.run(awaiting(echo(3))) == 3
    for thing in (Sleep(1), workflow(helper)()):
        with pytest.raises(errors.InvalidWorkflow, match="can be awaited only in a @workflow"):
            asyncio.run(awaiting(thing))
    with pytest.raises(errors.InvalidArgument, match="outside a run"):
        context()
