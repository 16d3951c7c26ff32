"""Draw docs/accuracy.svg, KL divergence against bytes, from the first table of docs/accuracy.md."""

import itertools
from collections import defaultdict
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
MARKERS = "osD^vP"


def first_table():
    lines = itertools.dropwhile(lambda x: not x.startswith("|"), (DOCS / "accuracy.md").read_text().splitlines())
    head, _, *rows = ([x.strip() for x in line.split("|")] for line in itertools.takewhile(str.strip, lines))
    return [dict(zip(head, row, strict=True)) for row in rows]


def main():
    series = defaultdict(list)
    for row in first_table():
        series[row["tool"].replace("`", "")].append((float(row["MB"]), float(row["KL"]), row["settings"]))
    axes = (figure := Figure(figsize=(8, 4.8), layout="constrained")).subplots()
    for (tool, points), marker in zip(series.items(), MARKERS, strict=False):
        sizes, divergences, _ = zip(*sorted(points), strict=True)
        axes.plot(sizes, divergences, marker=marker, label=tool)
        for size, divergence, settings in points:
            axes.annotate(settings, (size, divergence), (5, 4), textcoords="offset points", fontsize=7, color="0.3")
    axes.set(title="SmolLM2-135M: lower and further left is better", yscale="log", xmargin=0.1)
    axes.set(xlabel="stored tensors, MB", ylabel="KL divergence from the float model")
    axes.set_yticks(ticks := [0.01, 0.02, 0.05, 0.1, 0.2, 0.5], map(str, ticks))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")
    axes.legend(frameon=False, fontsize=8, loc="upper left")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "qcompile"}):
        figure.savefig(DOCS / "accuracy.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
