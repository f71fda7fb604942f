"""Commands on the store as a whole."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from stepwell_console import words
from stepwell_console.cli.exits import Code, Misuse
from stepwell_console.cli.invocation import Actor, Invocation, Reason, Yes, command
from stepwell_console.cli.printer import local, plain, styled
from stepwell_console.typed import read_duration
from stepwell_postgres import Pruned, migration_sql, pending_migrations
from stepwell_postgres import migrate as apply_migrations

app = typer.Typer()
scopes = typer.Typer(help="Shut a scope out, or let it back in.")
epochs = typer.Typer(help="Fence off the past after a restore from a backup.")
_PANEL, _WHOLE = "The store", ("scope",)
app.add_typer(scopes, name="scope", rich_help_panel=_PANEL)
app.add_typer(epochs, name="epoch", rich_help_panel=_PANEL)

Scope = Annotated[str, Argument(help="The scope's name.")]
OneScope = Annotated[
    str | None, Option(envvar="STEPWELL_SCOPE", help="Only in this scope, not in all.")
]


@command(app, _PANEL, without=_WHOLE)
def migrate(
    cli: Invocation,
    status: Annotated[
        bool, Option("--status", help="Only list what is pending. If any is, exit with 6.")
    ] = False,
    sql: Annotated[
        bool, Option("--sql", help="Only print the SQL: what is pending, or with no URL all.")
    ] = False,
    force_rls: Annotated[
        bool | None, Option(help="Whether row-level security binds the owner too.")
    ] = None,
) -> None:
    """Create or upgrade Stepwell's schema."""
    if status + sql + (force_rls is not None) > 1:
        raise Misuse("give at most one of --status, --sql and --force-rls")
    if sql and not cli.has_url:
        print(migration_sql(schema=cli.schema), end="")
    elif sql:
        if pending := pending_migrations(cli.url, schema=cli.schema):
            print(migration_sql(pending[0], schema=cli.schema), end="")
        else:
            cli.out.note("Nothing is pending.")
    elif status:
        pending = pending_migrations(cli.url, schema=cli.schema)
        told = f"lacks {', '.join(pending)}" if pending else "is up to date"
        cli.out.done(f"Schema {cli.schema} {told}.", pending=pending)
        raise typer.Exit(Code.UNHEALTHY if pending else 0)
    else:
        with cli.out.working("Migrating"):
            applied = apply_migrations(cli.url, schema=cli.schema, force_rls=force_rls)
        count = words.counted(len(applied), "migration")
        cli.out.done(f"Schema {cli.schema} is up to date: {count} applied.", applied=applied)


