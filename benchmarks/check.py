"""Checks a timed result: a few entries against exact arithmetic, in a fraction of a second."""

from __future__ import annotations

import cmath
import math

import numpy as np
from scipy.linalg import norm

from benchmarks.job import Job
from validation.device import Array, Device
from validation.output import Row
from validation.promises import Accuracy, Entry, Promise, Sizes, relative_errors

LIFT = 2.0**64  # on every term, so that what underflow takes from it is far under the smallest subnormal


def check(
    job: Job,
    result: Array,
    native: Array,
    device: Device,
    accuracy: Accuracy,
    native_entries: int,
    scale: Array = None,
) -> Row:
    """The largest error seen, in units of u·|A||B|, and a `failure` if an entry is outside its bound.

    Where entries differ widely in size, give the `scale` of each one's bound, or a wrong small one is missed.
    """
    if (result.shape, result.dtype) != (native.shape, native.dtype):
        return {"failure": f"the result is {result.dtype}{result.shape}, not {native.dtype}{native.shape}"}
    entries = []
    for index in {*_sample(result.shape), _furthest_apart(result, native, scale, device)}:
        if job.upper_only:
            index = tuple(sorted(index))
        left, right = job.factors(index, device)
        entries.append(exact_entry(index, result[index].item(), left, right))
    verdict: Row = {"error": max(relative_errors(entries, result.dtype), default=0.0)}
    promise = Promise(accuracy, left.size, result.dtype, native_entries)
    if accuracy != "exact":
        verdict["over_bound"] = promise.largest_over_bound(entries)
    if failure := promise.broken_by(entries):
        verdict["failure"] = failure
    return verdict


def _sample(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The first, middle and last entries, and two at random."""
    rng = np.random.default_rng(0)
    along_axes = [(0, length // 2, length - 1, *rng.integers(length, size=2).tolist()) for length in shape]
    return list(zip(*along_axes, strict=True))


def _furthest_apart(result: Array, native: Array, scale: Array, device: Device) -> tuple[int, ...]:
    """Where the two results differ most. With this in the sample, one wrong tile anywhere is found."""
    xp = device.xp
    result, native = xp.asarray(result), xp.asarray(native)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = xp.where(xp.isfinite(native), xp.abs(result - native), 0)
        if scale is not None:
            gap /= scale + np.finfo(gap.dtype).smallest_normal
    return tuple(int(i) for i in np.unravel_index(int(gap.ravel().argmax()), gap.shape))


def exact_entry(index: tuple[int, ...], computed: complex, a: np.ndarray, b: np.ndarray) -> Entry:
    """Compares `computed` with a·b. Exact for magnitudes under 1e140, as the benchmarks' are."""
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        with np.errstate(invalid="ignore"):
            return Entry(index, computed, (a * b).sum().item(), math.nan, None)
    a, b = (x.astype(np.result_type(x, np.float64)) for x in (a, b))
    lifted, found = a * LIFT, complex(computed.real * LIFT, computed.imag * LIFT)
    real, imaginary = _exact_products(lifted.real, b.real), []
    if a.dtype.kind == "c":
        real += _exact_products(-lifted.imag, b.imag)
        imaginary = _exact_products(lifted.real, b.imag) + _exact_products(lifted.imag, b.real)
    expected = (complex(math.fsum(real), math.fsum(imaginary)) if imaginary else math.fsum(real)) / LIFT
    error = math.hypot(math.fsum([*real, -found.real]), math.fsum([*imaginary, -found.imag])) / LIFT
    a, b = np.abs(a), np.abs(b)
    sizes = Sizes(
        absolute=float((np.abs(lifted) * b).sum()) / LIFT,
        norms=float(norm(a) * norm(b)),  # SciPy's, whose squares do not underflow
        fixed_point=float(a.max() * b.sum() + a.sum() * b.max()),
        value=abs(expected),
    )
    return Entry(index, computed, expected, error if cmath.isfinite(computed) else math.inf, sizes)


def _exact_products(x: np.ndarray, y: np.ndarray) -> list[float]:
    """Floats whose sum is exactly x·y: each rounded product and its error, by Dekker's splitting."""
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    rounded = x * y
    lost = ((x_high * y_high - rounded) + x_high * y_low + x_low * y_high) + x_low * y_low
    return rounded.tolist() + lost.tolist()


def _halves(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high
