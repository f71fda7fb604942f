"""Starts the runs of schedules. Every worker tries, and a schedule's fence lets one succeed."""

import asyncio
import contextlib
from collections.abc import Callable

from stepwell.client.ops import Op
from stepwell.errors import DecodeError, NewerFormat
from stepwell.execution.ticks import tick
from stepwell.format import load_schedule
from stepwell.graph.lineage import Lineage
from stepwell.logs import log
from stepwell.times import SECOND
from stepwell.values.text import dumps
from stepwell_postgres.errors import DatabaseUnavailable, StaleEpoch
from stepwell_postgres.store.runs import PostgresStore
from stepwell_postgres.transport.pools import AsyncTransport
from stepwell_postgres.transport.requests import Query, array, call
from stepwell_postgres.worker.options import Options


class Scheduler:
    def __init__(
        self,
        options: Options,
        transport: AsyncTransport,
        store: PostgresStore,
        started: Callable[[], None],
    ) -> None:
        self._options, self._transport, self._store, self._started = (
            options,
            transport,
            store,
            started,
        )
        self._flows = dumps(sorted({p.graph.name for p in options.programs.values()}))
        self._changed = asyncio.Event()
        self.look_again = self._changed.set
        self._stopped = False
        self._unreadable: dict[tuple[str, str], int] = {}
        """The tokens of schedules in a newer format, which are left to newer workers."""

    def stop(self) -> None:
        self._stopped = True

    async def serve(self) -> None:
        while not self._stopped:
            self._changed.clear()
            pause = await self.start_due()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), pause)

    async def start_due(self) -> float:
        """Take the ticks that are due when it begins. Returns the seconds until the next."""
        began = 0
        while rows := await self._transport.reply_to(self._next_schedules()):
            now, wake, *_ = rows[0]
            if wake > (began := began or now):
                return min(float(wake - now) / SECOND, self._options.poll)
            for _, _, scope, name, token, text, busy in rows:
                if text:
                    await self._transport.run(self._tick(scope, name, token, text, busy, now))
            self._started()
        return self._options.poll

    def _next_schedules(self) -> Query:
        unreadable = array(map(str, self._unreadable.values()))
        return call("next_schedules", self._store.identity.epoch, self._flows, unreadable)

    def _tick(self, scope: str, name: str, token: int, text: str, busy: bool, now: int) -> Op[None]:
        try:
            schedule = load_schedule(text)
            old = yield from self._store.graph(schedule.fingerprint)
            if (schedule.scope, schedule.name) != (scope, name) or (
                schedule.wake_time() or now + 1
            ) > now:
                raise DecodeError("its row does not agree with its text")
            elsewhere = old.fingerprint not in self._options.programs and any(
                graph.fingerprint == old.fingerprint
                for graph in (yield from self._store.deployed(old.name))
            )
            programs = [p for p in self._options.programs.values() if p.graph.name == old.name]
            has_other = any(program.graph.fingerprint != old.fingerprint for program in programs)
            lineage = (yield from self._store.lineage(old.name)) if has_other else Lineage()
            after, graph, moments = tick(
                programs, lineage, old, schedule, now, busy=busy, elsewhere=elsewhere
            )
            yield from self._store.save_schedule(after, token, (graph, moments))
        except (StaleEpoch, DatabaseUnavailable):
            raise
        except NewerFormat as error:
            if (scope, name) not in self._unreadable:
                log.warning(
                    "schedule %r in scope %r is left to newer workers: %s", name, scope, error
                )
            self._unreadable[scope, name] = token
        except Exception:  # Whatever one schedule's row holds, the others go on.
            log.exception("schedule %r in scope %r is put off", name, scope, extra={"scope": scope})
            yield call("postpone_schedule", scope, name, token)
