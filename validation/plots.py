"""The three pictures: error against φ, error against bits, and speed against error."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from validation.contenders import NATIVE
from validation.output import Row

COLOURS = {"blas": "#000000", "ozaki2": "#0072b2", "ozaki1": "#009e73", "cuBLAS": "#e69f00"}
MARKERS = {"entrywise": "o", "normwise": "s", "exact": "*"}
ERROR_AXIS = "rms error / u·|A||B|"
AGAINST_PHI = {  # format, colour, width
    "ozaki2 entrywise": ("o-", COLOURS["ozaki2"], 3.5),
    "ozaki1 entrywise": ("-", COLOURS["ozaki1"], 1.2),
    "ozaki2 normwise": ("s:", "#56b4e9", 1.2),
    "ozaki2 55 bits": ("--", "#56b4e9", 1.2),
    "ozaki2 exact": (":", "#cc79a7", 1.8),
    NATIVE.label: ("-", COLOURS["blas"], 1.2),
    "cuBLAS automatic": ("x-", COLOURS["cuBLAS"], 1.2),
    "cuBLAS 55 bits": ("--", COLOURS["cuBLAS"], 1.2),
}


def draw_all(results: Row, folder: Path) -> None:
    for name, figure in figures(results):
        figure.savefig(folder / f"{name}.png", dpi=120)


def figures(results: Row) -> Iterator[tuple[str, Figure]]:
    """Those of the plots for which there are trials, with a panel for each type."""
    pictures: dict[str, tuple[Callable[[Axes, Sequence[Row]], None], Callable[[Row], bool]]] = {
        "error-vs-phi": (_against_phi, lambda r: r["group"] == "families" and r["phi"] is not None),
        "error-vs-bits": (_against_bits, lambda r: r["group"] in ("bits", "own")),
        "speed-vs-error": (_speed_against_error, lambda r: r["group"] in ("speed", "own")),
    }
    for name, (draw, belongs) in pictures.items():
        records = list(filter(belongs, results["trials"]))
        if not records:
            continue
        dtypes = list(dict.fromkeys(record["dtype"] for record in records))
        figure = Figure(figsize=(2.5 + 4.75 * len(dtypes), 4.4), layout="constrained")
        panels = figure.subplots(1, len(dtypes), squeeze=False)[0]
        for axes, dtype in zip(panels, dtypes, strict=True):
            draw(axes, [record for record in records if record["dtype"] == dtype])
            axes.set_title("{}, {}×{}×{}".format(dtype, *records[0]["shape"]))
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
        figure.suptitle(results["device"])
        yield name, figure


def _rms(result: Row) -> float:
    """NaN, which is not drawn, for what has no place on a logarithmic axis."""
    return result.get("rms") or math.nan


def _fixed_bits(record: Row, method: str) -> list[Row]:
    results = record["results"].values()
    return [
        result for result in results if result["method"] == method and isinstance(result["accuracy"], int)
    ]


def _against_phi(axes: Axes, records: Sequence[Row]) -> None:
    axes.set(xlabel="φ, the spread of the exponents", ylabel=ERROR_AXIS, yscale="log", ylim=(1e-2, 1e6))
    phis = [record["phi"] for record in records]
    for label, (style, colour, width) in AGAINST_PHI.items():
        if results := [record["results"][label] for record in records if label in record["results"]]:
            axes.plot(phis, list(map(_rms, results)), style, color=colour, linewidth=width, label=label)


def _against_bits(axes: Axes, records: Sequence[Row]) -> None:
    axes.set(xlabel="bits asked for", ylabel=ERROR_AXIS, yscale="log")
    for record, style in zip(records, ("-", "--"), strict=False):
        data = "" if record["phi"] is None else f", φ = {record['phi']:g}"
        for method, colour in COLOURS.items():
            if results := _fixed_bits(record, method):
                bits = [result["accuracy"] for result in results]
                axes.plot(bits, list(map(_rms, results)), f".{style}", color=colour, label=method + data)
        native = _rms(record["results"][NATIVE.label])
        axes.axhline(native, color=COLOURS["blas"], linestyle=style, linewidth=1, label=NATIVE.label + data)


def _speed_against_error(axes: Axes, records: Sequence[Row]) -> None:
    (record,) = records
    axes.set(xlabel=ERROR_AXIS, ylabel="speed-up over native", xscale="log", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_minor_formatter("")
    native_seconds = record["results"][NATIVE.label]["seconds"]

    def point(result: Row) -> tuple[float, float]:
        return _rms(result), native_seconds / result.get("seconds", math.nan)

    for method, colour in COLOURS.items():
        if results := _fixed_bits(record, method):
            axes.plot(*zip(*map(point, results), strict=True), ".-", color=colour, label=f"{method}, by bits")
            for result in results:
                axes.annotate(result["accuracy"], point(result), (2, 4), textcoords="offset points", size=7)
    for label, result in record["results"].items():
        if result["method"] in COLOURS and (marker := MARKERS.get(result["accuracy"])):
            fill = "full" if marker == "o" else "none"  # normwise often lands on the default
            axes.plot(
                *point(result),
                marker,
                color=COLOURS[result["method"]],
                label=label,
                markersize=8,
                fillstyle=fill,
            )
