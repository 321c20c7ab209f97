"""Test data, and the promises checked in rational arithmetic."""

import math
from fractions import Fraction

import numpy as np

import ozaki


def host(array):
    return array.get() if hasattr(array, "get") else array


def sample(rng, shape, dtype=float, phi=None):
    """Standard normal entries, or (U − ½)·exp(φ·N)."""

    def part():
        if phi is None:
            return rng.standard_normal(shape)
        return (rng.random(shape) - 0.5) * np.exp(phi * rng.standard_normal(shape))

    return (part() + 1j * part() if np.dtype(dtype).kind == "c" else part()).astype(dtype)


def pair(seed, m, n, k, dtype=float, phi=None):
    rng = np.random.default_rng(seed)
    return sample(rng, (m, k), dtype, phi), sample(rng, (k, n), dtype, phi)


def emulated(xp, a, b, **options):
    """The product on the host and its report. Unless told otherwise, any fallback is an error."""
    options = {"method": "ozaki2", "fallback": "raise", "device": "cpu", **options}
    with ozaki.record() as log:
        c = ozaki.matmul(xp.asarray(a), xp.asarray(b), **options)
    (report,) = log
    assert report.device == ("cpu" if xp is np else "cuda")
    if options["fallback"] == "raise":
        assert (report.method, report.native_entries) == (options["method"], 0)
    return host(c), report


def _integers(x):
    """Python integers, and the power of two that they count."""
    fractions, exponents = np.frexp(np.asarray(x, float))
    lowest = int(exponents[fractions != 0].min(initial=0))
    shifts = np.where(fractions != 0, exponents - lowest, 0).astype(object)
    return (fractions * 2.0**53).astype(np.int64).astype(object) << shifts, Fraction(2) ** (lowest - 53)


def _real_product(a, b):
    (left, left_unit), (right, right_unit) = _integers(a), _integers(b)
    return (left @ right) * (left_unit * right_unit)


def exact_product(a, b):
    """The real and imaginary parts, as arrays of fractions."""
    if not (np.iscomplexobj(a) or np.iscomplexobj(b)):
        real = _real_product(a, b)
        return real, real * 0
    left = np.hstack([a.real, a.imag])
    return _real_product(left, np.vstack([b.real, -b.imag])), _real_product(left, np.vstack([b.imag, b.real]))


def nearest(value, dtype=float):
    """A fraction rounded to nearest even."""
    info = np.finfo(dtype)
    if not value:
        return 0.0
    exponent = abs(value.numerator).bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    result = round(value / unit) * unit
    return float(result) if abs(result) <= Fraction(float(info.max)) else math.inf * (1 if value > 0 else -1)


def rounded_product(a, b):
    dtype = np.result_type(a, b)
    real, imag = (np.vectorize(nearest, [float])(part, dtype) for part in exact_product(a, b))
    result = real.astype(dtype)
    if dtype.kind == "c":
        result.imag = imag
    return result


def _root(value):
    return Fraction(math.isqrt(value.numerator * value.denominator << 120), value.denominator << 60)


def bounds(a, b, accuracy="entrywise", factor=None):
    """What the promise allows each entry, as fractions; `factor` replaces 4√k."""
    info, k = np.finfo(np.result_type(a, b)), a.shape[1]
    u, tiny = Fraction(float(info.eps)) / 2, Fraction(float(info.smallest_subnormal))
    factor = Fraction(4 * math.sqrt(k) if factor is None else factor)
    left, right = np.abs(a.astype(complex)), np.abs(b.astype(complex))
    if accuracy == "entrywise":
        return factor * u * _real_product(left, right) + tiny
    left, right = (np.vectorize(Fraction, [object])(side) for side in (left, right))
    root = np.vectorize(_root, [object])
    if accuracy == "normwise":
        return factor * u * np.outer(root((left**2).sum(1)), root((right**2).sum(0))) + tiny
    real, imag = exact_product(a, b)
    sizes = np.outer(left.max(1), right.sum(0)) + np.outer(left.sum(1), right.max(0))
    return Fraction(2) ** (1 - accuracy) * sizes + u * root(real**2 + imag**2) + tiny


def used(c, a, b, accuracy="entrywise", factor=None):
    """The largest share of its bound that an entry's error takes."""
    assert np.isfinite(c).all()
    parts = (np.vectorize(Fraction, [object])(part.astype(float)) for part in (c.real, c.imag))
    squares = sum((part - exact) ** 2 for part, exact in zip(parts, exact_product(a, b), strict=True))
    return math.sqrt(min((squares / bounds(a, b, accuracy, factor) ** 2).max(), 10**100))


def check(c, report, a, b):
    """Native entries have the BLAS's bound; without them, the factor in the report must hold."""
    k = a.shape[1]
    if report.accuracy == "exact":
        np.testing.assert_array_equal(c, rounded_product(a, b))
    elif report.native_entries:
        assert used(c, a, b, factor=max(k + 2, 4 * math.sqrt(k))) <= 1
    else:
        assert report.bound is None or report.bound <= 4 * math.sqrt(k) * (1 + 1e-12)
        assert used(c, a, b, report.accuracy, report.bound) <= 1
