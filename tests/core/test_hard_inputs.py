"""Kinds of input that have broken other matrix libraries."""

import warnings

import numpy as np
import pytest
from oracle import check, emulated, host, pair, rounded_product, sample, used

import ozaki

both_types = pytest.mark.parametrize("dtype", [float, complex])
both_methods = pytest.mark.parametrize("method", ["ozaki2", "ozaki1"])


@both_types
@pytest.mark.parametrize(("m", "n", "k"), [(7, 68, 61), (17, 16, 16), (1, 1, 1), (1, 130, 129), (33, 1, 257)])
def test_nothing_is_written_outside_the_result(xp, dtype, m, n, k):
    a, b = pair(1, m, n, k, dtype)
    frame = xp.full((m + 2, n + 2), 7, dtype)
    with ozaki.record() as log:
        ozaki.matmul(xp.asarray(a), xp.asarray(b), frame[1:-1, 1:-1], method="ozaki2", device="cpu")
    frame = host(frame)
    assert log[0].method == "ozaki2"
    check(frame[1:-1, 1:-1], log[0], a, b)
    frame[1:-1, 1:-1] = 7
    assert (frame == 7).all()


def test_a_very_wide_result(xp):
    a, b = pair(2, 3, 51865, 5)
    c, report = emulated(xp, a, b)
    check(c[:, -300:], report, a, b[:, -300:])
    np.testing.assert_allclose(c, a @ b, rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("method", "k", "value"),
    [("ozaki2", 133145, 127), ("ozaki2", 133145, 128), ("ozaki2", 3473408, 127), ("ozaki1", 140000, 127)],
)
@both_types
def test_long_sums_do_not_wrap(xp, dtype, method, k, value):
    # The leading 1 makes the scale 1, so that the residues are ±value.
    a = np.full((1, k), value, dtype)
    a[0, 0] = 1
    c, _ = emulated(xp, a, np.hstack([a.T, -a.T]), method=method)
    assert c.tolist() == [[1 + value**2 * (k - 1), -1 - value**2 * (k - 1)]]


def test_eight_full_slices_do_not_wrap(xp):
    a = np.full((1, 20000), float(0x3F7F7F7F7F7F78) * 2.0**-50)
    check(*emulated(xp, a, a.T, method="ozaki1", accuracy=60), a, a.T)


@both_types
@both_methods
@pytest.mark.parametrize("accuracy", ["entrywise", "normwise", "exact"])
def test_ends_of_the_exponent_range(xp, dtype, method, accuracy):
    a, b = pair(3, 5, 4, 40, dtype)
    small = a * np.array([1e-310, 1e-320, 1e-300, 0, 1])[:, None], b * [1e300, 1, 1e-10, 1e-300]
    large = a * np.array([1e300, 4e307, 1e154, 0, 1])[:, None], b * [1e-300, 1e-310, 1e-3, 0]
    for left, right in small, large:
        c, report = emulated(xp, left, right, method=method, accuracy=accuracy)
        check(c, report, left, right)
        assert not c[3].any()


def test_terms_may_overflow_if_their_sum_does_not(xp):
    a, b = np.array([[1e200, -1e200, 1e190]]), np.array([[1e200, 1e200], [1e200, -1e200], [1e100, 0]])
    assert emulated(xp, a, b, accuracy="exact")[0].tolist() == [[1e190 * 1e100, np.inf]]


@both_types
@pytest.mark.parametrize("options", [{}, {"method": "ozaki1"}, {"accuracy": "exact"}, {"accuracy": 50}])
def test_inf_and_nan_spread_as_in_a_plain_loop(xp, dtype, options):
    a, b = pair(4, 70, 40, 50, dtype)
    a[3, 7], a[60, 1], a[60, 2], b[7, 5], b[9, 33] = np.inf, np.inf, -np.inf, 0, np.nan
    a.real[20, 0] = np.array(0x7FF0000000000001).view(float)
    c, report = emulated(xp, a, b, fallback="native", **options)
    with np.errstate(invalid="ignore"):
        loop = (a[:, :, None] * b).sum(axis=1)
    finite = np.isfinite(loop)
    assert report.method != "native"
    assert report.native_entries == np.sum(~finite)
    np.testing.assert_array_equal(np.isfinite(c), finite)
    if dtype is float:
        np.testing.assert_array_equal(c[~finite], loop[~finite])
    np.testing.assert_allclose(c[finite], loop[finite], rtol=0, atol=1e-12)


def test_fallback_warns_or_raises_before_writing(xp):
    a, b = map(xp.asarray, pair(5, 8, 8, 30))
    a[0, 0] = np.nan
    out = xp.ones((8, 8))
    with pytest.raises(ozaki.FallbackError, match="8 of 64 entries"):
        ozaki.matmul(a, b, out, method="ozaki2", fallback="raise", device="cpu")
    assert (out == 1).all()
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        ozaki.matmul(a, b, out, method="ozaki2", fallback="warn", device="cpu")
    assert [(each.category, each.filename) for each in heard] == [(ozaki.FallbackWarning, __file__)]


