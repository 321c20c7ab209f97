"""Tests of what the proof assumes of the tensor cores' float sums, and of a mixed product's FP64 tiles."""

import math

import numpy as np
import pytest
from oracle import sample

import ozaki
from ozaki.planning.proof import LEAST, SUM_ERROR, TOP

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("k", [16, 128, 4096, 70000])
def test_sums_of_magnitudes_are_never_much_too_large(cupy, any_gemm, monkeypatch, sums_of_magnitudes, k):
    """After a first term of 1, each row has terms near an ulp of it, of a size that might round up."""
    rng = np.random.default_rng(k)
    a = np.ldexp(rng.integers(128, 256, (64, 1)), -7 - 7 - np.arange(64)[:, None] // 4) * np.ones(k)
    a[1::4] *= 2.0 ** rng.integers(-3, 3, (16, k))
    a[:, 0] = 1
    b, a[-1, 1:] = a.T.copy(), 2.0**-200  # This row is so wide that the magnitudes are multiplied.
    a[-1, 0], a[-1, 1], b[0, -1] = 0, 1, 1.5

    monkeypatch.setattr("ozaki.engine.adp.Evidence.balanced", lambda _: None)
    ozaki.explain(cupy.asarray(a), cupy.asarray(b), method="ozaki2")
    excess = sums_of_magnitudes[-1][:-1] * 4.0**-TOP / (a @ b)[:-1] - 1
    assert -math.expm1(2 * k * SUM_ERROR) < excess.min() <= excess.max() < k * SUM_ERROR / 4


@pytest.mark.parametrize("k", [3, 16, 17, 128, 300])
def test_the_least_term_is_not_lost_among_the_largest_factors_times_zero(
    cupy, any_gemm, sums_of_magnitudes, k
):
    """If it were lost, its entry would count as one without terms, and so as proved."""
    count = min(k, 60)
    a, b = np.zeros((2, count + 1, k))
    a[:, ::2] = b[:, 1::2] = 1.99
    places = np.arange(count), np.arange(count) * k // count
    a[places] = b[places] = 1e-100
    a[-1] = b[-1] = 1.1  # With these rows, balancing cannot help.
    keep = a[:-1].max(axis=1) * b[:-1].max(axis=1) > 1
    ozaki.explain(cupy.asarray(a), cupy.asarray(b.T), method="ozaki2")
    assert keep.any() and (sums_of_magnitudes[-1].diagonal()[:-1][keep] == LEAST**2).all()


@pytest.mark.parametrize("types", ["dd", "DD", "dD", "Fd", "ff", "FF"])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_whole_tiles_and_single_entries_are_repaired(cupy, types, orders):
    """The entries are whole numbers, so any order of summing gives the same result."""
    rng = np.random.default_rng(1)
    a, b = (
        np.round(9 * sample(rng, shape, x))
        for shape, x in zip(((2, 300, 203), (203, 170)), types, strict=True)
    )
    old, b[:2] = np.round(9 * sample(rng, (2, 300, 170), np.result_type(a, b))), 0
    expected = 2 * a @ b - old
    a[0, 100:180, :2] = a[1, 7, :2] = 1e37  # They meet only zeros, but leave the rest of their rows no bits.
    b[0, :40], expected[:, :, :40] = 1, np.nan
    left, right, out = cupy.asarray(a, order=orders[0]), cupy.asarray(b, order=orders[1]), cupy.asarray(old)
    with ozaki.record() as log:
        ozaki.einsum("bik,kj->bij", left, right, out=out, alpha=2, beta=-1, method="ozaki2", max_bits=30)
    assert log[0].method == "ozaki2" and log[0].native_entries >= 81 * 130
    np.testing.assert_array_equal(out.get()[:, :, 40:], expected[:, :, 40:])


@pytest.mark.parametrize(("trans_a", "trans_b"), [(2, 0), (0, 2), (2, 2)])
def test_repairs_conjugate(cupy, trans_a, trans_b):
    rng = np.random.default_rng(2)
    a, b = (np.round(9 * sample(rng, (200, 200), complex)) for _ in range(2))
    a[20:60, 0], a[150, 1], b[0], b[1, :3] = 1e200, 1e200, 0, 0
    left, right = (cupy.asarray(x.conj().T if flag else x) for x, flag in ((a, trans_a), (b, trans_b)))
    with ozaki.record() as log:
        c = ozaki.zgemm(1, left, right, trans_a=trans_a, trans_b=trans_b, method="ozaki2", max_bits=60).get()
    assert log[0].method == "ozaki2" and log[0].native_entries >= 40 * 200 + 3
    c[150, 3:], a[150, 1] = 0, 0
    np.testing.assert_array_equal(c[:, :3], (a @ b)[:, :3])
    np.testing.assert_array_equal(c[:150], (a @ b)[:150])
