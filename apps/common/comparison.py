"""Runs one calculation under several of ozaki's settings, and tabulates it against native FP64."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import ozaki

Json: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Setting:
    label: str
    options: dict[str, Any]


def compared_settings(method: str) -> list[Setting]:
    return [
        Setting("native", {"method": "native", "accuracy": "entrywise"}),
        Setting("default", {"method": method, "accuracy": "entrywise"}),
        Setting("normwise", {"method": method, "accuracy": "normwise"}),
        Setting("32 bits", {"method": method, "accuracy": 32}),
    ]


def emulated_share(log: Iterable[ozaki.Report]) -> float:
    """The fraction of the recorded products' multiply-adds that were emulated."""
    emulated = total = 0
    for report in log:
        m, n, k = report.shape
        entries = report.batch * m * n
        total += entries * k
        if report.method != "native":
            emulated += (entries - report.native_entries) * k
    return emulated / total if total else 0.0


def compare(settings: Sequence[Setting], results: Sequence[Json], differences: Sequence[float]) -> list[Json]:
    """One row for each setting. Every result has `seconds` and `emulated_share`; the first is native's."""
    native_seconds = results[0]["seconds"]
    return [
        {"setting": setting.label, "speedup": native_seconds / result["seconds"], "difference": difference}
        | result
        for setting, result, difference in zip(settings, results, differences, strict=True)
    ]


def format_table(rows: Sequence[Json], timed: str, compared: str) -> str:
    """The comparison as a Markdown table, which also lines up in a terminal."""
    cells = [["setting", timed, "speed-up", compared, "emulated"]]
    cells += [
        [
            row["setting"],
            f"{row['seconds']:.4g}",
            f"{row['speedup']:.2f}×",
            f"{row['difference']:.1e}",
            # Rounded down, so that 100% means all of it.
            f"{math.floor(1000 * row['emulated_share']) / 10:.1f}%",
        ]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)
