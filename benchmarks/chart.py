"""`python -m benchmarks.chart RESULTS.json CHART.svg`: draws what `benchmarks.compare` wrote."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.compare import CASES, ENGINES

SHOWN = ["chain", "def", "single", "alone"]


def main() -> None:
    results = json.loads(Path(sys.argv[1]).read_bytes())
    figure = Figure(figsize=(9, 3.4), layout="constrained", facecolor="white")
    for name, axes in zip(SHOWN, figure.subplots(2, 2).flat, strict=True):
        case, found = CASES[name], results[name]
        medians = [statistics.median(result["rounds"]) for result in found.values()]
        colours = ["#0b6bcb", *["#a8b0b8"] * (len(found) - 1)]
        bars = axes.barh([ENGINES[engine] for engine in found], medians, color=colours)
        axes.bar_label(bars, [f"{m:,.{int(m < 100)}f}" for m in medians], padding=3)
        axes.set_title(
            case.title.replace("`", "") + " (less is better)" * (not case.is_rate),
            loc="left",
            size=10,
        )
        axes.set(xticks=[], xlim=(0, 1.2 * max(medians)))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "stepwell"}):
        figure.savefig(sys.argv[2])


if __name__ == "__main__":
    main()
