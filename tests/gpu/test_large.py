"""Tests at sizes that only a real GPU reaches: many tiles for each block, and offsets past 32 bits."""

import numpy as np
import pytest
from oracle import check

import ozaki

pytestmark = pytest.mark.gpu


def forced(a, b, **options):
    """Returns the product and its report, with emulation forced."""
    with ozaki.record() as log:
        c = ozaki.matmul(a, b, method="ozaki2", fallback="raise", **options)
    assert log[0].method == "ozaki2"
    return c, log[0]


def test_every_entry_of_an_integer_product(cupy, any_gemm):
    rng = cupy.random.default_rng(1)
    a, b = (rng.integers(-(2**20), 2**20, shape).astype(float) for shape in ((4100, 3000), (3000, 5000)))
    expected = a @ b  # This is exact, as no sum reaches 2^53.
    for _ in range(3):
        assert (forced(a, b)[0] == expected).all()


def test_more_than_two_to_the_31_entries(cupy):
    if cupy.cuda.runtime.memGetInfo()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    rng = cupy.random.default_rng(2)
    a, b = rng.standard_normal((46341, 8)), rng.standard_normal((8, 46341))
    c, report = forced(a, b)
    for rows in slice(0, 3), slice(-3, None):
        check(c[rows, -40:].get(), report, a[rows].get(), b[:, -40:].get())
        assert float(abs(c[rows] - a[rows] @ b).max()) < 1e-13
    thin, report = forced(c, b[:2].T, accuracy="normwise")
    check(thin[-1:].get(), report, c[-1:].get(), b[:2].T.get())
    del c
    cupy.get_default_memory_pool().free_all_blocks()


def test_a_thousand_new_shapes_leak_nothing(cupy):
    rng, pool = np.random.default_rng(3), cupy.get_default_memory_pool()
    data = cupy.random.default_rng(3).standard_normal((400, 400))

    def run(count):
        for m, n, k in rng.integers(1, 400, (count, 3)).tolist():
            forced(data[:m, :k], data[:k, :n], accuracy="normwise")
        return pool.used_bytes()

    assert run(100) == run(1000)


def test_native_products_with_strides_past_32_bits(cupy):
    if cupy.cuda.runtime.memGetInfo()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    x = cupy.empty(2**32 + 2, np.float32)
    x[0], x[1], x[-2], x[-1] = 1, 2, 3, 4
    far = cupy.ndarray((2, 2), np.float32, x.data, (4 * 2**32, 4))
    eye = cupy.eye(2, dtype=np.float32)
    assert ozaki.matmul(far, eye).get().tolist() == [[1, 2], [3, 4]]  # It is read in place.
    assert ozaki.matmul(far[::-1], eye).get().tolist() == [[3, 4], [1, 2]]  # It is copied first.
    del x, far
    cupy.get_default_memory_pool().free_all_blocks()
