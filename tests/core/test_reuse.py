"""Prepared factors, batches, groups and rank-k updates must not repeat their work."""

import collections

import numpy as np
import pytest
from oracle import check, emulated, host, pair, sample

import ozaki


@pytest.fixture
def calls(steps_run, device):
    """Gives a function that counts each stage's runs since its last call. Some count once for each factor."""

    def counts():
        found = collections.Counter()
        while steps_run:
            step = steps_run.pop()
            found[type(step).__name__.lower()] += len(getattr(step, "sides", [None]))
        return found

    with ozaki.options(method="ozaki2", fallback="raise", device=device):
        yield counts


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(
    "options", [{}, {"accuracy": "normwise"}, {"accuracy": 32}, {"accuracy": "exact"}, {"method": "ozaki1"}]
)
def test_a_prepared_factor_is_neither_measured_nor_encoded_again(xp, calls, dtype, options):
    a, b = pair(1, 12, 9, 200, dtype)
    left, right = (
        ozaki.prepare(xp.asarray(a), "left", **options),
        ozaki.prepare(xp.asarray(b), "right", **options),
    )
    for operands, fresh in ((left, xp.asarray(b)), 1), ((xp.asarray(a), right), 1), ((left, right), 0):
        calls()
        with ozaki.record() as log:
            c = ozaki.matmul(*operands, **options)
        counts = calls()
        assert (counts["measure"], counts["encode"], counts["multiply"]) == (fresh, fresh, 1)
        check(host(c), log[0], a, b)


def test_a_harder_partner_gets_a_larger_budget(xp, calls):
    a, _ = pair(2, 12, 9, 300)
    b = sample(np.random.default_rng(3), (300, 9), phi=4)
    prepared = ozaki.prepare(xp.asarray(a), "left")
    with ozaki.record() as log:
        c = ozaki.matmul(prepared, xp.asarray(b))
    assert log[0].int8_gemms > 14
    check(host(c), log[0], a, b)


def test_a_batch_runs_each_stage_once(xp, calls):
    rng = np.random.default_rng(4)
    a, b = sample(rng, (30, 140)), sample(rng, (50, 140, 20))
    c, report = emulated(xp, a, b)
    assert calls() == {"measure": 2, "encode": 2, "multiply": 1, "decode": 1}
    check(c[49], report, a, b[49])


@pytest.mark.parametrize(
    ("update", "dtype", "gemms"), [("dsyrk", float, 7), ("zsyrk", complex, 15), ("zherk", complex, 15)]
)
def test_rank_k_updates_encode_once(xp, calls, update, dtype, gemms):
    with ozaki.record() as log:
        getattr(ozaki, update)(1, xp.asarray(sample(np.random.default_rng(5), (40, 200), dtype)))
    counts = calls()
    assert (counts["measure"], counts["encode"], log[0].int8_gemms) == (1, 1, gemms)


def test_a_group_shares_its_launches_on_the_gpu(xp, calls):
    rng = np.random.default_rng(6)
    pairs = [pair(seed, *rng.integers([1, 1, 130], [20, 70, 256])) for seed in range(12)]
    with ozaki.record() as log:
        results = ozaki.grouped_matmul(*([xp.asarray(x) for x in side] for side in zip(*pairs, strict=True)))
    assert calls()["multiply"] == (12 if xp is np else 1)
    for (a, b), c, report in zip(pairs, results, log, strict=True):
        assert (report.method, report.shape) == ("ozaki2", (*c.shape, len(b)))
        check(host(c), report, a, b)


def test_two_prepared_factors_give_the_same_bits_in_any_layout(xp, calls):
    left = ozaki.prepare(xp.asarray(pair(0, 8, 8, 256, phi=0)[0]), "left")
    right = ozaki.prepare(xp.asarray(pair(9, 8, 8, 256, phi=0.85)[1]), "right")
    results = (host(ozaki.matmul(left, right, xp.empty((8, 8), order=order))) for order in "CF")
    np.testing.assert_array_equal(*results)
