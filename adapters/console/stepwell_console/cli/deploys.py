"""Commands that hold the user's code against the store's runs."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Option

from stepwell import FlowReport
from stepwell_console import words
from stepwell_console.cli.exits import Code
from stepwell_console.cli.inputs import imported, imported_flows
from stepwell_console.cli.invocation import Actor, Invocation, Yes, command
from stepwell_console.cli.operating import OneScope
from stepwell_console.cli.printer import plain, styled
from stepwell_console.cli.serving import Flows

app = typer.Typer()
_PANEL, _WHOLE = "Deploys", ("scope",)

Back = Annotated[bool, Option("--back", help="Move runs of newer versions too, after a rollback.")]
Downgrade = Annotated[
    str | None,
    Option(metavar="MODULE:NAME", help="With --back: a function that converts a newer state."),
]


@command(app, _PANEL, without=_WHOLE)
def check(
    cli: Invocation,
    flows: Flows,
    scope: OneScope = None,
    back: Back = False,
    downgrade: Downgrade = None,
) -> None:
    """Say what this code would do with the unfinished runs. If it would hold any, exit with 6."""
    served, options = imported_flows(flows), _options(scope, back, downgrade)
    with cli.out.working("Checking") as tell:
        reports = cli.admin.check(served, progress=_progress("Checking", tell), **options)
    _print(cli, reports, "SUSPENDED", "would be suspended, or would wait for newer code")


@command(app, _PANEL, without=_WHOLE)
def adopt(
    cli: Invocation,
    flows: Flows,
    scope: OneScope = None,
    back: Back = False,
    downgrade: Downgrade = None,
    actor: Actor = None,
    yes: Yes = False,
) -> None:
    """Move parked runs to this code now. If any does not fit, exit with 6."""
    served, options = imported_flows(flows), _options(scope, back, downgrade)
    if back:
        cli.out.confirm(yes, f"In {cli.place}, let runs of newer versions go on with older code?")
    with cli.out.working("Adopting") as tell:
        reports = cli.admin.adopt(
            served, actor=actor, progress=_progress("Adopting", tell), **options
        )
    _print(cli, reports, "UNFIT", "could not be moved")


def _options(scope: str | None, back: bool, downgrade: str | None) -> dict[str, Any]:
    return {"scope": scope, "back": back, "downgrade": imported(downgrade) if downgrade else None}


def _progress(doing: str, tell: Callable[[str], None]) -> Callable[[list[FlowReport]], None]:
    def told(reports: list[FlowReport]) -> None:
        done = sum(report.total - report.current for report in reports)
        tell(f"{doing}: {words.counted(done, 'run')} so far")

    return told


def _print(cli: Invocation, reports: list[FlowReport], unfit: str, outcome: str) -> None:
    held = sum(report.suspended + report.newer for report in reports)
    if cli.out.as_json:
        cli.out.json({"fits": not held, "flows": [plain(report) for report in reports]})
        raise typer.Exit(Code.UNHEALTHY if held else 0)
    rows = [
        [r.flow, *(f"{n:,}" for n in (r.current, r.adopted, r.upgraded, r.suspended, r.newer))]
        for r in reports
    ]
    cli.out.table(rows, "FLOW", "CURRENT", "ADOPTED", "UPGRADED", unfit, "NEWER")
    for report in reports:
        for obstacle in report.obstacles:
            count = words.counted(obstacle.count, "run")
            cli.out.line()
            cli.out.line(styled(f"{count} of {report.flow}: ", "bad"), obstacle.reason)
            ids = [
                id if scope == "default" else f"{id} in {scope}" for scope, id in obstacle.examples
            ]
            cli.out.block(f"such as {', '.join(ids)}", "quiet")
    cli.out.line()
    if running := sum(report.running for report in reports):
        cli.out.line(f"Left with the workers that hold them: {words.counted(running, 'run')}.")
    told = f"{words.counted(held, 'run')} {outcome}." if held else "This code fits every run."
    cli.out.line(styled(told, "bad" if held else "good"))
    raise typer.Exit(Code.UNHEALTHY if held else 0)
