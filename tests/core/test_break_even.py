"""What `method="auto"` does with hard data, when emulation must beat a large native product on an H200."""

import numpy as np
import pytest
from oracle import check, emulated, pair

import ozaki
from ozaki.core.stack import Shape
from ozaki.core.steps import Encode, Prove, Screen
from ozaki.engine import build, outcomes
from ozaki.planning import dispatch
from ozaki.planning.break_even import BreakEven
from ozaki.planning.plans import Goal

K = 2048


@pytest.fixture
def break_even(monkeypatch):
    """Gives a function after whose call a small product is planned with the times of a large one."""

    def against_h200(m, n=None, k=None):
        chosen = BreakEven(dispatch.H200, dispatch.Work(Shape(m, n or m, k or m), (False, False), 53))

        def goal(*fields, **named):
            return Goal(*fields, **named)._replace(break_even=chosen)

        monkeypatch.setattr(build, "Goal", goal)
        monkeypatch.setattr(outcomes, "_speedup", lambda _, scheme, *rest: chosen.speedup(scheme))

    return against_h200


def planned(xp, a, b, **options):
    return ozaki.explain(xp.asarray(a), xp.asarray(b), method="ozaki2", device="cpu", **options)


def scattered(rng, density, phi):
    a, b = pair(1, 256, 256, K, phi=phi)
    return a * (rng.random(a.shape) < density), b * (rng.random(b.shape) < density)


def gaussians(rng, length):
    x, y = rng.random((256, 3)), rng.random((K, 3))
    kernel = np.exp(-((x[:, None] - y) ** 2).sum(axis=2) / (2 * length**2))
    return kernel, kernel.T


def graded(rng, decades):
    a, b = pair(2, 256, 256, K, phi=0.5)
    return a * np.logspace(-decades, decades, K), b / np.logspace(-decades, decades, K)[:, None]


def whole_numbers(rng):
    return (np.round(9 * x) for x in scattered(rng, 0.01, 0.5))


def banded(rng):
    band = abs(np.arange(256)[:, None] - np.arange(K)) < 20
    a, b = pair(3, 256, 256, K, phi=1)
    return a * band, b * band.T


def huge(rng):
    x = rng.random((256, K))
    return 1e200 * x, x.T


# Each case has its data, the size to plan it as, the method that it should get, and words from the reason.
CASES = {
    "wild": (lambda rng: scattered(rng, 1, 8), 8192, "native", "a sample"),
    "wild and sparse": (lambda rng: scattered(rng, 0.003, 12), 8192, "native", "a sample"),
    "short Gaussians": (lambda rng: gaussians(rng, 0.08), 8192, "native", "a sample"),
    "long Gaussians": (lambda rng: gaussians(rng, 0.3), 8192, "ozaki2", "magnitudes"),
    "heavy tails": (lambda rng: scattered(rng, 1, 2), 8192, "ozaki2", "magnitudes"),
    "heavy tails, small": (lambda rng: scattered(rng, 1, 2), 2560, "native", "a sample"),
    "light tails, small": (lambda rng: scattered(rng, 1, 0.5), 2560, "ozaki2", "row and column"),
    "sparse, small": (lambda rng: scattered(rng, 0.1, 0.5), 2560, "native", "a sample"),
    "sparse whole numbers, small": (whole_numbers, 2560, "ozaki2", "exact"),
    "sparse, middling": (lambda rng: scattered(rng, 0.1, 3), 3456, "native", "a sample"),
    "banded": (banded, 4096, "ozaki2", ""),
    "huge": (huge, 3456, "ozaki2", "row and column"),
    "graded": (lambda rng: graded(rng, 40), 8192, "ozaki2", "balancing"),
    "graded, small": (lambda rng: graded(rng, 40), 2560, "native", "a sample"),
}


@pytest.mark.parametrize("name", CASES)
def test_hard_data_is_given_up_at_a_glance_or_rescued(break_even, steps_run, xp, name):
    make, size, method, reason = CASES[name]
    break_even(size)
    a, b = make(np.random.default_rng(0))
    c, report = emulated(xp, a, b, fallback="native")
    assert report.method == method and reason in report.reason
    assert ('"normwise" should be' in report.reason) == (method == "native")
    assert any(isinstance(step, Encode | Prove) for step in steps_run) == (method != "native")
    check(c[:3, :40], report, a[:3], b[:, :40])


