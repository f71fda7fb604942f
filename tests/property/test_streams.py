"""Every committed item, and every committed moment, is received once and in order."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st

from tests.support.database import Database
from tests.support.examples import examples
from tests.support.flows import State, line, result
from tests.support.proxy import Proxy
from tests.support.receiving import receive, values

STEPS = 3


def publishing(state, ctx):
    ctx.publish("s", [f"run {ctx.run_id}", state.total])
    return {"total": 1}


FLOW = line(*[publishing] * STEPS)
# A slow transaction stays open until another publisher has finished one, or all others have.
transactions = st.tuples(
    st.sampled_from(["none", "commit", "rollback", "slow commit", "slow rollback"]),
    st.lists(st.sampled_from(["publish", "publish", "start", "cut"]), min_size=1, max_size=4),
)
publishers = st.lists(st.lists(transactions, min_size=1, max_size=4), min_size=2, max_size=4)


class Scene:
    def __init__(self, db, proxy, client, count):
        self.db, self.proxy, self.client = db, proxy, client
        self.changed, self.finished, self.active = threading.Condition(), 0, count

    def perform(self, name, script):
        with self.db.connect() as connection:
            try:
                for number, (kind, actions) in enumerate(script):
                    conn = None if kind == "none" else connection
                    for position, action in enumerate(actions):
                        self.act(action, name, number * 10 + position, conn)
                    if "slow" in kind:
                        self.dawdle()
                    connection.rollback() if "rollback" in kind else connection.commit()
                    self.note(finished=1)
            finally:
                self.note(active=-1)

    def act(self, action, name, number, conn):
        if action == "publish":
            self.client.stream("s").publish([name, number], conn=conn)
        elif action == "start":
            self.client.start(FLOW, State(), id=f"{name}.{number}", conn=conn)
        for link in self.proxy.listeners() if action == "cut" else ():
            link.cut()

    def note(self, finished=0, active=0):
        with self.changed:
            self.finished, self.active = self.finished + finished, self.active + active
            self.changed.notify_all()

    def dawdle(self):
        with self.changed:
            seen = self.finished
            self.note(active=-1)
            self.changed.wait_for(lambda: self.finished > seen or not self.active)
            self.note(active=1)


def test_with_concurrent_slow_and_failing_publishers_and_a_listener_that_is_cut(server_url):
    scopes = iter(range(10**6))

    @examples(30)
    @given(publishers)
    def check(scripts):
        client = shared.scoped(f"scope {next(scopes)}")
        committed = [
            (action, name, number * 10 + position)
            for name, script in enumerate(scripts)
            for number, (kind, actions) in enumerate(script)
            for position, action in enumerate(actions)
            if "rollback" not in kind
        ]
        runs = [f"{name}.{number}" for action, name, number in committed if action == "start"]
        items = [[name, number] for action, name, number in committed if action == "publish"]
        items += [[f"run {id}", step] for id in runs for step in range(STEPS)]
        moments = [[id, revision] for id in runs for revision in range(1, STEPS + 2)]

        scene = Scene(db, proxy, client, len(scripts))
        receivers = [client.stream("s").subscribe(), client.stream("s").subscribe(), client.feed()]
        with ThreadPoolExecutor(8) as threads:
            receiving = threads.map(receive, receivers, [len(items), len(items), len(moments)])
            list(threads.map(scene.perform, range(len(scripts)), scripts))
            one, other, entries = receiving
        for id in runs:
            result(client.run(FLOW, id))

        assert one == other
        assert [item.offset for item in one] == list(range(1, len(items) + 1))
        assert by_source(values(one)) == by_source(items)
        assert by_source([entry.run_id, entry.revision] for entry in entries) == by_source(moments)
        assert [receiver.try_recv() for receiver in receivers] == [None] * 3

    with Database(server_url) as db, contextlib.ExitStack() as stack:
        proxy = stack.enter_context(Proxy(db.url))
        shared = db.client(listen_url=proxy.url, poll=0.05)
        for _ in range(2):
            db.serve([FLOW], listen_url=proxy.url, poll=0.05)
        check()


def by_source(pairs):
    sources = {}
    for source, number in pairs:
        sources.setdefault(source, []).append(number)
    return sources
