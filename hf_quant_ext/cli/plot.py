"""The picture of `eval --plot`."""

import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter


def draw(errors: dict[str, float], path: Path) -> None:
    """One line for each kind of layer, across the blocks."""
    if not errors:
        raise ValueError("there is nothing to plot: no quantized layer has a float twin in the base model")
    lines: dict[str, list[tuple[int, float]]] = {}
    for name, error in errors.items():
        found = re.search(r"\.(\d+)\.(.*)", name)
        lines.setdefault(found[2] if found else name, []).append((int(found[1]) if found else 0, error))
    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    for label, points in lines.items():
        axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=label.replace("$", r"\$"))
    axes.set(xlabel="block", ylabel="relative error", ylim=(0, None), title="Each layer's own error")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=120)
