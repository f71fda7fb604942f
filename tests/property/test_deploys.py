"""Random flows go through random edits, rolling deploys and rollbacks while their runs wait."""

import collections
import contextlib
import itertools

import hypothesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stepwell import errors, events
from stepwell.testing import Runner
from tests.property.edits import DAY, EDITS, Spec, amount_in, build, edited, identity
from tests.support.waiting import until

number = st.integers(0, 41)
shapes = st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=3), min_size=2, max_size=4)
edits = st.lists(st.tuples(st.sampled_from(EDITS), number), min_size=1, max_size=2)
happening = st.one_of(
    st.tuples(st.just("start"), number),
    st.tuples(st.just("signal"), st.tuples(number, number)),
    st.tuples(st.just("release"), st.tuples(edits, st.sampled_from(["clients", "workers", "all"]))),
    st.tuples(st.just("release"), st.tuples(edits, st.just("all"))),
    st.tuples(st.just("retire"), st.none()),
    st.tuples(st.just("roll_back"), number),
    st.tuples(st.just("wake_all"), st.booleans()),
)
scripts = st.lists(happening, min_size=8, max_size=20)
_NAMES = itertools.count()


class Shop:
    """`live` are the releases that workers have, by number, and `web` the one that clients have."""

    def __init__(self, shape):
        nodes = iter([1, 3, 2, 5, 4, 7, 9, 6, 11, 13, 8, 15, *range(16, 40)])
        stages = [[tuple(itertools.islice(nodes, n)) for n in stage] for stage in shape]
        self.name, self.specs, self.flows = f"shop{next(_NAMES)}", [], []
        self.add(Spec(tuple(map(tuple, stages))))
        self.live, self.web, self.runs = [0], 0, []
        self.deploy()
        self.start(0)

    def add(self, spec):
        self.specs.append(spec)
        self.flows.append(build(spec, self.name))

    def release_of(self, fingerprint):
        return [flow.fingerprint for flow in self.flows].index(fingerprint)

    def play(self, script):
        for kind, detail in script:
            getattr(self, kind)(detail)
        self.retire(None), self.wake_all(False)
        # With every release served, whatever was held goes on.
        self.live = list(range(len(self.flows)))
        self.deploy()
        for run in self.runs:
            until(lambda run=run: self.signal_waits(run) or run.describe().status in ENDED)
            self.check_history(run)

    def start(self, _):
        self.runs.append(self.client.lookup(self.client.start(self.flows[self.web], {}).id))

    def signal(self, which):
        run = self.client.run(self.flows[self.web], self.runs[which[0] % len(self.runs)].id)
        if waits := run.describe().waits:
            with contextlib.suppress(errors.UnknownSignal, errors.AlreadyTerminal):
                run.signal(waits[which[1] % len(waits)].signals[0])

    def signal_waits(self, run):
        for wait in run.describe().waits:
            with contextlib.suppress(errors.AlreadyTerminal):
                run.signal(wait.signals[0], id=f"visit {wait.visit}")

    def release(self, detail):
        spec, (changes, first) = self.specs[-1], detail
        for change in changes:
            spec = edited(spec, *change)
        self.add(spec)
        newest = len(self.flows) - 1
        self.web = self.web if first == "workers" else newest
        if first == "clients" and self.can_start_unserved:
            self.start(None)
            return
        self.live = [newest] if first == "all" else [*self.live, newest]
        self.deploy()

    def retire(self, _):
        self.web, self.live = max(self.web, *self.live), [max(self.web, *self.live)]
        self.deploy()

    def roll_back(self, to):
        self.web = to % len(self.flows)
        self.live = [self.web]
        self.deploy()

    def wake_all(self, is_by_operator):
        """Each run gets the verdict that was foretold, and that the model gives."""
        self.retire(None), self.settle()
        [live], foretold = self.live, collections.Counter()
        before = {run: run.describe() for run in self.runs if run.describe().status not in ENDED}
        verdicts = {run: self.verdict(run, found) for run, found in before.items()}
        for run, verdict in verdicts.items():
            hypothesis.event(verdict)
            foretold[verdict] += 1
            assert bool(before[run].unserved) == (verdict in ("suspended", "newer"))
        self.foretell(foretold, is_by_operator)
        for run in before:
            run.signal("poke")
        self.settle()
        for run, verdict in verdicts.items():
            found = run.describe()
            if verdict in ("suspended", "newer"):
                assert (found.fingerprint, found.unserved) == (
                    before[run].fingerprint,
                    (self.name,),
                )
                assert verdict == "newer" or found.suspension.code == "definition_mismatch"
            else:
                assert (self.release_of(found.fingerprint), found.suspension) == (live, None)

    def verdict(self, run, found):
        own, [live] = self.release_of(found.fingerprint), self.live
        if own >= live:
            return "current" if own == live else "newer"
        old, new, (at, arrived, _) = self.specs[own], self.specs[live], standing(run.history())
        used = {*at, *(node for sources, _ in arrived for node in sources)}
        joins = {sources for sources, _ in new.edges()}
        keeps = {n for n in old.nodes if old.name(n) in new.names.get(n, [f"n{n}"])}
        fits = used <= keeps and {sources for sources, _ in arrived} <= joins
        if not fits or new.will_run(at, arrived) is None:
            return "suspended"
        return "upgraded" if new.upgrades != old.upgrades else "adopted"

    def check_history(self, run):
        history, found = run.history(), run.describe()
        assert found.status == "completed", found.failure
        named = [e for entry in history for e in entry.events if hasattr(e, "fingerprint")]
        releases = [self.release_of(event.fingerprint) for event in named]
        assert releases == sorted(set(releases))
        spec = self.specs[releases[-1]]
        assert found.state["amount"] == amount_in(spec)
        moved = [entry.revision for entry in history if named[-1] in entry.events]
        at, arrived, count = standing(history[: moved[-1]])
        unrun = [node for node, has_run in at.items() if not has_run]
        assert sorted(found.state["ran"][count:]) == sorted(unrun + spec.will_run(at, arrived))
        if named[-1:] == named[:1] or not any(e.upgraded for e in named[1:]):
            assert self.client.run(self.flows[releases[-1]], run.id).result().day == DAY


