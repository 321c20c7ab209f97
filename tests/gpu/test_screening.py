"""Products that are screened while they are being measured, and whose kernels start before their turn."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ozaki
from ozaki.core.cache import cached

pytestmark = pytest.mark.gpu

ORDER = 2560
PROFILE = "H200"  # It emulates products of this order on any card, and finds wild data hopeless.


def operands(cupy, phi, kinds="dd", seed=0):
    rng = cupy.random.default_rng(seed)

    def part():
        return (rng.random((ORDER, ORDER)) - 0.5) * cupy.exp(phi * rng.standard_normal((ORDER, ORDER)))

    return [(part() + 1j * part() if kind == "D" else part()).astype(kind) for kind in kinds]


def multiplied(a, b, **options):
    with ozaki.record() as log:
        c = ozaki.matmul(a, b, profile=PROFILE, **options)
    return c, log[0]


@pytest.mark.parametrize("kinds", ["dd", "DD", "dD"])
def test_easy_and_hopeless_data_take_turns_in_the_same_scratch(cupy, monkeypatch, kinds):
    """The votes, the selection and the planes of the call before are still in memory when each begins."""
    from ozaki.cuda import driver

    pairs = [operands(cupy, phi, kinds, seed) for seed, phi in enumerate((0.5, 30, 0.5, 1))]
    with monkeypatch.context() as serial:
        serial.setattr(driver, "STARTING_EARLY", ())
        expected = [multiplied(*each) for each in pairs]
    assert ["a sample" in report.reason for _, report in expected] == [False, True, False, False]
    assert [report.method for _, report in expected] == ["ozaki2", "native", "ozaki2", "ozaki2"]
    cached.cache_clear()
    turns = np.random.default_rng(0).integers(len(pairs), size=24).tolist()
    for turn, (c, report) in [(turn, multiplied(*pairs[turn])) for turn in turns]:
        assert report == expected[turn][1]
        assert (c == expected[turn][0]).all()


def product_with(cupy, form, a, b):
    """A product whose result is new, is added to, or is one of its own factors."""
    c = cupy.asfortranarray(b).copy("F")
    if form == "new":
        return ozaki.matmul(a, b, profile=PROFILE)
    if form == "added to":
        return ozaki.dgemm(2, a, b, 3, c, overwrite_c=1, profile=PROFILE)
    return ozaki.matmul(a, c, out=c, profile=PROFILE)


@pytest.mark.parametrize("form", ["new", "added to", "in place"])
def test_a_wrong_guess_of_hopeless_data_changes_no_bit(cupy, monkeypatch, form):
    from ozaki.engine import build, streak

    def outcome(pair):
        with ozaki.record() as log:
            return product_with(cupy, form, *pair).get().tobytes(), log[0].method, log[0].reason

    easy, harder, hopeless = (operands(cupy, phi) for phi in (0.5, 1, 30))
    expected = [outcome(each) for each in (easy, harder, hopeless)]
    assert [method for _, method, _ in expected] == ["ozaki2", "ozaki2", "native"]
    guesses, native = [], build.native
    monkeypatch.setattr(streak, "IDLE_SECONDS", 1)  # So one call is a long streak.
    monkeypatch.setattr(streak, "SEARCH_SECONDS", 1)
    monkeypatch.setattr(
        build, "native", lambda setup, why, limit: guesses.append(why) or native(setup, why, limit)
    )
    cached.cache_clear()
    for turn in 2, 2, 0, 2, 1, 1, 1, 0, 1, 2:
        assert outcome((easy, harder, hopeless)[turn]) == expected[turn]
    assert (None in guesses) == (form == "new")
    cached.cache_clear()


def test_a_repeated_proof_and_product_are_guessed_and_change_no_bit(cupy, monkeypatch):
    from ozaki.engine import product

    hard, harder, easy = (operands(cupy, phi, "DD") for phi in (2, 3.5, 0.5))
    expected = {id(each): multiplied(*each) for each in (hard, harder, easy)}
    assert all("magnitudes" in expected[id(each)][1].reason for each in (hard, harder))
    guesses, queue_guess = [], product._queue_guess
    monkeypatch.setattr(product, "_queue_guess", lambda *given: guesses.append(1) or queue_guess(*given))
    for pair in [hard] * 9 + [harder] * 12 + [easy, hard]:
        c, report = multiplied(*pair)
        right, its_report = expected[id(pair)]
        assert (report.method, report.reason) == ("ozaki2", its_report.reason)
        assert (c == right).all()
    assert 2 < len(guesses) < 21


@pytest.mark.parametrize("workspace", [2**19, 200_000])
def test_hopeless_data_is_given_up_when_measuring_takes_many_rounds(cupy, workspace):
    a, b = operands(cupy, 30)
    assert "a sample" in ozaki.explain(a, b, profile=PROFILE, workspace=workspace).reason


def test_two_prepared_factors_are_screened_as_the_reference_screens_them(cupy):
    a, b = operands(cupy, 30)
    left, right = ozaki.prepare(a, "left", profile=PROFILE), ozaki.prepare(b, "right", profile=PROFILE)
    c, report = multiplied(left, right)
    assert "a sample" in report.reason
    assert (abs(c - a @ b) <= 1e-13 * (abs(a) @ abs(b))).all()


def test_each_thread_hears_its_own_selection(cupy):
    pairs = [operands(cupy, phi) for phi in (0.5, 30, 0.5, 30)]
    cupy.cuda.Device().synchronize()

    def methods(pair):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            found = {multiplied(*pair)[1].method for _ in range(20)}
            stream.synchronize()
        return found

    with ThreadPoolExecutor(len(pairs)) as pool:
        assert list(pool.map(methods, pairs)) == [{"ozaki2"}, {"native"}] * 2
