"""Stepwell beside its peers, in turn on one server. It prints a Markdown table."""

import argparse
import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import attrs

from benchmarks.server import background, database, server

ENGINES = {"stepwell": "Stepwell", "dbos": "DBOS", "langgraph": "LangGraph", "absurd": "Absurd"}
NO_WORKER = ("langgraph",)


@attrs.frozen
class Case:
    title: str
    workload: str
    target: float | None = None
    is_rate: bool = True
    """If not, less is better, and one run is in flight."""
    lacking: tuple[str, ...] = ()
    delayed: bool = False
    workers: int = 0
    """In processes of their own."""
    rounds: int = 3


CASES = {
    "chain": Case("Chain of 10 async nodes, steps/s", "chain", 10, rounds=5),
    "workflow": Case("Workflow of 10 steps, steps/s", "workflow", 8, rounds=5),
    "loop": Case("Loop of 10,000 steps that collects its results, ms", "loop", 1, False),
    "def": Case("Chain of 10 `def` nodes, steps/s", "def_chain", 6, rounds=5),
    "single": Case("One-node runs/s", "single", 10, rounds=5),
    "alone": Case("Chain of 10, one run at a time, ms", "alone", 2, False, rounds=5),
    "signal": Case(
        "Signal until the next node starts, ms", "signal", 2, False, NO_WORKER, rounds=5
    ),
    "append": Case("200 steps that append 1 kB, kB stored", "append", 1, False),
    "memory": Case("In memory, µs a step", "memory", 10, False, ("dbos", "absurd")),
    "fan-out": Case("Fan-out of 8 with a join, runs/s", "fan_out", 5),
    "map": Case("Map of 10,000, children/s", "map", 5),
    "stream": Case("Stream items/s", "stream", 5, lacking=("langgraph", "absurd")),
    **{
        f"apart-{n}": Case(
            f"Chain, {n} worker process{'es' * (n > 1)}, steps/s",
            "apart",
            lacking=NO_WORKER,
            workers=n,
        )
        for n in (1, 2, 4)
    },
    "far": Case("Chain, 1 ms each way, steps/s", "chain", delayed=True),
    "far-alone": Case("One run at a time, 1 ms each way, ms", "alone", None, False, delayed=True),
}


def run(engine: str, url: str, workload: str, in_flight: int, *, brief: bool = False) -> str:
    command = [sys.executable, "-m", "benchmarks.trial", engine, url, workload, str(in_flight)]
    environment = os.environ | ({"STEPWELL_BENCH_SECONDS": "1.5"} if brief else {})
    return subprocess.check_output(command, text=True, env=environment)


def trial(
    url: str, template: str, engine: str, case: Case, in_flight: int, *, brief: bool = False
) -> float:
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(database(url, template))
        if case.delayed:
            parts = urlsplit(url)
            port = stack.enter_context(background("delay", parts.hostname, parts.port))
            url = parts._replace(netloc=f"{parts.username}@127.0.0.1:{port}").geturl()
        for _ in range(case.workers):
            stack.enter_context(background("trial", engine, url, "serve", in_flight))
        return float(run(engine, url, case.workload, in_flight, brief=brief))


def module(engine: str) -> Any:
    return importlib.import_module(f"benchmarks.engines.on_{engine}")


def levels(engine: str, case: Case) -> list[int]:
    found: list[int] = module(engine).LEVELS
    if case.workload == "map":
        return getattr(module(engine), "MAPPING", found[1:])
    if case.workers:
        return getattr(module(engine), "APART", found[1:])
    return found if case.is_rate else found[:1]


def compare(url: str, templates: dict[str, str], case: Case, rounds: int) -> dict[str, Any]:
    """A brief pass finds each engine's best level, and is not counted. Then they take turns."""
    found: dict[str, Any] = {}
    for engine in (engine for engine in templates if engine not in case.lacking):
        tried = levels(engine, case)
        rates = [
            trial(url, templates[engine], engine, case, n, brief=True)
            for n in tried
            if len(tried) > 1
        ]
        found[engine] = {"in_flight": tried[rates.index(max(rates)) if rates else 0], "rounds": []}
    for _ in range(rounds):
        for engine, result in found.items():
            result["rounds"].append(
                trial(url, templates[engine], engine, case, result["in_flight"])
            )
    return found


def ratios(case: Case, found: dict[str, Any]) -> tuple[float, float]:
    """Our median, and our worst round, against the best peer's median."""
    sign = 1 if case.is_rate else -1
    ours, *theirs = ([figure**sign for figure in result["rounds"]] for result in found.values())
    best = max(map(statistics.median, theirs))
    return statistics.median(ours) / best, min(ours) / best


def row(case: Case, found: dict[str, Any]) -> str:
    medians = {engine: statistics.median(result["rounds"]) for engine, result in found.items()}
    cells = [f"{medians[e]:,.{int(medians[e] < 100)}f}" if e in medians else "" for e in ENGINES]
    cells += [f"{ratio:.1f}" for ratio in ratios(case, found)] if len(found) > 1 else ["", ""]
    return f"| {' | '.join([case.title, *cells, str(case.target or '')])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}; by default all")
    parser.add_argument("--rounds", type=int, help="by default 3 or 5, by the case")
    parser.add_argument("--peers", nargs="*", default=[*ENGINES][1:], choices=[*ENGINES][1:])
    parser.add_argument("--json", type=Path, help="write every round here, for benchmarks.chart")
    options = parser.parse_args()
    results = {}
    with server() as url, contextlib.ExitStack() as stack:
        templates = {e: stack.enter_context(database(url)) for e in ["stepwell", *options.peers]}
        for engine, template in templates.items():
            run(engine, template, "setup", 0)
        print(", ".join(f"{p} {version(p)}" for e in templates for p in module(e).PACKAGES))
        heads = [
            "Workload",
            *ENGINES.values(),
            "Times the best peer",
            "In the worst round",
            "Target",
        ]
        print(f"\n| {' | '.join(heads)} |")
        print("| --- " * 8 + "|", flush=True)
        for name in options.cases or CASES:
            results[name] = compare(
                url, templates, CASES[name], options.rounds or CASES[name].rounds
            )
            print(row(CASES[name], results[name]), flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
