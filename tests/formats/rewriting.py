"""Reads the texts in a fixture's dump and writes them again, with no database."""

import gzip
import json
import re
from collections import defaultdict
from pathlib import Path

from stepwell import format as stored
from stepwell.graph.flow import programs
from stepwell.machine import Run
from stepwell.values.text import canonical, dumps
from tests.formats.deployed import ALL_VERSIONS

FIXTURES = sorted(Path(__file__).parent.glob("format*"))


def rows(folder, table):
    dump = gzip.decompress((folder / "store.sql.gz").read_bytes()).decode()
    columns, lines = re.search(
        rf"^COPY stepwell\.{table} \((.*?)\).*?\n(.*?)^\\\.", dump, re.M | re.S
    ).groups()
    return [
        dict(zip(columns.split(", "), line.replace("\\\\", "\\").split("\t"), strict=True))
        for line in lines.splitlines()
    ]


def _pairs(folder):
    for row in rows(folder, "moments"):
        moment = int(row["format"]), row["events"]
        yield moment, stored.dump_events(stored.load_events(*moment))
    for row in rows(folder, "snapshots"):
        snapshot = int(row["format"]), row["run"]
        yield snapshot, stored.dump_snapshot(stored.load_snapshot(*snapshot))
    for row in rows(folder, "inbox"):
        message = row["kind"], row["content"]
        yield message, stored.dump_content(stored.load_content(*message))
    for table, kind in [("evidence", "result"), ("runs", "outcome"), ("schedules", "schedule")]:
        load, dump = getattr(stored, f"load_{kind}"), getattr(stored, f"dump_{kind}")
        texts = [row[kind] for row in rows(folder, table) if row[kind] != r"\N"]
        yield from ((text, dump(load(text))) for text in texts)
    found = [program for flow in ALL_VERSIONS for program in programs([flow]).values()]
    graphs = {program.graph.fingerprint: program.graph for program in found}
    for row in rows(folder, "flows"):
        graph = graphs[row["fingerprint"]]
        settings = dict(graph.settings)
        if "lines" in settings:  # A workflow moves as its file is edited.
            settings["lines"] = json.loads(row["settings"])["lines"]
        yield (row["document"], row["settings"]), (canonical(graph.document), dumps(settings))


def _folds(folder):
    histories = defaultdict(dict)
    for row in rows(folder, "moments"):
        moment = int(row["format"]), row["events"]
        histories[row["scope"], row["run_id"]][int(row["revision"])] = moment
    for key, history in sorted(histories.items()):
        run = Run(*key)
        for revision, moment in sorted(history.items()):
            yield stored.dump_snapshot(run := stored.load_run(run, [moment], revision))


def rewrite(folder):
    """How many texts there are, those that come out otherwise, and the run after each moment."""
    pairs = list(_pairs(folder))
    changed = [[old, new] for old, new in pairs if old != new]
    return json.dumps({"count": len(pairs), "changed": changed, "folds": list(_folds(folder))})


if __name__ == "__main__":
    print("\n".join(map(rewrite, FIXTURES)))
