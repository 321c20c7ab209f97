"""The columns that the suites share."""

from __future__ import annotations

from benchmarks.case import Column
from validation.output import Row

STAGES = ("measure", "prove", "encode", "multiply", "decode", "repair")


def tflops(row: Row, key: str = "seconds") -> float:
    return row["flops"] / row[key] / 1e12


def _int8_tops(row: Row) -> str:
    operations = 2 * row["multiply_adds"] * row["int8_gemms"]
    return f"{operations / row['stages']['multiply'] / 1e12:.0f}"


def _stage(name: str) -> Column:
    return lambda row: f"{row['stages'][name] * 1e3:.2f}"


SPEED: dict[str, Column] = {
    "native TFLOPS": lambda row: f"{tflops(row, 'native_seconds'):.1f}",
    "TFLOPS": lambda row: f"{tflops(row):.1f}",
    "speed-up": lambda row: f"{row['native_seconds'] / row['seconds']:.2f}×",
}
GOAL: dict[str, Column] = {"H200 goal": lambda row: f"{row['goal']:.3g}×"}
PLAN: dict[str, Column] = {
    "method": lambda row: row["method"],
    "INT8 GEMMs": lambda row: str(row["int8_gemms"]),
    "workspace GiB": lambda row: f"{row['workspace'] / 2**30:.2f}",
}
ERROR: dict[str, Column] = {"error / u|A||B|": lambda row: f"{row['error']:.2g}"}
TIME_BY_STAGE: dict[str, Column] = {
    "call ms": lambda row: f"{row['seconds'] * 1e3:.2f}",
    **{name: _stage(name) for name in STAGES},
    "INT8 TOPS": _int8_tops,
}


def extra_time(row: Row) -> str:
    """Time per operation, against the case that this one stands beside."""
    return f"{row['beside_tflops'] / tflops(row) - 1:+.0%}"
