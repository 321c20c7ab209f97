"""Blocks of zeros are skipped on a GPU, which must change no bit. The reference skips none."""

import numpy as np
import pytest
from oracle import emulated, host, sample

import ozaki

M, N, K = 600, 530, 700


def patchy(rng, shape, dtype=float):
    """Returns matrices of zeros, with whole numbers in a few rectangles of any size and place."""
    x = np.zeros(shape, dtype)
    for matrix in x.reshape(-1, *shape[-2:]):
        for _ in range(rng.integers(4)):
            place = tuple(
                slice(start := rng.integers(size), start + rng.choice([1, 100, 300])) for size in shape[-2:]
            )
            matrix[place] = np.round(99 * sample(rng, matrix[place].shape, dtype))
    return x


@pytest.fixture
def dirty(xp):
    """Gives a function that returns the option for a workspace of some size. A GPU's starts full of junk."""

    def options(size):
        return {"workspace": size if xp is np else xp.full(size, 0x7F, np.uint8)}

    return options


@pytest.mark.parametrize("seed", range(12))
def test_patches_of_whole_numbers_give_the_exact_product(xp, dirty, seed):
    rng = np.random.default_rng(seed)
    dtype = complex if seed % 2 else float
    k = 9000 if seed == 5 else K  # With the longer k, one bit of an occupancy stands for several chunks.
    batch = (2,) if seed % 3 == 0 else ()
    a, b = patchy(rng, (*batch, M, k), dtype), patchy(rng, (k, N), dtype)
    method = "ozaki1" if seed % 4 == 3 else "ozaki2"
    size = (2**28, 2**21, 2**19)[seed % 3]
    c, _ = emulated(xp, a, b, method=method, **dirty(size if k == K else 2**24))
    np.testing.assert_array_equal(c, a @ b)


@pytest.mark.parametrize("size", [2**26, 2**20])
def test_prepared_factors_and_rank_k_updates(xp, dirty, size):
    a = np.triu(np.round(99 * sample(np.random.default_rng(1), (M, K))), 100)
    with ozaki.options(method="ozaki2", fallback="raise", device="cpu", **dirty(size)):
        c = ozaki.matmul(ozaki.prepare(xp.asarray(a), "left"), xp.asarray(a.T[::-1]))
        np.testing.assert_array_equal(host(c), a @ a.T[::-1])
        np.testing.assert_array_equal(host(ozaki.dsyrk(1, xp.asarray(a))), np.triu(a @ a.T))


@pytest.mark.parametrize("dtype", [float, complex])
def test_inf_and_nan_still_spread_through_zeros(xp, dirty, dtype):
    rng = np.random.default_rng(2)
    a, b = np.zeros((M, K), dtype), np.zeros((K, N), dtype)
    a[:200, :100], b[:100, :200] = (
        np.round(9 * sample(rng, shape, dtype)) for shape in ((200, 100), (100, 200))
    )
    expected = a @ b
    a[3, 650], a[400, 5], b[600, 520] = np.inf, np.nan, -np.inf
    expected[[3, 400]] = expected[:, 520] = np.nan
    c, report = emulated(xp, a, b, fallback="native", **dirty(2**26))
    assert (report.method, report.native_entries) == ("ozaki2", 2 * N + M - 2)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2**28, 2**21])
def test_triangular_factors_get_the_same_bits_as_from_the_reference(size):
    import cupy

    rng = np.random.default_rng(3)
    a, b = np.triu(sample(rng, (M, K), phi=1)), np.triu(sample(rng, (K, N), phi=1))
    expected, reference = emulated(np, a, b)
    workspace = cupy.full(size, 0xFF, np.uint8)
    c, report = emulated(cupy, a, b, workspace=workspace)
    assert "magnitudes" in report.reason and report.int8_gemms == reference.int8_gemms
    np.testing.assert_array_equal(c, expected)
