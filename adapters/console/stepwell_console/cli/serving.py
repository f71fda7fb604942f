"""Commands that go on until they are stopped, and `graph`."""

import contextlib
import json
import logging
import os
import secrets
import shlex
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from stepwell import Flow, Workflow
from stepwell.errors import InvalidArgument, printable
from stepwell_console.cli.exits import Misuse
from stepwell_console.cli.inputs import imported_flows, imported_resources
from stepwell_console.cli.invocation import Actor, Invocation, command
from stepwell_console.cli.printer import Printer, styled
from stepwell_console.typed import read_duration
from stepwell_postgres import Retention, StoreOptions, Worker, local_database, migrate
from stepwell_postgres.errors import SchemaAltered

app = typer.Typer()
_PANEL = "Serving"

Flows = Annotated[
    str, Argument(metavar="MODULE:NAME", help="A list of flows, such as app:flows, or a module.")
]
Resources = Annotated[
    str | None,
    Option(
        metavar="MODULE:NAME", help="What nodes get as ctx.resources, or a function to make it."
    ),
]
Port = Annotated[int, Option(min=0, max=65535, help="The dashboard's port. 0 takes a free one.")]
Token = Annotated[
    str | None,
    Option(envvar="STEPWELL_UI_TOKEN", help="The dashboard's token. By default a new one."),
]
_PORT = 8714


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _begin_serving() -> None:
    """Log, unless the user's code has set that up, and stop in order however one is asked to."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    if not logging.root.handlers:
        logging.basicConfig(handlers=[handler])
        logging.getLogger("stepwell").setLevel(logging.INFO)
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    parent = os.getpid()

    def interrupt(number: int, _: object) -> None:
        if os.getpid() == parent:
            raise KeyboardInterrupt
        end_as_usual()  # The signal has reached a child ahead of the hook below.
        signal.raise_signal(number)

    def end_as_usual() -> None:
        """For a process that a node forks, such as those that `multiprocessing` terminates."""
        for number in numbers:
            if signal.getsignal(number) is interrupt:
                signal.signal(number, signal.SIG_DFL)

    for number in numbers:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, interrupt)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=end_as_usual)


@app.command(rich_help_panel=_PANEL)
def dev(
    flows: Flows,
    resources: Resources = None,
    directory: Annotated[Path, Option("--dir", help="Where its data stays.")] = Path(".stepwell"),
    port: Port = _PORT,
) -> None:
    """Run a local database, a worker and the dashboard, for development."""
    # Late, like every import of the dashboard, which most commands have no use for.
    from stepwell_console.dashboard.standalone import Standalone

    served, given = imported_flows(flows), imported_resources(resources)
    _begin_serving()
    with (
        _only_dev(directory) as token,
        Standalone("127.0.0.1", port, token) as server,
        _local(directory) as cli,
    ):
        worker = Worker(cli.url, served, resources=given, lease=10, grace=5)
        with server.serving(cli.client, cli.admin):

            def ready() -> None:
                names = ", ".join(dict.fromkeys(flow.name for flow in served))
                cli.out.table(
                    [
                        [styled("Serving", "heading"), names],
                        [styled("Dashboard", "heading"), styled(server.address, "change")],
                    ]
                )
                cli.out.line()
                cli.out.line("For the other commands, in another terminal:")
                cli.out.block(f"export STEPWELL_DATABASE_URL={shlex.quote(cli.url)}")
                cli.out.note("Ctrl+C stops it. Runs go on when you start it again.")

            worker.run(ready=ready)


@contextlib.contextmanager
def _only_dev(directory: Path) -> Iterator[str]:
    """Keeps a second `dev` out, whose worker would share the runs with one of older code.

    It gives a lasting token, so that an open page outlives the restart that a change needs.
    """
    import fcntl  # Windows lacks it, and has the other commands.

    private = directory / "stepwell-dashboard"
    try:
        private.mkdir(0o700, parents=True, exist_ok=True)
        (private / ".gitignore").write_text("*\n")
        file = (private / "token").open("a+")
    except OSError as error:
        raise InvalidArgument(f"cannot keep data in {directory}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidArgument(f"another stepwell dev is using {directory}; stop it") from None
        if not file.tell():
            file.write(secrets.token_urlsafe(24))
        file.seek(0)
        yield file.read()


@contextlib.contextmanager
def _local(directory: Path) -> Iterator[Invocation]:
    """Whatever database the environment names, `dev` leaves it alone."""
    with contextlib.ExitStack() as stack:
        with Printer().working("Starting PostgreSQL"):
            url = stack.enter_context(local_database(directory))
            try:
                migrate(url)
            except SchemaAltered as error:
                raise SchemaAltered(f"{error}; or delete {directory} to begin anew") from None
        yield stack.enter_context(Invocation(url, "stepwell", "default"))


@command(app, _PANEL, without=("scope", "as_json"))
def worker(
    cli: Invocation,
    flows: Flows,
    resources: Resources = None,
    concurrency: Annotated[int, Option(help="The most runs that it holds at once.")] = 100,
    connections: Annotated[int, Option(help="The size of its pool.")] = 4,
    lease: Annotated[str, Option(help="How long after its death others take its runs.")] = "30s",
    grace: Annotated[str, Option(help="How long stopping may take.")] = "25s",
    poll: Annotated[str, Option(help="How often it looks for work without a hint.")] = "1s",
    listen_url: Annotated[
        str | None, Option(envvar="STEPWELL_LISTEN_URL", help="A URL that bypasses PgBouncer.")
    ] = None,
    store_id: Annotated[
        str | None, Option(envvar="STEPWELL_STORE_ID", help="Refuse any other store.")
    ] = None,
    epoch: Annotated[
        str | None, Option(envvar="STEPWELL_EPOCH", help="Refuse any other epoch.")
    ] = None,
    prune_runs: Annotated[str | None, Option(help="Delete runs this long after their end.")] = None,
) -> None:
    """Run flows and schedules until SIGTERM or Ctrl+C, and then drain."""
    url, served = cli.url, imported_flows(flows)
    running = Worker(
        url,
        served,
        schema=cli.schema,
        resources=imported_resources(resources),
        concurrency=concurrency,
        connections=connections,
        lease=read_duration(lease),
        grace=read_duration(grace),
        poll=read_duration(poll),
        listen_url=listen_url,
        options=StoreOptions(store_id=store_id, epoch=epoch),
        retention=None if prune_runs is None else Retention(runs=read_duration(prune_runs)),
    )
    _begin_serving()
    names = ", ".join(dict.fromkeys(flow.name for flow in served))
    running.run(ready=lambda: logging.getLogger("stepwell").info("serving %s", names))


@command(app, _PANEL, without=("as_json",))
def ui(
    cli: Invocation,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Port = _PORT,
    allow_host: Annotated[
        list[str] | None, Option(help="A host name under which it is reached. May be repeated.")
    ] = None,
    token: Token = None,
    read_only: Annotated[bool, Option("--read-only", help="Offer no action.")] = False,
    actor: Actor = None,
) -> None:
    """Serve the dashboard, and print its address."""
    from stepwell_console.dashboard.standalone import Standalone

    with (
        Standalone(host, port, token or secrets.token_urlsafe(24), allow_host or ()) as server,
        server.serving(cli.client, cli.admin, read_only=read_only, actor=actor),
        contextlib.suppress(KeyboardInterrupt),
    ):
        _begin_serving()
        if not server.is_loopback:
            cli.out.note("Other machines can reach this, with no TLS. Put it behind a proxy.")
        # A token that was given is a standing secret, and stays out of logs.
        cli.out.line(f"{server.address.partition('=')[0]}=YOUR_TOKEN" if token else server.address)
        while True:
            time.sleep(1)


@app.command(rich_help_panel=_PANEL)
def graph(
    flows: Flows,
    flow: Annotated[str | None, Option(help="Its name, if there are several.")] = None,
    format: Annotated[
        Literal["mermaid", "svg", "json"], Option(help="json is the document that is stored.")
    ] = "mermaid",
) -> None:
    """Check a flow, and print its graph."""
    known = imported_flows(flows)
    found = [
        one
        for one in known
        if one.name == flow or (flow is None and isinstance(one, Flow | Workflow))
    ]
    if len(found := known if flow is None and len(known) == 1 else found) != 1:
        raise Misuse(f"give --flow one of {', '.join(one.name for one in known)}")
    if format == "svg":
        from stepwell_console.dashboard.rendering import standalone_svg

        print(standalone_svg(found[0].outline))
    elif format == "json":
        print(json.dumps(found[0].document, indent=2))
    else:
        print(found[0].outline.mermaid(), end="")