def structured(name, matrix):
    i, j = np.indices(matrix.shape)
    return matrix * {"triangular": i <= j, "banded": abs(i - j) < 3, "blocks": i // 8 == j // 8}[name]


@both_types
@pytest.mark.parametrize("name", ["triangular", "banded", "blocks"])
def test_structural_zeros_stay_zero(xp, dtype, name):
    a, b = (structured(name, x) for x in pair(6, 32, 32, 32, dtype))
    c, report = emulated(xp, a, b)
    check(c, report, a, b)
    np.testing.assert_array_equal(c == 0, abs(a) @ abs(b) == 0)


@both_types
@pytest.mark.parametrize("accuracy", ["entrywise", "normwise"])
def test_permutations_and_small_integers_are_exact(xp, dtype, accuracy):
    rng = np.random.default_rng(7)
    b, order = sample(rng, (150, 150), dtype), rng.permutation(150)
    c, report = emulated(xp, np.eye(150, dtype=dtype)[order], b, accuracy=accuracy)
    np.testing.assert_array_equal(c, b[order])
    assert report.int8_gemms <= (14 if dtype is float else 30)
    whole = np.round(100 * b)
    np.testing.assert_array_equal(emulated(xp, whole, whole, accuracy=accuracy)[0], whole @ whole)


@both_types
@both_methods
def test_grading_along_k_is_balanced_away(xp, dtype, method):
    tiny = emulated(xp, np.array([[1, 1e-40]], dtype), np.array([[1e-40], [1]], dtype), method=method)[0]
    assert tiny == pytest.approx(2e-40, rel=1e-15, abs=0)
    a, b = pair(8, 30, 30, 200, dtype)
    grades = np.logspace(-290, 290, 200)
    a, b = a * grades, b / grades[:, None]
    c, report = emulated(xp, a, b, method=method)
    check(c, report, a, b)
    assert "balancing" in report.reason
    assert report.bits < 72


@pytest.mark.parametrize("span", [1, 10, 40, 500])
def test_demmels_grading(xp, span):
    n = 40
    x = np.random.default_rng(9).uniform(1, 2, n)
    grades = 2.0 ** np.round(np.linspace(-span, span, n))
    index = np.add.outer(np.arange(n), np.arange(n)) % n
    a, b = (x * grades)[index], (x / grades)[index]
    c, report = emulated(xp, a, b, fallback="native")
    np.testing.assert_allclose(c, rounded_product(a, b), rtol=10 * n * 2.0**-53)
    assert report.method == "ozaki2" or span > 10


@both_types
def test_cancellation(xp, dtype):
    a = sample(np.random.default_rng(10), (30, 30), dtype)
    check(*emulated(xp, a, np.linalg.inv(a)), a, np.linalg.inv(a))
    row, ones = np.array([[1e16, 1, -1e16]], dtype), np.ones((3, 1), dtype)
    check(*emulated(xp, row, ones), row, ones)
    assert emulated(xp, row, ones, accuracy="exact")[0] == 1


def with_a_wild_row(dtype, m=200):
    """Returns factors for which three entries of row 5 depend only on that row's smallest numbers."""
    a, b = pair(11, m, 70, 90, dtype)
    a[5, :2] *= 1e200
    b[:2, [3, 40, 41]] = 0
    return a, b


@both_types
@both_methods
def test_only_failing_entries_are_repaired_and_old_c_counts_once(xp, dtype, method):
    a, b = with_a_wild_row(dtype)
    a[100, 0] = np.inf
    old = sample(np.random.default_rng(12), (200, 70), dtype)
    c = xp.asarray(old).copy(order="F")
    gemm = ozaki.dgemm if dtype is float else ozaki.zgemm
    with ozaki.record() as log:
        gemm(2, xp.asarray(a), xp.asarray(b), 3, c, overwrite_c=1, method=method, device="cpu")
    assert log[0].method == method
    assert 73 <= log[0].native_entries <= 140
    keep = np.arange(200) != 100
    error = abs(host(c)[keep] - (2 * a[keep] @ b + 3 * old[keep]))
    assert (error <= 1e-13 * (abs(a[keep]) @ abs(b))).all()
    assert not np.isfinite(host(c)[100]).any()


def test_one_wild_row_leaves_the_budget_alone(xp):
    a, b = with_a_wild_row(float, m=6000)
    c, report = emulated(xp, a, b, fallback="native")
    assert (report.method, report.int8_gemms) == ("ozaki2", 14)
    assert used(c[:8], a[:8], b, factor=90) <= 1


@pytest.mark.parametrize(("accuracy", "power"), [("exact", 1000), ("entrywise", 200)])
def test_balancing_is_undone_when_it_widens_the_rows(xp, accuracy, power):
    a, b = 2.0 ** np.array([[power, -np.inf], [-power, -0.9 * power]]), np.array([[2.0**-120, 0], [1, 1]])
    check(*emulated(xp, a, b, accuracy=accuracy), a, b)
