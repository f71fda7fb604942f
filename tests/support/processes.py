"""Real worker processes, and a ledger of their effects that lies outside the engine."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import until

ROOT = Path(__file__).parents[2]


class Ledger:
    def __init__(self, directory):
        self.directory = Path(directory)
        (self.directory / "ledger").touch()

    def record(self, *words):
        with (self.directory / "ledger").open("a") as file:
            file.write(" ".join(map(str, words)) + "\n")

    def entries(self, first):
        lines = (self.directory / "ledger").read_text().splitlines()
        return [line.split()[1:] for line in lines if line.split()[0] == first]

    def open(self, gate):
        (self.directory / gate).touch()

    def wait(self, gate):
        until((self.directory / gate).exists, f"the gate {gate}", deadline=120)


def spawn(db, *arguments, stderr=None, tree=None):
    """A Python process that is killed, if need be, when the test ends."""
    where = tree.where if tree else {"cwd": ROOT}
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stderr=stderr, **where)
    db.callback(process.wait)
    db.callback(process.kill)
    return process


def spawn_worker(db, module, ledger, url=None, stderr=None, tree=None, **options):
    """A process that runs the flows in `module.FLOWS`, with the ledger as their resources."""
    options = json.dumps(db.address(url) | options)
    return spawn(db, "-m", __name__, module, ledger.directory, options, stderr=stderr, tree=tree)


if __name__ == "__main__":
    import importlib

    from stepwell_postgres import Retention, Worker

    module, directory, options = sys.argv[1:]
    flows = importlib.import_module(module).FLOWS
    options = json.loads(options)
    if "retention" in options:
        options["retention"] = Retention(**options["retention"])
    Worker(flows=flows, resources=Ledger(directory), **options).run()
