"""Code that could mean something else after a restart than it does in Python."""

import asyncio
import collections
import dataclasses
import itertools
import json
import logging
from typing import Generic, TypeVar

import pydantic
import pytest

from stepwell import Context, Fail, context, errors, step, workflow
from stepwell.testing import Runner
from tests.workflows.running import echo, restarting, stored


def as_in_python(function):
    assert restarting(workflow(function)()).result() == asyncio.run(function())


def refusal(function):
    flow = workflow(function)
    with pytest.raises(errors.RunFailed, match=r"InvalidWorkflow.*test_restarts.py") as caught:
        Runner([flow]).start(flow()).result()
    return str(caught.value)


class Cents(collections.namedtuple("Cents", "amount")):
    def __new__(cls, euros):
        return super().__new__(cls, euros * 100)


def test_a_named_tuple_is_made_once_and_keeps_its_attributes():
    async def flow():
        price = Cents(1)
        await echo()
        price.note = "net"
        await echo()
        return [price.amount, price.note]

    as_in_python(flow)


@dataclasses.dataclass(frozen=True)
class Town:
    name: str
    roads: set = dataclasses.field(default_factory=set, compare=False)


def test_members_of_sets_may_hold_each_other():
    async def flow():
        one, other = Town("a"), Town("b" * 100)
        one.roads.add(other)
        other.roads.add(one)
        await echo()
        return [one in other.roads, other in one.roads]

    as_in_python(flow)


class Wrapped(Exception):
    def __init__(self, inner):
        super().__init__("wrapped")
        self.inner = inner


@step
def wrap() -> None:
    error = Wrapped(ImportError("gone", name="yaml"))
    error.itself = (error,)
    raise error


def test_an_exception_keeps_the_exceptions_in_its_attributes():
    async def flow():
        try:
            await wrap()
        except Wrapped as error:
            await echo()
            return [repr(error.inner), error.inner.name]

    as_in_python(flow)


class Plan(pydantic.BaseModel):
    size: int = pydantic.Field(gt=0)
    goal: str = ""

    @pydantic.field_validator("goal")
    @classmethod
    def check(cls, goal):
        raise ValueError(f"not {goal}")


class Login(pydantic.BaseModel, hide_input_in_errors=True):
    pin: int


@step
def parse(text: str) -> Plan:
    return Plan.model_validate_json(text)


@pytest.mark.parametrize("text", ["{", "[]", '{"size": 0, "goal": "x"}'])
@pytest.mark.parametrize("in_step", [False, True])
def test_a_validation_error_of_pydantic_comes_back(text, in_step):
    async def flow():
        try:
            await parse(text) if in_step else Plan.model_validate_json(text)
        except pydantic.ValidationError as error:
            await echo()
            return [str(error), error.title, json.loads(error.json())]

    as_in_python(flow)


def test_an_input_that_pydantic_hides_is_not_stored():
    @workflow
    async def flow():
        try:
            Login(pin="secret")
        except pydantic.ValidationError as error:
            await echo()
            return error.errors()[0]["type"]

    run = restarting(flow())
    assert run.result() == "int_parsing"
    assert "secret" not in "".join(stored(run))


class Final(Exception):
    def __init_subclass__(cls):
        raise TypeError("final")

    def __str__(self):
        return str(len(self.args[0]))


def test_an_exception_that_cannot_be_rebuilt_is_refused_without_a_restart():
    async def flow():
        try:
            raise Final({}.keys())
        except Final:
            await echo()

    assert "Final cannot be rebuilt" in refusal(flow)


TRANSIENT = (Wrapped,)


def is_transient(error):
    return isinstance(error, TRANSIENT)


def kind_of(error):
    return [is_transient(error), isinstance(error, json.JSONDecodeError)]


@step
def decode() -> None:
    json.loads("{")


def test_a_helper_knows_the_exceptions_that_it_names():
    async def flow():
        kinds = []
        try:
            await wrap()
        except Exception as error:
            kinds += kind_of(error)
        try:
            await decode()
        except Exception as error:
            kinds += kind_of(error)
        return kinds

    as_in_python(flow)


def test_an_undo_gets_an_argument_from_outside_as_it_was():
    prices, seen = [1], []

    @step(undo=lambda result, amounts: seen.append(amounts))
    def charge(amounts: list[int]) -> None:
        seen.append(amounts)
        prices.append(2)

    @workflow
    async def flow():
        await charge(prices)
        raise Fail("no")

    restarting(flow())
    assert seen == [[1], [1]]


def test_an_inner_function_may_be_annotated_with_a_local():
    async def flow():
        class Row(dict): ...

        def size(row: Row) -> int:
            return len(row)

        return await echo(size(Row(a=1)))

    as_in_python(flow)


def test_an_inner_function_does_not_lose_its_attributes():
    async def flow():
        def count():
            return getattr(count, "calls", 0)

        count.calls = 1
        await echo()
        return count()

    assert "the local 'count'" in refusal(flow)


T = TypeVar("T")


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


def test_a_local_may_be_a_logger_or_a_generic_model():
    async def flow():
        log, root, page = logging.getLogger("shop"), logging.getLogger(), Page[int](items=[1])
        await echo()
        return [log is logging.getLogger("shop"), root is logging.root, repr(page)]

    as_in_python(flow)


def test_a_context_is_never_stored():
    async def flow():
        ctx: Context = context()
        await echo()
        return ctx.run_id

    assert "call context() again" in refusal(flow)


class Several(ExceptionGroup):
    def __new__(cls, members, code):
        group = super().__new__(cls, f"code {code}", members)
        group.code = code
        return group


def test_a_group_keeps_the_members_that_it_was_made_with():
    async def flow():
        members = [OSError("full")]
        members[0].errno = 28
        group = Several(members, 4)
        members.clear()
        await echo()
        return [str(group), group.code, [member.errno for member in group.exceptions]]

    as_in_python(flow)


def test_a_loop_may_count_without_end():
    async def flow():
        seen = []
        for turn in itertools.count(1):
            seen += [await echo(n) for n, _ in zip(itertools.count(turn, -2), "ab")]
            if turn == 3:
                break
        return seen

    as_in_python(flow)


class Source(pydantic.BaseModel):
    page: pydantic.HttpUrl
    database: pydantic.PostgresDsn


def test_a_model_in_a_local_may_hold_urls():
    async def flow():
        source = Source(page="https://example.org/a?b=1", database="postgres://a:1,b:2/shop")
        await echo()
        return [source.model_dump_json(), source.page.host]

    as_in_python(flow)


@pytest.mark.parametrize("given", [b"\xff", object(), float("nan"), "\ud800", {(1, 2): 3}])
def test_a_validation_error_outlasts_an_input_that_is_not_json(given):
    @step
    def check() -> None:
        Plan(size=given)

    async def flow():
        try:
            await check()
        except pydantic.ValidationError as error:
            await echo()
            return [[line["type"], *line["loc"]] for line in error.errors()]

    as_in_python(flow)