@command(app, _PANEL, without=_WHOLE)
def status(
    cli: Invocation,
    min_workers: Annotated[int, Option(help="Unhealthy with fewer live workers.")] = 1,
    max_backlog_age: Annotated[str, Option(help="Unhealthy if a run has been due longer.")] = "5m",
    max_suspended: Annotated[int | None, Option(help="Unhealthy with more suspended runs.")] = None,
    max_unserved: Annotated[
        int, Option(help="Unhealthy with more runs that no live worker's code fits.")
    ] = 0,
) -> None:
    """Show the workers and the backlog. As a health check: it exits with 6 if unhealthy."""
    oldest, found, problems = read_duration(max_backlog_age), cli.admin.status(), []
    if len(found.workers) < min_workers:
        problems.append(f"{words.counted(len(found.workers), 'worker')} live, not {min_workers}")
    if found.backlog_age > oldest:
        problems.append(f"a run has been due for {words.length(found.backlog_age)}")
    if max_suspended is not None and found.suspended > max_suspended:
        problems.append(f"{words.counted(found.suspended, 'run')} suspended")
    if found.workers and found.unserved > max_unserved:
        problems.append(f"no live worker's code fits {words.counted(found.unserved, 'run')}")
    if found.set_aside:
        problems.append(f"{words.counted(found.set_aside, 'run')} set aside for a newer Stepwell")
    if cli.out.as_json:
        cli.out.json({"healthy": not problems, "problems": problems} | plain(found))
    else:
        health = f"unhealthy: {'; '.join(problems)}" if problems else "healthy"
        waited = f", the oldest for {words.length(found.backlog_age)}" * bool(found.backlog)
        where = ", ".join(f"{count:,} in {scope}" for scope, count in found.suspended_in.items())
        facts: dict[str, Any] = {
            "Health": styled(health, "bad" if problems else "good"),
            "Schema": f"{found.schema}, at {found.migration}",
            "Store": str(found.store_id),
            "Epoch": str(found.epoch),
            "Backlog": f"{words.counted(found.backlog, 'run')} due{waited}",
            "Suspended": words.counted(found.suspended, "run") + f": {where}" * bool(where),
            "Unserved": words.counted(found.unserved, "run")
            + f", and {found.unexamined:,} not examined: see stepwell check"
            * bool(found.unexamined),
        }
        cli.out.table([styled(name, "heading"), value] for name, value in facts.items())
        if found.workers:
            cli.out.line()
            rows = [
                [worker.name, local(worker.started_at), ", ".join(sorted({*worker.flows.values()}))]
                for worker in found.workers
            ]
            cli.out.table(rows, "WORKER", "SINCE", "FLOWS")
    raise typer.Exit(Code.UNHEALTHY if problems else 0)


@command(app, _PANEL, without=_WHOLE)
def prune(
    cli: Invocation,
    runs: Annotated[str | None, Option(help="Runs that ended longer ago, such as 30d.")] = None,
    items: Annotated[str | None, Option(help="Older stream items that have been acked.")] = None,
    history: Annotated[str | None, Option(help="The older past of long unfinished runs.")] = None,
    scope: OneScope = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count.")] = False,
    yes: Yes = False,
) -> None:
    """Delete what is older than the ages given. It may be interrupted."""
    given = {"runs": runs, "items": items, "history": history}
    ages: dict[str, Any] = {k: read_duration(age) for k, age in given.items() if age is not None}
    if not ages:
        raise Misuse("give an age in at least one of --runs, --items and --history")

    def apply(*, dry: bool) -> Pruned:
        doing = "Counting" if dry else "Pruning"
        with cli.out.working(doing) as tell:
            return cli.admin.prune(
                **ages, scope=scope, dry_run=dry, progress=lambda p: tell(f"{doing}: {_sum(p)}")
            )

    older = ", ".join(f"{kind} older than {words.length(age, 4)}" for kind, age in ages.items())
    which = f"{_within(scope)} ({older})"
    if not dry_run:
        cli.out.confirm(yes, lambda: f"In {cli.place}, delete {_sum(apply(dry=True))} {which}?")
    pruned = apply(dry=dry_run)
    told = f"{'Would delete' if dry_run else 'Deleted'} {_sum(pruned)} {which}."
    cli.out.done(told, dry_run=dry_run, **plain(pruned))


def _sum(pruned: Pruned) -> str:
    counts = [(pruned.runs, "run"), (pruned.moments, "moment"), (pruned.items, "item")]
    compacted = f" (compacting {words.counted(pruned.compacted, 'run')})" * bool(pruned.compacted)
    return ", ".join(words.counted(*count) for count in counts) + compacted


def _within(scope: str | None) -> str:
    return "in all scopes" if scope is None else f"in scope {scope}"


