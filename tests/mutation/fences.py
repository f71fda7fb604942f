"""Breaks each fence and rule in turn, in a copy of the tree, and checks that a test then fails."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.trees import Tree

WORKERS, MODEL = "tests/property/test_workers.py", "tests/property/test_model.py"
SQL, MACHINE = "adapters/postgres/stepwell_postgres/sql", "core/stepwell/machine"
COMMIT = f"{SQL}/commits.sql"

# A name, a file, what to replace in it and with what, and the tests to run.
BREAKS = [
    (
        "revision",
        COMMIT,
        "when r.revision <> b.revision then 'revision_changed'",
        "",
        "tests/integration/test_wakeups.py",
    ),
    ("claim", COMMIT, "and r.claim is distinct from b.token then", "and false then", WORKERS),
    ("epoch", f"{SQL}/common.sql", "store where epoch = p_epoch", "store", WORKERS),
    ("permit", f"{MACHINE}/plan.py", "visit.node in graph.once and", "False and", WORKERS),
    (
        "permit's holder",
        f"{MACHINE}/lifecycle/takeover.py",
        "if visit.permit and (",
        "if False and (",
        MODEL,
    ),
    (
        "barrier",
        f"{MACHINE}/step/barrier.py",
        "len(results) < len(draft.run.visits)",
        "not results",
        MODEL,
    ),
    (
        "stale report",
        f"{MACHINE}/lifecycle/reports.py",
        "visit.number != report.visit.number or",
        "",
        MODEL,
    ),
    (
        "signal deduplication",
        "core/stepwell/client/handles/commands.py",
        "id or self._store.new_id()",
        "self._store.new_id()",
        WORKERS,
    ),
    (
        "wake-up after a park",
        COMMIT,
        "mail.count > coalesce(cardinality(b.taken), 0)",
        "false",
        "tests/integration/test_wakeups.py",
    ),
    (
        "wake-up by the sweep",
        f"{SQL}/queue.sql",
        "perform sweep_inbox();",
        "",
        "tests/integration/test_transactions.py",
    ),
    (
        "wake-up by the sender",
        f"{SQL}/inbox.sql",
        "    if not found then\n        return false;\n    end if;\n    -- The row",
        "    if not found then\n        return true;\n    end if;\n    -- The row",
        "tests/integration/test_wakeups.py",
    ),
    (
        "cancel voids a moment",
        COMMIT,
        "mail.stops > coalesce(b.stops, 0)",
        "false",
        "tests/integration/test_wakeups.py",
    ),
    (
        "signal beats a timeout",
        COMMIT,
        "when mail.early > b.early then 'inbox_changed'",
        "",
        "tests/integration/test_wakeups.py",
    ),
    (
        "schedule's token",
        f"{SQL}/schedules.sql",
        "(scope, name, token) = (p_scope, p_name, p_old)",
        "(scope, name) = (p_scope, p_name)",
        "tests/integration/test_governing.py -k overwrite",
    ),
]


def first_failure(path, old, new, tests):
    with tempfile.TemporaryDirectory() as name:
        tree = Tree(Path(name))
        tree.replace(path, old, new)
        tree.where["env"]["STEPWELL_NO_SHRINK"] = "1"
        command = [sys.executable, "-m", "pytest", "-qx", "--tb=no", "--timeout=60", *tests.split()]
        ran = subprocess.run(command, capture_output=True, text=True, **tree.where)
    found = re.search(r"^FAILED (\S+)", ran.stdout, re.MULTILINE)
    return found and found[1]


def main():
    unnoticed = 0
    for name, *how in BREAKS:
        if sys.argv[1:] in ([], [name]):
            failure = first_failure(*how)
            unnoticed += not failure
            print(f"{name:26}{failure or 'NO TEST FAILS'}", flush=True)
    sys.exit(bool(unnoticed))


if __name__ == "__main__":
    main()
