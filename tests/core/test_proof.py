"""Inputs that come close to the proof's bound. Each family must pass, and must expose too small a budget."""

import numpy as np
import pytest
from oracle import check, emulated, used

from ozaki.engine import product
from ozaki.schemes import ozaki1, ozaki2

K = 1024


def rounding_down(values, bits):
    """Returns the values with their last bits set to 011…1, so that rounding those loses almost a half."""
    return (values.view(np.int64) >> bits << bits | (1 << bits - 1) - 1).view(float)


def one_direction(rng):
    return rng.uniform(1.2, 1.5, (3, K))


def norm_just_under_a_power_of_two(rng):
    return np.full((3, K), 2 - 2.0**-20) - rng.uniform(0, 2.0**-30, (3, K))


def one_huge_entry(rng):
    values = one_direction(rng)
    values[np.arange(3), rng.choice(K, 3, replace=False)] *= 2.0**7
    return values


def mostly_zeros(rng):
    values = one_direction(rng)
    values[:, 3:] *= rng.random((3, K - 3)) < 0.02
    values[:, :3] *= 2.0**-3
    return values


FAMILIES = [one_direction, norm_just_under_a_power_of_two, one_huge_entry, mostly_zeros]


def cases(family, dtype, cuts):
    rng = np.random.default_rng(0)
    for bits in cuts:
        a, b = (np.where(x != 0, rounding_down(x, bits), 0) for x in (family(rng), family(rng)))
        yield (a, b.T) if dtype is float else (a * (1 + 1j), b.T * (1 - 1j))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(
    ("method", "accuracy"), [("ozaki2", "entrywise"), ("ozaki2", "normwise"), ("ozaki1", "entrywise")]
)
def test_no_entry_leaves_its_bound(xp, family, dtype, method, accuracy):
    for a, b in cases(family, dtype, range(2, 14)):
        check(*emulated(xp, a, b, method=method, accuracy=accuracy), a, b)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("method", ["ozaki2", "ozaki1"])
def test_a_budget_cut_short_is_noticed(monkeypatch, family, dtype, method):
    cut = 1 if family in FAMILIES[:2] and dtype is float and method == "ozaki2" else 2
    if family is mostly_zeros and method == "ozaki1":
        cut += 1  # Ozaki-I's bound counts the zero terms too.
    honest = product._plan

    def short(*arguments):
        plan = honest(*arguments)
        scheme, job = plan.budget.scheme, plan.job
        if method == "ozaki1":
            return plan._replace(budget=ozaki1.triangle(scheme.left.digits - cut, job.kinds))
        count = len({each.modulus for each in scheme.sums}) - cut
        return plan._replace(
            budget=ozaki2.split_capacity(count, job.kinds, (np.inf, np.inf), (np.inf, np.inf))
        )

    monkeypatch.setattr(product, "_plan", short)
    # Otherwise the product would be queued behind the selection, and would not wait for the plan.
    monkeypatch.setattr("ozaki.engine.build.MOST_GATED_BYTES", 0)
    assert any(
        used(emulated(np, a, b, method=method)[0], a, b) > 1 for a, b in cases(family, dtype, range(2, 14))
    )


@pytest.mark.parametrize("dtype", [float, complex])
def test_fixed_bits_survive_entries_that_all_round_away_from_zero(xp, dtype):
    a = np.full((1, 20000), 2.0**-8 * 1.001, dtype) * (1 if dtype is float else 1 + 1j)
    a[0, 0] = 1
    b = a[:, ::-1].T.copy()
    check(*emulated(xp, a, b, accuracy=8), a, b)


def test_the_largest_possible_integers_do_not_wrap(xp):
    for scale in np.linspace(1, 2, 24):
        a = np.full((1, 200), scale) + np.arange(200) * 2.0**-52
        for b in a.T, -a.T:
            check(*emulated(xp, a, b, accuracy="normwise"), a, b)