ENDED = ("completed", "failed", "cancelled")


def standing(history):
    """Where a run is: its nodes and whether each has run, its half-filled joins, its steps."""
    at, joins, count = {}, {}, 0
    for happened in (event for entry in history for event in entry.events):
        match happened:
            case events.Scheduled():
                at[identity(happened.node)] = False
            case events.Parked():
                at[identity(happened.wait.node)] = True
            case events.Finished() | events.Resumed():
                del at[identity(happened.node)]
            case events.Joined():
                joins[frozenset(map(identity, happened.join.split()))] = happened.arrived
        count += isinstance(happened, events.Parked | events.Finished)
    return at, {(join, identity(node)) for join, nodes in joins.items() for node in nodes}, count


class InProcess(Shop):
    can_start_unserved = False

    def __init__(self, shape):
        self.client = Runner([])
        super().__init__(shape)

    def deploy(self):
        self.client.restart([self.flows[number] for number in self.live])

    def start(self, _):
        self.web = self.web if self.web in self.live else self.live[-1]
        super().start(_)

    def settle(self):
        self.client.advance()

    def foretell(self, foretold, is_by_operator):
        pass


class OnWorkers(Shop, contextlib.ExitStack):
    """Each release has a worker of its own, and they race the clients."""

    can_start_unserved = True

    def __init__(self, shape, db, client, admin):
        contextlib.ExitStack.__init__(self)
        self.db, self.client, self.admin, self.workers = db, client, admin, {}
        self.callback(lambda: [worker.__exit__() for worker in self.workers.values()])
        super().__init__(shape)

    def deploy(self):
        for number in self.live:
            if number not in self.workers:
                self.workers[number] = self.db.worker([self.flows[number]], poll=0.02).__enter__()
        for number in self.workers.keys() - self.live:
            self.workers.pop(number).__exit__()

    def settle(self):
        def is_at_rest(found):
            if self.release_of(found.fingerprint) > max(self.live):
                return True
            return found.status not in ("ready", "running") and bool(found.suspension) <= bool(
                found.unserved
            )

        for run in self.runs:
            until(lambda run=run: is_at_rest(run.describe()))

    def foretell(self, foretold, is_by_operator):
        assert self.admin.status().unserved == foretold["suspended"] + foretold["newer"]
        for command in [self.admin.check] + [self.admin.adopt] * is_by_operator:
            [report] = command([self.flows[self.web]])
            verdicts = ["current", "adopted", "upgraded", "suspended", "newer"]
            assert collections.Counter({v: getattr(report, v) for v in verdicts}) == foretold


@given(shapes, scripts)
def test_on_a_runner(shape, script):
    InProcess(shape).play(script)


def test_on_workers(db):
    client, admin = db.client(), db.admin()

    @settings(max_examples=settings().max_examples // 8, suppress_health_check=list(HealthCheck))
    @given(shapes, scripts)
    def play(shape, script):
        db.sql("truncate runs")
        with OnWorkers(shape, db, client, admin) as shop:
            shop.play(script)

    play()
