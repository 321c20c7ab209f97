import numpy as np
import pytest
from api_helpers import assert_close, assert_equal, emulated, host, integers, normal
from scipy.linalg import blas

import ozaki

CALLS = [("dsyrk", 0), ("dsyrk", 1), ("dsyrk", 2), ("zsyrk", 0), ("zsyrk", 1), ("zherk", 0), ("zherk", 2)]
each_routine = pytest.mark.parametrize("name", ["dsyrk", "zsyrk", "zherk"])


def type_of(name):
    return "float64" if name == "dsyrk" else "complex128"


@pytest.mark.parametrize(("name", "trans"), CALLS)
@pytest.mark.parametrize("lower", [0, 1])
def test_one_triangle_is_updated_as_scipy_does(name, trans, lower, device, xp):
    a = normal(0, (23, 9) if trans else (9, 23), type_of(name))
    c = normal(1, (9, 9), type_of(name))
    alpha, beta = (0.5 + 1j, -2j) if name == "zsyrk" else (0.7, -1.1)
    given = xp.array(c)
    with emulated(device, 2) as log:
        updated = getattr(ozaki, name)(alpha, xp.asarray(a), beta, given, trans, lower)
        fresh = getattr(ozaki, name)(alpha, xp.asarray(a), trans=trans, lower=lower)
    assert_close(updated, getattr(blas, name)(alpha, a, beta, c, trans, lower))
    assert_close(fresh, getattr(blas, name)(alpha, a, trans=trans, lower=lower))
    other = np.triu_indices(9, 1) if lower else np.tril_indices(9, -1)
    assert_equal(host(updated)[other], c[other])
    assert not host(fresh)[other].any()
    assert_equal(given, c)
    assert updated.flags.f_contiguous and fresh.flags.f_contiguous and log[0].shape == (9, 9, 23)
    if name == "zherk":
        assert not host(updated).diagonal().imag.any()


@each_routine
def test_in_place_with_beta_zero_keeps_nan_in_the_other_triangle_only(name, device, xp):
    a = integers(0, (5, 12), type_of(name))
    c = xp.full((5, 5), np.nan, a.dtype, order="F")
    expected = getattr(blas, name)(1, a[::-1, ::2], 0, host(c), lower=1)
    with emulated(device):
        assert getattr(ozaki, name)(1, xp.asarray(a)[::-1, ::2], 0, c, lower=1, overwrite_c=1) is c
    assert_equal(c, expected)


@each_routine
@pytest.mark.parametrize(
    "call",
    [
        (1, [1, 2]),
        (1, 3, 2, [5]),
        (1, 3, 2, 5),
        (2, np.array([[1, 2], [3, 4]], "float32"), 3),
        (1, np.ones((2, 0)), 2, np.ones((2, 2))),
        (0, np.full((2, 3), np.nan), 2, np.ones((2, 2))),
    ],
    ids=["vector", "vector c", "scalar c", "float32", "k=0", "alpha=0"],
)
def test_odd_calls_agree_with_scipy(name, call):
    assert_equal(getattr(ozaki, name)(*call, method="ozaki2", fallback="raise"), getattr(blas, name)(*call))


@pytest.mark.parametrize("beta", [1, 2])
@pytest.mark.parametrize(("alpha", "k"), [(0, 3), (1, 0)])
def test_zherk_with_nothing_to_add_treats_the_diagonal_as_scipy_does(alpha, k, beta):
    call = alpha, np.ones((2, k), complex), beta, np.full((2, 2), 1 + 1j)
    assert_equal(ozaki.zherk(*call), blas.zherk(*call))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("zherk", {"trans": 1}, "zherk's trans must be 0 or 2"),
        ("zsyrk", {"trans": 2}, "zsyrk's trans must be 0 or 1"),
        ("zherk", {"alpha": 1j}, "real alpha and beta"),
        ("zherk", {"beta": 1 + 1j}, "real alpha and beta"),
        ("dsyrk", {"lower": 2}, "lower must be 0 or 1"),
        ("dsyrk", {"trans": 1}, r"c has shape \(2, 2\).*\(3, 3\)"),
        ("dsyrk", {"a": np.ones((2, 3, 1))}, "a must be a matrix"),
    ],
)
def test_what_scipy_gets_wrong_in_silence_is_an_error(name, changes, message):
    c = np.zeros((2, 2), type_of(name), order="F")
    with pytest.raises(ValueError, match=message):
        getattr(ozaki, name)(**{"alpha": 1, "a": np.ones((2, 3)), "c": c, "overwrite_c": 1} | changes)
    assert not c.any()
