"""`eigh(refine=True)` against mpmath."""

import functools
import warnings

import numpy as np
import pytest
from decomposition_helpers import assert_within_bounds, matrix, on_host
from oracle import host
from scipy.linalg import LinAlgWarning

from ozaki import linalg
from validation.decompositions import families
from validation.decompositions.forward_errors import EIGENVALUE_LIMIT, EIGENVECTOR_LIMIT, TrueEigenpairs

pytestmark = pytest.mark.filterwarnings("error::scipy.linalg.LinAlgWarning")

# The eigenvalues of a subnormal matrix cannot be stored to the bound.
NAMES = [name for name in families.HERMITIAN if name != "subnormal"]


@functools.cache
def judged(family, dtype, order=16):
    a = matrix("eigh", order, dtype=dtype, family=family)
    return a, TrueEigenpairs(a)


def assert_refined(a, true, results):
    values, vectors = on_host(results)
    assert_within_bounds("eigh", a, results)
    assert true.value_error(values) <= EIGENVALUE_LIMIT
    assert true.vector_error(vectors) <= EIGENVECTOR_LIMIT


@pytest.mark.parametrize("family", NAMES)
def test_eigenpairs_are_right_to_the_last_bits(xp, family):
    for dtype in "dDd"[NAMES.index(family) % 3] if xp is np else "dD":
        a, true = judged(family, dtype, 21 if family == "Wilkinson" else 16)
        assert_refined(a, true, linalg.eigh(xp.asarray(a), refine=True))


@pytest.mark.parametrize(
    "options",
    [{"method": "ozaki2"}, {"method": "native"}, {"accuracy": 24}, {"profile": "RTX 4090"}],
    ids=str,
)
def test_the_options_do_not_loosen_it(xp, options):
    a, true = judged("clustered", "d")
    assert_refined(a, true, linalg.eigh(xp.asarray(a), refine=True, **options))


@pytest.mark.parametrize("order", [1, 2, 5])
def test_small_orders(xp, order):
    a, true = judged("graded spectrum", "D", order)
    assert_refined(a, true, linalg.eigh(xp.asarray(a), refine=True))


def test_it_goes_with_the_other_keywords(xp):
    a, true = judged("graded spectrum", "D", 6)
    upper = xp.asarray(np.triu(a))
    values, vectors = on_host(linalg.eigh(upper, lower=False, refine=True))
    assert_refined(a, true, (values, vectors))
    only = linalg.eigh(upper, lower=False, eigvals_only=True, refine=True)
    assert true.value_error(host(only)) <= EIGENVALUE_LIMIT
    values[2:5], vectors[:, 2:5] = on_host(linalg.eigh(xp.asarray(a), subset_by_index=(2, 4), refine=True))
    assert_refined(a, true, (values, vectors))
    stacked_values, stacked_vectors = linalg.eigh(xp.asarray(np.stack([a, 4 * a])), refine=True)
    assert_refined(a, true, (stacked_values[1] / 4, stacked_vectors[1]))


def test_it_warns_where_it_cannot_keep_its_bound(xp):
    a, true = judged("subnormal", "d", 6)
    with warnings.catch_warnings(record=True, action="always") as caught:
        values, _ = on_host(linalg.eigh(xp.asarray(a), refine=True))
    assert true.value_error(values) > EIGENVALUE_LIMIT
    assert [warning.category for warning in caught] == [LinAlgWarning]


def test_it_does_not_take_b(xp):
    with pytest.raises(ValueError, match="refine"):
        linalg.eigh(xp.eye(3), xp.eye(3), refine=True)
