"""A workflow that loops for good keeps a constant size under compaction."""

import collections
import os

from stepwell import Signal, Wait, step, workflow
from tests.support.waiting import until

ROUNDS = int(os.environ.get("STEPWELL_ROUNDS", 2_000))
LAPS = 4
PARKED = "select revision > %s and status = 'waiting' from runs"
go = Signal("go")


@step
async def measure(n: int) -> dict[str, int]:
    return {"n": n}


@workflow
async def monitor(lap: int) -> None:
    recent = collections.deque(maxlen=50)
    while True:
        for n in range(lap):
            recent.append(await measure(n))
        await Wait(go)


def test_its_size_does_not_follow_its_rounds(db):
    lap, admin, sizes = ROUNDS // LAPS, db.admin(), []
    db.serve([monitor])
    run = db.client().start(monitor(lap))
    for number in range(1, LAPS + 1):
        until(lambda least=number * lap: db.value(PARKED, least), deadline=30 + lap / 100)
        admin.prune(history=0)
        sizes.append(
            db.value(
                "select (select sum(length(events::text)) from moments)"
                " + (select coalesce(sum(length(run::text)), 0) from snapshots)"
            )
        )
        assert run.describe().state["recent"][-1] == {"n": lap - 1}
        run.signal(go)
    assert max(sizes) < 10_000, sizes
