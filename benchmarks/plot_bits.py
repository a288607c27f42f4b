"""Draws the results of quality.py as KL against bits a weight: RESULTS.json PICTURE.png."""

import json
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure


def method_of(label: str) -> str:
    """A case's label without its width, so that one method's widths make a line."""
    return re.sub(r"-\d$|, \d bits$", "", label)


results = json.loads(Path(sys.argv[1]).read_text())
methods = sorted({method_of(label) for cases in results.values() for label in cases})
figure = Figure(figsize=(2.5 + 2.8 * len(results), 4), layout="constrained")
panels = figure.subplots(1, len(results), squeeze=False, sharex=True, sharey=True)[0]
lines = {}
for axes, (model, cases) in zip(panels, results.items(), strict=True):
    points = defaultdict(list)
    for label, case in cases.items():
        points[method_of(label)].append((case["bits"], statistics.mean(case["kl"])))
    for method, found in points.items():
        style = "o-" if method.startswith("ours") else "s--"
        (lines[method],) = axes.plot(*zip(*sorted(found), strict=True), style, color=f"C{methods.index(method)}")
    axes.set(title=model.split("/")[-1].removesuffix("-Instruct"), yscale="log", xlabel="Bits a weight")
    axes.grid(alpha=0.3)
panels[0].set_ylabel("KL from the float model, mean of the texts")
figure.legend([lines[method] for method in methods], methods, loc="outside right center")
figure.savefig(sys.argv[2], dpi=90)
