"""Commands that look at runs."""

from collections.abc import Iterable
from typing import Annotated, Any

import typer
from typer import Argument, Option

from stepwell import Description, Emitted, Handle, HistoryEntry, Question, Suspension, events
from stepwell.errors import DecodeError
from stepwell_console import words
from stepwell_console.cli.invocation import Invocation, Labels, RunId, command
from stepwell_console.cli.printer import NEW_LINE, Cell, Printer, local, plain, styled
from stepwell_console.finding import STATUSES, find_runs, result_of, whole_history
from stepwell_console.narration import narrate
from stepwell_console.typed import read_labels, read_past

app = typer.Typer()
_MOST_SHOWN = 4_000
_LAST_MOMENTS = 10


@command(app, "Runs", "list")
def list_runs(
    cli: Invocation,
    flow: Annotated[str | None, Argument(help="Only the runs of this flow.")] = None,
    status: Annotated[
        list[str] | None, Option(help=f"One of {', '.join(STATUSES)}. May be repeated.")
    ] = None,
    label: Labels = None,
    since: Annotated[str | None, Option(help="Started since this time, or this long ago.")] = None,
    until: Annotated[str | None, Option(help="Started before this time, or this long ago.")] = None,
    parent: Annotated[str | None, Option(help="Only the children of this run.")] = None,
    asking: Annotated[bool, Option("--asking", help="Only those with an open question.")] = False,
    top_level: Annotated[bool, Option("--top-level", help="Leave children out.")] = False,
    limit: Annotated[int, Option(help="The most to list.")] = 50,
    after: Annotated[str | None, Option(help="The cursor at which to go on.")] = None,
) -> None:
    """List runs, newest first. Children show only with a flow, --status, --parent or --asking."""
    page, cursor = find_runs(
        cli.client,
        limit,
        flow=flow,
        status=[word for given in status for word in given.split(",")] if status else None,
        labels=read_labels(label or ()),
        since=read_past(since),
        until=read_past(until),
        parent=parent,
        asking=asking,
        top_level=top_level,
        after=after,
    )
    if cli.out.as_json:
        cli.out.json({"runs": page, "next": cursor})
    elif not page:
        cli.out.note(f"No run of scope {cli.scope!r} matches.")
    else:
        rows: list[list[Cell]] = [
            [
                *(run.id, run.flow, styled(run.status, run.status), local(run.started_at)),
                words.length(run.ended_at - run.started_at) if run.ended_at else "",
                " ".join(f"{name}={value}" for name, value in run.labels.items()),
            ]
            for run in page
        ]
        cli.out.table(rows, "ID", "FLOW", "STATUS", "STARTED", "TOOK", "LABELS")
    if cursor:
        cli.out.note(f"There are more. Go on with: --after {cursor}")


@command(app, "Runs")
def show(
    cli: Invocation,
    id: RunId,
    at: Annotated[int | None, Option(help="Print only the state at this revision.")] = None,
    history: Annotated[bool, Option("--history", help="Print only its moments, all.")] = False,
    export: Annotated[bool, Option("--export", help="Print it for Runner.load.")] = False,
) -> None:
    """Show where a run stands, why, and what would move it."""
    run, out = cli.run(id), cli.out
    if export:
        print(run.export())
    elif at is not None:
        out.value(run.state_at(at))
    elif history:
        _print_moments(out, run, whole_history(run))
    elif out.as_json:
        found = run.describe()
        out.json(
            plain(found)
            | {"state": found.state, "questions": run.questions()}
            | result_of(run, found)
        )
    else:
        _print_run(cli, run)


@command(app, "Runs")
def watch(
    cli: Invocation,
    id: RunId,
    after: Annotated[int, Option(help="Begin after this revision, or with --output offset.")] = 0,
    output: Annotated[bool, Option("--output", help="Follow what its nodes emit instead.")] = False,
) -> None:
    """Print a run's moments as they commit, until it ends. The exit code says how it did."""
    run, out = cli.run(id), cli.out
    if output:
        _print_output(out, run.stream(after=after or None))
    else:
        _print_moments(out, run, run.watch(after=after))
    run.result()


def _print_output(out: Printer, items: Iterable[Emitted]) -> None:
    execution = None
    for item in items:
        if out.as_json:
            out.json(item)
            continue
        if item.execution != execution:
            execution = item.execution
            _heading(out, f"{item.node}, attempt {item.attempt}")
            out.write("    ")
        out.write(words.emitted(item))
    if execution:
        out.line()


def _print_moments(out: Printer, run: Handle[Any, Any], entries: Iterable[HistoryEntry]) -> None:
    is_workflow = not out.as_json and _is_workflow(run)
    for entry in entries:
        if out.as_json:
            told = [{"event": type(event).__name__} | plain(event) for event in entry.events]
            results = {"results": entry.results} if entry.results else {}
            out.json({"revision": entry.revision, "at": entry.at, "events": told} | results)
            continue
        head = f"{entry.revision:>5}  {local(entry.at)}  "
        cells: list[Cell] = []
        for line in narrate(entry, is_workflow):
            cells += [styled(head, "quiet"), styled(line.text, line.tone), NEW_LINE]
            head = " " * len(head)
        if cells:
            out.line(*cells[:-1])


