"""Triangular solves, Cholesky and LU in place, against cuBLAS and cuSOLVER in place."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import ozaki
from benchmarks import columns
from benchmarks.case import Case, Settings, Suite
from validation import backward_errors
from validation.device import Array, Device
from validation.output import Row
from validation.random_matrices import DTYPES
from validation.timing import seconds_per_call

ROUTINES = "trsm", "Cholesky", "LU"
GOALS = {
    ("real", 16384): (1.35, 1.05, 1.05),
    ("real", 32768): (1.55, 1.4, 1.3),
    ("complex", 8192): (2.0, 1.25, 1.15),
    ("complex", 16384): (2.6, 1.9, 1.55),
}
SMALL = 16, 64, 256, 1024, 4096
ONE_SIDE = "trsm, one side,"
MATERN = "Cholesky, Matérn,"
# Each is multiplied by n² and by the number of columns that are overwritten.
MULTIPLY_ADDS = {"trsm": 1 / 2, ONE_SIDE: 1 / 2, "Cholesky": 1 / 6, MATERN: 1 / 6, "LU": 1 / 3}
SAMPLE = 8  # so many rows by so many columns of the residual are checked
STRIP = 1024
MOST_TURNS, CALLS_IN_TURN = 30, 10


def random_matrix(device: Device, n: int, dtype: Any, columns: int | None = None) -> Array:
    return device.rng.standard_normal((columns or n, n * dtype.itemsize // 8)).view(dtype).T


def definite(device: Device, n: int, dtype: Any, matern: bool) -> Array:
    """A dominant diagonal; or the Matérn 3/2 covariance of points that sweep a square, with a nugget."""
    xp, a = device.xp, random_matrix(device, n, dtype)
    x, y = xp.sort(device.rng.random(n)), device.rng.random(n)
    for start in range(0, n, STRIP):
        run = slice(start, start + STRIP)
        if matern:
            distances = 3**0.5 / 0.05 * xp.hypot(x[:, None] - x[run], y[:, None] - y[run])
            a[:, run] = (1 + distances) * xp.exp(-distances)
        else:
            a[run, start:] = a[start:, run].T.conj() + a[run, start:]
            a[start:, run] = a[run, start:].T.conj()
    xp.fill_diagonal(a, 1 + 1e-6 if matern else 8 * n**0.5)
    return a


def native_call(routine: str, a: Array, work: Array, device: Device) -> Callable[[], Any]:
    """With its workspace at hand. Like any caller, it reads the factorization's `info`."""
    from cupy_backends.cuda.libs import cublas, cusolver

    xp, n, letter, at = device.xp, len(a), "z" if a.dtype.kind == "c" else "d", work.data.ptr
    if routine.startswith("trsm"):
        trsm, one = getattr(cublas, f"{letter}trsm"), np.ones(1, a.dtype)
        handle, flags = xp.cuda.device.get_cublas_handle(), (0, 0, 0, 0)  # left, lower, as it is, not unit
        sides = work.shape[1]
        return lambda: trsm(handle, *flags, n, sides, one.ctypes.data, a.data.ptr, n, at, n)
    name, handle = letter + ("getrf" if routine == "LU" else "potrf"), xp.cuda.device.get_cusolver_handle()
    start = handle, n if routine == "LU" else cublas.CUBLAS_FILL_MODE_LOWER, n, at, n
    scratch = xp.empty(getattr(cusolver, f"{name}_bufferSize")(*start), a.dtype)
    pivots, info = xp.empty(n, np.int32), xp.empty(1, np.int32)

    def factor() -> object:
        last = pivots.data.ptr if routine == "LU" else scratch.size
        getattr(cusolver, name)(*start, scratch.data.ptr, last, info.data.ptr)
        return info.get()

    return factor


