"""The results as Markdown, in pieces that can be printed while the run goes on."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks.suites import SUITES
from validation.output import Row, table_head, table_row


def caption(machine: Row, settings: Row) -> str:
    shrunk = f", sizes divided by {settings['shrink']}" if settings["shrink"] > 1 else ""
    return (
        f"{machine['card']}, cuBLAS {machine.get('cublas', 'unknown')}, CuPy {machine['cupy']}; "
        f"whole calls, sustained for {settings['seconds']:g} s{shrunk}"
    )


def head(suite: str) -> str:
    return f"\n### {suite}: {SUITES[suite].about}\n\n" + table_head(["case", *SUITES[suite].columns, "check"])


def line(row: Row) -> str:
    known = {key: value for key, value in row.items() if value is not None}
    cells = [row["name"]]
    for column in SUITES[row["suite"]].columns.values():
        try:
            cells.append(column(known))
        except (KeyError, ZeroDivisionError):  # not measured: it does not apply, or the case failed
            cells.append("")
    return table_row([*cells, "FAILED" if "failure" in row else "ok"])


def foot(suite: str, rows: Sequence[Row]) -> str:
    notes = [f"FAILED {row['name']}: {row['failure']}" for row in rows if "failure" in row]
    if summary := SUITES[suite].summary:
        notes.append(summary(rows))
    return "".join(f"\n{note}\n" for note in notes)


def whole(results: Row) -> str:
    text = caption(results["machine"], results["settings"]) + "\n"
    for suite in SUITES:
        if rows := [row for row in results["rows"] if row["suite"] == suite]:
            text += "\n".join([head(suite), *map(line, rows), foot(suite, rows)])
    return text