@command(app, _PANEL, without=_WHOLE)
def grant(
    cli: Invocation,
    role: Annotated[str, Argument(help="An existing PostgreSQL role.")],
    scope: Annotated[str | None, Option(help="Let it be a client of this scope.")] = None,
    all_scopes: Annotated[bool, Option("--all-scopes", help="A client of every scope.")] = False,
    worker: Annotated[bool, Option("--worker", help="A worker, in every scope.")] = False,
    prune: Annotated[bool, Option("--prune", help="Let it delete old runs too.")] = False,
    revoke: Annotated[bool, Option("--revoke", help="Take its grant back instead.")] = False,
) -> None:
    """Give a role its rights, in place of any that it had."""
    if (scope is not None) + all_scopes + worker + revoke != 1:
        raise Misuse("give exactly one of --scope, --all-scopes, --worker and --revoke")
    if revoke:
        cli.admin.revoke(role)
        cli.out.done(f"Role {role} has no grant.", role=role)
    else:
        cli.admin.grant(role, scope=scope, all_scopes=all_scopes, worker=worker, prune=prune)
        kind = "worker" if worker else "client"
        cli.out.done(f"Role {role} may be a {kind} {_within(scope)}.", role=role)


@command(scopes, None, without=_WHOLE)
def disable(
    cli: Invocation, scope: Scope, reason: Reason = None, actor: Actor = None, yes: Yes = False
) -> None:
    """Refuse the scope's commands, and suspend its unfinished runs."""
    cli.out.confirm(yes, f"Refuse all commands of scope {scope}, and suspend its runs?")
    with cli.out.working("Suspending its runs"):
        count = cli.admin.disable_scope(scope, reason or "", actor=actor)
    told = f"Scope {scope} is disabled, with {words.counted(count, 'run')} suspended."
    cli.out.done(told, scope=scope, suspended=count)


@command(scopes, None, without=_WHOLE)
def enable(
    cli: Invocation,
    scope: Scope,
    release: Annotated[bool, Option(help="Release the runs that disabling suspended.")] = True,
    actor: Actor = None,
) -> None:
    """Take the scope's commands again."""
    cli.admin.enable_scope(scope)
    with cli.out.working("Releasing its runs"):
        count = cli.admin.release("scope_disabled", scope=scope, actor=actor) if release else 0
    told = f"Scope {scope} is enabled, with {words.counted(count, 'run')} released."
    cli.out.done(told, scope=scope, released=count)


@command(epochs, None, without=_WHOLE)
def rotate(cli: Invocation, reason: Reason = None, actor: Actor = None, yes: Yes = False) -> None:
    """Shut out every open client and worker, and hold all unfinished runs and all schedules."""
    admin = cli.admin
    cli.out.confirm(yes, f"Stop every client and worker of {cli.place}, and suspend all runs?")
    with cli.out.working("Suspending all runs"):
        epoch = admin.rotate_epoch(reason or "", actor=actor)
    cli.out.done(f"The epoch is now {epoch}.", epoch=epoch)
    cli.out.note("Restart workers and dashboards, and terminate the runs that must not repeat.")
    cli.out.note(f"Then: {cli.to_copy('epoch', 'release')}")


@command(epochs, None, "keep", without=_WHOLE)
def keep(cli: Invocation, yes: Yes = False) -> None:
    """Say that the store was moved by a dump with nothing lost, so that it takes work again."""
    admin = cli.admin
    cli.out.confirm(yes, f"Has nothing run on the old copy of {cli.place} since it was dumped?")
    changed = admin.confirm_move()
    cli.out.done(
        "The store takes work again." if changed else "It was not restored.", changed=changed
    )


@command(epochs, None, "release", without=_WHOLE)
def release_held(
    cli: Invocation,
    scope: OneScope = None,
    reason: Reason = None,
    actor: Actor = None,
    yes: Yes = False,
    failover: Annotated[bool, Option("--failover", help="Those that a failover has held.")] = False,
) -> None:
    """Release the runs and schedules that a rotation has held."""
    admin = cli.admin
    cli.out.confirm(yes, f"Release them {_within(scope)}? They may repeat what the backup lacks.")
    with cli.out.working("Releasing"):
        count = admin.release(
            "history_lost" if failover else "epoch_rotated", scope=scope, reason=reason, actor=actor
        )
    cli.out.done(f"Released {words.counted(count, 'run')} {_within(scope)}.", released=count)
