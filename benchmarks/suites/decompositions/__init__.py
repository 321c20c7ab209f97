"""QR, SVD, polar, eigh, the projector and expm, against what a user of CuPy or PyTorch calls today."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import ozaki
from benchmarks import columns
from benchmarks.case import Case, Column, Settings, Suite
from benchmarks.suites.decompositions import problems
from benchmarks.suites.decompositions.problems import Problem
from ozaki.core.cache import cached
from ozaki.engine import build
from validation import cusolver
from validation.device import Device
from validation.output import Row
from validation.random_matrices import DTYPES
from validation.timing import seconds_per_call

# Each row has its problem, the sizes, and the goals for real and for complex data.
ROWS: dict[str, tuple[Callable[..., Problem], tuple[int, ...], tuple[float | None, float | None]]] = {
    "QR 65536×2048": (problems.qr, (65536, 2048), (2.2, 2.5)),
    "QR 8192": (problems.qr, (8192, 8192), (1.4, 2.0)),
    "QR 65536×2048, 14 decades": (functools.partial(problems.qr, decades=14), (65536, 2048), (1.0, 1.2)),
    "SVD 4096": (problems.svd, (4096,), (8, 7)),
    "SVD 2048, 16 decades": (functools.partial(problems.svd, decades=16), (2048,), (3.5, 3.5)),
    "polar 8192": (problems.polar, (8192,), (None, None)),
    "eigh 8192": (problems.eigh, (8192,), (0.98, 0.98)),
    "projector 8192": (problems.projector, (8192,), (2.5, 2.2)),
    "expm 8192": (problems.expm, (8192,), (1.4, 2.7)),
}
MOST_TURNS = 50


def median_seconds(calls: Mapping[str, Callable[[], object]], device: Device, duration: float) -> Row:
    """Times calls that have run before. They take turns, until each has used half of `duration`."""
    times: dict[str, list[float]] = {key: [] for key in calls}
    for _ in range(MOST_TURNS):
        for key, call in calls.items():
            if sum(times[key]) <= duration / 2:
                times[key].append(seconds_per_call(call, device))
    return {key: statistics.median(seconds) for key, seconds in times.items()}


@contextlib.contextmanager
def native_products() -> Iterator[None]:
    """Makes every product native, while the solvers still choose their algorithms as if it were not."""
    cached.cache_clear()
    try:
        with mock.patch.object(build, "method_for", lambda *_: ("native", "the benchmark asks for it")):
            yield
    finally:
        cached.cache_clear()


def measure(pose: Callable[[Device], Problem], duration: float, device: Device) -> Iterator[Row]:
    problem = pose(device)
    with ozaki.record() as log:
        error = problem.residual(problem.ours())
    emulated = sum(report.method != "native" for report in log)
    yield {"error": error, "emulated": emulated, "products": len(log)}
    if not error <= problem.limit:
        yield {"failure": f"a residual of {error:.3g} is over the limit of {problem.limit:g}"}
    calls = {"seconds": problem.ours}
    if problem.native:
        yield {"native_error": problem.residual(problem.native())}
        calls["native_seconds"] = problem.native
    yield median_seconds(calls, device, duration)
    if emulated:
        with native_products():
            yield _contender("unemulated", problem.ours, problem.residual, device, duration)
    if device.is_gpu and problem.peer:
        if problem.peer == "gesvdp":
            yield from _peer("gesvdp", cusolver.installed(), problem, device, duration)
        if library := cusolver.chosen():
            yield from _peer("peer", library, problem, device, duration)


def _contender(
    key: str, call: Callable[[], Any], residual: Callable[[Any], float], device: Device, duration: float
) -> Row:
    return {f"{key}_error": residual(call())} | median_seconds({f"{key}_seconds": call}, device, duration)


def _peer(key: str, library: ctypes.CDLL, problem: Problem, device: Device, duration: float) -> Iterator[Row]:
    """Times a routine of cuSOLVER's, on a matrix that is column-major already. A refusal is only noted."""
    yield {f"{key}_version": cusolver.version(library)}
    routine = getattr(cusolver.Cusolver(library, device), str(problem.peer))
    call = functools.partial(routine, device.xp.asfortranarray(problem.a))
    try:
        yield _contender(key, call, problem.peer_residual or problem.residual, device, duration)
    except (AttributeError, RuntimeError) as error:  # Older releases have no polar, or none that is complex.
        yield {"note": str(error)}


def cases(settings: Settings) -> list[Case]:
    def case(name: str, kind: str, goal: float | None) -> Case:
        problem, sizes, _ = ROWS[name]

        def pose(device: Device) -> Problem:
            return problem(device, DTYPES[kind], *map(settings.size, sizes))

        return Case(f"{name}, {kind}", functools.partial(measure, pose, settings.seconds), goal)

    return [
        case(name, kind, goal)
        for name, (_, _, goals) in ROWS.items()
        for kind, goal in zip(DTYPES, goals, strict=True)
    ]


def _gain_over(key: str) -> Column:
    def cell(row: Row) -> str:
        seconds, error = row[f"{key}_seconds"], row[f"{key}_error"]
        return f"{seconds / row['seconds']:.2f}× ({seconds * 1e3:.4g} ms, {error:.0e})"

    return cell


def summary(rows: Sequence[Row]) -> str:
    lines = [
        'Residuals are relative, in the Frobenius norm. Each "over" column gives our speed-up, and then the '
        "other call's time and residual. The second cuSOLVER runs geqrf without Q, gesvdp, polar or syevd."
    ]
    for key, label in ("gesvdp", "installed"), ("peer", "second"):
        versions = {row[f"{key}_version"] for row in rows if f"{key}_version" in row}
        lines += [f"The {label} cuSOLVER is {version}." for version in versions]
    return "\n".join(lines + [f"{row['name']}: {row['note']}" for row in rows if "note" in row])


SUITE = Suite(
    "QR, SVD, polar, eigh, the spectral projector and expm, as whole calls",
    cases,
    {
        "native ms": lambda row: f"{row['native_seconds'] * 1e3:.4g}",
        "ms": lambda row: f"{row['seconds'] * 1e3:.4g}",
        "speed-up": columns.SPEED["speed-up"],
        **columns.GOAL,
        "residual": lambda row: f"{row['error']:.1e}",
        "native's": lambda row: f"{row['native_error']:.1e}",
        "products emulated": lambda row: f"{row['emulated']} of {row['products']}",
        "over ours with native products": _gain_over("unemulated"),
        "over gesvdp": _gain_over("gesvdp"),
        "over the second cuSOLVER": _gain_over("peer"),
    },
    summary,
)
