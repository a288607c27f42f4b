"""Draws the results of quality.py: RESULTS.json PICTURE.png."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

results = json.loads(Path(sys.argv[1]).read_text())
figure = Figure(figsize=(11, 4.5), layout="constrained")
labels = list(dict.fromkeys(label for points in results.values() for label in points))
for axes, (model, points) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
    for label, point in points.items():
        number, ours = labels.index(label), label.startswith(("HQQ", "AWQ"))
        first = not any(line.get_label() == label for other in figure.axes for line in other.lines)
        style = {
            "marker": "os"[number // 10 % 2] if ours else "x",
            "color": f"C{number % 10}",
            "markersize": 8,
            "linestyle": "",
        }
        axes.plot(point["bits"], point["kl"], label=label if first else None, **style)
    axes.set(title=model.split("/")[-1], xlabel="stored bits a weight", ylabel="KL from the float model", yscale="log")
    axes.set(xlim=(3.1, 4.7), yticks=[0.03, 0.05, 0.1, 0.2, 0.5, 1, 2], ylim=(0.025, 2.5))
    axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.minorticks_off()
    axes.grid(alpha=0.3)
figure.legend(loc="outside right center", title="peers are crosses")
figure.savefig(sys.argv[2], dpi=90)
