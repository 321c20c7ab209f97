"""The decompositions against SciPy's: keywords, the shapes and types of results, and errors."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from decomposition_helpers import assert_within_bounds, flattened, matrix, on_host
from linalg_helpers import assert_close, definite, forced
from oracle import host
from scipy.linalg import lapack

import ozaki
from ozaki import linalg
from validation import spectra

N = 16
METHODS = pytest.mark.parametrize("method", ["auto", "ozaki2"])
SHAPES = pytest.mark.parametrize("shape", [(N, N), (N + 5, N), (N, N + 3)], ids=str)
EMPTY_SHAPES = (0, 0), (3, 0), (0, 3)


def structure(results):
    """Returns the nesting of the results, with each array's shape and type."""
    if isinstance(results, tuple):
        return [structure(result) for result in results]
    return results.shape, results.dtype


def both(function, xp, *arrays, method="auto", **keywords):
    """Returns our results on the host and SciPy's, after checking that they have one structure."""
    expected = getattr(scipy.linalg, function)(*arrays, **keywords)
    found = getattr(linalg, function)(*map(xp.array, arrays), **keywords, method=method)
    assert structure(found) == structure(expected)
    assert all(type(result) is xp.ndarray for result in flattened(found))
    return on_host(found), flattened(expected)


def overlap(dtype):
    return spectra.hermitian_part(definite(np.random.default_rng(5), N, dtype))


@METHODS
@SHAPES
@pytest.mark.parametrize("mode", ["full", "economic", "r", "raw"])
def test_qr_has_scipys_r_up_to_phases(xp, method, shape, mode):
    found, expected = both("qr", xp, matrix("qr", *shape, "D"), mode=mode, method=method)
    assert_close(abs(found[-1]), abs(expected[-1]))


@SHAPES
@pytest.mark.parametrize(
    ("dtype", "family"), [("d", "random"), ("D", "graded spectrum"), ("f", "singular"), ("F", "random")]
)
def test_lapack_can_use_the_raw_reflectors(xp, shape, dtype, family):
    a, rank = matrix("qr", *shape, dtype, family), min(shape)
    with forced(xp):
        emulated = linalg.qr(xp.asarray(a), mode="raw")
    form_q, apply_q = lapack.get_lapack_funcs(("orgqr", "ormqr"), (a,))
    for packed, tau, r in map(on_host, (emulated, linalg.qr(xp.asarray(a), mode="raw"))):
        assert (np.triu(packed[:rank]) == r).all() and not r.diagonal().imag.any()
        assert_within_bounds("qr", a, (form_q(packed[:, :rank], tau)[0], r))
        full_q = apply_q("L", "N", packed[:, :rank], tau, np.eye(len(a), dtype=dtype), 64 * len(a))[0]
        assert_within_bounds("qr", a, (full_q, np.triu(packed)))


@pytest.mark.parametrize("dtype", "dD")
def test_columns_that_are_zero_below_the_diagonal_get_lapacks_reflectors(xp, dtype):
    full = matrix("qr", 2 * N, N, dtype)
    triangular = np.triu(full) + N * np.eye(2 * N, N)
    with_real_diagonal = np.triu(full, 1) + np.eye(2 * N, N) * N * (-1) ** np.arange(N)
    blocks = scipy.linalg.block_diag(full[:3, :3], full[3:, 3:])
    nearly_triangular = with_real_diagonal + 1e-12 * full
    for a in triangular, with_real_diagonal, blocks, nearly_triangular:
        with forced(xp):
            packed, tau, _r = on_host(linalg.qr(xp.asarray(a), mode="raw"))
        (expected, expected_tau), _r = scipy.linalg.qr(a, mode="raw")
        assert_close(packed, expected)
        np.testing.assert_allclose(tau, expected_tau, rtol=1e-12)


@METHODS
@pytest.mark.parametrize("mode", ["full", "economic", "r", "raw"])
def test_pivoting_gives_lapacks_results(xp, method, mode):
    a = matrix("qr", N + 4, N, family="graded columns")
    found, expected = both("qr", xp, a, mode=mode, pivoting=True, method=method)
    assert (found[-1] == expected[-1]).all()
    for ours, theirs in zip(found[:-1], expected[:-1], strict=True):
        assert_close(ours, theirs)


