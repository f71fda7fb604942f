"""The part of the `Store` that keeps schedules."""

from collections.abc import Sequence

import attrs

from stepwell.client.ops import Op
from stepwell.client.store import StoredSchedule
from stepwell.format import dump_schedule, load_schedule
from stepwell.graph.graph import Graph
from stepwell.machine import Moment
from stepwell.machine.schedules import Schedule
from stepwell.values.text import dumps
from stepwell_postgres.store import commits, hints
from stepwell_postgres.store.identity import Identity, new_token
from stepwell_postgres.transport.requests import call


class PostgresSchedules:
    identity: Identity

    def schedules(self, scope: str, name: str | None) -> Op[list[StoredSchedule]]:
        return [
            StoredSchedule(attrs.evolve(load_schedule(text), held=held), token)
            for text, held, token in (
                yield call("read_schedules", self.identity.epoch, scope, name)
            )
        ]

    def save_schedule(
        self,
        schedule: Schedule,
        token: int | None,
        started: tuple[Graph, Sequence[Moment]] | None,
    ) -> Op[bool]:
        fresh, heard = new_token(), [hints.SCHEDULE]
        batch: Sequence[str | None] = None, None
        if started and started[1]:
            graph, moments = started
            batch = commits.batch([commits.first_entry_of(graph, m, fresh) for m in moments])
            heard += [hints.due(graph.fingerprint), hints.feed(schedule.scope)]
        [(saved,)] = yield call(
            "save_schedule",
            *(self.identity.epoch, schedule.scope, schedule.name, token, fresh, schedule.flow),
            *(schedule.wake_time(), schedule.held, dumps(schedule.last_runs)),
            *(dump_schedule(attrs.evolve(schedule, held=False)), *batch),
        )
        if saved:
            yield from hints.announce(self.identity.channel, heard)
        return bool(saved)

    def delete_schedule(self, scope: str, name: str) -> Op[None]:
        yield call("delete_schedule", self.identity.epoch, scope, name)
