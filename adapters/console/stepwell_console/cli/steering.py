"""Commands that start runs, send them things, and intervene in them."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from stepwell import Handle
from stepwell.errors import NothingToResolve, UnknownQuestion
from stepwell_console import words
from stepwell_console.cli.exits import Misuse
from stepwell_console.cli.inputs import given_json
from stepwell_console.cli.invocation import (
    JSON_HELP,
    Actor,
    Invocation,
    Labels,
    Reason,
    RunId,
    Yes,
    command,
)
from stepwell_console.typed import read_duration, read_labels, read_time

app = typer.Typer()
NewId = Annotated[str | None, Option("--id", help="The new run's id. A repeat starts no second.")]
Revision = Annotated[int | None, Option(help="Refuse unless the run is still at this revision.")]


@command(app, "Runs")
def start(
    cli: Invocation,
    flow: Annotated[str, Argument(help="The name of a flow that a worker has opened with.")],
    input: Annotated[
        str, Argument(help=f"Its first state, or arguments by name. {JSON_HELP}")
    ] = "{}",
    id: NewId = None,
    at: Annotated[str | None, Option(help="Begin at this time, or after this long.")] = None,
    deadline: Annotated[
        str | None, Option(help="Cancel it at this time, or after so long.")
    ] = None,
    priority: Annotated[int, Option(help="From -1000 to 1000. Higher goes first.")] = 0,
    label: Labels = None,
    wait: Annotated[bool, Option("--wait", help="Wait for its result, and print that.")] = False,
    timeout: Annotated[str | None, Option(help="Wait, but only this long.")] = None,
) -> None:
    """Start a run, and print its id."""
    patience = None if timeout is None else read_duration(timeout)
    run = cli.client.start(
        flow,
        given_json(input, "the input"),
        id=id,
        at=None if at is None else read_time(at),
        deadline=None if deadline is None else read_time(deadline),
        priority=priority,
        labels=read_labels(label or ()),
    )
    if not wait and patience is None:
        _started(cli, run)
        return
    if id is None:  # The wait may be cut short.
        cli.out.note(f"Started run {run.id}.")
    _warn_if_unserved(cli, run)
    with cli.out.working(f"Waiting for run {run.id}"):
        result = run.result(patience)
    cli.out.value(
        {"id": run.id, "created": run.created, "result": result} if cli.out.as_json else result
    )


def _started(cli: Invocation, run: Handle[Any, Any]) -> None:
    cli.out.done(run.id, id=run.id, created=run.created)
    if not run.created:
        cli.out.note("This run had been started before.")
    _warn_if_unserved(cli, run)


def _warn_if_unserved(cli: Invocation, run: Handle[Any, Any]) -> None:
    if not cli.out.as_json and (unserved := run.describe().unserved):
        cli.out.note(f"{words.unserved(unserved)} The run waits for one.")


def _report(cli: Invocation, id: str, changed: bool, done: str, already: str) -> None:
    cli.out.done(f"Run {id} {done if changed else already}.", id=id, changed=changed)


def _report_standing(cli: Invocation, run: Handle[Any, Any], changed: bool, told: str) -> None:
    """A run may have several causes for its suspension, and a cancel lifts none."""
    held = run.describe().suspension
    still = f" It is still suspended as {held.code}. {words.advice(held)}" if held else ""
    cli.out.done(f"Run {run.id} {told}.{still}", id=run.id, changed=changed, suspension=held)


@command(app, "Runs")
def signal(
    cli: Invocation,
    id: RunId,
    name: Annotated[str, Argument(help="The signal's name.")],
    value: Annotated[str | None, Argument(help=f"Its value, if it takes one. {JSON_HELP}")] = None,
    signal_id: Annotated[str | None, Option("--id", help="With one, a repeat is dropped.")] = None,
) -> None:
    """Send a run a signal."""
    run = cli.run(id)
    signals = run.describe().outline.signals
    schema = signals.get(name)
    if schema is not None and value is None:
        raise Misuse(f"signal {name!r} takes a value: {words.brief(schema, 600)}")
    # A mistyped name is the first thing to be told of, which the store does.
    sent = None if value is None or name not in signals else given_json(value, "the value", schema)
    changed = run.signal(name, sent, id=signal_id)
    _report(cli, id, changed, f"has the signal {name}", "had this signal already")


@command(app, "Runs")
def answer(
    cli: Invocation,
    id: RunId,
    value: Annotated[str, Argument(help=f"The answer. {JSON_HELP}")],
    question: Annotated[
        str | None, Option(help="Its id. Without it, whichever is open, if only one is.")
    ] = None,
    actor: Actor = None,
) -> None:
    """Answer a question of a run, or of one of its descendants."""
    run = cli.run(id)
    found = [
        asked
        for asked in run.questions()
        if question is None or asked.id in (question, f"{asked.run_id}/{question}")
    ]
    if len(found) == 1:
        question = found[0].id
        changed = run.answer(
            found[0], given_json(value, "the answer", found[0].schema), actor=actor
        )
    elif question is not None:  # The store knows whether it is closed, ambiguous or answered so.
        changed = run.answer(question, given_json(value, "the answer"), actor=actor)
    elif found:
        ids = ", ".join(asked.id for asked in found[:10])
        raise Misuse(f"{len(found):,} questions are open; give --question one of {ids}")
    else:
        raise UnknownQuestion(f"run {id!r} has no open question")
    told = f"Question {question} {'is answered' if changed else 'had this answer already'}."
    cli.out.done(told, id=id, question=question, changed=changed)


@command(app, "Interventions")
def cancel(
    cli: Invocation, id: RunId, reason: Reason = None, actor: Actor = None, yes: Yes = False
) -> None:
    """Stop a run, cancel its children, and undo what it has done."""
    run = cli.run(id)
    cli.out.confirm(yes, f"Cancel run {id} of {run.flow}, and undo its work?")
    changed = run.cancel(reason, actor=actor)
    _report_standing(cli, run, changed, "is to be cancelled" + " already" * (not changed))


@command(app, "Interventions")
def terminate(
    cli: Invocation,
    id: RunId,
    reason: Reason = None,
    actor: Actor = None,
    revision: Revision = None,
    yes: Yes = False,
) -> None:
    """End a run and its descendants at once, with no undo."""
    run = cli.run(id)
    cli.out.confirm(yes, f"End run {id} of {run.flow} at once, and undo nothing?")
    changed = run.terminate(reason, actor=actor, expected_revision=revision)
    _report(cli, id, changed, "is terminated", "was terminated already")


@command(app, "Interventions")
def suspend(
    cli: Invocation,
    id: RunId,
    reason: Reason = None,
    actor: Actor = None,
    revision: Revision = None,
) -> None:
    """Hold a run until it is released."""
    changed = cli.run(id).suspend(reason or "", actor=actor, expected_revision=revision)
    _report(cli, id, changed, "is suspended", "was suspended already")


@command(app, "Interventions")
def release(
    cli: Invocation,
    id: RunId,
    reason: Reason = None,
    actor: Actor = None,
    revision: Revision = None,
) -> None:
    """Let a suspended run go on."""
    run = cli.run(id)
    changed = run.release(reason, actor=actor, expected_revision=revision)
    _report_standing(cli, run, changed, "is released" if changed else "was not suspended")


@command(app, "Interventions")
def resolve(
    cli: Invocation,
    id: RunId,
    result: Annotated[str | None, Option(help=f"It happened, and gave this. {JSON_HELP}")] = None,
    retry: Annotated[bool, Option("--retry", help="It did not happen: try it again.")] = False,
    fail: Annotated[str | None, Option(help="It did not happen: fail with this message.")] = None,
    node: Annotated[str | None, Option(help="The node, if several are stuck.")] = None,
    reason: Reason = None,
    actor: Actor = None,
    revision: Revision = None,
    yes: Yes = False,
) -> None:
    """Say what became of an effect whose outcome is unknown, or of an undo that failed."""
    if (result is not None) + retry + (fail is not None) != 1:
        raise Misuse("give exactly one of --result, --retry and --fail")
    run = cli.run(id)
    found = run.describe()
    if found.suspended_descendants and not found.suspension:
        held = found.suspended_descendants[0].run_id
        raise NothingToResolve(f"run {id!r} is not suspended, but its descendant {held!r} is")
    settled = {} if result is None else {"result": given_json(result, "the result")}
    # What the person confirms is the run as it is now, however long they take.
    revision = revision if yes else revision or found.revision
    claim = "happened" if settled else "did not happen"
    cli.out.confirm(yes, f"Resolve run {id} of {run.flow}: are you sure that the effect {claim}?")
    signed: dict[str, Any] = {"reason": reason, "actor": actor, "expected_revision": revision}
    run.resolve(retry=retry, fail=fail, node=node, **settled, **signed)
    _report_standing(cli, run, True, "is resolved")


@command(app, "Interventions")
def retry(cli: Invocation, id: RunId, reason: Reason = None, actor: Actor = None) -> None:
    """Let a failed run go on from the superstep that failed."""
    cli.run(id).retry(reason, actor=actor)
    cli.out.done(f"Run {id} goes on.", id=id, changed=True)


@command(app, "Interventions")
def fork(
    cli: Invocation,
    id: RunId,
    revision: Annotated[int, Argument(help="The revision to start from.")],
    writes: Annotated[str | None, Option(help=f"Fields or locals to set. {JSON_HELP}")] = None,
    accept: Annotated[
        list[str] | None,
        Option(metavar="NODE", help="A once-effect to repeat, or an undone node to take as done."),
    ] = None,
    new_id: NewId = None,
    yes: Yes = False,
) -> None:
    """Start a new run from an earlier revision of one, and print its id."""
    run = cli.run(id)
    written = None if writes is None else given_json(writes, "the writes")
    cli.out.confirm(yes, f"Fork run {id}? Its effects after revision {revision} will happen again.")
    _started(cli, run.fork(revision, writes=written, id=new_id, accept=accept or ()))