@METHODS
@SHAPES
@pytest.mark.parametrize(
    "keywords", [{"compute_uv": False}, {"full_matrices": False, "lapack_driver": "gesvd"}], ids=str
)
def test_svd_has_scipys_values(xp, method, shape, keywords):
    found, expected = both("svd", xp, matrix("svd", *shape), method=method, **keywords)
    assert_close(found[len(found) // 2], expected[len(found) // 2])


@SHAPES
@pytest.mark.parametrize("side", ["right", "left"])
def test_polar_has_scipys_factors(xp, shape, side):
    a = matrix("polar", *shape, family="clustered")
    for method in "auto", "ozaki2":
        for ours, theirs in zip(*both("polar", xp, a, side=side, method=method), strict=True):
            assert_close(ours, theirs)


def assert_same_eigenpairs(found, expected):
    assert_close(found[0], expected[0])
    if len(found) > 1 and found[1].size:
        phases = (expected[1].conj() * found[1]).sum(0)
        assert_close(found[1], expected[1] * (phases / abs(phases)), units=10**4)


@METHODS
@pytest.mark.parametrize(
    "keywords",
    [
        {"lower": False},
        {"eigvals_only": True},
        {"subset_by_index": (2, 5)},
        {"subset_by_index": [N - 1, N - 1], "eigvals_only": True},
        {"subset_by_value": (-1, 2)},
        {"subset_by_value": (100, np.inf)},
        {"driver": "ev"},
        {"driver": "evx", "subset_by_index": (0, 1)},
    ],
    ids=str,
)
def test_eigh_reads_one_triangle_and_takes_scipys_keywords(xp, method, keywords):
    a = matrix("qr", N, dtype="D")  # Its triangles differ, and its diagonal is not real.
    assert_same_eigenpairs(*both("eigh", xp, a, method=method, **keywords))


@METHODS
@pytest.mark.parametrize(
    ("types", "keywords"),
    [
        ("dd", {}),
        ("DD", {"lower": False}),
        ("Dd", {"type": 2}),
        ("dD", {"type": 3}),
        ("ff", {"eigvals_only": True}),
        ("fd", {"subset_by_index": (1, 3)}),
        ("DD", {"type": 3, "lower": False, "driver": "gv"}),
    ],
    ids=str,
)
def test_generalized_eigh(xp, method, types, keywords):
    triangle = np.tril if keywords.get("lower", True) else np.triu
    a, b = triangle(matrix("eigh", N, dtype=types[0])), triangle(overlap(types[1]))
    assert_same_eigenpairs(*both("eigh", xp, a, b, method=method, **keywords))


@METHODS
@pytest.mark.parametrize(("kind", "decades"), [(1, 4), (1, 100), (2, 4), (3, 4)])
def test_a_basis_of_unlike_lengths_leaves_the_eigenvalues_as_they_are(xp, method, kind, decades):
    a, b = matrix("eigh", N), overlap("d")
    scales = np.outer(*[np.logspace(-decades, decades, N)] * 2)
    scaled = a * scales if kind == 1 else a / scales, b * scales
    assert_same_eigenpairs(*both("eigh", xp, *scaled, method=method, type=kind, eigvals_only=True))


@METHODS
@pytest.mark.parametrize("function", ["qr", "svd", "eigh"])
@pytest.mark.parametrize("order", "CF")
def test_overwriting_and_skipping_the_check(xp, method, function, order):
    a = matrix(function, N)
    results = getattr(linalg, function)(
        xp.array(a, order=order), overwrite_a=True, check_finite=False, method=method
    )
    assert_within_bounds(function, a, results)


def test_arguments_by_position(xp):
    a = matrix("qr", 5, 3)
    for function, arguments in [
        ("qr", (False, 64, "economic", True, False)),
        ("svd", (False, True, False, True, "gesvd")),
        ("polar", ("left",)),
    ]:
        expected = getattr(scipy.linalg, function)(a, *arguments)
        assert structure(getattr(linalg, function)(xp.asarray(a), *arguments)) == structure(expected)


@METHODS
@pytest.mark.parametrize("dtype", "dF")
def test_empty_matrices(xp, method, dtype):
    def shapes(function, shape, **keywords):
        results = on_host(getattr(linalg, function)(xp.zeros(shape, dtype), **keywords, method=method))
        for result in results:
            assert result.dtype == (dtype if result.ndim == 2 else dtype.lower())
            if result.size:
                assert (result == (function != "polar") * np.eye(len(result))).all()
        return [result.shape for result in results]

    for m, n in EMPTY_SHAPES:
        assert shapes("qr", (m, n)) == [(m, m), (m, n)]
        assert shapes("qr", (m, n), mode="economic") == [(m, 0), (0, n)]
        assert shapes("qr", (m, n), mode="r") == [(m, n)]
        assert shapes("svd", (m, n)) == [(m, m), (0,), (n, n)]
        assert shapes("svd", (m, n), full_matrices=False) == [(m, 0), (0,), (0, n)]
        assert shapes("svd", (m, n), compute_uv=False) == [(0,)]
        assert shapes("polar", (m, n)) == [(m, n), (n, n)]
        assert shapes("polar", (m, n), side="left") == [(m, n), (m, m)]
    assert linalg.qr(xp.zeros((0, 3), dtype), pivoting=True, method=method)[2].tolist() == [0, 1, 2]
    assert shapes("eigh", (0, 0)) == [(0,), (0, 0)]
    assert shapes("expm", (0, 0)) == shapes("spectral_projector", (0, 0), count=0) == [(0, 0)]


@pytest.mark.parametrize("function", ["qr", "svd", "polar", "eigh", "expm"])
def test_integers_and_lists_are_taken_in_double_precision(xp, function):
    a = [[2, 1, 0], [1, -3, 1], [0, 1, 1]]
    expected = flattened(getattr(scipy.linalg, function)(np.array(a, float)))
    for given in a, xp.asarray(a), xp.asarray(a, np.int32):
        for ours, theirs in zip(on_host(getattr(linalg, function)(given)), expected, strict=True):
            assert_close(abs(ours), abs(theirs))


def test_expm_takes_a_scalar_as_scipy_does(xp):
    for a in 2.0, [2.0], [[2.0]]:
        assert_close(host(linalg.expm(xp.asarray(a))), scipy.linalg.expm(a))


def with_entry(value):
    a = np.eye(N)
    a[5, 2] = value
    return a


SQUARE, OBLONG = matrix("eigh", N), np.ones((N + 1, N))
WRONG_CALLS = [
    *(
        (function, [a], {})
        for function, a in itertools.product(
            ["qr", "svd", "polar", "eigh"], [with_entry(np.nan), with_entry(-np.inf) + 0j, np.ones(N)]
        )
    ),
    ("qr", [SQUARE], {"mode": "reduced"}),
    ("svd", [SQUARE], {"lapack_driver": "gesvdj"}),
    ("svd", [SQUARE], {"lapack_driver": 1}),
    ("polar", [SQUARE], {"side": "up"}),
    ("eigh", [OBLONG], {}),
    ("eigh", [with_entry(np.nan).T], {}),
    ("eigh", [SQUARE, OBLONG], {}),
    ("eigh", [SQUARE, np.eye(N + 1)], {}),
    ("eigh", [SQUARE, with_entry(np.nan)], {}),
    ("eigh", [SQUARE, with_entry(2)], {}),
    ("eigh", [SQUARE, np.eye(N)], {"type": 4}),
    ("eigh", [SQUARE, np.eye(N)], {"driver": "evr"}),
    ("eigh", [SQUARE], {"driver": "gv"}),
    ("eigh", [SQUARE], {"driver": "best"}),
    ("eigh", [SQUARE], {"driver": "evd", "subset_by_index": (0, 1)}),
    ("eigh", [SQUARE], {"subset_by_index": (3, 2)}),
    ("eigh", [SQUARE], {"subset_by_index": (0, N)}),
    ("eigh", [SQUARE], {"subset_by_index": (-1, 2)}),
    ("eigh", [SQUARE], {"subset_by_value": (1, 1)}),
    ("eigh", [SQUARE], {"subset_by_index": (0, 1), "subset_by_value": (0, 1)}),
    ("expm", [OBLONG], {}),
    ("expm", [np.ones(N)], {}),
]


@METHODS
@pytest.mark.parametrize(("function", "arrays", "keywords"), WRONG_CALLS)
def test_errors_are_scipys(xp, method, function, arrays, keywords):
    with pytest.raises((ValueError, TypeError, np.linalg.LinAlgError)) as expected:
        getattr(scipy.linalg, function)(*arrays, **keywords)
    with ozaki.options(method=method), pytest.raises(expected.type) as found:
        getattr(linalg, function)(*map(xp.asarray, arrays), **keywords)
    assert found.type is expected.type
