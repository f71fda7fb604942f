"""Three workers and many runs under every kind of fault, checked against an outside ledger.

`python -m tests.chaos.storm --help` gives the options. It exits with 1 if a promise is broken.
"""

import argparse
import collections
import contextlib
import itertools
import logging
import random
import signal
import socket
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from stepwell import errors
from stepwell_postgres.errors import DatabaseUnavailable
from tests.chaos import flows
from tests.chaos.readers import feed_reader, stream_reader
from tests.support.cluster import Cluster
from tests.support.database import Database
from tests.support.processes import Ledger, spawn_worker
from tests.support.waiting import until

LEASE = 2
FAULTS = ["kill", "cut", "stop", "restart", "silence", "lose", "kill", "outage", "cut", "promote"]
MOST_GROWTH = 1.15


class Storm:
    def __init__(self, db, cluster, ledger, seed):
        self.db, self.cluster, self.ledger, self.random = db, cluster, ledger, random.Random(seed)
        self.proxy = cluster.front()
        self.client = db.client(self.proxy.url, patience=1)
        self.news = self.client.stream("news")
        self.readers = {"feed": feed_reader(self.client), "stream": stream_reader(self.news)}
        self.begun, self.unfinished = [], set()
        self.log = db.enter_context((ledger.directory / "workers.log").open("w"))
        self.workers = [self.spawn() for _ in range(3)]
        until(lambda: db.value("select count(*) from workers") == 3, "the workers to open")
        self.counts, self.memory, self.calm = collections.Counter(), [], threading.Event()

    def spawn(self):
        options = {"lease": LEASE, "poll": 0.5, "stderr": self.log}
        return spawn_worker(self.db, flows.__name__, self.ledger, self.proxy.url, **options)

    def rage(self, pause):
        """Each fault comes at least once."""
        for n, fault in enumerate(itertools.cycle(FAULTS)):
            if self.calm.wait(self.random.uniform(0, 2 * pause)) and n >= len(FAULTS):
                return
            self.cancel_the_idle()
            self.counts[fault] += 1
            getattr(self, fault)()
            self.replace_the_dead()

    def cancel_the_idle(self):
        """Only at their last wait, so that what they have done by then is known."""
        with contextlib.suppress(DatabaseUnavailable):
            labels = {"ending": "cancelled"}
            for found in self.client.runs(labels=labels, status="waiting", limit=10_000):
                run = self.client.run(found.flow, found.id)
                if any(flows.never.name in wait.signals for wait in run.describe().waits):
                    self.counts["cancels"] += run.cancel()

    def kill(self):
        """The first worker is never killed, so that a leak in it would show."""
        self.workers[self.random.choice([1, 2])].kill()

    def stop(self):
        worker = self.random.choice(self.workers)
        worker.send_signal(signal.SIGSTOP)
        time.sleep(self.random.uniform(0.5, 1.5) * LEASE)
        worker.send_signal(signal.SIGCONT)

    def cut(self):
        for link in list(self.proxy.links):
            # Some at once, and some when the next reply comes.
            link.doomed = True
            self.random.random() < 0.5 and link.cut()

    def silence(self):
        """The server hears of it in the end, as it would from TCP's keepalive."""
        links = [link for link in list(self.proxy.links) if self.random.random() < 0.5]
        for link in links:
            link.silent = True
        time.sleep(LEASE)
        for link in links:
            with contextlib.suppress(OSError):
                link.server.shutdown(socket.SHUT_WR)

    def restart(self):
        self.cluster.primary.stop("immediate")
        self.cluster.primary.start()

    def outage(self):
        self.proxy.go_down()
        time.sleep(self.random.uniform(1.1, 1.5) * LEASE)
        self.proxy.refusing = False

    def promote(self):
        self.cluster.add_standby(synchronous=True)
        self.fail_over()

    def lose(self):
        """Promote a standby that lags. The callers then repeat what may have been lost."""
        self.cluster.add_standby(synchronous=False)
        since, numbers = len(self.begun), set(self.unfinished)
        self.cluster.lag()
        time.sleep(self.random.uniform(0.2, 2))
        self.fail_over()
        for number in numbers | set(self.begun[since:]):
            self.counts["starts repeated"] += self.begin(number)

    def fail_over(self):
        """A worker that dies before it has reported takes with it all trace of a lost run."""
        self.cluster.fail_over()
        awaited = (
            "select count(*) from workers where awaited_since is not null and expires_at > now()"
        )
        until(
            lambda: (
                self.db.value("select timeline = server_timeline() from store")
                and not self.db.value(awaited)
            )
        )

    def replace_the_dead(self):
        """One that opens during an outage gives up, as it would on a wrong URL."""
        for n in (1, 2):
            with contextlib.suppress(Exception):
                self.workers[n].wait(0.05)
                self.workers[n] = self.spawn()

    def persist(self, call):
        while True:
            try:
                return call()
            except DatabaseUnavailable:
                self.counts["calls repeated"] += 1

    def begin(self, number):
        """Returns whether the run is new."""
        flow = flows.kind_of(number)
        call = [flow(number)] if flow is flows.order else [flow, flows.Job(number)]
        options = {"id": str(number), "labels": {"ending": flows.ending_of(number)}}
        run = self.persist(lambda: self.client.start(*call, **options))
        self.ledger.record("started", number)
        for n in (1, 2, 3) if flow in (flows.signalled, flows.order) else ():
            # After a failover has lost the start, `lose` sends these again.
            with contextlib.suppress(errors.RunNotFound):
                self.persist(lambda n=n: run.signal("add", [n], id=str(n)))
            self.ledger.record("signalled", number, n)
        if flow is flows.chain:
            self.persist(lambda: self.news.publish(number, id=str(number)))
        return run.created

    def operate(self):
        """Do what a person on call would. An effect that has not shown yet may still be coming."""
        charged = {int(number) for (number,) in self.ledger.entries("charged")}
        for found in self.client.runs(status="suspended", limit=10_000):
            run = self.client.run(found.flow, found.id)
            seen = run.describe()
            code = seen.suspension.code
            if code not in ("effect_unknown", "history_lost"):
                run.release()
            elif (int(found.id) if found.flow == flows.order.name else seen.state) in charged:
                run.resolve(result=1)
            else:
                run.resolve(retry=True)
            self.counts[code] += 1

    def run(self, total, seconds, pause):
        began = time.monotonic()

        def paced(number):
            time.sleep(max(began + seconds * number / total - time.monotonic(), 0))
            self.unfinished.add(number)
            self.begun.append(number)
            self.begin(number)
            self.unfinished.remove(number)
            if number % max(total // 100, 1) == 0:
                self.memory.append(psutil.Process(self.workers[0].pid).memory_info().rss / 2**20)

        with ThreadPoolExecutor(9) as threads:
            raging = threads.submit(self.rage, pause)
            try:
                list(threads.map(paced, range(total)))
            finally:
                self.calm.set()
            raging.result()
        deadline = time.monotonic() + 60
        while self.db.value("select count(*) from runs where ended_at is null"):
            if time.monotonic() > deadline:
                break
            self.replace_the_dead()
            self.cancel_the_idle()
            # Only once all has come to rest has every worker either made its effect or given up.
            if not self.db.value("select count(*) from runs where wake_at is not null"):
                with contextlib.suppress(DatabaseUnavailable):
                    self.operate()
        self.counts["seconds"] = round(time.monotonic() - began)

    def broken_promises(self):
        db, client, ledger = self.db, self.db.client(), self.ledger
        started = {int(number) for (number,) in ledger.entries("started")}
        broken = collections.Counter()
        broken["runs stuck"] = db.value("select count(*) from runs where ended_at is null")
        broken["gaps or doubles in a history"] = db.value(
            "select count(*) from runs r where (revision, revision) <> "
            "(select count(*), max(revision) from moments m "
            "where m.run_id = r.id and m.scope = r.scope)"
        )
        sent = collections.defaultdict(set)
        for number, n in ledger.entries("signalled"):
            sent[int(number)].add(int(n))
        closed = collections.defaultdict(set)
        for number, total, *parts in (map(int, entry) for entry in ledger.entries("closed")):
            closed[number].add(flows.Job(number, total, tuple(parts)))
        for number in started:
            run, wanted = client.run(flows.kind_of(number), str(number)), flows.expected(number)
            try:
                seen = run.describe()
            except errors.RunNotFound:
                broken["starts lost"] += 1
                continue
            if flows.kind_of(number) is flows.order:
                # A workflow drops its locals, so the step in its `finally` has reported them.
                jobs = closed[number] | ({run.result(0)} if seen.status == "completed" else set())
                broken["finally blocks skipped"] += not closed[number]
            else:
                jobs = {seen.state}
            broken["signals lost"] += sum(len(sent[number] - set(job.parts)) for job in jobs)
            broken["wrong results"] += (seen.status, jobs) != (flows.ending_of(number), {wanted})
        charges = collections.Counter(int(number) for (number,) in ledger.entries("charged"))
        sagas = [n for n in started if flows.kind_of(n) in (flows.saga, flows.order)]
        broken["once-effects repeated or missed"] = sum(charges[number] != 1 for number in sagas)
        refunded = {int(number) for (number,) in ledger.entries("refunded")}
        broken["wrong refunds"] = len(refunded ^ set(filter(flows.is_refunded, started)))
        published = collections.Counter(
            value for (value,) in db.sql("select value from stream_items")
        )
        chains = [n for n in started if flows.kind_of(n) is flows.chain]
        broken["items lost or doubled"] = sum(published[n] != 1 for n in chains)
        for name, reader in self.readers.items():
            skipped, lost = reader.compare(db)
            broken[f"skipped in the {name}"] = skipped
            self.counts[f"lost from the {name}"] = lost
        stream = self.readers["stream"]
        broken["losses not told"] = int(self.counts["lost from the stream"] and not stream.told)
        self.counts["losses told"] = stream.told
        broken["deaths of the first worker"] = int(self.workers[0].poll() is not None)
        early, late = self.megabytes()
        broken["growth of memory"] = int(late > MOST_GROWTH * early)
        self.counts.update(runs=len(started), signals=sum(map(len, sent.values())))
        self.counts["moments"] = db.value("select count(*) from moments")
        return +broken

    def megabytes(self):
        """The first worker's, in the second quarter of the load and in the last."""
        quarter = len(self.memory) // 4
        return map(statistics.median, [self.memory[quarter : 2 * quarter], self.memory[-quarter:]])


def storm(directory, total, seconds, pause, seed):
    """Returns the broken promises, and the counts of what happened."""
    with Cluster(directory) as cluster, Database(cluster.url) as db:
        raging = Storm(db, cluster, Ledger(directory), seed)
        raging.run(total, seconds, pause)
        broken = raging.broken_promises()
        early, late = raging.megabytes()
        return broken, {**raging.counts, "MB early": round(early), "MB late": round(late)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20_000)
    parser.add_argument("--seconds", type=float, default=120, help="over which the runs start")
    parser.add_argument("--pause", type=float, default=1, help="mean seconds between faults")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as directory:
        broken, counts = storm(
            Path(directory), options.runs, options.seconds, options.pause, options.seed
        )
    for name, count in {"seed": options.seed, **counts}.items():
        print(f"{name:22}{count:>10,}")
    print("broken promises:", dict(broken) or "none")
    sys.exit(bool(broken))


if __name__ == "__main__":
    main()
