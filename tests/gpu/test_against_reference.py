"""The GPU must give the same bits as its NumPy reference."""

import dataclasses

import numpy as np
import pytest
from oracle import emulated, host, pair, sample

import ozaki
from ozaki.core.steps import Encode

pytestmark = pytest.mark.gpu


def assert_same(cupy, a, b, **options):
    expected, reference = emulated(np, a, b, **options)
    c, report = emulated(cupy, a, b, **options)
    own = {name: getattr(reference, name) for name in ("device", "workspace", "speedup", "reason")}
    assert dataclasses.replace(report, **own) == reference and report.reason.startswith(reference.reason)
    assert np.sum(c != expected) <= report.native_entries
    assert report.method != "native"
    return c, expected


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (129, 257, 127), (300, 65, 900), (2, 3, 140001)])
def test_ragged_sizes(cupy, any_gemm, dtype, m, n, k):
    assert_same(cupy, *pair(2, m, n, k, dtype))


@pytest.mark.parametrize("dtype", [float, complex, np.float32])
@pytest.mark.parametrize(
    "options", [{}, {"method": "ozaki1"}, {"accuracy": "exact"}, {"accuracy": "normwise"}, {"accuracy": 32}]
)
def test_every_kind_of_plan(cupy, any_gemm, dtype, options):
    assert_same(cupy, *pair(3, 70, 90, 300, dtype, phi=2), **options)


@pytest.mark.parametrize(("bits", "gemms"), [(8, 6), (50, 28), (75, 47), (106, 71)])
def test_decode_folds_the_sums_of_every_kind_of_modulus(cupy, bits, gemms):
    """The cases reach large and small moduli with a root of −1, then 256, and then Karatsuba's.

    The result is large enough for nearly all pairs of bytes to occur.
    """
    a, b = pair(10, 400, 400, 8, complex)
    assert_same(cupy, a, b, accuracy=bits)
    assert emulated(cupy, a, b, accuracy=bits)[1].int8_gemms == gemms


@pytest.mark.parametrize("dtype", [float, complex])
def test_the_same_entries_are_repaired(cupy, dtype):
    a, b = pair(4, 200, 150, 600, dtype, phi=2)
    a[70, :2] *= 1e200
    b[:2, 20:70] = 0
    c, expected = assert_same(cupy, a, b, fallback="native")
    assert emulated(np, a, b, fallback="native")[1].native_entries > 0
    assert (abs(c - expected) <= 1e-13 * (abs(a) @ abs(b))).all()


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(("phi", "gated"), [(None, True), (1.2, False)])
def test_the_product_behind_the_gate_counts_only_if_the_selection_is_its_own(
    cupy, steps_run, dtype, phi, gated
):
    assert_same(cupy, *pair(9, 70, 90, 300, dtype, phi))
    encodings = [
        step for step in steps_run.on_gpu() if isinstance(step, Encode) and step.sides[0][1].encoding.family
    ]
    assert [step.gate.selection is not None for step in encodings] == [gated]


def test_alpha_and_beta(cupy):
    a, b = pair(5, 40, 70, 100, complex)
    c = sample(np.random.default_rng(6), (40, 70), complex)
    with ozaki.options(method="ozaki2", fallback="raise", device="cpu"):
        results = [
            host(ozaki.zgemm(0.3 - 1.1j, *map(xp.asarray, (a, b)), 1 + 0.7j, xp.asarray(c)))
            for xp in (np, cupy)
        ]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("n", [250, 520, 770])
@pytest.mark.parametrize("lower", [0, 1])
def test_triangles_of_several_tiles(cupy, any_gemm, n, lower):
    a = sample(np.random.default_rng(7), (n, 40))
    with ozaki.options(method="ozaki2", fallback="raise", device="cpu"):
        np.testing.assert_array_equal(
            *(host(ozaki.dsyrk(1, xp.asarray(a), lower=lower)) for xp in (np, cupy))
        )


def test_tensors_with_more_axes_than_the_kernels_take(cupy):
    rng = np.random.default_rng(8)
    a, b = sample(rng, (2,) * 9), sample(rng, (2,) * 3)
    with ozaki.options(method="ozaki2", fallback="raise", device="cpu"):
        results = []
        for xp in np, cupy:
            out = xp.empty((2,) * 10).T
            results.append(
                host(ozaki.einsum("hgfedcbaz,zij->abcdefghij", xp.asarray(a), xp.asarray(b), out=out))
            )
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[1], np.einsum("hgfedcbaz,zij->abcdefghij", a, b), rtol=0, atol=1e-14)
