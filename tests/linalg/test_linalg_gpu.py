"""The solvers' kernels against LAPACK, host arrays that visit the GPU, and sizes at which "auto" emulates."""

import threading

import numpy as np
import pytest
import scipy.linalg
from linalg_helpers import (
    assert_close,
    definite,
    dominant,
    forced,
    triangle_only,
    unpacked,
    use_triangle_kernel,
)
from oracle import host, sample
from test_linalg_inplace import Framed, inplace

import ozaki
from ozaki import linalg
from ozaki.core.context import KernelError
from ozaki.core.settings import Settings
from ozaki.cuda import solver_launches
from ozaki.engine import outcomes
from ozaki.linalg import task

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def own_leaves(monkeypatch):
    """Our kernels at every size, with native updates."""
    monkeypatch.setattr(task.Task, "leaf_order", lambda *_: 10**6)
    use_triangle_kernel(monkeypatch, solver_launches.SUBSTITUTE)


@pytest.mark.parametrize("dtype", "dF")
def test_an_upper_factor_is_made_as_a_lower_one(cupy, dtype):
    a = definite(np.random.default_rng(18), 300, dtype)
    found = Framed(cupy, triangle_only(a, lower=False))
    assert inplace.potrf(found.raw, 0, Settings()) == 0
    assert (np.isnan(found.values()) == np.tri(300, k=-1)).all()
    assert_close(np.nan_to_num(found.values()), scipy.linalg.cholesky(a))


@pytest.mark.parametrize("dtype", "fdFD")
@pytest.mark.parametrize(
    "shape",
    [(1, 1), (5, 3), (257, 65), (700, 600), (40_000, 70), (100_001, 33), (2500, 130), (4097, 70), (8200, 70)],
)
def test_panels_of_any_height(cupy, own_leaves, dtype, shape):
    a = sample(np.random.default_rng(20), shape, dtype)
    lu, pivots = map(host, linalg.lu_factor(cupy.asarray(a)))
    rows, lower, upper = unpacked(lu, pivots)
    assert_close((lower @ upper).astype(dtype), a[rows], 500)
    assert dtype in "fF" or (pivots == scipy.linalg.lu_factor(a)[1]).all()


def test_ties_go_to_the_first_row_as_in_lapack(cupy, own_leaves):
    rng = np.random.default_rng(21)
    a = rng.integers(-1, 2, (900, 40)) * (rng.random((900, 40)) < 0.02) * 1.0
    assert (host(linalg.lu_factor(cupy.asarray(a))[1]) == scipy.linalg.lu_factor(a)[1]).all()


@pytest.mark.parametrize("rows", [129, 257, 4097, 8449])
def test_a_block_may_lose_its_only_row_to_the_first_pivot(cupy, own_leaves, rows):
    a = sample(np.random.default_rng(32), (rows, 40))
    a[-1, 0] = 1e3
    assert (host(linalg.lu_factor(cupy.asarray(a))[1]) == scipy.linalg.lu_factor(a)[1]).all()


def test_the_last_bits_of_an_entry_can_choose_the_pivot(cupy, own_leaves):
    a = np.zeros((3000, 40))
    for column in range(40):
        a[column::40, column] = 1 + np.random.default_rng(column).permutation(75) * 2.0**-52
    assert (host(linalg.lu_factor(cupy.asarray(a))[1]) == scipy.linalg.lu_factor(a)[1]).all()


@pytest.mark.parametrize("dtype", "dD")
def test_panels_go_on_past_columns_of_zeros_and_name_the_first(cupy, own_leaves, dtype):
    a = sample(np.random.default_rng(30), (600, 150), dtype)
    a[:, [70, 71, 140]] = 0
    with pytest.warns(linalg.LinAlgWarning, match="number 71 "):
        rows, lower, upper = unpacked(*map(host, linalg.lu_factor(cupy.asarray(a))))
    assert_close((lower @ upper).astype(dtype), a[rows], 500)


@pytest.mark.parametrize(("dtype", "rows"), [("D", 300), ("D", 2025), ("F", 4096), ("d", 8192)])
def test_a_cluster_gives_the_bits_of_a_cooperative_launch(cupy, own_leaves, monkeypatch, dtype, rows):
    from ozaki.cuda import driver

    def noting(*arguments, launch=driver._launch_as_cluster):
        launched.append(launch(*arguments))
        return launched[-1]

    a, launched = cupy.asarray(sample(np.random.default_rng(31), (rows, 150), dtype)), []
    monkeypatch.setattr(driver, "_launch_as_cluster", noting)
    expected = [host(each).tobytes() for each in linalg.lu_factor(a)]
    if not any(launched):
        pytest.skip("this card has no such clusters")
    monkeypatch.setattr(driver, "_launch_as_cluster", lambda *_: False)
    assert [host(each).tobytes() for each in linalg.lu_factor(a)] == expected


@pytest.mark.parametrize("scale", [2.0**-1040, 2.0**1021])
@pytest.mark.parametrize("unit", [1, 1j])
def test_divisors_at_the_ends_of_the_range(cupy, own_leaves, scale, unit):
    a = cupy.asarray(np.array([[4, 0], [2, 2]]) * (scale * unit))
    assert (host(linalg.solve_triangular(a, a, lower=True)) == np.eye(2)).all()
    assert linalg.lu_factor(a)[0][1, 0] == 0.5


def test_a_panel_of_nan_ends_with_valid_pivots(cupy, own_leaves):
    pivots = host(linalg.lu_factor(cupy.full((600, 100), -np.nan), check_finite=False)[1])
    assert ((np.arange(100) <= pivots) & (pivots < 600)).all()


