"""A later release, with a changed function, a new column and a new event, beside this one."""

import itertools
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepwell.errors import NewerFormat
from stepwell.format import load_content, load_events
from stepwell_postgres import migrate
from tests.formats import next_release
from tests.formats.next_release import NEXT, order
from tests.formats.rewriting import FIXTURES, rewrite
from tests.support.flows import State, result
from tests.support.processes import spawn_worker
from tests.support.trees import Tree
from tests.support.waiting import DEADLINE, until

MIGRATE = "import sys, stepwell_postgres as s; print(*s.migrate(sys.argv[1], schema=sys.argv[2]))"
WRITE = """
import json
from stepwell.format import dump_content, dump_events
from stepwell.machine.model import events as e, messages as m
events = [[e.Released(("operator",))], [e.Released(("novel",))], [e.Completed(), e.Noted("a")]]
signals = [m.Signalled("go", 1, "id"), m.Signalled("go", 1, "id", "ann")]
print(json.dumps([[*map(dump_events, events)], [*map(dump_content, signals)]]))
"""


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    next_release.make(tree := Tree(tmp_path_factory.mktemp("next")))
    return tree


def test_it_reads_the_older_format_and_writes_the_same_bytes(tree):
    assert tree.python("-m", "tests.formats.rewriting").splitlines() == [*map(rewrite, FIXTURES)]


def test_it_uses_its_own_format_only_for_a_new_event_key_or_choice(tree):
    (old_moment, *new_moments), (old_signal, new_signal) = json.loads(tree.python("-c", WRITE))
    assert load_events(*old_moment)[0].codes == ("operator",)
    assert load_content(*old_signal).value == 1
    for moment in new_moments:
        with pytest.raises(NewerFormat, match=f"newer format {NEXT}"):
            load_events(*moment)
    with pytest.raises(NewerFormat, match=f"newer format {NEXT}"):
        load_content(*new_signal)


class Load:
    """An old client that keeps starting and signalling runs. Every fifth is named `new...`."""

    def __init__(self, client):
        self.client, self.runs, self.stop = client, [], threading.Event()

    def __call__(self):
        for batch in itertools.takewhile(lambda _: not self.stop.is_set(), itertools.count()):
            ids = [f"{'plain' if n else 'new'}-{batch}-{n}" for n in range(5)]
            runs = self.client.start_many(order, [State()] * 5, ids=ids)
            for run in runs:
                run.signal("go")
            result(runs[-1])
            self.runs += runs

    def goes_on(self):
        count = len(self.runs)
        until(lambda: len(self.runs) > count + 50, "the load to go on")


def test_it_is_rolled_out_and_back_under_load_and_nothing_is_lost(db, ledger, tree, tmp_path):
    client, admin, log = db.client(poll=0.1), db.admin(), (tmp_path / "log").open("w")
    load = Load(client)

    def start(tree=None):
        module, options = next_release.__name__, {"poll": 0.1, "stderr": log, "tree": tree}
        worker = spawn_worker(db, module, ledger, **options)
        until(lambda: any(w.name.endswith(f":{worker.pid}") for w in admin.status().workers))
        load.goes_on()
        return worker

    def stop(worker):
        worker.terminate()
        assert worker.wait(DEADLINE) == 0
        load.goes_on()

    with log, ThreadPoolExecutor() as pool:
        loading = pool.submit(load)
        try:
            old = start()
            applied = tree.python("-c", MIGRATE, db.url, db.schema).split()
            assert applied[:2] == ["9001_commits.sql", "9002_commits_index.sql"]
            new = start(tree)
            stop(old)
            waiting = [client.start(order, State(), id=id) for id in ("plain", "new")]
            until(lambda: {"plain", "new"} <= {r.id for r in client.runs(status="waiting")})

            # Back, as a program that migrates whenever it starts.
            assert migrate(db.url, schema=db.schema) == []
            old = start()
            stop(new)
            for run in waiting:
                run.signal("go")
            assert result(waiting[0]).total == 11
            until(lambda: db.value("select needs_format from runs where id = 'new'") == NEXT)
            assert admin.status().set_aside >= 1
            with pytest.raises(NewerFormat):
                waiting[1].describe()

            start(tree)
            assert result(waiting[1]).total == 11
        finally:
            load.stop.set()
        loading.result()

    runs = [*load.runs, *waiting]
    assert {result(run).total for run in runs} == {11}
    assert Counter(id for [id] in ledger.entries("charge")) == Counter(run.id for run in runs)
    assert (admin.status().set_aside, admin.status().suspended) == (0, 0)
    # Both releases' functions have committed, and the new event is only where it is needed.
    assert db.value("select count(distinct commits > 0) from runs") == 2
    assert db.sql("select distinct left(run_id, 3) from moments where format > 1") == [("new",)]
    logged = (tmp_path / "log").read_text()
    assert "is left to newer workers" in logged
    assert [word for word in ("damaged", "Traceback") if word in logged] == []