def median_seconds(
    calls: Mapping[str, Callable[[], object]], work: Array, given: Array, device: Device, duration: float
) -> Row:
    """The calls take turns, so that a spell of a slow CPU meets them alike. The first third warms the card.

    A short call is repeated within its turn, so that it does not depend on what another left in the caches.
    Each call starts from `given`, which is copied back just before it.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(MOST_TURNS):
        if turn >= 2 and min(map(sum, times.values())) >= duration:
            break
        for name, call in calls.items():
            spell: list[float] = []
            while len(spell) < CALLS_IN_TURN and sum(spell) <= duration / CALLS_IN_TURN:
                work.T[...] = given.T
                spell.append(seconds_per_call(call, device))
            times[name] += spell
    return {name: statistics.median(each[-(-len(each) // 3) :]) for name, each in times.items()}


def our_call(routine: str, a: Array, work: Array, **options: Any) -> Callable[[], Any]:
    if routine.startswith("trsm"):
        trsm = ozaki.ztrsm if a.dtype.kind == "c" else ozaki.dtrsm
        return functools.partial(trsm, 1, a, work, lower=1, overwrite_b=1, **options)
    if routine == "LU":
        return functools.partial(
            ozaki.linalg.lu_factor, work, overwrite_a=True, check_finite=False, **options
        )
    return functools.partial(
        ozaki.linalg.cho_factor, work, True, overwrite_a=True, check_finite=False, **options
    )


def measure(routine: str, dtype: Any, n: int, seconds: float, device: Device) -> Iterator[Row]:
    a = random_matrix(device, n, dtype) if routine == "LU" else definite(device, n, dtype, routine == MATERN)
    is_trsm, sides = routine.startswith("trsm"), 1 if routine == ONE_SIDE else n
    given = random_matrix(device, n, dtype, sides) if is_trsm else a
    work, sample = given.copy(order="F"), np.linspace(0, n - 1, SAMPLE).astype(int)
    calls = {"native_seconds": native_call(routine, a, work, device), "seconds": our_call(routine, a, work)}
    if n <= SMALL[-1]:
        calls["library_seconds"] = our_call(routine, a, work, method="native")
    with ozaki.record() as log:
        result = calls["seconds"]()
    if is_trsm:
        residual = backward_errors.of_triangular_solve(a, given, work, sample, sample % sides)
    elif routine == "LU":
        residual = backward_errors.of_lu(a, work, result[1], sample, sample)
    else:
        residual = backward_errors.of_cholesky(a, work, sample, sample)
    error, emulated = float(residual.in_long_double().max()), [x for x in log if x.method != "native"]
    yield {"flops": (8 if dtype.kind == "c" else 2) * MULTIPLY_ADDS[routine] * n * n * sides, "error": error}
    yield {"updates": len(emulated), "workspace": max((x.workspace for x in log), default=0)}
    if not error <= backward_errors.limit(n, dtype):
        yield {"failure": f"a backward error of {error:.3g} u is over the bound"}
    yield median_seconds(calls, work, given, device, seconds)


def cases(settings: Settings) -> list[Case]:
    def case(routine: str, kind: str, size: int, goal: float | None) -> Case:
        timing = functools.partial(measure, routine, DTYPES[kind], settings.size(size), settings.seconds)
        return Case(f"{routine} {kind} {size}", timing, goal)

    found = [
        case(routine, *key, goal) for key in GOALS for routine, goal in zip(ROUTINES, GOALS[key], strict=True)
    ]
    found.append(case(MATERN, "real", 32768, GOALS["real", 32768][1]))
    return found + [
        case(routine, kind, size, None)
        for kind in DTYPES
        for size in SMALL
        for routine in (*ROUTINES, ONE_SIDE)
    ]


SUITE = Suite(
    "triangular solves with n right-hand sides or one, lower Cholesky and LU, in place",
    cases,
    {
        "native ms": lambda row: f"{row['native_seconds'] * 1e3:.4g}",
        "ms": lambda row: f"{row['seconds'] * 1e3:.4g}",
        "µs more": lambda row: f"{(row['seconds'] - row['native_seconds']) * 1e6:.0f}",
        'with "native"': lambda row: f"{(row['library_seconds'] - row['native_seconds']) * 1e6:.0f}",
        **columns.SPEED,
        **columns.GOAL,
        "updates emulated": lambda row: str(row["updates"]),
        "workspace GiB": columns.PLAN["workspace GiB"],
        "backward error / u": lambda row: f"{row['error']:.2g}",
    },
)
