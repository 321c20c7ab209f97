"""Matrices that are hard to solve with, and backward errors from exact arithmetic."""

import contextlib

import numpy as np
from oracle import exact_product, sample

import ozaki

U = 2.0**-53


@contextlib.contextmanager
def forced(xp, **options):
    """A block in which updates must be emulated, on the device of `xp`."""
    device = "cpu" if xp is np else "cuda"
    with ozaki.options(**{"method": "ozaki2", "device": device, **options}), ozaki.record() as log:
        yield log
    assert any(report.method.startswith("ozaki") and report.device == device for report in log)


def use_triangle_kernel(monkeypatch, kernel):
    """Gives every triangular solve on a GPU to one of our kernels, or with None to cuBLAS."""
    monkeypatch.setattr(
        "ozaki.cuda.solver_launches.triangle_kernel",
        lambda _dtype, _t, b, *_, **__: kernel if b.members == 1 else None,
    )


def conditioned(rng, n, condition, dtype=float, definite=False):
    left, right = (np.linalg.qr(sample(rng, (n, n), dtype))[0] for _ in range(2))
    return left * np.geomspace(1, 1 / condition, n) @ (left if definite else right).conj().T


def definite(rng, n, dtype=float):
    return conditioned(rng, n, 50, dtype, definite=True).astype(dtype)


def dominant(rng, n, dtype=float):
    """Either triangle is well conditioned, with its diagonal or with ones."""
    return (sample(rng, (n, n), dtype) / n + np.diag(sample(rng, n, dtype) / 8 + 2)).astype(dtype)


def scales(rng, n, decades):
    return 10.0 ** rng.uniform(-decades, decades, n)


def triangle_only(a, lower, unit=False):
    """With NaN wherever a routine must not read."""
    read = np.tri(len(a), k=-unit, dtype=bool)
    return np.where(read if lower else read.T, a, np.nan).astype(a.dtype)


def residual(c, a, b):
    """|c − a·b|, from exact arithmetic."""
    left, right = np.hstack([a, c]), np.vstack([b, -np.eye(c.shape[1])])
    return np.hypot(*(part.astype(float) for part in exact_product(left, right)))


def unpacked(lu, pivots):
    """The order of the rows, l and u."""
    rows, order = np.arange(len(lu)), len(pivots)
    for row, pivot in enumerate(pivots):
        rows[[row, pivot]] = rows[[pivot, row]]
    return rows, np.tril(lu[:, :order], -1) + np.eye(len(lu), order), np.triu(lu[:order])


def assert_close(found, expected, units=1000):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    tolerance = units * np.finfo(expected.dtype).eps * abs(expected).max(initial=0)
    assert abs(found - expected).max(initial=0) <= tolerance
