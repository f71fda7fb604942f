"""A made-up next release, made as docs/architecture.md says, and a flow to load it with."""

from stepwell import START, Flow, Wait
from stepwell.format import NEWEST
from tests.support.flows import State

MACHINE, FORMAT = "core/stepwell/machine", "core/stepwell/format"
NEXT = NEWEST + 1

order = Flow("order", State)
order.signal("go")
order.node(lambda state: {"total": 1}, name="reserve")
order.node(lambda s, ctx: ctx.resources.record("charge", ctx.run_id), name="charge", effect="once")
order.node(lambda state: Wait("go"), name="wait")
order.node(lambda state: {"total": 10}, name="ship")
order.chain(START, "reserve", "charge", "wait", "ship")
FLOWS = [order]


def make(tree):
    """It counts each run's commits in a new column, and notes the steps of runs named `new...`."""
    migrations = tree.directory / "migrations"
    (migrations / "9001_commits.sql").write_text(
        "alter table runs add column commits integer not null default 0;\n"
    )
    (migrations / "9002_commits_index.sql").write_text(
        "create index concurrently runs_busy on runs (scope) where commits > 1000;\n"
    )
    tree.replace(
        "adapters/postgres/stepwell_postgres/sql/commits.sql",
        "queued = j.due,",
        "queued = j.due, commits = r.commits + 1,",
    )

    tree.replace(
        f"{MACHINE}/model/events.py",
        "Event: TypeAlias = (\n",
        "@attrs.frozen\nclass Noted:\n    node: str\n\n\nEvent: TypeAlias = (\n    Noted |\n",
    )
    tree.replace(
        f"{MACHINE}/evolve.py",
        "        case _:\n",
        "        case e.Noted():\n            pass\n        case _:\n",
    )
    tree.replace(
        f"{MACHINE}/step/barrier.py",
        "        if result.writes:\n",
        "        if draft.run.id.startswith('new'):\n"
        "            draft.emit(e.Noted(node))\n"
        "        if result.writes:\n",
    )
    tree.replace(
        f"{FORMAT}/events.py",
        "EVENTS = {\n",
        f"EVENTS = {{\n    'noted': Layout(e.Noted, node='node', since={NEXT}),\n",
    )
    # A new key and a new choice too, which nothing here uses yet.
    tree.replace(
        f"{MACHINE}/model/messages.py",
        "    id: str\n",
        "    id: str\n    actor: str | None = None\n",
    )
    tree.replace(
        f"{FORMAT}/records.py",
        '"signal": Layout(Signalled, name="name", value="value", id="id"',
        '"signal": Layout(Signalled, name="name", value="value", id="id", '
        f'actor=Key("actor", None, since={NEXT})',
    )
    tree.replace(f"{MACHINE}/model/run.py", '    "operator",\n', '    "operator", "novel",\n')
    tree.replace(f"{FORMAT}/records.py", '"operator": 1,', f'"operator": 1, "novel": {NEXT},')
    tree.replace(f"{FORMAT}/codec.py", f"NEWEST = {NEWEST}", f"NEWEST = {NEXT}")
