"""LangGraph has no worker: a run goes on in the process that calls it."""

import contextlib
import itertools
import operator
import sys
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, TypedDict

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from benchmarks.engines import APPENDS, BRANCHES, STEPS, chunk

PACKAGES = ["langgraph", "langgraph-checkpoint-postgres"]
LEVELS = [4, 16, 64]
MAPPING = [16]
"""A map takes long, and starts all of its children at any level."""


class State(TypedDict):
    number: int


class Gathering(TypedDict):
    number: int
    parts: Annotated[list[Any], operator.add]


async def nothing(state: State) -> None:
    pass


def nothing_blocking(state: State) -> None:
    pass


def line(function: Callable[..., Any], length: int) -> StateGraph:
    graph, names = StateGraph(State), [f"step{n}" for n in range(length)]
    for source, name in itertools.pairwise([START, *names]):
        graph.add_node(name, function).add_edge(source, name)
    return graph


async def double(n: int) -> dict[str, Any]:
    return {"parts": [2 * n]}


async def add(state: Gathering) -> dict[str, Any]:
    return {"parts": [chunk(state["number"])], "number": state["number"] + 1}


async def twice(state: Gathering) -> dict[str, Any]:
    return {"parts": [2 * len(state["parts"])]}


def graphs() -> dict[str, StateGraph]:
    fan_out, branches = StateGraph(State), [f"branch{n}" for n in range(BRANCHES)]
    for name in branches:
        fan_out.add_node(name, nothing).add_edge(START, name)
    mapping = StateGraph(Gathering).add_node(double)
    mapping.add_conditional_edges(START, lambda s: [Send("double", n) for n in range(s["number"])])
    appending = StateGraph(Gathering).add_node(add).add_edge(START, "add")
    appending.add_conditional_edges("add", lambda s: "add" if s["number"] < APPENDS else END)
    loop = StateGraph(Gathering).add_node(twice).add_edge(START, "twice")
    loop.add_conditional_edges("twice", lambda s: "twice" if len(s["parts"]) < s["number"] else END)
    return {
        "loop": loop,
        "chain": line(nothing, STEPS),
        "def_chain": line(nothing_blocking, STEPS),
        "single": line(nothing, 1),
        "fan_out": fan_out.add_node("join", nothing).add_edge(branches, "join"),
        "map": mapping,
        "append": appending,
    }


def new_thread() -> dict[str, Any]:
    return {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": sys.maxsize}


class Engine:
    def __init__(self, savers: list[AsyncPostgresSaver]) -> None:
        # A saver runs one statement at a time, so the runs in flight share several.
        self._graphs = {
            name: itertools.cycle([graph.compile(saver) for saver in savers])
            for name, graph in graphs().items()
        }

    async def _run(self, name: str, n: int) -> Any:
        return await next(self._graphs[name]).ainvoke(
            {"number": n}, new_thread(), durability="sync"
        )

    async def chain(self, n: int) -> int:
        return (await self._run("chain", n))["number"]

    async def def_chain(self, n: int) -> int:
        return (await self._run("def_chain", n))["number"]

    async def single(self, n: int) -> int:
        return (await self._run("single", n))["number"]

    async def fan_out(self, n: int) -> int:
        return (await self._run("fan_out", n))["number"]

    async def map(self, size: int) -> int:
        return sum((await self._run("map", size))["parts"])

    async def loop(self, size: int) -> int:
        return sum((await self._run("loop", size))["parts"])

    async def append(self) -> int:
        return sum(map(len, (await self._run("append", 0))["parts"]))


def setup(url: str) -> None:
    with PostgresSaver.from_conn_string(url) as saver:
        saver.setup()


@contextlib.asynccontextmanager
async def opened(url: str, in_flight: int, serving: bool) -> AsyncIterator[Engine]:
    size, options = min(in_flight, 16), {"autocommit": True, "row_factory": dict_row}
    async with AsyncConnectionPool(url, min_size=size, kwargs=options, open=False) as pool:
        await pool.wait()
        yield Engine([AsyncPostgresSaver(pool) for _ in range(size)])


def in_memory() -> Callable[[int], int]:
    graph = line(nothing_blocking, STEPS).compile(InMemorySaver())
    return lambda n: graph.invoke({"number": n}, new_thread(), durability="sync")["number"]
