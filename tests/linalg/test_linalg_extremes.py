"""Inputs for which SciPy, OpenBLAS, cuBLAS or cuSOLVER crash or are silently wrong."""

import ctypes
import itertools
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
from linalg_helpers import assert_close, definite, dominant, forced, unpacked
from oracle import host, sample

import ozaki
from ozaki import linalg
from ozaki.cpu import backend as host_backend

TYPES = pytest.mark.parametrize("dtype", "fdFD")
METHODS = pytest.mark.parametrize("method", ["auto", "ozaki2"])
ENDS = pytest.mark.parametrize("end", ["subnormal", "huge"])
N = 20


def integers(seed, shape, dtype, most=7):
    values = np.random.default_rng(seed).integers(-most, most + 1, (*shape, 2)) @ [1, 1j]
    return (values if dtype in "FD" else values.real).astype(dtype)


def at_the_end(end, *arrays):
    """Scales small integers exactly, so that all are subnormal, or the largest is next to overflow."""
    info = np.finfo(arrays[0].dtype)
    largest = max(abs(each.view(info.dtype)).max() for each in arrays)
    shift = info.minexp - info.nmant if end == "subnormal" else info.maxexp - np.frexp(largest)[1]
    return [np.ldexp(each.view(info.dtype), shift).view(each.dtype) for each in arrays]


@pytest.fixture(autouse=True)
def warnings_are_errors():
    with warnings.catch_warnings(action="error", category=linalg.LinAlgWarning):
        yield


@pytest.mark.parametrize("order", "FC")
@pytest.mark.parametrize(
    "a", [[[1.0, 2], [2, 1]], [[1, 2j], [-2j, 1]], [[3, 1j], [1j, 3]], [[2.0, 1], [1, 2]]]
)
def test_symmetric_matrices_may_be_overwritten(xp, a, order):
    (p, q), (r, s) = a
    expected = np.array([[s, -q], [-r, p]]) / (p * s - q * r)
    for overwrite in False, True:
        assert_close(host(linalg.inv(xp.array(a, order=order), overwrite_a=overwrite)), expected, 4)
        b = xp.array(np.eye(2, dtype=expected.dtype), order=order)
        found = linalg.solve(xp.array(a, order=order), b, overwrite_a=overwrite, overwrite_b=overwrite)
        assert_close(host(found), expected, 4)


def test_entries_that_are_not_aligned():
    a = np.ndarray((2, 2), float, b"x" + np.array([[2.0, 1], [1, 1]]).tobytes(), 1)
    assert_close(linalg.inv(a), np.array([[1.0, -1], [-1, 2]]), 4)
    assert_close(linalg.solve(a, a[0]), np.array([1.0, 0]), 4)


def test_a_norm_that_overflows(xp):
    a = xp.asarray([[1e308, 1e308], [-1e308, 1e307]])
    assert_close(host(linalg.solve(a, xp.asarray([1e300, 1e300]))), np.array([-9, 20]) / 11e8, 4)
    assert_close(host(linalg.inv(a)) * 1e308, np.array([[1, -10], [10, 10]]) / 11, 20)


@TYPES
@METHODS
@ENDS
@pytest.mark.parametrize("structure", [None, "pos", "her", "upper triangular"])
def test_systems_at_the_ends_of_the_range(xp, dtype, method, end, structure):
    a, x = integers(1, (N, N), dtype), integers(2, (N, 3), dtype, 1)
    a = {None: a, "upper triangular": np.triu(a, 1) + 20 * np.eye(N)}.get(structure, a + a.conj().T)
    a = (a + 99 * np.eye(N) * (structure == "pos")).astype(dtype)
    scaled = at_the_end(end, a, a @ x)
    for overwrite, refine in (False, False), (True, False), (False, True):
        given = [xp.array(each, order="F") for each in scaled]
        options = {"assume_a": structure, "refine": refine, "method": method, "device": "cpu"}
        with ozaki.record() as log:
            found = linalg.solve(*given, overwrite_a=overwrite, overwrite_b=overwrite, **options)
        assert method == "auto" or any(report.method == "ozaki2" for report in log)
        assert_close(host(found), x)
        assert overwrite or all((host(own) == each).all() for own, each in zip(given, scaled, strict=True))


