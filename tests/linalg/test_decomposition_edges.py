"""Odd batches, the ends of the range, and options that few calls use."""

import numpy as np
import pytest
import scipy.linalg
from decomposition_helpers import assert_within_bounds, check, matrix, on_host
from linalg_helpers import assert_close, definite
from oracle import host

from ozaki import linalg
from ozaki.api import level3
from ozaki.core.context import KernelError
from ozaki.engine import outcomes
from ozaki.linalg import decomposition, eigen_refinement, gesvd, underflow
from validation import spectra

N = 16


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_a_batch_of_empty_matrices_fills_the_results_that_are_not_empty(xp, shape):
    a, (m, n) = xp.zeros((2, *shape)), shape
    u, _, vh = on_host(linalg.svd(a))
    assert (u == np.eye(m)).all() and (vh == np.eye(n)).all()
    for side, order in ("right", n), ("left", m):
        np.testing.assert_array_equal(host(linalg.polar(a, side)[1]), np.zeros((2, order, order)))
    q, _, pivots = on_host(linalg.qr(a, pivoting=True))
    assert (q == np.eye(m)).all() and (pivots == np.arange(n)).all()


@pytest.mark.parametrize("function", ["svd", "polar", "eigh", "expm"])
def test_zeros_and_a_tiny_column_do_not_break_up_a_batch(xp, function, monkeypatch):
    stack = np.stack([matrix(function, 5, seed=seed) for seed in range(4)])
    stack[1] = 0
    for member, scale in (2, 0), (3, 1e-200):
        stack[member, :, 1] *= scale
        stack[member, 1, :] *= scale
    with monkeypatch.context() as patch:
        patch.setattr(decomposition.Decomposition, "attempt", None)  # A zero member alone would call it.
        results = on_host(getattr(linalg, function)(xp.asarray(stack)))
    for number, member in enumerate(stack):
        if function == "expm":
            assert_close(results[0][number], scipy.linalg.expm(member))
        else:
            assert_within_bounds(function, member, [result[number] for result in results])


@pytest.mark.parametrize("function", ["qr", "svd", "polar", "eigh"])
def test_a_batch_with_a_member_on_which_reflectors_underflow(xp, function):
    random = matrix(function, 100, 60)
    stack = np.stack([random, np.ones_like(random)])
    results = on_host(getattr(linalg, function)(xp.asarray(stack)))
    for number, member in enumerate(stack):
        assert_within_bounds(function, member, [result[number] for result in results])


@pytest.mark.gpu
@pytest.mark.parametrize(("vectors", "name"), [(True, "has_unit_norms"), (False, "keeps_norm")])
def test_each_member_of_a_sound_batch_passes_its_check(vectors, name, monkeypatch):
    cupy, real, answers = pytest.importorskip("cupy"), getattr(underflow, name), []
    monkeypatch.setattr(underflow, name, lambda *given: answers.append(real(*given)) or answers[-1])
    stack = np.stack([(seed + 1) * matrix("svd", 40, 7, seed=seed) for seed in range(3)])
    linalg.svd(cupy.asarray(stack), compute_uv=vectors)
    assert answers == [True] * 3


def test_members_of_very_different_norms_have_accurate_exponentials(xp):
    a = matrix("expm", 6)
    stack = np.stack([1e-30 * a, a, -1e6 * a @ a.T, np.full_like(a, np.nan)])
    for count in 3, 4:
        found = host(linalg.expm(xp.asarray(stack[:count])))
        np.testing.assert_allclose(found[0], np.eye(6) + stack[0], rtol=1e-14)
        assert_close(found[1], scipy.linalg.expm(a))
    assert np.isnan(found[3]).all()


@pytest.mark.parametrize("stack", [False, True])
def test_the_hosts_svd_keeps_its_driver_for_a_batch_and_for_a_tiny_matrix(stack, monkeypatch):
    real, drivers = scipy.linalg.svd, []

    def watched(*arguments, **keywords):
        drivers.append(keywords["lapack_driver"])
        return real(*arguments, **keywords)

    monkeypatch.setattr(scipy.linalg, "svd", watched)
    a = matrix("svd", 5)
    linalg.svd(np.stack([a, a]) if stack else 1e-300 * a, lapack_driver="gesvd", device="cpu")
    assert drivers == ["gesvd"] * (1 + stack)


