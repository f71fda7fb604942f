"""Runs three orders on a local PostgreSQL, and kills their worker in the middle.

`make demo` runs this. The workers are this same file, started with a database URL.
"""

import secrets
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from datetime import timedelta

import attrs
import psycopg

from stepwell import Signal, Wait, context, step, workflow
from stepwell_postgres import Client, Worker, local_database, migrate


@attrs.frozen
class Shop:
    """Keeps a ledger outside Stepwell of every time that a step begins."""

    url: str
    name: str

    def record(self, action: str) -> str:
        with psycopg.connect(self.url) as connection:
            connection.execute("insert into ledger values (%s, %s)", (context().run_id, action))
        return f"{action} ({self.name})"


approval = Signal("approval", bool)


@step
def perform(action: str) -> str:
    shop: Shop = context().resources
    note = shop.record(action)
    if (action, shop.name) == ("pack", "worker 1"):
        time.sleep(60)  # Slow enough to be killed in the act.
    return note


@workflow
async def order() -> list[str]:
    notes = []
    for action in ("reserve", "charge", "pack"):
        notes.append(await perform(action))
    try:
        approved = await Wait(approval, timeout=timedelta(days=3))
    except TimeoutError:
        approved = False
    notes.append(await perform("ship" if approved else "refund"))
    return notes


def until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("The demo is stuck: see the workers' output above.")
        time.sleep(0.05)


def demonstrate(url: str, client: Client, ledger: psycopg.Connection) -> None:
    batch = secrets.token_hex(2)
    runs = [client.start(order(), id=f"order-{batch}-{n}") for n in (1, 2, 3)]
    print(f"Started {', '.join(run.id for run in runs)}.")

    def begun() -> Counter[tuple[str, str]]:
        return Counter(ledger.execute("select run, action from ledger").fetchall())

    with subprocess.Popen([sys.executable, __file__, url, "worker 1"]) as worker:
        try:
            until(lambda: all(begun()[run.id, "pack"] for run in runs))
        finally:
            worker.kill()
    print("Worker 1 reserved and charged them. It was killed with SIGKILL while packing.")

    with subprocess.Popen([sys.executable, __file__, url, "worker 2"]) as worker:
        try:
            until(lambda: all(run.describe().status == "waiting" for run in runs))
            print("Worker 2 took over. The orders now wait up to three days for approval:\n")
            waiting = runs[0].describe()
            print(f"  line {waiting.source.line}: {waiting.source.text}")
            print(f"  locals: {waiting.state}\n")
            for run, approved in zip(runs, (True, True, False), strict=True):
                run.signal(approval, approved)
            print("Approved two and refused one.\n")
            for run in runs:
                print(f"  {run.id}: {', '.join(run.result(timeout=30))}")
        finally:
            worker.terminate()

    print("\nTimes that each step began, by a ledger outside Stepwell:\n")
    counts = begun()
    for run in runs:
        times = {action: count for (id, action), count in counts.items() if id == run.id}
        print(f"  {run.id}: {times}")
        if any(count != 1 for action, count in times.items() if action != "pack"):
            sys.exit("A committed step ran twice.")
    print("\nEach committed step ran once. Only `pack`, killed before its commit, ran again.")


def main() -> None:
    with local_database(".stepwell/demo") as url, psycopg.connect(url, autocommit=True) as ledger:
        ledger.execute("drop schema if exists stepwell cascade; drop table if exists ledger")
        ledger.execute("create table ledger (run text, action text)")
        migrate(url)
        with Client(url) as client:
            demonstrate(url, client, ledger)


if __name__ == "__main__":
    if sys.argv[1:]:
        Worker(sys.argv[1], [order], resources=Shop(*sys.argv[1:]), lease=2).run()
    else:
        main()
