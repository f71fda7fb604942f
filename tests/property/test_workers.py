"""Several hand-stepped workers on PostgreSQL, whose runs must end as `Runner`'s do."""

import asyncio
import collections
import contextlib

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from stepwell import errors, events
from stepwell.machine import Run
from stepwell.testing import Runner
from stepwell_postgres.errors import StaleEpoch
from tests.property.staged import Tally, World, build, feed, outcome, send_signals, staged
from tests.property.stepped import SteppedWorker
from tests.support.database import Database
from tests.support.examples import examples
from tests.support.waiting import until

index = st.integers(0, 5)
MOVES = [
    *["work"] * 12,
    *["execute", "deliver", "finish", "claim", "feed"] * 2,
    *[
        "lose_reply",
        "roll_back",
        "hint",
        "renew",
        "expire",
        "expire",
        "mend",
        "suspend",
        "signal_locked",
    ],
]


class PausingWorld(World):
    def __init__(self):
        super().__init__()
        self.paused, self.pausing = [], True

    async def pause(self):
        if self.pausing:
            self.paused.append(asyncio.get_running_loop().create_future())
            await self.paused[-1]


class Workers(RuleBasedStateMachine):
    def __init__(self, url):
        super().__init__()
        self.db, self.loop, self.world = Database(url), asyncio.new_event_loop(), PausingWorld()
        self.sql = self.db.enter_context(self.db.connect(autocommit=True))
        self.client, self.admin, self.workers = self.db.client(), self.db.admin(), []

    @initialize(spec=staged)
    def start(self, spec):
        self.flows = build(spec)
        self.client.start_many(self.flows[0], [Tally()] * 2, ids=["a", "b"])
        self.workers = [self.new_worker() for _ in range(2)]

    def new_worker(self):
        worker = self.db.worker(self.flows, resources=self.world, lease=600, concurrency=3)
        return SteppedWorker(worker, self.loop)

    def let_loop_run(self):
        for _ in range(6):
            self.loop.run_until_complete(asyncio.sleep(0))

    def rows(self, statement):
        return self.sql.execute(statement).fetchall()

    def run(self, n):
        return self.client.run(self.flows[0], "ab"[n % 2])

    @rule(moves=st.lists(st.tuples(st.sampled_from(MOVES), index, index), min_size=4, max_size=8))
    def move(self, moves):
        for move, who, which in moves:
            with contextlib.suppress(errors.AlreadyTerminal):
                getattr(self, move)(self.workers[who % 2], which)
            self.let_loop_run()

    @rule(who=index, how=st.sampled_from([*["not"] * 4, "kill", "close", "rotate"]))
    def replace(self, who, how):
        if how == "rotate":
            self.rotate()
        elif how != "not":
            worker = self.workers[who % 2]
            if how == "close":
                worker.begin_to_close()
                self.flush(worker)
            worker.kill()
            self.workers[who % 2] = self.new_worker()

    def rotate(self):
        self.admin.rotate_epoch("restored")
        before = self.rows("select id, revision from runs order by id")
        for worker in self.workers:
            self.flush(worker)
            with contextlib.suppress(StaleEpoch):
                worker.kill()
        assert self.rows("select id, revision from runs order by id") == before
        self.client, self.workers = self.db.client(), [self.new_worker() for _ in self.workers]
        self.admin.release()

    def flush(self, worker):
        for _ in range(10):
            self.let_loop_run()
            for request in list(worker.transport.pending):
                self.carry_out(request)
                request.deliver()

    def carry_out(self, request):
        claims = dict(self.rows("select id, claim from runs"))
        tokens = "select run_id, revision, token from moments where revision > 1"
        before = set(self.rows(tokens))
        request.execute()
        if "commit_moments" in request.query.sql:
            parked = "select id from runs where claim is null and ended_at is null and not queued"
            assert not any(
                claims.get(id)
                for (id,) in self.rows(f"{parked} and id in (select run_id from inbox)")
            )
        assert all(claims[id] == token for id, _, token in set(self.rows(tokens)) - before)

    def request(self, worker, which):
        pending = worker.transport.pending
        return pending[which % len(pending)] if pending else None

    def work(self, worker, which):
        """Whatever takes things further."""
        if worker.transport.pending:
            self.deliver(worker, which)
        elif not self.finish(worker, which):
            self.claim(worker, which)

    def claim(self, worker, _):
        worker.claim()

    def execute(self, worker, which):
        if (request := self.request(worker, which)) and request.reply is None:
            self.carry_out(request)

    def deliver(self, worker, which):
        if request := self.request(worker, which):
            self.execute(worker, which)
            request.deliver()

    def lose_reply(self, worker, which):
        if request := self.request(worker, which):
            self.carry_out(request)
            request.reply = None

    def roll_back(self, worker, which):
        if request := self.request(worker, which):
            request.roll_back(self.sql)

    def finish(self, _, which):
        if paused := [future for future in self.world.paused if not future.done()]:
            paused[which % len(paused)].set_result(None)
        return paused

    def hint(self, worker, _):
        worker.hear_of_all()

    def renew(self, worker, _):
        worker.renew()

    def expire(self, *_):
        """Their holders are not told, as if they had been frozen."""
        self.sql.execute("update runs set wake_at = clock_timestamp() where claim is not null")

    def feed(self, _, which):
        feed(self.run(which), self.flows[0])

    def signal_locked(self, _, which):
        """As if each row were in the middle of a commit that has not seen the signal."""
        with self.sql.transaction():
            self.sql.execute("select from runs for no key update")
            send_signals(self.run(which), self.flows[0])

    def suspend(self, _, which):
        self.run(which).suspend("look")

    def mend(self, *_, sure=False):
        """Unless it is `sure` that no worker will yet begin an effect, it retries none."""
        for found in self.client.runs(status="suspended"):
            run = self.client.run(found.flow, found.id)
            if (held := run.describe().suspension).code != "effect_unknown":
                with contextlib.suppress(errors.UnresolvedEffect):
                    run.release()
                continue
            [loaded] = self.client._drive(self.client._store.load(run.scope, [run.id]))
            key = Run.key(loaded.run, loaded.run.visits[held.node].number)
            if results := self.world.effects.get(key):
                run.resolve(result=results[0], node=held.node)
            elif sure:
                run.resolve(retry=True, node=held.node)

    @invariant()
    def no_effect_is_repeated_and_no_message_is_forgotten(self):
        assert all(len(results) == 1 for results in self.world.effects.values())
        assert not self.rows(
            "select r.id from runs r join inbox i on i.run_id = r.id "
            "where r.claim is null and r.ended_at is null and not r.queued "
            "group by r.id, r.wake_at having bool_and(i.woken) and (r.wake_at <= now()) is not true"
        )

    def teardown(self):
        with self.db, contextlib.closing(self.loop):
            for worker in self.workers:
                worker.kill()
            self.let_loop_run()
            if self.workers:
                self.finish_and_compare()

    def finish_and_compare(self):
        self.world.pausing = False
        self.expire()

        def have_ended():
            self.mend(sure=True)
            for n in range(2):
                with contextlib.suppress(errors.AlreadyTerminal):
                    self.feed(None, n)
            return not self.rows("select from runs where ended_at is null")

        with self.db.worker(self.flows, resources=self.world, poll=600):
            try:
                until(have_ended, "the runs to end", deadline=10)
            except AssertionError as error:
                for table in ("runs", "moments", "inbox", "gates", "tickets"):
                    error.add_note(f"{table}: {self.rows(f'select to_jsonb(t) from {table} t')}")
                raise
        runner = Runner(self.flows, resources=(ideal := World()))
        expected = runner.start(self.flows[0], Tally())
        for _ in range(4):
            feed(expected, self.flows[0])
            runner.advance(1)
        assert outcome(self.run(0)) == outcome(self.run(1)) == outcome(expected)
        assert (self.world.undone, len(self.world.effects)) == (
            ideal.undone,
            2 * len(ideal.effects),
        )
        self.no_effect_is_repeated_and_no_message_is_forgotten()
        for n in range(2):
            history = self.run(n).history()
            assert [entry.revision for entry in history] == [*range(1, len(history) + 1)]
            assert visits_in(history) == visits_in(expected.history())
            names = [e.signal.name for h in history for e in h.events if type(e) is events.Received]
            assert len(names) == len(set(names))


def visits_in(history):
    kinds = events.Finished | events.Resumed | events.Undone
    return collections.Counter(
        (type(event), event.node)
        for entry in history
        for event in entry.events
        if isinstance(event, kinds)
    )


def test_workers(server_url):
    options = settings(examples(25), stateful_step_count=30)
    run_state_machine_as_test(lambda: Workers(server_url), settings=options)
