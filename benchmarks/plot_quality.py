"""Draws the results of quality.py, as shares of the hqq library's KL: RESULTS.json PICTURE.png."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

results = json.loads(Path(sys.argv[1]).read_text())
labels = sorted({label for cases in results.values() for label in cases} - {"hqq library"})
figure = Figure(figsize=(3 + 2 * len(results), 3.6), layout="constrained")
panels = figure.subplots(1, len(results), squeeze=False, sharey=True)[0]
for axes, (model, cases) in zip(panels, results.items(), strict=True):
    for place, label in enumerate(labels):
        if label in cases:
            shares = [kl / base for kl, base in zip(cases[label]["kl"], cases["hqq library"]["kl"], strict=True)]
            axes.barh(place, statistics.mean(shares), color="C0" if label.startswith("ours") else "C7")
            axes.plot(shares, [place] * len(shares), "k|")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=model.split("/")[-1][:16], xlim=(0, 1.4), yticks=range(len(labels)), yticklabels=labels)
figure.supxlabel("KL from the float model, divided by the hqq library's. A bar is the mean, and a tick is one text.")
figure.savefig(sys.argv[2], dpi=90)
