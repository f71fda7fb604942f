"""Named streams, nodes' output, watching and the feed."""

from datetime import timedelta
from decimal import Decimal

import attrs
import pytest

from stepwell import START, Call, Flow, Retry, Sleep, Wait, activity, errors, events
from tests.support.flows import State, boom, failure, line
from tests.support.receiving import receive, values
from tests.support.waiting import parked, until


@attrs.frozen
class Price:
    amount: Decimal


def test_items_have_dense_offsets_in_their_own_scope(world):
    client = world.open()
    stream = client.stream("news")
    assert stream.read() == []
    sent = [{"a": "\x00\n"}, None, [1.0], "\ud800"]
    for value in sent:
        assert stream.publish(value) is True
    client.scoped("other").stream("news").publish("elsewhere")
    assert [(item.offset, item.value) for item in stream.read()] == list(enumerate(sent, 1))
    assert values(stream.read(after=1, limit=2)) == sent[1:3]
    assert stream.read(after=4) == []
    with pytest.raises(errors.InvalidArgument, match="ends at offset 4"):
        stream.read(after=5)


def test_values_are_strict_and_ids_deduplicate(world):
    client = world.open()
    prices = client.stream("prices", Price)
    assert [prices.publish(Price(Decimal("1.10")), id="p") for _ in range(2)] == [True, False]
    assert values(prices.read()) == [Price(Decimal("1.10"))]
    for stream, value in [(prices, 1), (client.stream("prices"), (1, 2))]:
        with pytest.raises(errors.InvalidValue):
            stream.publish(value)
    with pytest.raises(errors.TooLarge):
        client.stream("prices").publish("x" * 2**24)
    with pytest.raises(errors.InvalidArgument):
        client.stream("~a run's own")


def test_a_receiver_tells_a_timeout_an_error_and_a_closed_stream_apart(world):
    client = world.open()
    stream = client.stream("numbers")
    receiver, typed = stream.subscribe(), client.stream("numbers", int).subscribe()
    assert receiver.try_recv() is None
    with pytest.raises(errors.ReceiveTimeout):
        receiver.recv(timeout=0.02)
    stream.publish(1), stream.publish("two")
    assert typed.recv().value == 1
    for _ in range(2):  # It does not skip what it cannot read.
        with pytest.raises(errors.DecodeError, match="item 2"):
            typed.recv()
    stream.close()
    assert values(receiver) == [1, "two"]
    for call in (receiver.recv, receiver.try_recv, lambda: stream.publish(3)):
        with pytest.raises(errors.StreamClosed):
            call()


def test_a_consumer_goes_on_after_its_last_ack(world):
    stream = world.open().stream("jobs")
    for number in range(4):
        stream.publish(number)
    first, rival = stream.subscribe(consumer="a"), stream.subscribe(consumer="a")
    one, two, _ = receive(first, 3)
    receive(rival, 2)
    assert (first.ack(two), first.ack(one), rival.ack()) == (True, False, False)
    assert values(receive(stream.subscribe(consumer="a"), 2)) == [2, 3]
    assert stream.subscribe(consumer="b").recv().value == 0
    anonymous = stream.subscribe(after=3)
    assert anonymous.recv().value == 3
    with pytest.raises(errors.InvalidArgument, match="consumer="):
        anonymous.ack()


def test_a_receiver_that_lags_says_so_and_skips_nothing(world, caplog):
    def flood(state, ctx):
        for number in range(2600):
            ctx.publish("flood", number)

    flow = line(flood)
    client = world.open(flow)
    receiver = client.stream("flood").subscribe()
    assert receiver.try_recv() is None
    client.start(flow, State())
    assert values(receive(receiver, 2600)) == list(range(2600))
    assert caplog.text.count("a receiver of stream 'flood' lags") == 1
    assert len(client.stream("flood").read(limit=2000)) == 2000


def test_a_node_publishes_exactly_when_its_writes_commit(world):
    def say(state, ctx):
        ctx.publish("said", f"{ctx.node} {ctx.attempt}")
        return boom(state) if ctx.node in ("flaky", "x") and ctx.attempt == 1 else None

    flow = Flow("flow", State)
    flow.node(say, name="flaky", retry=Retry(delay=0.01))
    flow.node(say, name="a", undo=lambda state, ctx: ctx.publish("said", "undone"))
    flow.node(say, name="uncommitted"), flow.node(say, name="x")
    flow.chain(START, ["flaky", "a"], ["uncommitted", "x"])
    client = world.open(flow)
    failure(client.start(flow, State()))
    assert values(client.stream("said").read()) == ["a 1", "flaky 2", "undone"]


