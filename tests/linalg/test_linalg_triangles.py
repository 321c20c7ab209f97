"""The kernels for triangular solves and small LUs: when each is chosen, and that it keeps the bound."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from gpu_programs import card
from linalg_helpers import U, assert_close, dominant, residual, scales, triangle_only, use_triangle_kernel
from oracle import host, sample
from test_linalg_inplace import Framed, inplace

import ozaki
from ozaki import linalg
from ozaki.core import cards
from ozaki.core.context import KernelError
from ozaki.core.settings import Settings
from ozaki.cuda import solver_launches
from ozaki.cuda.solver_launches import SUBSTITUTE, WAVEFRONT

HOPPER, AMPERE = card((9, 0)), card((8, 0))
WEAK_HOPPER = HOPPER._replace(profile=cards.named("H20"))


def chosen(order, sides, on=HOPPER, is_leaf=False, members=1, **options):
    (t, _), (b, _) = solver_launches.stand_ins(members), solver_launches.stand_ins(members)
    t.rows, b.columns = order, sides
    return solver_launches.triangle_kernel(np.dtype(float), t, b, on, Settings(**options), is_leaf)


def test_hopper_gets_our_kernels_by_default():
    assert chosen(100, 1) == chosen(1000, 1000) == chosen(1000, 8, accuracy="normwise") == WAVEFRONT
    assert chosen(1000, 100_000) == SUBSTITUTE
    assert chosen(1000, 1) is chosen(100, 0) is chosen(100, 100, members=2) is None


@pytest.mark.parametrize(
    "case",
    [
        {"accuracy": "exact"},
        {"accuracy": 40},
        {"method": "native"},
        {"method": "ozaki2"},
        {"on": AMPERE},
        {"on": WEAK_HOPPER},
    ],
)
def test_other_options_and_cards_keep_their_bits(case):
    assert (
        chosen(100, 100, **case)
        is chosen(100, 4095, is_leaf=True, **case)
        is chosen(100, 9000, **case)
        is None
    )
    assert chosen(100, 4096, is_leaf=True, **case) == SUBSTITUTE


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def launched(cupy, monkeypatch):
    """Collects the names of the solvers' kernels that are launched."""
    from ozaki.cuda import driver

    names, launcher = set(), driver.launcher
    monkeypatch.setattr(
        driver, "launcher", lambda launch, *rest: names.add(launch.kernel) or launcher(launch, *rest)
    )
    return names


@pytest.fixture(params=[SUBSTITUTE, WAVEFRONT], ids=lambda kernel: kernel.launch.__name__)
def kernel(request, launched, monkeypatch):
    """Gives every triangle to one kernel, which must then have run."""
    use_triangle_kernel(monkeypatch, request.param)
    yield
    assert request.param.launch.__name__ in launched


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", "fdFD")
@pytest.mark.parametrize("order", "FC")
def test_triangles_of_any_kind(cupy, kernel, dtype, order):
    rng = np.random.default_rng(19)
    for lower, trans, unit in itertools.product((0, 1), (0, 1, 2), (0, 1)):
        a, b = triangle_only(dominant(rng, 101, dtype), lower, unit), sample(rng, (101, 70), dtype)
        t, x = Framed(cupy, a), Framed(cupy, b, order)
        inplace.trsm(-3, t.raw, x.raw, 0, lower, trans, unit, Settings())
        assert_close(
            x.values(), scipy.linalg.solve_triangular(np.nan_to_num(a), -3 * b, trans, lower, unit), 50
        )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", "dD")
@pytest.mark.parametrize(
    ("order", "sides"), [(1, 1), (15, 7), (16, 8), (17, 9), (255, 1), (256, 17), (257, 3), (600, 2)]
)
def test_every_entry_keeps_the_bound_on_a_graded_ill_conditioned_triangle(cupy, kernel, dtype, order, sides):
    rng = np.random.default_rng(order)
    t = np.tril(sample(rng, (order, order), dtype) + 2 * np.eye(order)) * np.outer(
        *scales(rng, (2, order), 10)
    )
    b = sample(rng, (order, sides), dtype)
    x = host(linalg.solve_triangular(cupy.asarray(t), cupy.asarray(b), lower=True))
    assert (residual(b, t, x) <= (4 if dtype == "D" else 2) * max(order, 16) * U * (abs(t) @ abs(x))).all()


@pytest.mark.gpu
@pytest.mark.parametrize("spoiler", [np.inf, np.nan])
def test_a_bad_entry_reaches_only_the_unknowns_below_it(cupy, kernel, spoiler):
    rng = np.random.default_rng(20)
    t, b = cupy.asarray(dominant(rng, 50)), cupy.asarray(sample(rng, (50, 11)))
    expected = host(ozaki.dtrsm(1, t, b, lower=1))
    b[21, 10] = spoiler
    found = host(ozaki.dtrsm(1, t, b, lower=1))
    assert not np.isfinite(found[21:, 10]).any()
    found[21:, 10] = expected[21:, 10]
    assert (found == expected).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", "fdFD")
def test_a_solution_may_be_just_below_overflow(cupy, kernel, dtype):
    expected = np.full((3, 2), np.ldexp(1.75, np.finfo(dtype).maxexp - 1), dtype)
    t = np.diag([0.75, 0.75 / 1024, 0.625]).astype(dtype)
    assert_close(host(linalg.solve_triangular(cupy.asarray(t), cupy.asarray(t @ expected))), expected, 4)


@pytest.mark.gpu
def test_a_solve_goes_to_cublas_if_its_kernel_does_not_compile(cupy, launched, monkeypatch):
    from ozaki.cuda import driver

    def load(launch, on, load=driver.load):
        if launch.kernel == "wavefront":
            raise KernelError("no compiler")
        return load(launch, on)

    use_triangle_kernel(monkeypatch, WAVEFRONT)
    monkeypatch.setattr(driver, "load", load)
    t, b = dominant(np.random.default_rng(21), 300), sample(np.random.default_rng(22), (300, 9))
    assert_close(host(ozaki.dtrsm(1, cupy.asarray(t), cupy.asarray(b))), scipy.linalg.solve_triangular(t, b))
    assert "wavefront" not in launched


@pytest.mark.gpu
@pytest.mark.parametrize(("method", "own_kernels"), [("auto", {"factor", "wavefront"}), ("native", set())])
def test_a_small_system_gets_our_kernels_unless_native_is_asked_for(cupy, launched, method, own_kernels):
    if cupy.cuda.Device().compute_capability != "90":
        pytest.skip("only Hopper takes our kernels for small systems")
    a, b = dominant(np.random.default_rng(23), 100), sample(np.random.default_rng(24), (100, 20))
    assert_close(host(linalg.solve(cupy.asarray(a), cupy.asarray(b), method=method)), np.linalg.solve(a, b))
    assert launched & {"factor", "wavefront"} == own_kernels
