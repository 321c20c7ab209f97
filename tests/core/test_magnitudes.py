"""The floor from a product of magnitudes must be tight on decaying rows, and never above |A||B|."""

import itertools
import math

import numpy as np
import pytest
from oracle import check, emulated, pair, used

import ozaki
from ozaki.core.job import OPEN
from ozaki.planning import proof
from ozaki.schemes import ozaki2

KERNELS = {
    "RBF": lambda r: np.exp(-((r / 0.15) ** 2) / 2),
    "short RBF": lambda r: np.exp(-((r / 0.11) ** 2) / 2),
    "Matérn": lambda r: (1 + r / 0.04) * np.exp(-r / 0.04),
    "Coulomb": lambda r: 1 / (r + 1e-4),
    "power law": lambda r: (r + 0.01) ** -6,
}


def moduli_asked_for(a, b):
    """Returns the fewest moduli that pass the test in docs/accuracy.md, with the true norms and |A||B|."""
    k = a.shape[1]
    norms = np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0)
    weights = (
        np.maximum(abs(a).sum(1), k**0.5 / 2 * norms[0]),
        np.maximum(abs(b).sum(0), k**0.5 / 2 * norms[1]),
    )
    errors = np.outer(norms[0], weights[1]) + np.outer(weights[0], norms[1])
    row_range = (errors / (abs(a) @ abs(b))).max() / ((4 * k**0.5 - 1) * 2.0**-53)
    return next(n for n in itertools.count(1) if math.prod(ozaki2.moduli.REAL[:n]) / 2 >= row_range**2)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("dimensions", [2, 3])
def test_a_kernel_takes_at_most_two_products_more_than_it_must(xp, name, dimensions):
    points = np.random.default_rng(0).random((400, dimensions))
    a = KERNELS[name](np.linalg.norm(points[:, None] - points, axis=2))
    c, report = emulated(xp, a, a)
    assert report.int8_gemms <= moduli_asked_for(a, a) + 2
    check(c[:4], report, a[:4], a)


@pytest.mark.parametrize("dtype", [float, complex])
def test_entries_with_no_terms_need_no_repair_but_those_with_one_tiny_term_do(xp, dtype):
    rng = np.random.default_rng(1)
    a = (np.kron(np.eye(10), np.ones((8, 8))) * rng.standard_normal((80, 80)) ** 5).astype(dtype)
    a[:, 0] *= 1e-30  # This makes some rows too wide to be multiplied exactly.
    b = a.T.copy()
    assert emulated(xp, a, b)[1].int8_gemms <= (20 if dtype is float else 42)
    a[0, 9], a[1, 17], b[0, 30] = 1e-300, 5e-324, 1e-200
    c, report = emulated(xp, a, b, fallback="native")
    assert report.method == "ozaki2" and 0 < report.native_entries <= 32
    check(c, report, a, b)
    assert c[0, 9] != 0


def test_no_cut_along_k_changes_the_sums(xp, sums_of_magnitudes):
    a, b = pair(2, 20, 20, 16000, phi=3)
    for cap in None, 1_200_000:
        emulated(xp, a, b, workspace=cap)
    whole, *parts = sums_of_magnitudes
    assert len(parts) > 1
    np.testing.assert_array_equal(parts[-1], whole)


@pytest.mark.parametrize("k", [2**25 + 1, 18 * 10**7, 2**31 - 1024])
def test_sums_too_long_for_the_margin_give_no_floor(k):
    promise = proof.Promise("ozaki2", "entrywise", 53, (False, False), k, k)
    assert proof.trial(promise, [], OPEN).unit == 0
    assert proof.trial(promise._replace(k=2**25), [], OPEN).unit > np.finfo("f").smallest_normal


def climb(xp, seed, dtype, steps):
    """Returns the largest error, as a share of its bound, that a random climb through operands finds."""
    rng = np.random.default_rng(seed)
    k = int(rng.choice([3, 20, 150, 300]))
    decay = np.abs(np.arange(k) / k - rng.random((2, 2, 1))) ** rng.choice([1, 2]) * rng.uniform(0, 60)
    best = np.exp(-decay) * rng.uniform(1, 2, (2, 2, k))
    worst = 0
    for _ in range(steps):
        x = best.copy()
        part = x[rng.integers(2), rng.integers(2)]
        chosen = rng.random(k) < rng.choice([2 / k, 0.2, 1])
        match rng.integers(4):
            case 0:
                part[chosen] *= 2 ** rng.normal(0, rng.choice([0.2, 3]))
            case 1:  # These entries lose almost half a unit when rounded at some scale of the row.
                unit = 2.0 ** (math.frexp(abs(part).max())[1] - rng.integers(48, 85))
                part[chosen] = (np.floor(part[chosen] / unit) + 0.499) * unit
            case 2:  # These entries lie on a BF16 number, or just under one.
                part[chosen] = (part[chosen].view(np.int64) >> 45 << 45).view(float) * (
                    1 - rng.integers(2) * 2.0**-30
                )
            case 3:
                part[chosen & (rng.random(k) < 0.3)] = 0
        a, b = (x[0], x[1].T) if dtype is float else (x[0] * (1 + 1j), x[1].T * (1 - 1j))
        try:
            c, report = emulated(xp, a, b)
        except ozaki.FallbackError:
            continue
        if "magnitudes" in report.reason and (share := used(c, a, b)) > worst:
            best, worst = x, share
        elif not worst:
            best = x
    return worst


@pytest.mark.parametrize("dtype", [float, complex])
def test_a_climb_on_error_over_bound_stays_under_one(xp, dtype):
    assert 0.1 < max(climb(xp, seed, dtype, steps=60) for seed in range(4)) <= 1
