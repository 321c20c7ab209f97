"""A product that is queued on a guess from the calls before it must never change a result or a report."""

import dataclasses
import itertools

import numpy as np
import pytest
from oracle import check, emulated, pair

from ozaki.core import steps
from ozaki.core.cache import cached
from ozaki.core.context import OutOfMemory
from ozaki.core.job import OPEN
from ozaki.engine import adp, product
from ozaki.engine.run import Run
from ozaki.engine.streak import NATIVE, Ending, Streak
from ozaki.hooks.preload import estimates
from ozaki.planning import budgets, proof
from ozaki.planning.break_even import BreakEven
from ozaki.planning.dispatch import H200
from ozaki.planning.plans import EmulationChoices
from ozaki.planning.proof import Promise

SHAPE = 24, 20, 160


def kinds_of_data(dtype):
    """Pairs of one shape that end in as many different ways as there are."""
    rng = np.random.default_rng(0)
    easy = pair(0, *SHAPE, dtype)
    grading = 2.0 ** rng.integers(-80, 80, SHAPE[2])
    with_nan, few_tiny = pair(1, *SHAPE, dtype, phi=3), pair(2, *SHAPE, dtype, phi=3)
    with_nan[0][3, 5] = np.nan
    few_tiny[0][0, ::2] *= 2.0**-300
    few_tiny[1][1::2, 0] *= 2.0**-300
    return [
        easy,
        pair(3, *SHAPE, dtype, phi=3),
        pair(4, *SHAPE, dtype, phi=6),
        pair(5, *SHAPE, dtype, phi=200 / 3),
        [np.round(8 * each) for each in easy],
        [easy[0] * grading, easy[1] / grading[:, None]],
        with_nan,
        few_tiny,
    ]


@pytest.fixture
def eager_guesses(monkeypatch):
    """Makes every call guess that it will end as the last one did."""
    monkeypatch.setattr(Streak, "_is_worth_guessing", lambda *_: True)


def outcome(xp, a, b):
    """The bits of the product, and its report but for the memory, to which a wrong guess adds."""
    c, report = emulated(xp, a, b, fallback="native")
    return c.tobytes(), dataclasses.replace(report, workspace=0)


def outcomes_without_guesses(xp, pairs):
    found = []
    for a, b in pairs:
        cached.cache_clear()
        found.append(outcome(xp, a, b))
    return found


def counts(steps_run):
    """How many proofs and how many products have run since the last look."""
    found = [sum(type(step) is kind for step in steps_run) for kind in (steps.Prove, steps.Decode)]
    steps_run.clear()
    return found


@pytest.mark.parametrize("dtype", [float, complex])
def test_no_guess_changes_a_bit_whatever_came_before(xp, eager_guesses, dtype):
    pairs = kinds_of_data(dtype)
    expected = outcomes_without_guesses(xp, pairs)
    reasons = " ".join(report.reason for _, report in expected)
    for way in "row and column statistics", "magnitudes", "exact in this many bits", "balancing":
        assert way in reasons
    assert sum(report.method == "ozaki2" and report.native_entries > 0 for _, report in expected) >= 2
    for before, after in itertools.product(range(len(pairs)), repeat=2):
        if dtype is float or (before + after) % 3 == 0:
            assert outcome(xp, *pairs[before]) == expected[before]
            assert outcome(xp, *pairs[after]) == expected[after]


def test_a_right_guess_is_the_only_product_and_a_wrong_one_is_overwritten(xp, eager_guesses, steps_run):
    hard, harder = kinds_of_data(float)[1:3]
    outcome(xp, *hard)
    proofs, products = counts(steps_run)
    assert proofs and products == 1
    check(*emulated(xp, *hard, fallback="native"), *hard)
    assert counts(steps_run) == [proofs, 1]
    check(*emulated(xp, *harder, fallback="native"), *harder)
    assert counts(steps_run)[1] == 2


def test_a_guess_is_queued_before_the_search(xp, eager_guesses, steps_run, monkeypatch):
    hard, search, done_before = kinds_of_data(float)[1], adp.plan, []
    monkeypatch.setattr(adp, "plan", lambda found: done_before.append(counts(steps_run)[1]) or search(found))
    outcome(xp, *hard)
    steps_run.clear()
    outcome(xp, *hard)
    assert done_before == [0, 1]


@pytest.mark.parametrize("failing", range(3))
def test_a_guess_that_finds_no_memory_is_dropped(xp, eager_guesses, monkeypatch, failing):
    hard = kinds_of_data(float)[1]
    expected, allocate, queue_guess = outcome(xp, *hard), Run._allocate, product._queue_guess
    refused = []

    def with_little_memory(*arguments):
        left = itertools.count(failing, -1)

        def allocate_some(run, region, size):
            if next(left) <= 0:
                refused.append(region)
                raise OutOfMemory
            allocate(run, region, size)

        with monkeypatch.context() as short:
            short.setattr(Run, "_allocate", allocate_some)
            return queue_guess(*arguments)

    monkeypatch.setattr(product, "_queue_guess", with_little_memory)
    assert outcome(xp, *hard) == expected
    assert refused


def calls_until_guess(order, ending_for):
    """How many calls of a complex product of this order must end alike before the next is guessed."""
    streak = Streak(BreakEven(H200, estimates.product(np.dtype(complex), order, order, order)))
    ending = ending_for(Promise("ozaki2", "entrywise", 53, (True, True), order, order))
    for calls in itertools.count(1):
        streak.count(ending)
        if streak.guess:
            streak.count(None)
            assert streak.guess is None
            return calls


def test_the_more_a_wrong_guess_wastes_the_longer_the_streak_must_be():
    def after_a_proof(promise):
        ladder = budgets.generic_ladder(promise)
        return Ending((proof.trial(promise, ladder, OPEN),), EmulationChoices(ladder[0]))

    assert calls_until_guess(2048, after_a_proof) <= 3 < 100 < calls_until_guess(8192, after_a_proof)
    assert calls_until_guess(2048, lambda _: NATIVE) > 50
