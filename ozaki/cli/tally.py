"""A job's products summed by shape, in bounded memory."""

import math
from dataclasses import dataclass

from ozaki.cli.table import format_table
from ozaki.report import Report

MOST_ROWS_KEPT = 2000
ROWS_SHOWN = 10


@dataclass(slots=True)
class _Row:
    latest: Report
    products: int = 0
    seconds: float = 0.0
    native_entries: int = 0


class Tally:
    """Prints as the closing table of `ozaki run`. The totals are exact however many rows were dropped."""

    def __init__(self) -> None:
        self._rows: dict[tuple[object, ...], _Row] = {}
        self._products = self._emulated_products = 0
        self._flops = self._emulated_flops = 0
        self._seconds = 0.0

    def add(self, reports: list[Report], seconds: float) -> None:
        """Count one call. Its products share its time in proportion to their arithmetic."""
        weight = sum(max(_flops(report), 1) for report in reports)
        for report in reports:
            self._add_product(report, seconds * max(_flops(report), 1) / weight)

    def _add_product(self, report: Report, seconds: float) -> None:
        self._products += 1
        self._flops += _flops(report)
        self._seconds += seconds
        if report.method != "native":
            self._emulated_products += 1
            self._emulated_flops += _flops(report)

        key = report.shape, report.batch, report.dtype, report.method, report.device
        if key not in self._rows and len(self._rows) >= MOST_ROWS_KEPT:
            self._rows = dict(self._slowest(MOST_ROWS_KEPT // 2))
        row = self._rows.setdefault(key, _Row(report))
        row.latest = report
        row.products += 1
        row.seconds += seconds
        row.native_entries += report.native_entries

    def _slowest(self, count: int) -> list[tuple[tuple[object, ...], _Row]]:
        return sorted(self._rows.items(), key=lambda item: -item[1].seconds)[:count]

    def __str__(self) -> str:
        if not self._products:
            return (
                "ozaki: no matrix product was caught. SciPy's BLAS wrappers, PySCF's lib.dot and lib.einsum "
                "and CuPy's products are; NumPy's are not."
            )
        shown = [row for _, row in self._slowest(ROWS_SHOWN)]
        lines = [("seconds", "count", "m×n×k", "type", "ran as", "why"), *map(_cells, shown)]
        if others := self._products - sum(row.products for row in shown):
            seconds = max(self._seconds - sum(row.seconds for row in shown), 0.0)
            lines.append((f"{seconds:.3f}", str(others), "others", "", "", ""))
        return (
            f"ozaki: {self._products} matrix product{'s' * (self._products != 1)} in {self._seconds:.3f} s, "
            f"{self._emulated_products} emulated "
            f"({self._emulated_flops / max(self._flops, 1):.1%} of the arithmetic)\n"
        ) + format_table(lines, ">><<<<")


def _flops(report: Report) -> int:
    return (8 if report.dtype.kind == "c" else 2) * report.batch * math.prod(report.shape)


def _cells(row: _Row) -> tuple[str, ...]:
    report = row.latest
    shape = f"{report.batch} of " * (report.batch != 1) + "×".join(map(str, report.shape))
    why, ran = report.reason, f"{report.method} on {report.device}"
    if report.method != "native" and row.native_entries:
        why += f"; native entries in all: {row.native_entries}"
    return f"{row.seconds:.3f}", str(row.products), shape, str(report.dtype), ran, why