@pytest.mark.parametrize("name", ["heavy tails, small", "sparse, small", "graded, small"])
def test_without_a_sample_the_selection_gives_hard_data_up(break_even, steps_run, xp, name):
    make, size, *_ = CASES[name]
    break_even(size)
    report = planned(xp, *make(np.random.default_rng(0)), fallback="raise")
    assert report.method == "native" and "further proof" in report.reason
    assert not any(isinstance(step, Screen | Encode | Prove) for step in steps_run)


@pytest.mark.parametrize(("triangular", "method"), [(True, "ozaki2"), (False, "native")])
def test_the_zeros_of_the_whole_product_pay_for_its_densest_entries(break_even, xp, triangular, method):
    """Shuffling k keeps every term, but leaves no blocks of zeros, and so no time to round nothing."""
    break_even(2560)
    a, b = pair(8, K, 256, K, phi=1)
    a = np.triu(a)
    if not triangular:
        order = np.random.default_rng(8).permutation(K)
        a, b = a[:, order], b[order]
    report = planned(xp, a, b)
    assert (report.method, "a sample" in report.reason) == (method, not triangular)


def test_the_sample_is_the_same_for_the_transposed_product(break_even, xp):
    break_even(8192)
    reasons = set()
    for phi in np.linspace(3.5, 7, 8):
        a, b = pair(4, 90, 300, 700, phi=phi)
        reason = planned(xp, a, b).reason
        reasons.add(reason)
        assert planned(xp, b.T, a.T).reason == reason
    assert len(reasons) > 1


def test_data_that_fools_the_sample_still_keeps_the_promise(break_even, steps_run, xp):
    """A row that cannot be proved is put in one place after another, until the sample misses it."""
    break_even(8192)
    for start in range(0, 2000, 4):
        a, b = pair(5, 2000, 20, 300)
        a[start, :2] *= 1e100
        b[:2] = 0
        c, report = emulated(xp, a, b, fallback="native")
        if "a sample" not in report.reason:
            break
    assert (report.method, report.native_entries) == ("ozaki2", 20)
    check(c[start : start + 1], report, a[start : start + 1], b)


@pytest.mark.parametrize("size", range(3072, 5200, 256))
def test_graded_data_is_no_fallback_however_little_time_there_is(break_even, size):
    break_even(size)
    a, b = graded(None, 40)
    with ozaki.record() as log:
        ozaki.matmul(a[:40], b[:, :40], method="ozaki2", fallback="raise", device="cpu")
    assert "balancing" in log[0].reason or (log[0].method == "native" and size < 5000)


def test_a_proof_that_would_cost_the_lead_is_skipped_without_a_fallback(break_even):
    break_even(16384, 16384, 1024)
    with ozaki.record() as log:
        ozaki.matmul(*pair(4, 50, 50, 1024, phi=3), method="ozaki2", fallback="raise", device="cpu")
    assert (log[0].method, log[0].int8_gemms) == ("native", 0)


@pytest.mark.parametrize(
    ("rows", "method"),
    [(slice(1024, 1152), "ozaki2"), (slice(0, None, 15), "native"), (slice(0, 1024), "native")],
)
def test_unprovable_rows_make_a_mixed_product_if_they_fill_few_tiles(break_even, xp, rows, method):
    break_even(16384)
    a, b = pair(6, 2048, 128, 300)
    a[rows, :2] *= 1e100
    b[:2] = 0
    c, report = emulated(xp, a, b, fallback="native")
    assert (report.method, "a sample" in report.reason) == (method, method == "native")
    assert report.native_entries == (128 * 128 if method == "ozaki2" else c.size)
    assert (abs(c - a @ b) <= 1e-13 * (abs(a) @ abs(b))).all()


@pytest.mark.gpu
def test_a_report_estimates_the_gain_and_advises_normwise():
    import cupy

    rng = cupy.random.default_rng(7)
    easy = rng.standard_normal((4096, 4096))
    wild = easy * cupy.exp(30 * rng.standard_normal(easy.shape))
    quick, normwise, slow = (ozaki.explain(easy, easy, accuracy=x) for x in (24, "normwise", "exact"))
    assert quick.speedup > normwise.speedup > max(slow.speedup, 1) and f"{quick.speedup:.2f}×" in str(quick)
    lost = ozaki.explain(wild, wild)
    assert (lost.method, lost.speedup) == ("native", 1)
    assert f'"normwise" should be {normwise.speedup:.2f}×' in lost.reason
    assert "normwise" not in ozaki.explain(easy[:9], easy).reason
