"""These tests compare accuracy="exact" with rational arithmetic, bit for bit."""

from fractions import Fraction

import numpy as np
import pytest
from oracle import emulated, exact_product, host, nearest, pair, rounded_product

import ozaki

both_methods = pytest.mark.parametrize("method", ["ozaki2", "ozaki1"])


@both_methods
def test_ties_go_to_even_unless_a_far_term_breaks_them(xp, method):
    u = 2.0**-53
    a = np.array([[1, u, 0], [1 + 2 * u, u, 0], [1, u, 2.0**-200], [1 + 2 * u, u, -(2.0**-200)], [-1, -u, 0]])
    c, _ = emulated(xp, a, np.ones((3, 1)), accuracy="exact", method=method)
    assert c.ravel().tolist() == [1, 1 + 4 * u, 1 + 2 * u, 1 + 2 * u, -1]


@both_methods
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_subnormal_results_are_rounded_once(xp, method, dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    halves = np.array([[0.5, 0], [1.5, 0], [2.5, 0], [0.5, 2.0**-70], [1.5, -(2.0**-70)], [-0.25, 0]], dtype)
    c, _ = emulated(xp, halves, np.full((2, 1), tiny), accuracy="exact", method=method)
    assert (c.ravel() / tiny).tolist() == [0, 2, 2, 1, 1, 0]


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(
    ("method", "span"), [("ozaki2", 60), ("ozaki2", 210), ("ozaki2", 850), ("ozaki1", 210)]
)
def test_wide_rows(xp, dtype, method, span):
    a, b = pair(1, 6, 5, 12, dtype)
    rng = np.random.default_rng(2)
    a, b = (x * 2.0 ** rng.integers(-span // 2, span // 2, x.shape) for x in (a, b))
    a[:, 1], b[1] = a[:, 0], -b[0]
    np.testing.assert_array_equal(
        emulated(xp, a, b, accuracy="exact", method=method)[0], rounded_product(a, b)
    )


@both_methods
def test_rows_from_the_largest_number_to_the_smallest(xp, method):
    huge, tiny = np.finfo(float).max, np.finfo(float).smallest_subnormal
    a = np.array([[huge, tiny, -huge], [1e-300, 1e300, 3 * tiny], [0, -0.0, 1]])
    b = np.array([[0.5, 1], [3, 2.0**-20], [0.5, 1]])
    for left, right in (a, b), (b.T, a.T):
        c, _ = emulated(xp, left, right, accuracy="exact", method=method)
        np.testing.assert_array_equal(c, rounded_product(left, right))


@pytest.mark.parametrize("phase", [1, 0.6 + 0.8j])
def test_a_gaussian_kernel_that_runs_down_to_the_subnormals(xp, phase):
    x = np.arange(28.0)
    kernel = np.exp(-((x[:, None] - x) ** 2)) * phase
    assert 0 < abs(kernel).min() < np.finfo(float).smallest_normal
    c, _ = emulated(xp, kernel, kernel, accuracy="exact")
    np.testing.assert_array_equal(c, rounded_product(kernel, kernel))


@both_methods
@pytest.mark.parametrize("dtype", [float, complex])
def test_residuals_are_rounded_once(xp, method, dtype):
    a, x = pair(3, 12, 6, 12, dtype)
    gemm = ozaki.dgemm if dtype is float else ozaki.zgemm
    for alpha, beta in (-1, 1), (0.25, -0.25), (2.0**-1060, 2.0**-1061), (2.0**-1065, 0):
        b = (a @ x) * [1, 1, 1e-200, 1e200, 0, 3]
        with ozaki.record() as log:
            result = host(
                gemm(
                    alpha,
                    xp.asarray(a),
                    xp.asarray(x),
                    beta,
                    xp.asarray(b),
                    accuracy="exact",
                    method=method,
                    device="cpu",
                )
            )
        assert log[0].method == method
        for got, product, addend in zip(
            (result.real, result.imag), exact_product(a, x), (b.real, b.imag), strict=True
        ):
            exact = Fraction(alpha) * product + Fraction(beta) * np.vectorize(Fraction, [object])(addend)
            np.testing.assert_array_equal(got, np.vectorize(nearest, [float])(exact))


@pytest.mark.parametrize("accuracy", ["exact", 30])
def test_an_entry_depends_on_its_own_row_and_column_alone(xp, accuracy):
    a, b = pair(4, 40, 30, 150, phi=2)
    whole, _ = emulated(xp, a, b, accuracy=accuracy)
    np.testing.assert_array_equal(emulated(xp, a[7:9], b[:, 20:21], accuracy=accuracy)[0], whole[7:9, 20:21])
