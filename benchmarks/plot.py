"""The picture for the docs: TFLOPS of native cuBLAS, its emulation and ozaki on each shape."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.columns import tflops
from validation.output import Row

BARS = (  # label, suite, the time it shows, colour
    ("cuBLAS emulation", "peers", "seconds", "#e69f00"),
    ("cuBLAS native FP64", "shapes", "native_seconds", "#999999"),
    ("ozaki, default accuracy", "shapes", "seconds", "#0072b2"),
)


def draw(runs: Sequence[Row], path: Path) -> None:
    """Where runs repeat a case, the last one counts. Failed cases are left out."""
    cards = {run["machine"]["card"] for run in runs}
    if len(cards) > 1:
        raise ValueError(f"cannot plot results from different cards together: {', '.join(sorted(cards))}")
    rows = {(row["suite"], row["name"]): row for run in runs for row in run["rows"] if "failure" not in row}
    if not any(suite == "shapes" for suite, _ in rows):
        raise ValueError("the plot needs results of the shapes suite")
    bars = [bar for bar in BARS if any(suite == bar[1] for suite, _ in rows)]
    width = 0.8 / len(bars)

    figure = Figure(figsize=(12, 4.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, kind, title in zip(panels, ("real", "complex"), ("DGEMM", "ZGEMM"), strict=True):
        names = [name for suite, name in rows if suite == "shapes" and name.startswith(kind)]
        for place, (label, suite, key, colour) in enumerate(bars):
            rates = [tflops(rows[suite, name], key) if (suite, name) in rows else np.nan for name in names]
            centres = np.arange(len(names)) + (place - (len(bars) - 1) / 2) * width
            drawn = axes.bar(centres, rates, width, label=label, color=colour)
        ours = [rows["shapes", name] for name in names]
        axes.bar_label(drawn, [f"{row['native_seconds'] / row['seconds']:.2f}×" for row in ours], fontsize=9)
        axes.set_xticks(range(len(names)), [name[len(kind) + 1 :].replace(", ", "\n") for name in names])
        axes.tick_params(axis="x", labelsize=7.5)
        axes.set(title=title, xlabel="m = n, and k where it differs")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("TFLOPS, whole call, sustained")
    panels[0].legend(loc="upper left", frameon=False)
    figure.suptitle(cards.pop())
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
