"""The picture that `inspect --plot` draws."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qcompile.errors import QCompileError
from qcompile.report import Layer, Report

_MOST_SERIES = 10


def save_plot(report: Report, path: Path) -> None:
    try:
        figure(report).savefig(path, dpi=150, format=path.suffix.removeprefix(".") or "png")
    except (OSError, ValueError) as error:
        raise QCompileError(f"The plot cannot be written to {path}: {error}. Name another file.") from error


def figure(report: Report) -> Any:
    """Plot each layer's error, its bits, and its activation outliers before and after rotation and scaling."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise QCompileError("--plot needs matplotlib: pip install 'qcompile[plot]'.") from error
    if not report.worst_layers():
        raise QCompileError("There is no error to plot: qcompile records one only for the layers that it quantizes.")
    result = Figure(figsize=(12, 9), layout="constrained")
    errors, bits, outliers = result.subplots(3, sharex=True, height_ratios=(3, 2, 3))
    _draw_errors(errors, report)
    _draw_bits(bits, report)
    _draw_outliers(outliers, report)
    outliers.set_xlabel("quantized layer, in the order that they run")
    for axes in (errors, bits, outliers):
        axes.spines[["top", "right"]].set_visible(False)
    return result


def _escaped(name: str) -> str:
    """A name as a label. matplotlib reads `$` as mathematics, and hides a label that starts with `_`."""
    return name.replace("$", r"\$").lstrip("_")


def _draw_bars(axes: Any, report: Report, value_of: Callable[[Layer], float | None]) -> None:
    series = defaultdict(list)  # layers whose names differ only in a number share a colour
    for position, layer in enumerate(report.layers):
        series[re.sub(r"\d+", "*", layer.name)].append((position, value_of(layer)))
    if len(series) > _MOST_SERIES:
        series = defaultdict(list, {"layers": [bar for bars in series.values() for bar in bars]})
    for index, (name, bars) in enumerate(series.items()):
        if bars := [bar for bar in bars if bar[1] is not None]:
            axes.bar(*zip(*bars, strict=True), label=_escaped(name), color=f"C{index}")


def _draw_bits(axes: Any, report: Report) -> None:
    axes.set_title("Bits for each weight, with its share of the scales")
    _draw_bars(axes, report, lambda layer: layer.bits)


def _draw_errors(axes: Any, report: Report) -> None:
    _draw_bars(axes, report, lambda layer: layer.error)
    worst = report.worst_layers()[0]
    place = (report.layers.index(worst), worst.error)
    axes.annotate(_escaped(worst.name), place, (0, 3), textcoords="offset points", ha="center", fontsize=8)
    measured = "output, on the calibration data" if report.calibration_tokens else "weight"
    if report.made_up_tokens and any(layer.outliers_after for layer in report.layers):  # which a Hessian gave
        measured = "output, on made-up data"
    axes.set(title=f"Relative error of each layer's {measured}", ymargin=0.1)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)


def _draw_outliers(axes: Any, report: Report) -> None:
    axes.set_title("Activation outliers: the RMS of a layer's largest input channel, over that of all channels")
    before = [layer.outliers_before or math.nan for layer in report.layers]
    after = [layer.outliers_after or math.nan for layer in report.layers]
    if all(map(math.isnan, before + after)):
        axes.text(0.5, 0.5, "Not measured: there was no calibration data.", ha="center", transform=axes.transAxes)
        axes.set_yticks([])
        return
    positions = range(len(report.layers))
    axes.vlines(positions, before, after, color="0.85", linewidth=0.8)
    axes.plot(positions, before, "x", color="tab:red", markersize=4, label="as captured")
    axes.plot(positions, after, "o", color="tab:blue", markersize=3, label="after rotation and scaling")
    axes.set_ylim(bottom=1)  # where all channels are alike
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)