def _is_workflow(run: Handle[Any, Any]) -> bool:
    """The history of a run that cannot be described is still worth printing."""
    try:
        return run.describe().outline.is_workflow
    except DecodeError:
        return False


def _print_run(cli: Invocation, run: Handle[Any, Any]) -> None:
    out, found = cli.out, run.describe()
    out.table([styled(name, "heading"), value] for name, value in _facts(found) if value)
    for held in filter(None, [found.suspension, *found.suspended_descendants[:5]]):
        _print_suspension(cli, held)
    after = max(found.revision - _LAST_MOMENTS, 0)
    last = run.history(after=after, limit=_LAST_MOMENTS)
    stuck = {e.node: e.failure for m in last for e in m.events if isinstance(e, events.Stuck)}
    if found.suspension and (why := stuck.get(found.suspension.node or "")) and why.traceback:
        _heading(out, "What it raised", why.traceback)
    for late in found.evidence:
        told = words.cause(late.failure) if late.failure else words.brief(late.result)
        _heading(out, f"Too late, attempt {late.attempt} of {late.node} reported", told)
    if failure := found.failure:
        where = f" in {words.node(failure.node or '')}" * bool(
            failure.node
        ) + f" of {failure.run_id}" * bool(failure.run_id)
        _heading(out, f"Failure{where} ({failure.code})", failure.traceback or failure.message)
        if failure.standing:
            _heading(out, "Left standing", words.standing(failure.standing))
    questions = run.questions(descendants=6)
    for question in questions[:5]:
        _print_question(cli, run.id, question)
    if len(questions) > 5:
        out.line("There are more questions, which --json lists.")
    _heading(
        out,
        "Locals" if found.outline.is_workflow else "State",
        words.indented(found.state, _MOST_SHOWN),
    )
    if (result := result_of(run, found).get("result", found.state)) != found.state:
        _heading(out, "Result", words.indented(result, _MOST_SHOWN))
    _heading(out, "Last moments (--history has all)" if after else "Moments")
    _print_moments(out, run, last)


def _facts(run: Description[Any]) -> list[tuple[str, Cell]]:
    status = styled(run.status + f", ending as {run.closing}" * bool(run.closing), run.status)
    origin = f"{run.origin.run_id} at revision {run.origin.revision}" if run.origin else ""
    return [
        ("Run", run.id),
        ("Flow", f"{run.flow}, version {run.fingerprint[:12]}"),
        ("Status", status),
        ("Revision", str(run.revision)),
        ("Started", f"{local(run.started_at)} ({words.relative(run.started_at)})"),
        ("Deadline", local(run.deadline) if run.deadline else ""),
        ("Priority", str(run.priority or "")),
        ("Labels", " ".join(f"{name}={value}" for name, value in run.labels.items())),
        ("Parent", run.parent or ""),
        ("Fork of", origin),
        ("Winding up" if run.closing else "At node", ", ".join(map(words.node, run.pending))),
        ("At line", f"{run.source.file}:{run.source.line}" if run.source else ""),
        ("", styled(run.source.text, "change") if run.source else ""),
        *[("Wait", words.waiting(wait)) for wait in run.waits[:20]],
        ("Unread", words.counted(run.unread, "signal") if run.unread else ""),
        ("Warning", styled(words.unserved(run.unserved), "bad") if run.unserved else ""),
    ]


def _heading(out: Printer, title: str, body: str = "") -> None:
    out.line()
    out.line(styled(title, "heading"))
    if body:
        out.block(body)


def _print_suspension(cli: Invocation, held: Suspension) -> None:
    out, action = cli.out, words.REMEDIES[held.code].action
    _heading(out, f"{held.run_id} is suspended as {held.code}", held.reason)
    out.block(words.advice(held))
    if action == "resolve":
        ways = "--result null" if held.code == "undo_failed" else "--result JSON | --fail TEXT"
        line = cli.to_copy(action, held.run_id, "--node", held.node or "")
        out.block(f"{line} (--retry | {ways})", "quiet")
    elif action:
        out.block(cli.to_copy(action, held.run_id), "quiet")


def _print_question(cli: Invocation, run_id: str, question: Question) -> None:
    out = cli.out
    _heading(out, f"Question {question.id}", words.shorten(question.prompt, _MOST_SHOWN))
    if question.data is not None:
        out.block(words.indented(question.data, _MOST_SHOWN))
    if question.objection:
        out.block(f"The last answer was set aside: {question.objection}", "bad")
    out.block(f"It takes {words.brief(question.schema, 600)}", "quiet")
    out.block(cli.to_copy("answer", run_id, "--question", question.id) + " VALUE", "quiet")