@TYPES
@METHODS
@pytest.mark.parametrize("overwrite", [False, True])
def test_the_inverse_of_a_huge_matrix(xp, dtype, method, overwrite):
    a = integers(3, (N, N), dtype) + 9 * np.eye(N, dtype=dtype)
    (huge,) = at_the_end("huge", a)
    found = host(linalg.inv(xp.array(huge), overwrite, method=method, device="cpu"))
    assert_close(found * (abs(huge.real).max() / abs(a.real).max()), np.linalg.inv(a), 10_000)


def test_scaling_a_system_costs_no_entry_a_digit(xp):
    b = np.array([1e308, 1e-300 / 3])
    assert (host(linalg.solve(xp.eye(2), xp.asarray(b))) == b).all()
    with pytest.warns(linalg.LinAlgWarning):
        found = linalg.solve(xp.asarray(np.diag([1e308, 1e-310])), xp.asarray([1e308, 1e-310]))
    assert_close(host(found), np.ones(2), 2)


@TYPES
@METHODS
@ENDS
def test_triangles_with_extreme_pivots(xp, dtype, method, end):
    """Only two equations are extreme, so no scaling of the whole system would do."""
    trsm = getattr(ozaki, f"{'sdcz'['fdFD'.index(dtype)]}trsm")
    for lower, trans in itertools.product((False, True), (0, 1, 2)):
        t, x = np.tril(integers(4, (N, N), dtype, 1), -1), integers(5, (N, 2), dtype, 1)
        np.fill_diagonal(t, 30 + 30j if dtype in "FD" else 30)
        t = t if lower != bool(trans) else t.T.copy()
        b = t @ x
        t[[3, 11]], b[[3, 11]] = at_the_end(end, t[[3, 11]], b[[3, 11]])
        a, b = xp.asarray((t, t.T, t.conj().T)[trans]), xp.asarray(b)
        with ozaki.options(method=method, device="cpu"):
            assert_close(host(linalg.solve_triangular(a, b, trans, lower)), x, 20)
            assert_close(host(trsm(1, a, b, 0, lower, trans)), x, 20)
            assert_close(host(trsm(1, a.T, b.T, 1, not lower, trans)).T, x, 20)


def test_one_subnormal_equation(xp):
    assert host(linalg.solve_triangular(xp.asarray([[1e-310]]), xp.asarray([1e-310]))) == 1
    with forced(xp):
        assert_close(host(linalg.solve(xp.asarray(1e-310 * np.eye(40)), xp.full(40, 1e-310))), np.ones(40), 2)


@TYPES
@METHODS
@ENDS
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("columns", [slice(None), slice(4, 5)])
def test_lu_with_extreme_pivots(xp, dtype, method, end, overwrite, columns):
    """The factors are small dyadic numbers, so elimination is exact, and scaling columns changes only U."""
    lower = np.eye(N, dtype=dtype) + np.tril(integers(6, (N, N), dtype, 1), -1) / 4
    upper = 4 * np.triu(integers(7, (N, N), dtype, 1), 1) + 16 * np.eye(N, dtype=dtype)
    a = (lower @ upper)[shuffled := np.random.default_rng(8).permutation(N)]
    a[:, columns], upper[:, columns] = at_the_end(end, a[:, columns].copy(), upper[:, columns].copy())
    found = linalg.lu_factor(xp.array(a, order="F"), overwrite, method=method, device="cpu")
    rows, found_lower, found_upper = unpacked(*map(host, found))
    assert (shuffled[rows] == np.arange(N)).all()
    assert (found_lower == lower).all() and (found_upper == upper).all()
    if columns == slice(None):
        x = linalg.lu_solve(found, xp.asarray(a[:, :2]), method=method, device="cpu")
        assert_close(host(x), np.eye(N, 2, dtype=dtype), 20)


