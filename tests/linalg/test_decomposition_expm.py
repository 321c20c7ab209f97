"""`expm` against mpmath, beside SciPy's."""

import functools

import numpy as np
import pytest
import scipy.linalg
from decomposition_helpers import matrix
from linalg_helpers import forced
from oracle import host

import ozaki
from ozaki import linalg
from validation.decompositions import families
from validation.decompositions.forward_errors import TrueExponential, exponential_limit

N = 16
CASES = [(family, "dD"[turn % 2]) for turn, family in enumerate(families.EXPONENTS)]
CASES += [("large corner", "d"), ("large corner", "F"), ("norm 30", "f"), ("stiff triangular", "f")]


@functools.cache
def judged(family, dtype):
    a = matrix("expm", N, dtype=dtype, family=family)
    true = TrueExponential(a)
    return a, true, exponential_limit(N, true.error(scipy.linalg.expm(a)))


@pytest.mark.parametrize(("family", "dtype"), CASES)
def test_it_is_as_accurate_as_scipys(xp, family, dtype):
    a, true, limit = judged(family, dtype)
    with forced(xp):
        emulated = linalg.expm(xp.asarray(a))
    for found in emulated, linalg.expm(xp.asarray(a)):
        assert found.dtype == a.dtype
        assert true.error(host(found)) <= limit


@pytest.mark.parametrize("triangle", [np.triu, np.tril])
def test_a_triangle_stays_one(xp, triangle):
    a = triangle(matrix("expm", N + 3, family="norm 30"))
    with forced(xp):
        found = host(linalg.expm(xp.asarray(a)))
    assert (found == triangle(found)).all()
    np.testing.assert_allclose(found.diagonal(), np.exp(a.diagonal()), rtol=8 * 2.0**-53)


@pytest.mark.parametrize("method", ["auto", "ozaki2"])
def test_matrices_whose_exponentials_are_known(xp, method):
    identity, diagonal, corner = np.eye(N), np.linspace(-600, 600, N), 1e300 * np.eye(N, k=N - 1)
    with ozaki.options(method=method):
        assert (host(linalg.expm(xp.zeros((N, N)))) == identity).all()
        assert (host(linalg.expm(xp.asarray(1e-300 * np.ones((N, N))))).diagonal() == 1).all()
        assert not host(linalg.expm(xp.asarray(matrix("expm", N) - 1e4 * identity))).any()
        for a, true in (np.diag(diagonal), np.diag(np.exp(diagonal))), (corner, identity + corner):
            np.testing.assert_allclose(host(linalg.expm(xp.asarray(a))), true, rtol=8 * 2.0**-53)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("method", ["auto", "ozaki2"])
@pytest.mark.parametrize("entry", [np.nan, np.inf, 1e300])
def test_a_result_that_is_not_finite_is_returned_as_scipy_returns_it(xp, method, entry):
    a = abs(matrix("expm", N))
    a[3, 3] = entry
    assert not np.isfinite(scipy.linalg.expm(a)[3, 3])
    assert not np.isfinite(host(linalg.expm(xp.asarray(a), method=method))[3, 3])


def test_each_member_of_a_batch_is_as_accurate_as_alone(xp):
    members = [judged(family, "d") for family in ("norm 1e-3", "norm 30", "large corner", "decaying")]
    found = host(linalg.expm(xp.asarray(np.stack([a for a, _, _ in members]))))
    for result, (_, true, limit) in zip(found, members, strict=True):
        assert true.error(result) <= limit
