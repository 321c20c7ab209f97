"""The results as Markdown."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from validation.contenders import NATIVE
from validation.output import Row, table_head, table_row
from validation.own_data import advice

DEFAULT = "ozaki2 entrywise"
SHOWN = (
    NATIVE.label,
    DEFAULT,
    "ozaki1 entrywise",
    "ozaki2 normwise",
    "ozaki2 exact",
    "ozaki2 55 bits",
    "cuBLAS automatic",
    "cuBLAS 55 bits",
)
SOLVERS = (
    "Largest errors, ours / LAPACK's, in units of u times the scale of their bound. Refinement's is forward."
)
DECOMPOSITIONS = (
    "Largest errors, ours / LAPACK's, in units of u times the scale of their bound. "
    "Those of refined eigenpairs are forward."
)
EXPONENTIALS = "Forward errors, ours / SciPy's, in units of u times the norm of each quarter of the result."
SOLVER_GROUPS = {
    "solvers": ("Solvers", SOLVERS),
    "decompositions": ("Decompositions", DECOMPOSITIONS),
    "exponentials": ("Exponentials", EXPONENTIALS),
}


def broken_promises(records: Sequence[Row]) -> list[str]:
    lines = []
    for record in records:
        name, results = record["name"], record["results"].items()
        lines += [f"{name}, {label}: {result['broken']}" for label, result in results if "broken" in result]
        if "failure" in record:
            lines.append(f"{name} failed: {record['failure']}")
    return lines


def markdown(results: Row) -> str:
    records = results["trials"]
    blocks = [f"{results['device']}. Errors are largest / rms, in units of u·|A||B|."]
    for group in ("families", "long k"):
        if listed := [record for record in records if record["group"] == group]:
            blocks += [f"### {_size(listed[0])}", "\n".join(_by_family(listed))]
    for record in records:
        if record["group"] in ("speed", "own"):
            blocks += [f"### {record['name']}: {_size(record)}", "\n".join(_by_setting(record))]
        if record["group"] == "own":
            blocks += advice(record, results["on_gpu"])
    for group, (title, caption) in SOLVER_GROUPS.items():
        if solved := [record for record in records if record["group"] == group]:
            blocks += [f"### {title}, order {solved[0]['order']}", caption, "\n".join(_by_solver(solved))]
    return "\n\n".join([*blocks, _conclusion(records)]) + "\n"


def _by_family(records: Sequence[Row]) -> Iterator[str]:
    labels = [label for label in SHOWN if label in records[0]["results"]]
    yield table_head(["family", *labels, "default's INT8 GEMMs", "its native entries", "promises"])
    for record in records:
        results = record["results"]
        errors = [_errors(results[label]) for label in labels]
        verdict = "BROKEN" if broken_promises([record]) else "kept"
        yield table_row([record["name"], *errors, *_cost(results[DEFAULT], record), verdict])


def _by_setting(record: Row) -> Iterator[str]:
    titles = ["setting", "error", "error / max|C|", "ran", "INT8 GEMMs", "native entries", "ms", "speed-up"]
    yield table_head(titles)
    native_seconds = record["results"][NATIVE.label]["seconds"]
    for label, result in record["results"].items():
        overall = "" if result.get("overall") is None else f"{result['overall']:.0e}"
        seconds = result.get("seconds")
        speed = [f"{seconds * 1e3:.3g}", f"{native_seconds / seconds:.2f}×"] if seconds else ["", ""]
        yield table_row(
            [label, _errors(result), overall, result.get("ran", ""), *_cost(result, record), *speed]
        )


def _by_solver(records: Sequence[Row]) -> Iterator[str]:
    labels = list(dict.fromkeys(label for record in records for label in record["results"]))
    yield table_head(["family", *labels, "promises"])
    for record in records:
        results = map(record["results"].get, labels)
        errors = [f"{_number(x['max'])} / {_number(x['lapack'])}" if x else "" for x in results]
        verdict = "BROKEN" if broken_promises([record]) else "kept"
        yield table_row([record["name"].partition(": ")[2], *errors, verdict])


def _size(record: Row) -> str:
    return "m = {}, n = {}, k = {}".format(*record["shape"])


def _errors(result: Row) -> str:
    if "rms" not in result:
        return "BROKEN" if "broken" in result else "declined"
    return f"{_number(result['max'])} / {_number(result['rms'])}" + " BROKEN" * ("broken" in result)


def _number(value: float | None) -> str:
    if value is None or math.isinf(value):  # a saved Inf reads back as None
        return "∞"
    if value >= 1e4:
        digit, exponent = f"{value:.0e}".split("e")
        return f"{digit}e{int(exponent)}"
    return f"{value:.2g}" if value < 10 else f"{value:.0f}"


def _cost(result: Row, record: Row) -> list[str]:
    if "int8_gemms" not in result:
        return ["", ""]
    share = result["native_entries"] / math.prod(record["shape"][:2])
    return [str(result["int8_gemms"]), f"{100 * share:.3g}%"]


def _conclusion(records: Sequence[Row]) -> str:
    if broken := broken_promises(records):
        return "\n".join([f"Promises BROKEN: {len(broken)}", "", *(f"- {line}" for line in broken)])
    checked = [
        result["checked"]
        for record in records
        for result in record["results"].values()
        if "checked" in result and "ran" in result
    ]
    solved = sum(len(record["results"]) for record in records if record["group"] in SOLVER_GROUPS)
    counts = [f"{sum(checked)} entries of {len(checked)} products"] * bool(checked or not solved)
    counts += [f"{solved} solves and factorizations"] * bool(solved)
    return f"Every promise was kept: {' and '.join(counts)} checked against mpmath."