@TYPES
def test_batches_with_an_extreme_member(xp, dtype):
    a, x = np.stack([integers(seed, (4, 4), dtype) for seed in range(5)]), integers(9, (5, 4, 2), dtype, 1)
    a += 20 * np.eye(4, dtype=dtype)
    b, upper = a @ x, np.triu(a) @ x
    for member, end in (1, "subnormal"), (3, "huge"):
        a[member], b[member], upper[member] = at_the_end(end, a[member], b[member], upper[member])
    assert_close(host(linalg.solve(xp.asarray(a), xp.asarray(b))), x, 50)
    assert_close(host(linalg.solve_triangular(xp.asarray(a), xp.asarray(upper))), x, 50)
    together = host(linalg.lu_factor(xp.asarray(a))[0])
    for member in range(5):
        assert_close(np.tril(together[member], -1), np.tril(host(linalg.lu_factor(a[member])[0]), -1), 50)


@pytest.mark.parametrize(("dtype", "exponent"), [("D", -700), ("D", 700), ("F", -75), ("F", 75)])
@pytest.mark.parametrize("shape", [(4, 6, 6), (300, 300)])
def test_complex_entries_whose_squares_leave_the_range(xp, dtype, exponent, shape):
    order = shape[-1]
    a = (integers(11, shape, dtype, 1) + 8 * order * np.eye(order, dtype=dtype))[..., ::-1, :].copy()
    a[..., 0, 0], x = 0, integers(12, (*shape[:-1], 2), dtype, 1)
    scaled, b = (xp.asarray(each * 2.0**exponent) for each in (a, a @ x))
    assert_close(host(linalg.solve(scaled, b)), x, 100)
    assert_close(host(linalg.lu_solve(linalg.lu_factor(scaled), b)), x, 100)