def test_a_bad_item_fails_its_node(world):
    flow = line(
        lambda state, ctx: ctx.publish("s", Price(1), Price) if state.flag else ctx.emit({1})
    )
    client = world.open(flow)
    for flag in (True, False):
        assert failure(client.start(flow, State(flag=flag))).code == "invalid_value"


def test_emitted_values_are_tagged_resumable_and_closed_with_the_run(world):
    async def talk(state, ctx):
        for token in ("a", "b"):
            ctx.emit(token)
        return boom(state) if ctx.attempt == 1 else Wait("go")

    flow = line(talk, retry=Retry(delay=0.01))
    flow.edge("n1", flow.node(lambda state, ctx: ctx.emit("end"), name="last"))
    flow.signal("go")
    client = world.open(flow)
    run = client.start(flow, State())
    receiver = run.stream()
    early = receive(receiver, 4)
    assert [(e.offset, e.node, e.attempt, e.value) for e in early] == [
        *[(1, "n1", 1, "a"), (2, "n1", 1, "b"), (3, "n1", 2, "a"), (4, "n1", 2, "b")]
    ]
    assert early[0].execution == early[1].execution != early[2].execution
    parked(run)
    world.restart()
    assert receiver.try_recv() is None
    run.signal("go")
    assert [(e.offset, e.value) for e in receiver] == [(5, "end")]
    assert values(client.run("flow", run.id).stream(after=3)) == ["b", "end"]
    with pytest.raises(errors.RunNotFound):
        client.run(flow, "typo").stream().recv()


@pytest.mark.parametrize("ending", ["signal", "terminate"])
def test_watch_gives_each_moment_until_the_run_ends(world, ending):
    flow = line(lambda state: None, lambda state: Wait("go"), lambda state: Sleep(0.01))
    flow.signal("go")
    run = world.open(flow).start(flow, State())
    watching = run.watch(after=1)
    early = receive(watching, 2)
    assert watching.try_recv() is None
    run.signal("go") if ending == "signal" else run.terminate()
    assert early + list(watching) == run.history(after=1)
    assert list(run.watch(after=run.describe().revision)) == []


def test_the_feed_has_a_scopes_moments_with_each_runs_in_order_and_resumes(world):
    child = activity(name="child")(lambda value: value)
    flow = line(lambda state: Call(child, 1), lambda state: Sleep(timedelta(days=1)))
    client = world.open(flow, child)
    feed = client.feed()
    assert feed.try_recv() is None
    client.scoped("other").start(flow, State())
    runs = client.start_many(flow, [State()] * 3)
    for run in runs:
        next(
            e
            for e in iter(run.watch().recv, None)
            if isinstance(e.events[-1], events.Parked) and e.revision > 2
        )
        run.cancel()
        failure(run)
    runs += [found for run in runs for found in run.children()]
    histories = {run.id: [(e.revision, e.events) for e in run.history()] for run in runs}
    entries = receive(feed, sum(map(len, histories.values())))
    for id, history in histories.items():
        assert [(e.revision, e.events) for e in entries if e.run_id == id] == history
    assert {entry.flow for entry in entries} == {"flow", "child"}
    assert feed.try_recv() is None
    assert receive(client.feed(entries[4].cursor), len(entries) - 5) == entries[5:]
    with pytest.raises(errors.InvalidArgument):
        client.feed("7")


def test_a_node_that_publishes_to_a_closed_stream_fails(world):
    flow = line(lambda state, ctx: ctx.publish("news", 1) or {"n": 1})
    client = world.open(flow)
    client.stream("news").close()
    found = failure(client.start(flow, State()))
    assert (found.code, found.node, client.stream("news").read()) == ("stream_closed", "n1", [])


def test_a_stream_that_closes_while_a_result_waits_for_its_sibling_fails_the_run(world):
    def flaky(state, ctx):
        if ctx.attempt == 1:
            raise ValueError

    flow = Flow("flow", State)
    flow.node(lambda state, ctx: ctx.publish("news", 1), name="tell")
    flow.edge(START, ["tell", flow.node(flaky, retry=Retry(2, delay=1, jitter=0))])
    client = world.open(flow)
    run = client.start(flow, State())
    assert until(lambda: run.describe().waits or run.describe().failure)
    with world.paused():
        client.stream("news").close()
    assert (failure(run).code, client.stream("news").read()) == ("stream_closed", [])
