"""`Admin`: the store's identity, its roles, and commands over many runs."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, Self, get_args

import attrs

from stepwell.client.ops import Op
from stepwell.errors import InvalidArgument
from stepwell.execution.survey import FlowReport, check_downgrade
from stepwell.format import dump_events
from stepwell.graph.flow import Definition, programs
from stepwell.graph.upgrades import Step, Upgrade
from stepwell.limits import check_actor, check_id, check_reason
from stepwell.machine.model.events import Event, Released, Suspended
from stepwell.machine.model.run import SuspensionReason
from stepwell.times import Duration, seconds, to_datetime
from stepwell_postgres.store import hints
from stepwell_postgres.store.deploys import Surveyor, UnservedCounter
from stepwell_postgres.store.identity import Identity, StoreOptions, identify
from stepwell_postgres.store.retention import Pruned, Pruning, Retention
from stepwell_postgres.store.runs import PostgresStore
from stepwell_postgres.transport.address import DEFAULT_SCHEMA, Address, Url, check_identifier
from stepwell_postgres.transport.pools import Transport
from stepwell_postgres.transport.requests import MOST_ITEMS, Query, Transaction, call, perform

_BulkCode = Literal["epoch_rotated", "scope_disabled", "operator", "history_lost", "damaged"]


@attrs.frozen
class LiveWorker:
    """`name` is its host and process id. `flows` maps each of its fingerprints to a name."""

    name: str
    started_at: datetime
    flows: dict[str, str]


@attrs.frozen
class StoreStatus:
    """`backlog` counts the runs that are due and that no worker holds; the oldest sets the age."""

    schema: str
    migration: str
    store_id: uuid.UUID
    epoch: uuid.UUID
    workers: tuple[LiveWorker, ...]
    backlog: int
    backlog_age: timedelta
    suspended: int
    suspended_in: dict[str, int]
    """The counts of the 20 scopes that have the most."""
    set_aside: int
    """The runs in a newer format that no live worker can both read and serve."""
    unserved: int
    """The unfinished runs that no live worker's code fits, whether they have woken or not."""
    unexamined: int
    """Runs that may be unserved too, but are too many to read, or whose flow is unreadable."""


