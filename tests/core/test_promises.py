"""These tests check every accuracy and scheme against rational arithmetic, on ordinary data."""

import itertools

import numpy as np
import pytest
from oracle import check, emulated, pair, sample, used

import ozaki

TYPES = [np.float64, np.complex128, np.float32, np.complex64]
METHODS = ["ozaki2", "ozaki1"]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("accuracy", ["entrywise", "normwise", "exact", 20])
def test_promise_holds(xp, dtype, method, accuracy):
    a, b = pair(1, 7, 68, 61, dtype, phi=0.5)
    a *= 10.0 ** np.arange(-3, 4)[:, None].astype(a.real.dtype)
    check(*emulated(xp, a, b, method=method, accuracy=accuracy), a, b)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("types", [(float, complex), (complex, np.float32)])
def test_real_times_complex_costs_two_real_products(xp, method, types):
    rng = np.random.default_rng(2)
    a, b = sample(rng, (9, 200), types[0]), sample(rng, (200, 11), types[1])
    c, report = emulated(xp, a, b, method=method)
    check(c, report, a, b)
    assert report.int8_gemms <= 2 * (14 if method == "ozaki2" else 36)


@pytest.mark.parametrize(("dtype", "most"), [(float, 14), (complex, 30), (np.float32, 8)])
@pytest.mark.parametrize(("rows", "k"), [(20000, 128), (5000, 129), (3000, 200), (300, 1000), (20, 20000)])
def test_normal_data_takes_the_least_budget(xp, dtype, most, rows, k):
    a, b = pair(3, rows, rows, k, dtype)
    report = ozaki.explain(xp.asarray(a), xp.asarray(b), method="ozaki2", device="cpu")
    assert (report.method, report.native_entries) == ("ozaki2", 0)
    assert report.int8_gemms <= most


@pytest.mark.parametrize("phi", [1, 1.5, 2])
def test_heavy_tails_take_few_more_products_and_hardly_any_repair(xp, phi):
    a, b = pair(4, 700, 700, 1024, phi=phi)
    report = ozaki.explain(xp.asarray(a), xp.asarray(b), method="ozaki2", device="cpu")
    assert report.method == "ozaki2"
    assert report.int8_gemms <= 18
    assert report.native_entries < 1e-4 * 700**2


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("method", METHODS)
def test_error_falls_as_the_budget_grows(xp, dtype, method):
    a, b = pair(5, 6, 7, 40, dtype)
    errors = []
    for bits in range(8, 107, 4 if xp is np else 14):
        c, report = emulated(xp, a, b, method=method, accuracy=bits)
        check(c, report, a, b)
        errors.append(used(c, a, b))
    assert all(later <= max(earlier, 0.04) for earlier, later in itertools.pairwise(errors))
    assert errors[0] > 1e6 * errors[-1]


@pytest.mark.parametrize("seed", range(40))
def test_random_products_keep_their_promise(seed):
    rng = np.random.default_rng(seed)
    m, n, k = rng.integers(1, [12, 12, 300])
    a, b = (sample(rng, shape, TYPES[rng.integers(4)], rng.uniform(0, 5)) for shape in ((m, k), (k, n)))
    a[rng.random(a.shape) < rng.choice([0, 0.5, 0.95])] = 0
    accuracy = ["entrywise", "entrywise", "normwise", "exact", int(rng.integers(8, 107))][seed % 5]
    c, report = emulated(np, a, b, method=METHODS[seed % 2], accuracy=accuracy, fallback="native")
    check(c, report, a, b)
    assert report.native_entries == 0 or accuracy == "entrywise"


def test_explain_gives_the_report_of_the_product(xp):
    for phi in 0.5, 2, 8:
        a, b = pair(6, 70, 90, 300, phi=phi)
        _, report = emulated(xp, a, b, fallback="native")
        assert ozaki.explain(xp.asarray(a), xp.asarray(b), method="ozaki2", device="cpu") == report


def test_max_bits_falls_back_rather_than_keep_more(xp):
    a, b = pair(7, 20, 20, 500, phi=2)
    _, free = emulated(xp, a, b)
    _, allowed = emulated(xp, a, b, max_bits=free.bits + 1)
    assert allowed.bits <= free.bits + 1
    c, refused = emulated(xp, a, b, max_bits=45, fallback="native")
    assert (refused.method, refused.native_entries) == ("native", 400)
    check(c, refused, a, b)
    with pytest.raises(ozaki.FallbackError, match="cannot be emulated"):
        emulated(xp, a, b, max_bits=45)
    with pytest.raises(ValueError, match="max_bits"):
        emulated(xp, a, b, max_bits=90, accuracy=60)