@pytest.mark.parametrize("kind", ["subnormal", "subnormal rows", "NaN"])
@pytest.mark.parametrize(("order", "dtype"), [(256, "D"), (1536, "D"), (1537, "f"), (1600, "d")])
def test_lu_ends_where_cusolver_would_hang(xp, kind, order, dtype):
    if xp is np and order > 256:
        pytest.skip("LAPACK has no such size, and is slow with subnormal numbers")
    a = integers(13, (order, order), dtype, 1) + 4 * order * np.eye(order, dtype=dtype)
    rows = slice(order // 2, None) if kind == "subnormal rows" else slice(None)
    (a[rows],) = [np.nan] if kind == "NaN" else at_the_end("subnormal", a[rows] * 1024)
    for overwrite, method in (False, "native"), (True, "native"), (True, "auto"):
        with warnings.catch_warnings(action="ignore"):  # cuSOLVER may take a NaN for a zero.
            factors = linalg.lu_factor(xp.array(a, order="F"), overwrite, check_finite=False, method=method)
        if kind == "NaN":  # cuSOLVER ends on a small matrix, but without a check it may lose the NaNs.
            assert not (np.isfinite(host(factors[0])).any() and order > 1536)
        else:
            x = host(linalg.lu_solve(factors, xp.asarray(a[:, :2])))
            assert abs(x - np.eye(order, 2)).max() < 1e-3


@pytest.mark.gpu
def test_a_tall_batch_and_one_subnormal_pivot_end_where_cusolver_would_hang():
    cupy = pytest.importorskip("cupy")
    a = np.triu(integers(14, (1700, 1700), "d", 1), 1) + 9 * np.eye(1700)
    a[5, 5] = 1e-310
    assert (host(linalg.lu_factor(cupy.asarray(a))[0]) == a).all()
    a = np.eye(1700)
    a[:2, :2] = [[1, 2.0**-530], [2.0**-530, 0]]  # Only elimination makes this pivot subnormal.
    assert host(linalg.lu_factor(cupy.asarray(a))[0])[1, 1] == -(2.0**-1060)
    batch = np.stack([a[:, 9:109] * np.nan, np.eye(1700, 100)])
    factors = host(linalg.lu_factor(cupy.asarray(batch), check_finite=False)[0])
    assert np.isnan(factors[0]).all() and (factors[1] == batch[1]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", "fd")
def test_constant_matrices_are_factored_where_cusolver_would_hang(dtype):
    """Each step leaves a constant matrix of rounding errors, so the pivots can sink into the subnormals."""
    cupy = pytest.importorskip("cupy")
    for value in np.random.default_rng(0).random(20):
        with pytest.warns(linalg.LinAlgWarning, match="Singular"):
            factors = host(linalg.lu_factor(cupy.full((1600, 1600), value, dtype))[0])
        assert np.isfinite(factors).all()


@pytest.mark.parametrize(
    ("a", "b", "of_solve", "of_others"),
    [
        ("i2", "i2", "d", "f"),
        ("u1", "?", "d", "f"),
        ("i2", "f4", "f", "f"),
        ("i4", "f4", "d", "d"),
        ("i1", "c8", "F", "F"),
        ("i8", "c8", "D", "D"),
        ("f2", "f2", "f", "f"),
    ],
)
def test_types_are_those_of_the_newest_scipy(xp, a, b, of_solve, of_others):
    a, b = xp.asarray([[2, 1], [1, 1]], a), xp.ones(2, b)
    assert linalg.solve(a, b).dtype == linalg.solve(a[None], b).dtype == of_solve
    others = linalg.solve_triangular(a, b), linalg.cho_solve((a, False), b), linalg.lu_solve((a, [0, 1]), b)
    assert {each.dtype for each in others} == {np.dtype(of_others)}
    alone = linalg.inv(a), linalg.cholesky(a), linalg.lu_factor(a)[0]
    assert {each.dtype for each in alone} == {np.dtype("d" if a.itemsize > 2 else "f")}


def test_narrow_integers_are_solved_in_double_precision(xp):
    x = linalg.solve(xp.asarray([[1001, 1000], [1000, 999]], "i2"), xp.ones(2, "i2"))
    assert_close(host(x), np.array([1.0, -1]), 10**7)


@pytest.mark.parametrize("a", [[[2.0]], [2.0], 2.0])
@pytest.mark.parametrize("shape", [(3,), (3, 2), (1, 4), (2, 3, 2), (0,)])
def test_a_matrix_of_one_entry_divides_any_b(xp, a, shape):
    x = np.arange(np.prod(shape), dtype=float).reshape(shape)
    assert np.array_equal(host(linalg.solve(xp.asarray(a), xp.asarray(2 * x))), x)
    with pytest.raises(linalg.LinAlgError):
        linalg.solve(xp.asarray(a) * 0, xp.ones(3))


@pytest.mark.parametrize("batch", [(), (3,)])
@METHODS
def test_a_lapack_with_64_bit_integers(monkeypatch, method, batch):
    """NumPy's wheel holds one, which stands in for SciPy's here."""
    paths = list(Path(np.__path__[0] + ".libs").glob("libscipy_openblas64*"))
    if not paths:
        pytest.skip("needs NumPy from its wheel")
    wide = ctypes.CDLL(paths[0])
    monkeypatch.setattr(host_backend, "routine", lambda module, name: wide[f"scipy_{name}_64_"])
    monkeypatch.setattr(host_backend, "_routine", host_backend._routine.__wrapped__)
    monkeypatch.setattr(host_backend, "lapack_integer", host_backend.lapack_integer.__wrapped__)
    assert host_backend.lapack_integer() == np.int64
    rng = np.random.default_rng(10)
    a, square, b = dominant(rng, 70)[rng.permutation(70)], definite(rng, 70), sample(rng, (70, 2))
    expected = np.linalg.solve(a, b), scipy.linalg.lu_factor(a)[1], scipy.linalg.cholesky(square)
    a, square = (np.broadcast_to(each, (*batch, 70, 70)) for each in (a, square))
    with ozaki.options(method=method, device="cpu"):
        found = linalg.lu_solve(lu := linalg.lu_factor(a), b), lu[1], linalg.cholesky(square)
        with pytest.raises(linalg.LinAlgError, match="1-th leading"):
            linalg.cholesky(-square)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, np.broadcast_to(theirs, ours.shape), atol=1e-13)