def test_pivoting_gives_only_nan_for_a_matrix_that_holds_one(xp):
    q, r, pivots = on_host(linalg.qr(xp.asarray([[1, np.nan], [2, 3]]), pivoting=True, check_finite=False))
    assert np.isnan(q).all() and np.isnan(r).all() and pivots.tolist() == [0, 1]


@pytest.mark.parametrize(("dtype", "exponent", "grading"), [("d", 1000, 32), ("D", 1000, 32), ("f", 110, 24)])
def test_a_huge_matrix_with_a_graded_b(xp, dtype, exponent, grading):
    lengths = np.ldexp(1.0, -np.linspace(0, grading, 6).astype(int))
    b = spectra.hermitian_part(definite(np.random.default_rng(0), 6)) * lengths * lengths[:, None]
    a, b = matrix("eigh", 6, dtype=dtype), b.astype(dtype)
    values, vectors = scipy.linalg.eigh(a.astype(complex), b.astype(complex))
    huge_a, huge_b = (xp.asarray(each * 2.0**exponent) for each in (a, b))
    tolerance = 1000 * np.finfo(dtype).eps
    assert abs(host(linalg.eigh(huge_a, huge_b)[0]) - values).max() <= tolerance * abs(values).max()
    # The cut is beside the eigenvalue of the greatest magnitude, since only that gap is clear.
    count = 1 if -values[0] > values[-1] else 5
    expected = vectors[:, :count] @ vectors[:, :count].conj().T
    found = host(linalg.spectral_projector(huge_a, count, xp.asarray(b)))
    assert abs(found - expected).max() <= tolerance * abs(vectors).max() ** 2


def test_few_bits_do_not_hide_a_cut_between_equal_eigenvalues(xp):
    q = np.linalg.qr(matrix("qr", N))[0]
    a = q * np.r_[np.linspace(-1, -0.3, 7), 0, 0, np.linspace(0.3, 1, 7)] @ q.T
    with pytest.raises(linalg.LinAlgError, match="equal to rounding"):
        linalg.spectral_projector(xp.asarray(a), 8, method="ozaki2", accuracy=12)


@pytest.mark.filterwarnings("error::scipy.linalg.LinAlgWarning")
def test_refining_ends_where_every_gap_is_narrow(xp, monkeypatch):
    # In single precision, an even spectrum has such gaps from order 7500.
    monkeypatch.setattr(eigen_refinement, "EXACT_GAP", 2**22)
    q = np.linalg.qr(matrix("qr", 10))[0]
    check("eigh", spectra.hermitian_part(q * np.linspace(-1, 1, 10) @ q.T).astype("f"), xp, refine=True)


def test_the_callers_floating_point_errors_stay_silent(xp):
    graded = np.diag(np.geomspace(1, np.finfo(float).tiny, 6))
    with np.errstate(all="raise"):
        refined = linalg.eigh(xp.asarray(graded), refine=True)
        overflowing = linalg.svd(xp.full((2, 2), 1e308), compute_uv=False)
    assert_within_bounds("eigh", graded, refined)
    assert host(overflowing)[0] == np.inf


def test_a_warning_names_the_callers_line(xp):
    with pytest.warns(linalg.LinAlgWarning, match="overflow") as caught:
        linalg.eigh(xp.full((2, 2), 1e308), refine=True)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_kernel_that_does_not_compile_is_reported_and_the_library_takes_over(monkeypatch):
    def broken(*_):
        raise KernelError("no compiler")

    obstacles = []
    monkeypatch.setattr(outcomes, "obstacle", obstacles.append)
    monkeypatch.setattr(gesvd.Gesvd, "leaf_on", lambda *_: N)
    monkeypatch.setattr(gesvd, "_by_polar", broken)
    check("svd", matrix("svd", N), np, device="cpu")
    assert [str(error) for error in obstacles] == ["no compiler"]


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("scale", [1, 1e-200])
def test_scipy_takes_an_exponential_that_the_gpu_has_no_memory_for(batch, scale, monkeypatch):
    def short_of_memory(*_, **__):
        raise MemoryError

    cupy, a = pytest.importorskip("cupy"), scale * matrix("expm", N)
    monkeypatch.setattr(level3, "gemm", short_of_memory)
    found = host(linalg.expm(cupy.asarray(np.tile(a, (*batch, 1, 1)))))
    np.testing.assert_allclose(found, np.tile(scipy.linalg.expm(a), (*batch, 1, 1)), rtol=1e-12)
