"""Strassen's algorithm, forced on small products, changes no bit."""

import numpy as np
import pytest
from gpu_programs import present
from oracle import emulated, host, pair, sample

import ozaki
from ozaki.core.steps import Multiply
from ozaki.planning import tiling

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def always_strassen(monkeypatch, steps_run):
    if present().gemm != "multiply_hopper":
        pytest.skip("only Hopper's kernel has Strassen's algorithm")
    monkeypatch.setattr(tiling, "STRASSEN_GAIN", -np.inf)
    yield
    products = [step for step in steps_run.on_gpu() if isinstance(step, Multiply)]
    assert {bool(step.left.links) for step in products if not step.scheme.wide} == {True}


def assert_same(cupy, a, b, **options):
    expected, _ = emulated(np, a, b, **options)
    c, report = emulated(cupy, a, b, **options)
    assert report.method == "ozaki2"
    assert np.sum(c != expected) <= report.native_entries < c.size / 10


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (257, 321, 129), (512, 512, 256), (530, 70, 700)])
def test_ragged_sizes(cupy, dtype, m, n, k):
    assert_same(cupy, *pair(1, m, n, k, dtype))


@pytest.mark.parametrize("accuracy", ["exact", 28, 29, 30, 31, 60, 61, 62, 63, 106])
def test_sums_of_the_largest_entries_keep_their_carries(cupy, accuracy):
    rng = np.random.default_rng(2)
    a, b = (rng.choice([-1, 1], shape) * np.nextafter(2, 0) for shape in ((300, 256), (256, 300)))
    assert_same(cupy, a, b, accuracy=accuracy)
    if accuracy in (30, 62, 106):
        assert_same(cupy, a + 1j * a[::-1], b - 1j * b[::-1], accuracy=accuracy)


@pytest.mark.parametrize("dtype", [np.float32, complex])
def test_special_values_do_not_spread_to_other_quadrants(cupy, dtype):
    a, b = pair(3, 300, 290, 200, dtype)
    a[3, 7], a[299, 150], b[140, 5], b[0, 289] = np.inf, np.nan, -np.inf, np.nan
    assert_same(cupy, a, b, fallback="native")


def test_a_balanced_product_in_several_blocks(cupy):
    a, b = pair(4, 700, 300, 200)
    grades = np.logspace(-50, 50, 200)
    assert_same(cupy, a * grades, b / grades[:, None], workspace=10_000_000)


def test_batches_mixed_types_and_conjugates(cupy):
    rng = np.random.default_rng(5)
    stack, z = sample(rng, (2, 260, 130)), sample(rng, (130, 270), complex)
    with ozaki.options(method="ozaki2", fallback="raise", device="cpu"):
        for product in ozaki.matmul, lambda _, z: ozaki.zgemm(1, z, z, trans_a=2):
            np.testing.assert_array_equal(
                *(host(product(xp.asarray(stack), xp.asarray(z))) for xp in (np, cupy))
            )


def test_a_group_of_differing_shapes(cupy):
    pairs = [pair(6, 300, 260, 200), pair(7, 270, 400, 130)]
    lefts, rights = ([cupy.asarray(x) for x in side] for side in zip(*pairs, strict=True))
    results = ozaki.grouped_matmul(lefts, rights, method="ozaki2", accuracy=40, fallback="raise")
    for c, (a, b) in zip(results, pairs, strict=True):
        np.testing.assert_array_equal(c.get(), emulated(np, a, b, accuracy=40)[0])
