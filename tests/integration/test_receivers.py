"""Receivers against the database: live output, lost replies, retention and idle cost."""

import asyncio
import logging
import threading

import pytest

from stepwell import errors
from stepwell_postgres.transport.pools import AsyncTransport
from tests.support.flows import State, line
from tests.support.processes import spawn_worker
from tests.support.receiving import receive, values
from tests.support.waiting import DEADLINE, until


def talk(state, ctx):
    ctx.emit("before")
    ctx.publish("said", "once")
    ctx.resources.wait("gate")
    ctx.emit("after")


FLOWS = [line(talk)]


def test_output_is_live_and_a_crash_starts_a_new_execution_but_publishes_once(db, ledger):
    client = db.client(poll=600)
    run = client.start(FLOWS[0], State())
    output, worker = run.stream(), spawn_worker(db, __name__, ledger, lease=1)
    [first] = receive(output)
    assert (run.describe().status, client.stream("said").read()) == ("running", [])
    worker.kill()
    ledger.open("gate")
    db.serve(FLOWS, resources=ledger)
    second, third = output
    assert values([first, second, third]) == ["before", "before", "after"]
    assert (first.attempt, first.visit) == (second.attempt, second.visit)
    assert first.execution != second.execution == third.execution
    assert values(client.stream("said").read()) == ["once"]


def test_many_emitted_values_share_commits_and_lost_replies_repeat_nothing(db, proxy):
    def tokens(state, ctx):
        for number in range(3000):
            ctx.emit(number)
            if number % 1000 == 0:
                until(lambda n=number: db.value("select emitted from runs") > n)
        ctx.publish("said", "done")

    flow, commits = line(tokens, lambda state: None), []
    proxy.lose_reply_to = lambda data: (
        (b"commit_moments" in data or b"publish_items" in data)
        and not commits.append(1)
        and len(commits) % 2
    )
    db.serve([flow], proxy.url)
    client = db.client(proxy.url, poll=0.1)
    assert values(client.start(flow, State()).stream()) == list(range(3000))
    assert len(commits) < 500
    assert all(client.stream("said").publish(n) for n in range(2))
    assert values(client.stream("said").read()) == ["done", 0, 1]


def test_a_reader_behind_retention_gets_an_error_and_not_a_gap(db):
    stream = db.client().stream("s")
    for number in range(1, 4):
        stream.publish(number)
    receiver = stream.subscribe(consumer="c")
    receiver.ack(receive(receiver)[0])
    db.sql("delete from stream_items where number <= 2")
    for behind in (lambda: stream.read(after=0), stream.subscribe(consumer="c").recv):
        with pytest.raises(errors.OffsetExpired, match="to 2"):
            behind()
    assert values(stream.read()) == values(stream.read(after=2)) == [3]
    db.sql("delete from stream_items")
    with pytest.raises(errors.OffsetExpired):
        stream.read(after=2)


def test_the_helper_tells_a_lost_wake_up_from_an_item_never_published(db):
    client = db.client(poll=600)
    receiver = client.stream("s").subscribe()
    with pytest.raises(pytest.fail.Exception, match="never published"):
        receive(receiver, deadline=0.5)

    def publish_with_no_hint():
        until(lambda: client._session.watcher._waiters and not client._session.watcher._unchecked)
        db.reach(db.value("select clock_timestamp() + interval '0.5 s'"))
        db.sql("insert into stream_queue values ('default', 's', default, now(), '1')")

    threading.Thread(target=publish_with_no_hint).start()
    with pytest.raises(pytest.fail.Exception, match="a lost wake-up"):
        receive(receiver, deadline=2.5)


def test_a_receiver_whose_hint_is_lost_logs_it_and_gets_the_item(db, proxy, caplog):
    caplog.set_level(logging.INFO, "stepwell")
    client = db.client(proxy.url, poll=0.2)
    proxy.swallow = lambda data: b'listen "' in data

    def publish():
        until(lambda: "until the listener is back" in caplog.text)
        db.reach(db.value("select clock_timestamp() + interval '0.3 s'"))
        db.client().stream("news").publish(1)

    threading.Thread(target=publish).start()
    assert values(receive(client.stream("news").subscribe())) == [1]
    until(lambda: "items of 'news' lagged" in caplog.text)


def test_the_feed_waits_for_an_open_transaction_and_outlives_a_rotation(db):
    flow, client = line(lambda state: None), db.client(poll=600)
    feed = client.feed()
    with db.connect() as conn:
        client.start(flow, State(), id="slow", conn=conn)
        client.start(flow, State(), id="quick")
        with pytest.raises(errors.ReceiveTimeout):
            feed.recv(timeout=0.1)
    slow, quick = receive(feed, 2)
    assert (slow.run_id, quick.run_id) == ("slow", "quick")
    db.admin().rotate_epoch("restored")
    assert [entry.revision for entry in receive(db.client().feed(quick.cursor), 2)] == [2, 2]


def test_1000_idle_waiters_share_a_few_connections_and_a_few_queries_a_poll(db, proxy, monkeypatch):
    flow, queries, execute = line(lambda state: None), [], AsyncTransport._execute

    def counting(self, connection, query):
        queries.append(query.sql)
        return execute(self, connection, query)

    monkeypatch.setattr(AsyncTransport, "_execute", counting)

    async def main():
        async with db.async_client(proxy.url, connections=3, poll=0.2) as client:
            runs = await client.start_many(flow, [State()] * 250)
            waits = [run.result() for run in runs] + [run.watch(after=1).recv() for run in runs]
            waits += [client.stream(f"s{n % 250}").subscribe().recv() for n in range(500)]
            waiting = asyncio.gather(*waits)

            def all_parked():
                watcher = client._session.watcher
                return watcher and sum(map(len, list(watcher._waiters.values()))) == 1000

            await asyncio.to_thread(until, all_parked)
            queries.clear()
            began = db.value("select clock_timestamp()")
            await asyncio.to_thread(until, lambda: len(queries) >= 12)
            # Two queries a poll, and two for the waiters that had only just parked.
            assert db.value("select clock_timestamp() - %s", began).total_seconds() > 0.6
            assert len(proxy.links) <= 4
            async with db.worker([flow]):
                await asyncio.gather(*[client.stream(f"s{n}").publish(n) for n in range(250)])
                return await asyncio.wait_for(waiting, DEADLINE)

    assert values(asyncio.run(main())[500:]) == [*range(250)] * 2
