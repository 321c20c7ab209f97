"""The cores that caught calls use, on blocks of larger arrays."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from gpu_programs import card
from linalg_helpers import assert_close, definite, dominant, forced, triangle_only
from oracle import host, sample

from ozaki.arrays import adapters
from ozaki.arrays.adapters import raw_of
from ozaki.core.backend import Backend
from ozaki.core.layout import Layout
from ozaki.core.raw import Raw
from ozaki.core.settings import Settings, resolve
from ozaki.cuda import solver_launches
from ozaki.hooks.preload import handling
from ozaki.linalg import task
from ozaki.linalg.gesv import Gesv
from ozaki.linalg.getrf import Getrf
from ozaki.linalg.potrf import Potrf
from ozaki.linalg.trsm import Trsm

TASKS = {"trsm": Trsm, "potrf": Potrf, "getrf": Getrf, "gesv": Gesv}
TYPES = "fdFD"


class inplace:
    """The routines as a caught call runs them. Pivots are returned as counted from 0."""

    @staticmethod
    def run(solve, written, settings, *arguments):
        context = written.library.context(written.layout.device)
        task.run(
            solve, written.library, context, settings, lambda backend: solve.in_place(backend, *arguments)
        )

    @staticmethod
    def trsm(alpha, a, b, side, lower, trans, unit, settings):
        solve = Trsm(*b.shape[:: -1 if side else 1], b.dtype)
        inplace.run(solve, b, settings, alpha, a, b, side, lower, trans, unit)

    @staticmethod
    def potrf(a, lower, settings):
        inplace.run(Potrf(*a.shape, a.dtype), a, settings, a, raw_of(info := np.full((1, 1), -1)), lower)
        return info.item()

    @staticmethod
    def factor(solve, settings, *operands):
        pivots, info = np.full((solve.order, 1), -1, np.int32), np.full((1, 1), -1)
        inplace.run(solve, operands[0], settings, *operands, raw_of(pivots), raw_of(info))
        return pivots[:, 0] - 1, info.item()

    @staticmethod
    def getrf(a, settings):
        return inplace.factor(Getrf(*a.shape, a.dtype), settings, a)

    @staticmethod
    def gesv(a, b, settings):
        return inplace.factor(Gesv(*b.shape, b.dtype), settings, a, b)


class Framed:
    """A matrix with a leading dimension, inside a frame of sevens that must stay as it is."""

    def __init__(self, xp, values, order="F"):
        self.whole = xp.asarray(np.pad(values, ((1, 2), (3, 1)), constant_values=7), order=order)
        (library, *layout), address, _ = adapters.describe(self.whole[1:-2, 3:-1])
        self.raw = Raw(address, Layout(*layout), library)

    def values(self):
        whole = host(self.whole).copy()
        values, whole[1:-2, 3:-1] = whole[1:-2, 3:-1].copy(), 7
        assert (whole == 7).all()
        return values


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("orders", ["FF", "CC", "CF"])
def test_trsm_takes_every_side_triangle_and_transposition(xp, dtype, orders):
    rng, n = np.random.default_rng(1), 21 if xp is np else 151
    alpha = 0.5 - 2j if dtype in "FD" else -1.5
    for side, lower, trans, unit in itertools.product((0, 1), (0, 1), (0, 1, 2), (0, 1)):
        a, b = (
            triangle_only(dominant(rng, n, dtype), lower, unit),
            sample(rng, (5, n) if side else (n, 70), dtype),
        )
        expected = scipy.linalg.get_blas_funcs("trsm", [a])(
            alpha, np.nan_to_num(a), b, side, lower, trans, unit
        )
        t, x = Framed(xp, a, orders[0]), Framed(xp, b, orders[1])
        with forced(xp):
            inplace.trsm(alpha, t.raw, x.raw, side, lower, trans, unit, resolve({}))
        assert_close(x.values(), expected, 50)
        np.testing.assert_array_equal(t.values(), a)


def test_trsm_reads_nothing_if_alpha_is_zero(xp):
    t, x = Framed(xp, np.full((20, 20), np.nan)), Framed(xp, np.full((20, 3), np.nan))
    inplace.trsm(0, t.raw, x.raw, 0, 1, 0, 0, Settings(method="ozaki2"))
    assert (x.values() == 0).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("lower", "order"), list(itertools.product((0, 1), "FC")))
def test_potrf_leaves_the_other_triangle_alone(xp, dtype, lower, order):
    a = definite(np.random.default_rng(2), 75, dtype)
    expected = triangle_only(scipy.linalg.cholesky(a, lower), lower)
    emulated, native = (Framed(xp, triangle_only(a, lower), order) for _ in range(2))
    with forced(xp) as log:
        assert inplace.potrf(emulated.raw, lower, resolve({})) == 0
    assert {report.accuracy for report in log} == {"normwise"}
    assert inplace.potrf(native.raw, lower, Settings(method="native")) == 0
    for found in emulated.values(), native.values():
        assert (np.isnan(found) == np.isnan(expected)).all()
        assert_close(np.nan_to_num(found), np.nan_to_num(expected), 100)


@pytest.mark.parametrize("fallback", ["native", "raise"])
@pytest.mark.parametrize("zero", [0, 31, 32, 50, 69])
def test_potrf_names_the_first_minor_that_is_not_definite(xp, zero, fallback):
    a = definite(np.random.default_rng(3), 70)
    a[zero] = a[:, zero] = 0
    a[-1, -1] = -1
    settings = Settings(method="ozaki2", fallback=fallback, device="cpu")
    found = Framed(xp, a)
    assert inplace.potrf(found.raw, 1, settings) == zero + 1
    assert_close(np.tril(found.values()[:zero, :zero]), np.linalg.cholesky(a[:zero, :zero]))


@pytest.mark.parametrize(("row", "column"), [(0, 0), (40, 40), (69, 3), (50, 33)])
def test_potrf_stops_at_a_nan_as_the_reference_does(row, column):
    a = definite(np.random.default_rng(3), 70)
    a[row, column] = np.nan
    assert inplace.potrf(Framed(np, a).raw, 1, Settings(method="ozaki2", device="cpu")) == row + 1


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(16, 16), (70, 70), (90, 37), (37, 90)])
@pytest.mark.parametrize("order", "FC")
def test_getrf_has_lapacks_pivots(xp, dtype, shape, order):
    a = sample(np.random.default_rng(4), shape, dtype)
    expected, pivots = scipy.linalg.lu_factor(a)
    with forced(xp):
        found, info = inplace.getrf((lu := Framed(xp, a, order)).raw, resolve({}))
    assert (info, found.dtype, list(found)) == (0, np.int32, list(pivots))
    assert_close(lu.values(), expected)


@pytest.mark.parametrize("method", ["ozaki2", "native"])
@pytest.mark.parametrize("zeros", [[0], [69], [33, 34, 66], range(35, 70)])
def test_getrf_carries_on_past_zero_pivots(xp, zeros, method):
    a = sample(np.random.default_rng(5), (70, 70))
    a[:, zeros] = 0
    expected, pivots, info = scipy.linalg.lapack.dgetrf(a)
    found = inplace.getrf((lu := Framed(xp, a)).raw, Settings(method=method, device="cpu"))
    assert (list(found[0]), found[1]) == (list(pivots), info) and info == zeros[0] + 1
    assert_close(lu.values(), expected)


@pytest.mark.parametrize("scale", [1, 1e-292, 1e292])
@pytest.mark.parametrize("dtype", "dD")
def test_gesv_solves_near_the_ends_of_the_range(xp, dtype, scale):
    rng = np.random.default_rng(6)
    a, x = sample(rng, (50, 50), dtype), sample(rng, (50, 3), dtype)
    lu, b = Framed(xp, a * scale), Framed(xp, a @ x * scale)
    with forced(xp):
        assert inplace.gesv(lu.raw, b.raw, resolve({}))[1] == 0
    assert_close(b.values(), x, 10_000)


def test_gesv_leaves_b_alone_if_a_is_singular(xp):
    a, b = Framed(xp, np.diag(np.arange(20.0) - 3)), Framed(xp, np.ones((20, 2)))
    assert inplace.gesv(a.raw, b.raw, Settings(method="ozaki2"))[1] == 4
    assert (b.values() == 1).all()


@pytest.mark.parametrize("routine", ["trsm", "potrf", "getrf", "gesv"])
def test_on_a_cpu_only_a_named_scheme_keeps_a_call(routine):
    def gains(n, **options):
        return task.gains(TASKS[routine](n, n, np.dtype(float)), None, Settings(device="cpu", **options))

    assert gains(16, method="ozaki2") and gains(16, accuracy="exact")
    assert not (gains(15, method="ozaki2") or gains(0, method="ozaki2") or gains(10_000))


@pytest.mark.parametrize(
    ("routine", "dtype", "hands_over", "recurses"),
    [
        ("potrf", float, (11400, 11400), (14336, 14336)),
        ("potrf", complex, (4096, 4096), (5700, 5700)),
        ("getrf", float, (511, 511), (512, 512)),
        ("getrf", complex, (4096, 511), (2025, 2025)),
        ("getrf", complex, (120_000, 4096), (60_000, 2048)),
        ("getrf", complex, (120_000, 1024), (70_000, 70_000)),
    ],
)
def test_hopper_hands_over_where_its_library_is_faster(routine, dtype, hands_over, recurses):
    def leaf(shape):
        return TASKS[routine](*shape, np.dtype(dtype)).leaf_order(card(), Settings())

    assert leaf(recurses) and not leaf(hands_over)


@pytest.mark.parametrize(
    ("capability", "options", "is_tuned"),
    [
        ((9, 0), {}, True),
        ((9, 0), {"accuracy": "normwise"}, True),
        ((9, 0), {"accuracy": 40}, False),
        ((9, 0), {"accuracy": "exact"}, False),
        ((9, 0), {"method": "native"}, False),
        ((8, 0), {}, False),
    ],
)
def test_only_hoppers_default_takes_shapes_that_change_the_bits_of_lu(capability, options, is_tuned):
    real, given = np.dtype(float), (card(capability), Settings(**options))
    assert (Getrf(600, 600, real).leaf_order(*given) == 600) == is_tuned
    assert solver_launches.widest_panel(real, 2048, *given) == (2048 if is_tuned else 512)
    assert solver_launches.fastest_panel_threads(real, 8192, *given) == (512 if is_tuned else 256)


def test_a_getrf_is_caught_for_its_panels_alone_unless_it_is_small(monkeypatch):
    def is_caught(order, **options):
        return handling.is_worth_catching(Getrf(order, order, np.dtype(complex)), 0, Settings(**options))

    monkeypatch.setattr(task, "card_for", lambda *_: card())
    assert is_caught(2025) and is_caught(1024, accuracy="exact")
    assert not (is_caught(1024) or is_caught(2025, method="native"))


def test_a_trsm_that_only_just_gains_is_not_caught(monkeypatch):
    def outcome(order, sides, dtype):
        solve = Trsm(order, sides, np.dtype(dtype))
        return task.gains(solve, 0, Settings()), handling.is_worth_catching(solve, 0, Settings())

    monkeypatch.setattr(task, "card_for", lambda *_: card())
    assert outcome(2048, 2048, complex) == (True, False)
    assert outcome(8192, 1024, complex) == outcome(4096, 4096, float) == (True, True)


@pytest.mark.parametrize("backwards", [False, True])
def test_rows_are_swapped_as_in_lapack(backwards):
    rng = np.random.default_rng(29)
    a, pivots = sample(rng, (9, 4), float), rng.integers(np.arange(7), 9)
    expected = scipy.linalg.lapack.dlaswp(a, pivots, inc=-1 if backwards else 1)

    def swap(backend):
        matrix, swaps = backend.view(raw_of(a)), backend.integers(len(pivots))
        swaps.write(pivots + 1)
        Backend.swap_rows(backend, matrix, swaps, 0, len(pivots), backwards)

    task.run(Getrf(*a.shape, a.dtype), (own := raw_of(a).library), own.context(None), Settings(), swap)
    assert (a == expected).all()
