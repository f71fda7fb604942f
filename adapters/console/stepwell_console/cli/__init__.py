"""The `stepwell` command: its parts put together, and every error turned into one line."""

import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from stepwell.errors import (
    InvalidArgument,
    NothingToResolve,
    StepwellError,
    UnresolvedEffect,
    printable,
)
from stepwell_console.cli import deploys, operating, reading, schedules, serving, steering
from stepwell_console.cli.exits import Code, code_of
from stepwell_console.words import shorten

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
for part in (serving.app, reading.app, steering.app, deploys.app, operating.app):
    app.add_typer(part)
app.add_typer(schedules.app, name="schedule", rich_help_panel="Runs")

_PASSWORD = re.compile(r"(://[^\s:/@]*:)\S*(?=@)|(password\s*=\s*)(?:'[^']*'|[^\s&]+)")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stepwell {version('stepwell')}")
        raise typer.Exit


@app.callback()
def stepwell(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Durable workflows on PostgreSQL. Begin with: stepwell dev app:flows"""


def run(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit code."""
    logging.getLogger("stepwell").disabled = "--json" in arguments
    try:
        code = app([*arguments] or ["--help"], prog_name="stepwell", standalone_mode=False)
        sys.stdout.flush()
    except (BrokenPipeError, SystemExit) as error:
        # Typer and Rich turn it into an exit with 1, which here would mean a refusal.
        if isinstance(error, SystemExit) and not isinstance(error.__context__, BrokenPipeError):
            raise
        # Or Python would fail to flush once more, as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Code.NO_READER
    except typer.Abort:
        return Code.INTERRUPTED
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        hint = f" See: {context.command_path} --help" if context else ""
        _complain(arguments, "usage", error.format_message() + hint)
        return Code.USAGE
    except Exception as error:
        if os.environ.get("STEPWELL_DEBUG"):
            raise
        if isinstance(error, StepwellError):
            _complain(arguments, error.code, _respelt(error))
        else:
            name = type(error).__name__
            _complain(arguments, "unexpected", f"{name}: {error} (STEPWELL_DEBUG=1 shows where)")
        return code_of(error)
    return int(code or 0)


def _respelt(error: StepwellError) -> str:
    """The library names parameters and methods where a command has options and commands."""
    if not isinstance(error, InvalidArgument | NothingToResolve | UnresolvedEffect):
        return str(error)
    message = re.sub(r"(?<= )(\w+)=(?:True)?(?=[ ,;]|$)", r"--\1", f" {error}")[1:]
    message = message.replace("result=None", "--result null")
    return re.sub(r"\b(resolve|release)\(\)", r"stepwell \1", message)


def _complain(arguments: Sequence[str], code: str, message: str) -> None:
    # A URL that is typed in the wrong place comes back in the message.
    message = shorten(_PASSWORD.sub(lambda m: f"{m[1] or m[2]}***", message), 4_000)
    if "--json" in arguments:
        print(json.dumps({"error": code, "message": message}), file=sys.stderr)
    else:
        items = message.replace(":\n  - ", ": ").replace("\n  - ", "; ")
        line = " ".join(part.strip() for part in items.split("\n"))
        print(f"stepwell: {printable(line)}", file=sys.stderr)
