"""Starts, ids, scopes, and callers that lack the flow's code."""

import random
import uuid

import attrs
import pytest

from stepwell import Wait, errors
from tests.support.flows import State, line, result


@attrs.frozen
class Order:
    cents: int
    note: str = "none"
    id: uuid.UUID = attrs.Factory(uuid.uuid4)


def test_a_start_is_idempotent_by_scope_and_id(world):
    flow, other = line(lambda state: {"total": 1}), line(lambda state: None, name="other")
    client = world.open(flow, other)
    run = client.start(flow, State(n=1), id="a")
    assert (run.id, run.scope, run.flow, run.created) == ("a", "default", "flow", True)
    assert result(run).total == 1

    for again in (client.start(flow, State(n=1), id="a"), client.start("flow", {"n": 1}, id="a")):
        assert again.created is False
        assert len(again.history()) == 2
    with pytest.raises(errors.StartConflict, match="another input"):
        client.start(flow, State(n=2), id="a")
    with pytest.raises(errors.StartConflict, match="another flow"):
        client.start(other, State(n=1), id="a")
    assert result(client.scoped("elsewhere").start(flow, State(n=2), id="a")).n == 2
    assert client.start(flow, State()).id != client.start(flow, State()).id


def test_a_start_is_idempotent_across_a_deploy_that_adds_a_field(world):
    old = line(lambda state: None, state=attrs.make_class("V1", {"a": attrs.field(type=int)}))
    fields = {"a": attrs.field(type=int), "b": attrs.field(type=int, default=0)}
    new = line(lambda state: None, state=attrs.make_class("V2", fields))
    client = world.open(old, new)
    client.start(old, {"a": 1}, id="a")
    assert client.start(new, {"a": 1}, id="a").created is False
    with pytest.raises(errors.StartConflict):
        client.start(new, {"a": 1, "b": 1}, id="a")


def test_start_many_keeps_order_and_checks_every_input_first(world):
    flow = line(lambda state: {"total": state.n})
    client = world.open(flow)
    runs = client.start_many(flow, (State(n=n) for n in (1, 2, 1)), ids=["a", "b", "a"])
    assert [(result(run).total, run.created) for run in runs] == [(1, True), (2, True), (1, False)]
    assert client.start_many(flow, []) == []

    with pytest.raises(errors.InvalidValue, match=r"input\.n"):
        client.start_many(flow, [State(), State(n=None)], ids=["c", "d"])
    with pytest.raises(errors.RunNotFound):
        client.run(flow, "c").describe()
    with pytest.raises(errors.StartConflict, match="'a'"):
        client.start_many(flow, [State(), State()], ids=["a", "e"])
    assert result(client.run(flow, "e")) == State()
    with pytest.raises(errors.InvalidArgument, match="2 inputs but 1 ids"):
        client.start_many(flow, [State(), State()], ids=["f"])


def test_a_caller_without_the_code_uses_names_and_json(world):
    flow = line(lambda state: {"note": f"{state.id.int} {state.note}"}, state=Order)
    client = world.open(flow)
    id = str(uuid.UUID(int=7))
    run = client.start("flow", {"cents": 5, "id": id})
    assert result(run) == run.describe().state == {"cents": 5, "id": id, "note": "7 none"}
    for given, problem in [
        ({"cents": "5", "id": id}, "input.cents: expected int, got str"),
        ({"cents": 5, "id": id, "cent": 5}, "no field 'cent'"),
        ({"cents": 5}, "input.id: a value is required"),
        ([], "expected a JSON object"),
    ]:
        with pytest.raises(errors.InvalidValue, match=problem):
            client.start("flow", given)
    with pytest.raises(errors.UnknownFlow):
        client.start("typo", {})


def test_a_handle_on_nothing_says_so(world):
    flow, other = line(lambda state: None), line(lambda state: None, name="other")
    for declaring in (flow, other):
        declaring.signal("s")
    client = world.open(flow, other)
    client.start(flow, State(), id="a")
    for run in (client.run(flow, "b"), client.run(other, "a"), client.scoped("x").run("flow", "a")):
        calls = [run.describe, run.history, run.result, run.questions]
        for call in [*calls, lambda r=run: r.signal("s"), lambda r=run: r.answer("q", 1)]:
            with pytest.raises(errors.RunNotFound):
                call()


def test_ids_are_text_and_odd_ones_are_refused_at_the_call(world):
    longest = "".join(map(chr, random.Random(0).sample(range(0x20000, 0x2A000), 200)))
    flow = line(lambda state: Wait("go"), lambda state, ctx: {"text": ctx.run_id})
    flow.signal("go")
    client = world.open(flow)
    for id in ["\\u0000", "'; drop table runs; --", '{"a", %s}\\', "NULL", "é 💥", longest]:
        run = client.scoped(id).start(flow, State(), id=id)
        run.signal("go", id=id[::-1])
        assert result(run).text == id
    for id in ["a\x00b", "\ud800", "a\nb", "", 7]:
        with pytest.raises(errors.InvalidArgument):
            client.start(flow, State(), id=id)
        with pytest.raises(errors.InvalidArgument):
            client.scoped(id)
    for id in ["x" * 256, longest + "x"]:
        with pytest.raises(errors.TooLarge):
            client.start(flow, State(), id=id)
