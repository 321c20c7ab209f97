"""Where FP64 is weak, repairs cost so much that further moduli, bands and the proof from roots pay."""

import numpy as np
import pytest
from gpu_programs import card, layout, problem
from oracle import check, emulated, pair

import ozaki
from ozaki.core.cards import PROFILES
from ozaki.core.job import OPEN, Repairs
from ozaki.core.steps import Decode
from ozaki.engine import build
from ozaki.engine.placement import Placement
from ozaki.planning import budgets, proof
from ozaki.planning.budgets import NEVER_EXACT
from ozaki.planning.plans import EmulationChoices
from validation.algorithms import ALGORITHMS

WEAK = {"profile": "RTX 4090"}


def decaying(seed, size, octaves, dtype=float):
    """Returns two factors that decay like Gaussians away from the diagonal.

    The entries of |A||B| fall by so many octaves, and those of the factors by twice as many.
    """
    x = np.linspace(0, 1, size)
    return (
        side * 2.0 ** (-2 * octaves * (x[:, None] - x) ** 2) for side in pair(seed, size, size, size, dtype)
    )


@pytest.mark.parametrize(
    ("octaves", "dtype", "least", "most"),
    [(88, float, 36, 49), (170, float, 108, 148), (240, float, 160, 192), (150, complex, 260, 368)],
)
def test_entries_far_below_their_norms_are_emulated(xp, octaves, dtype, least, most):
    a, b = decaying(1, 40, octaves, dtype)
    c, report = emulated(xp, a, b, **WEAK)
    assert "roots" in report.reason and least <= report.int8_gemms - 4 <= most
    check(c, report, a, b)
    with pytest.raises(ozaki.FallbackError):
        emulated(xp, a, b, profile="H100")


def test_what_no_budget_reaches_is_repaired_in_any_workspace(xp):
    a, b = decaying(2, 160, 105)
    a[0, 1:] = 0
    b[0, -1] *= 1e-200
    c, report = emulated(xp, a, b, fallback="native", **WEAK)
    assert "roots" in report.reason and 0 < report.native_entries < c.size / 20
    check(c[::53], report, a[::53], b)
    tiled, small = emulated(xp, a, b, fallback="native", workspace=2**22, **WEAK)
    assert small.workspace <= 2**22 < report.workspace and small.native_entries == report.native_entries
    assert np.sum(tiled != c) <= report.native_entries


def test_a_narrow_factor_times_a_wide_one_is_exact(xp):
    _, b = decaying(3, 30, 500)
    c, report = emulated(xp, 2 * np.eye(30), b, **WEAK)
    assert "exact" in report.reason and report.int8_gemms < 200
    np.testing.assert_array_equal(c, 2 * b)


def test_max_bits_holds_for_deep_budgets():
    a, b = decaying(4, 40, 170)
    report = ozaki.explain(a, b, method="ozaki2", max_bits=200, **WEAK)
    assert report.method == "ozaki2" and report.bits <= 200 and report.native_entries
    assert ozaki.explain(a, b, method="ozaki2", fallback="raise", **WEAK).bits > 200


@pytest.mark.parametrize("dtype", [float, complex])
def test_the_floor_from_roots_is_under_the_true_one_and_near_it_for_equal_terms(
    xp, sums_of_magnitudes, dtype
):
    rng = np.random.default_rng(5)
    k = 300
    a, b = (np.ones((60, k), dtype) * 2 ** -rng.uniform(0, 150, (60, 1)) for _ in "ab")
    a[30:], b[30:] = (x * 2 ** -rng.uniform(0, 200, (30, k)) for x in pair(6, 30, k, k, dtype)[:1] * 2)
    # The first two columns make the rows too wide to be exact. A last row of ones makes balancing useless.
    a[:, :2], b[:, :2] = [1, 0], [1e-300, 1]
    a[-1] = b[-1] = 1
    emulated(xp, a, b.T, fallback="native", **WEAK)
    promise = proof.Promise("ozaki2", "entrywise", 53, (dtype is complex,) * 2, k, k)
    trial = proof.trial(promise, [], OPEN, rooted=True)
    sums = sums_of_magnitudes[1].astype(float)
    shares = (sums * trial.unit - trial.excess) / (abs(a) @ abs(b).T) ** 0.25
    assert shares.max() <= 1 and shares[:30, :30].min() > 0.8


def test_most_of_an_algorithm_that_hopper_leaves_native_is_emulated():
    reports = {"H100": [], "RTX 4090": []}
    for product in 8, 14, 29:
        a, b = ALGORITHMS["Löwdin"].operands(product, 640)
        for name, some in reports.items():
            some.append(ozaki.explain(a, b, profile=name))
    assert all(report.method == "native" for report in reports["H100"])
    assert all(x.method == "ozaki2" and not x.native_entries and x.speedup > 1 for x in reports["RTX 4090"])


def test_a_card_of_8_gib_tiles():
    small = card((8, 9))._replace(memory=2**33).planned_as(PROFILES["RTX 4090"])
    place = Placement(small)
    large = problem(layout((8192, 8192)), layout((8192, 8192)), method="auto")
    setup = build.first(large, place, (), False, True, False, place.workspace_limit).outcome
    ladder = budgets.deep(setup.goal.promise, *[NEVER_EXACT._replace(width=999, inverse_norm=1)] * 2, None)
    repairs = Repairs(proof.trial(setup.goal.promise, ladder, OPEN, rooted=True), 5, None)
    built = build.emulated(
        setup, setup.job, EmulationChoices(ladder[5], True, repairs), place.workspace_limit
    )
    blocks = [step.result.block.out.shape for step in built.unroll() if isinstance(step, Decode)]
    assert sum(size for _, size in built.memory) <= 2**33 / 3
    assert len(blocks) > 1 and sum(np.prod(each) for each in blocks) == 8192**2