class Admin:
    """An operator's commands.

    All but `status`, `check`, `adopt`, `release` and `prune` need the schema's owner.
    """

    def __init__(
        self,
        url: Url,
        *,
        schema: str = DEFAULT_SCHEMA,
        options: StoreOptions | None = None,
        patience: Duration = 60.0,
    ) -> None:
        self._transport = Transport(
            Address(url, schema), 1, seconds("patience", patience, zero=True)
        )
        self._store = PostgresStore()
        self._store.identity = self._transport.first_contact(identify(schema, options))
        self._unserved = UnservedCounter(self._store)

    @property
    def _identity(self) -> Identity:
        return self._store.identity

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection."""
        self._transport.close()

    def status(self) -> StoreStatus:
        """The store's identity, its live workers and its backlog."""
        identity = self._identity
        rows = self._transport.reply_to(call("read_status", identity.epoch))
        [(now, backlog, oldest, suspended, suspended_in, workers, set_aside, migration)] = rows
        unserved, unexamined = self._transport.run(self._unserved.count())
        return StoreStatus(
            schema=self._transport.address.schema,
            migration=migration,
            store_id=identity.store,
            epoch=identity.epoch,
            workers=tuple(LiveWorker(name, to_datetime(at), flows) for name, at, flows in workers),
            backlog=backlog,
            backlog_age=timedelta(microseconds=now - (oldest or now)),
            suspended=suspended,
            suspended_in=suspended_in,
            set_aside=set_aside,
            unserved=unserved,
            unexamined=unexamined,
        )

    def check(
        self,
        flows: Sequence[Definition[Any, Any]],
        *,
        scope: str | None = None,
        back: bool = False,
        downgrade: Upgrade | None = None,
        progress: Callable[[list[FlowReport]], object] | None = None,
    ) -> list[FlowReport]:
        """What a worker with `flows` would do with each flow's unfinished runs. It changes nothing.

        It calls the upgrades, here, and `progress` with the counts after each batch. With `back`
        it tells what `adopt(back=True)` would do.
        """
        return self._survey(flows, scope, False, check_downgrade(back, downgrade), None, progress)

    def adopt(
        self,
        flows: Sequence[Definition[Any, Any]],
        *,
        scope: str | None = None,
        back: bool = False,
        downgrade: Upgrade | None = None,
        actor: str | None = None,
        progress: Callable[[list[FlowReport]], object] | None = None,
    ) -> list[FlowReport]:
        """Move the runs of older versions to `flows` now, in batches. It may be interrupted.

        It leaves the runs that a worker holds, and those that do not fit. With `back` it also moves
        those of newer versions. A state that needs it goes through `downgrade`: a function, or one
        for each newer `version`, from that state as JSON to the state of `flows`.
        """
        downgrades = check_downgrade(back, downgrade)
        return self._survey(flows, scope, True, downgrades, check_actor(actor), progress)

    def _survey(
        self,
        flows: Sequence[Definition[Any, Any]],
        scope: str | None,
        moves: bool,
        downgrades: Mapping[str, Step | None] | None,
        actor: str | None,
        progress: Callable[[list[FlowReport]], object] | None,
    ) -> list[FlowReport]:
        scope, run = None if scope is None else check_id("a scope", scope), self._transport.run
        surveyor = Surveyor(
            self._store, programs(flows), scope, moves=moves, downgrades=downgrades, actor=actor
        )
        for flow, fingerprint in run(surveyor.begin()):
            for keys in run(surveyor.batches(flow, fingerprint)):
                run(surveyor.examine(flow, keys))
                if progress:
                    progress(surveyor.reports())
        return surveyor.reports()

    def rotate_epoch(self, reason: str, *, actor: str | None = None) -> uuid.UUID:
        """After a restore: shut out open clients and workers, suspend runs, and hold schedules.

        It is one transaction, and the store is closed while it lasts. Returns the new epoch.
        """
        old, new = self._identity, attrs.evolve(self._identity, epoch=uuid.uuid4())
        event = self._suspension("epoch_rotated", reason, actor)

        def rotate() -> Op[None]:
            [(rotated,)] = yield call("rotate_epoch", old.epoch, new.epoch)
            if rotated:
                yield from _append_to_all(new, None, "epoch_rotated", event)

        self._transport.reply_to(Transaction(rotate))
        self._store.identity = new
        return new.epoch

    def confirm_move(self) -> bool:
        """Say that the store was moved by a dump, with nothing lost, so that it takes work again.

        Returns False if it has not been restored, or has been rotated or confirmed since.
        """
        [(changed,)] = self._transport.reply_to(call("confirm_move", self._identity.epoch))
        return bool(changed)

    def release(
        self,
        code: _BulkCode = "epoch_rotated",
        *,
        scope: str | None = None,
        reason: str | None = None,
        actor: str | None = None,
    ) -> int:
        """Release the runs that are suspended as `code`, in all scopes or one. Returns how many.

        Disabled scopes are passed over, and a run's other reasons for suspension stay. Releasing
        "history_lost" in all scopes also vouches for the runs that have yet to reach an effect.
        """
        if code not in get_args(_BulkCode):
            raise InvalidArgument(f"runs that are suspended as {code!r} are not released in bulk")
        scope = None if scope is None else check_id("a scope", scope)
        event = Released((code,), check_reason(reason), check_actor(actor))
        if code == "history_lost" and scope is None:
            self._transport.reply_to(call("forget_failovers", self._identity.epoch))
        count = self._transport.run(_append_to_all(self._identity, scope, code, event))
        if code == "epoch_rotated":
            self._transport.reply_to(call("release_schedules", self._identity.epoch, scope))
        self._transport.run(hints.announce(self._identity.channel, [hints.ANY_DUE, hints.SCHEDULE]))
        return count

    def disable_scope(self, scope: str, reason: str = "", *, actor: str | None = None) -> int:
        """Refuse the scope's commands and suspend its unfinished runs. Returns how many.

        Reads still work. If this is interrupted, call it again.
        """
        identity, event = self._identity, self._suspension("scope_disabled", reason, actor)
        self._transport.reply_to(
            call("set_scope_disabled", identity.epoch, check_id("a scope", scope), True)
        )
        total = 0
        # Until it is suspended, a run may still start children.
        while count := self._transport.run(
            _append_to_all(identity, scope, "scope_disabled", event)
        ):
            total += count
        return total

    def enable_scope(self, scope: str) -> None:
        """Take the scope's commands again. Its runs stay suspended until they are released."""
        epoch = self._identity.epoch
        self._transport.reply_to(
            call("set_scope_disabled", epoch, check_id("a scope", scope), False)
        )
        self._transport.run(hints.announce(self._identity.channel, [hints.SCHEDULE]))

    def prune(
        self,
        *,
        runs: Duration | None = None,
        items: Duration | None = None,
        history: Duration | None = None,
        scope: str | None = None,
        dry_run: bool = False,
        progress: Callable[[Pruned], object] | None = None,
    ) -> Pruned:
        """Delete what is older than these ages, in all scopes or one. See `Retention` for each.

        It works in small batches beside live work, calls `progress` with the counts after each,
        and may be interrupted. With `dry_run` it only counts.
        """
        retention = Retention(runs=runs, items=items, history=history)
        if retention == Retention():
            raise InvalidArgument(
                "prune needs an age in at least one of runs=, items= and history="
            )
        scope = None if scope is None else check_id("a scope", scope)
        pruning = Pruning(self._identity, scope, bool(dry_run))

        def reply_to(query: Query) -> object:
            tell()  # The last batch has been counted by now.
            return self._transport.reply_to(query)

        def tell() -> None:
            if progress:
                progress(attrs.evolve(pruning.pruned))

        pruned = perform(pruning.apply(retention), reply_to)
        tell()
        return pruned

    def grant(
        self,
        role: str,
        *,
        scope: str | None = None,
        all_scopes: bool = False,
        worker: bool = False,
        prune: bool = False,
    ) -> None:
        """Let an existing role be a client of one `scope` or of `all_scopes`, or be a `worker`.

        A worker has all scopes. With `prune`, the role may also delete runs and moments.
        This replaces the role's earlier grant, and gives no DDL rights.
        """
        if (scope is not None) + bool(all_scopes) + bool(worker) != 1:
            raise InvalidArgument(
                "grant takes exactly one of scope=, all_scopes=True and worker=True"
            )
        scope = None if scope is None else check_id("a scope", scope)
        query = call(
            "grant_role", check_identifier("the role", role), scope, bool(worker), bool(prune)
        )
        [(obstacle,)] = self._transport.reply_to(query)
        if obstacle:
            raise InvalidArgument(f"role {role!r} cannot be granted anything: it {obstacle}")

    def revoke(self, role: str) -> None:
        """Take back all that `grant` gave the role."""
        self._transport.reply_to(call("revoke_role", check_identifier("the role", role)))

    def _suspension(self, code: _BulkCode, reason: str, actor: str | None) -> Suspended:
        now = self._transport.run(self._identity.clock.ask())
        return Suspended(
            SuspensionReason(code, check_reason(reason) or code, now, check_actor(actor))
        )


def _append_to_all(identity: Identity, scope: str | None, code: str, event: Event) -> Op[int]:
    """These events need neither a run's flow nor its fold, so SQL can append them in batches."""
    common = identity.epoch, scope, code, isinstance(event, Suspended), *dump_events([event])
    total, last = 0, [scope or "", ""]
    while True:
        [(*last, count)] = yield call("suspend_runs", *common, MOST_ITEMS, *last)
        if not count:
            return total
        total += count