@pytest.mark.parametrize("trans", [0, 1])
def test_swaps_in_several_batches(cupy, trans):
    rng = np.random.default_rng(22)
    pivots, b = rng.integers(0, 4500, 4500), sample(rng, (4500, 300))
    found = linalg.lu_solve((cupy.eye(4500), pivots), b, trans, method="native")
    assert (host(found) == scipy.linalg.lapack.dlaswp(b, pivots, inc=-1 if trans else 1)).all()


@pytest.mark.parametrize("order", "FC")
@pytest.mark.parametrize("lower", [0, 1])
def test_host_matrices_cross_in_strips(cupy, monkeypatch, order, lower):
    monkeypatch.setattr("ozaki.core.matrix.STRIP_BYTES", 2**17)
    rng, settings = np.random.default_rng(23), Settings(method="ozaki2", device="cuda")
    a, b = definite(rng, 200, complex), sample(rng, (200, 90), complex)
    factor, lu, x = (Framed(np, each, order) for each in (triangle_only(a, lower), a, b))
    with forced(cupy):
        assert inplace.potrf(factor.raw, lower, settings) == 0
        assert inplace.gesv(lu.raw, x.raw, settings)[1] == 0
    np.testing.assert_allclose(
        factor.values(), triangle_only(scipy.linalg.cholesky(a, lower), lower), atol=1e-13
    )
    assert_close(x.values(), np.linalg.solve(a, b))
    with forced(cupy):
        found = linalg.solve(a.astype(">c16"), b, refine=True)
    assert type(found) is np.ndarray
    assert_close(found, x.values())


def test_host_matrices_that_do_not_fit_send_only_their_updates(cupy, monkeypatch):
    monkeypatch.setattr(task, "SPARE_BYTES", 2**60)
    monkeypatch.setattr(task, "HOST_LEAF", 64)
    a = dominant(np.random.default_rng(24), 200)
    with ozaki.record() as log:
        assert_close(linalg.lu_factor(a, device="cuda")[0], scipy.linalg.lu_factor(a)[0])
    assert {report.device for report in log} == {"cuda"}


@pytest.mark.parametrize("structure", ["gen", "pos"])
def test_large_systems_are_emulated_unasked_and_on_the_callers_stream(cupy, structure):
    with cupy.cuda.Stream(non_blocking=True), ozaki.record() as log:
        rng, n = cupy.random.default_rng(25), 8200
        a, x = (rng.standard_normal((n, 2 * columns)).view(complex) for columns in (n, 2000))
        a = a + a.conj().T + 6 * n**0.5 * cupy.eye(n) if structure == "pos" else a
        found = linalg.solve(a, a @ x, assume_a=structure, workspace=2**30)
        assert abs(found - x).max() < 1e-8
    assert any(report.method == "ozaki2" for report in log)
    assert max(report.workspace for report in log) <= 2**30


def test_without_our_kernels_the_library_does_it_all(cupy, own_leaves, monkeypatch):
    def broken(*_):
        raise KernelError("no compiler")

    monkeypatch.setattr("ozaki.cuda.driver._load_kernel", broken)
    monkeypatch.setattr(outcomes, "_warned", threading.Lock())
    a = dominant(np.random.default_rng(26), 100)
    with pytest.warns(RuntimeWarning, match="no compiler"):
        assert_close(host(linalg.lu_factor(cupy.asarray(a))[0]), scipy.linalg.lu_factor(a)[0])
    shuffled, square = a[np.random.default_rng(27).permutation(100)], definite(np.random.default_rng(28), 300)
    for transposed in False, True:
        found = linalg.solve(cupy.asarray(shuffled), cupy.asarray(a), transposed=transposed)
        assert_close(host(found), scipy.linalg.solve(shuffled, a, transposed=transposed), 50)
    for lower in False, True:
        found = linalg.cholesky(cupy.asarray(square), lower)
        assert_close(host(found), scipy.linalg.cholesky(square, lower))
    with pytest.raises(KernelError):
        linalg.lu_factor(cupy.asarray(a), method="ozaki2")


@pytest.mark.parametrize("rows", [8192, 4096])
@pytest.mark.parametrize("is_current", [False, True])
def test_a_stream_with_few_multiprocessors(cupy, is_current, rows):
    from cuda.bindings import driver

    def call(name, *arguments):
        error, *results = getattr(driver, name)(*arguments)
        assert not error
        return results[0] if results else None

    a = cupy.random.default_rng(29).standard_normal((rows, 1024))
    expected = [host(each) for each in linalg.lu_factor(a, method="native")]
    whole = call("cuDeviceGetDevResource", 0, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    part = call("cuDevResourceGenerateDesc", call("cuDevSmResourceSplitByCount", 1, whole, 0, 16), 1)
    stream = int(call("cuGreenCtxStreamCreate", green := call("cuGreenCtxCreate", part, 0, 1), 1, 0))
    context = call("cuCtxFromGreenCtx", green) if is_current else call("cuCtxGetCurrent")
    with cupy.cuda.ExternalStream(stream), forced(cupy):
        call("cuCtxPushCurrent", context)
        try:
            found = linalg.lu_factor(a)
            assert int(call("cuCtxGetCurrent")) == int(context)
        finally:
            call("cuCtxPopCurrent")
        lu, pivots = map(host, found)
    assert (pivots == expected[1]).all()
    assert_close(lu, expected[0], 10_000)
