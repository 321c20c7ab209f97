"""The cost model, on profiles of cards that need not be present."""

import numpy as np
import pytest
from oracle import pair, sample

import ozaki
from ozaki.core.cards import PROFILES
from ozaki.core.settings import resolve
from ozaki.core.stack import Shape
from ozaki.cuda import availability
from ozaki.engine import build
from ozaki.planning import dispatch

RTX_4090 = PROFILES["RTX 4090"]


def chosen(card, m, n, k, is_complex=False, accuracy="entrywise", precision=53):
    work = dispatch.Work(Shape(m, n, k), (is_complex, is_complex), precision)
    method, reason = dispatch.choose(card, work, accuracy, accuracy != "exact")
    assert reason.startswith(method)
    return method


@pytest.mark.parametrize(
    ("shape", "is_complex", "method"),
    [
        ((1024, 1024, 1024), False, "native"),
        ((2048, 2048, 2048), False, "ozaki2"),
        ((4096, 4096, 4096), False, "ozaki2"),
        ((16384, 16384, 128), False, "native"),
        ((2048, 2048, 65536), False, "ozaki2"),
        ((16384, 16, 16384), False, "native"),
        ((16384, 16384, 128), True, "native"),
        ((16384, 16384, 256), True, "ozaki2"),
        ((512, 512, 512), True, "native"),
        ((768, 768, 768), True, "native"),
        ((1024, 1024, 1024), True, "ozaki2"),
        ((2048, 2048, 2048), True, "ozaki2"),
    ],
)
def test_hopper_emulates_only_large_products(shape, is_complex, method):
    assert chosen(dispatch.H200, *shape, is_complex) == method


@pytest.mark.parametrize("card", ["H100", "H200"])
@pytest.mark.parametrize(
    ("m", "k", "method"), [(400, 4000, "native"), (640, 640, "native"), (512, 4000, "ozaki2")]
)
def test_hopper_leaves_alone_the_complex_batches_that_it_cannot_win(card, m, k, method):
    work = dispatch.Work(Shape(m, m, k, (64,), ((64,), (64,))), (True, True), 53)
    assert dispatch.choose(PROFILES[card], work, "entrywise", native_allowed=True)[0] == method


def test_weak_fp64_makes_emulation_pay_much_sooner():
    assert RTX_4090.fp32 > 40 * RTX_4090.fp64
    for shape in (384, 384, 384), (16384, 16384, 128), (16384, 128, 16384):
        assert chosen(RTX_4090, *shape) == "ozaki2"
    assert chosen(RTX_4090, 64, 64, 64) == "native"
    assert chosen(RTX_4090, 16384, 1, 16384) == "native"
    assert chosen(RTX_4090, 1024, 1024, 1024, precision=24) == "native"


def test_slices_win_only_at_few_bits():
    assert chosen(dispatch.H200, 8192, 8192, 65536, accuracy=8) == "ozaki1"
    assert chosen(dispatch.H200, 8192, 8192, 65536, accuracy=32) == "ozaki2"


def test_exact_is_never_native():
    assert chosen(dispatch.H200, 8, 8, 8, accuracy="exact") != "native"


def test_small_host_products_stay_on_the_cpu():
    with ozaki.record() as log:
        ozaki.matmul(*pair(1, 100, 100, 100))
    assert (log[0].device, log[0].method, log[0].native_entries) == ("cpu", "native", 10000)
    assert "copies" in log[0].reason
    large = dispatch.Work(Shape(8192, 8192, 8192), (False, False), 53)
    assert dispatch.worth_a_gpu(dispatch.H200, large, emulated=False)


def test_more_bits_than_the_type_holds_are_never_native():
    a, b = pair(2, 5, 5, 5, np.float32)
    assert ozaki.explain(a, b, accuracy=25, device="cpu").method != "native"
    with pytest.raises(ValueError, match="float32 holds 24 bits"):
        ozaki.matmul(a, b, accuracy=25, method="native")


# Each route makes the same product, and says whether its own result would be column-major.
ROUTES = {
    "matmul": (lambda a, b, out: ozaki.matmul(a, b, out), False),
    "einsum": (lambda a, b, out: ozaki.einsum("ik,kj->ij", a, b, out=out), False),
    "einsum transposed": (lambda a, b, out: ozaki.einsum("ik,kj->ji", a, b, out=out.T), True),
    "dgemm": (lambda a, b, out: ozaki.dgemm(1, a, b, c=out, overwrite_c=1), True),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("m", "n"), [(301, 200), (200, 301)])
def test_the_order_of_out_does_not_sway_the_cost_model(monkeypatch, route, m, n):
    call, column_major = ROUTES[route]
    estimates = []
    method = build.method_for

    def watched(problem, placement):
        estimates.append(dispatch.native_seconds(dispatch.H200, problem.work))
        return method(problem, placement)

    monkeypatch.setattr(build, "method_for", watched)
    for order in "CF":
        call(*pair(6, m, n, 400), np.empty((m, n), order=order))
    even = dispatch.native_seconds(dispatch.H200, dispatch.Work(Shape(302, 200, 400), (False, False), 53))
    assert estimates[0] == pytest.approx(estimates[1], rel=1e-12)
    assert (estimates[0] > 1.01 * even) == ((m if column_major else n) == 301)


@pytest.mark.gpu
def test_auto_gives_the_same_bits_for_either_order_of_out():
    import cupy

    # This looks for a k at which an odd leading dimension alone makes emulation win.
    card = availability.profile_for(resolve({}))
    k = next((k for k in range(512, 4096, 2) if chosen(card, 4096, 4095, k) != "native"), None)
    if k is None or chosen(card, 4095, 4096, k) != "native":
        pytest.skip("this card's choice does not depend on odd sizes")
    a, b = map(cupy.asarray, pair(7, 4096, 4095, k))
    with ozaki.record() as log:
        ozaki.dgemm(1, a, b)  # This call is native, and has the same layouts as the last one below.
        first, second = (ozaki.matmul(a, b, cupy.empty((4096, 4095), order=order)) for order in "CF")
    assert [report.method for report in log] == ["native", "ozaki2", "ozaki2"]
    assert (first == second).all()


@pytest.mark.parametrize("seed", range(12))
def test_hard_data_gets_the_same_plan_for_either_order_of_out(seed):
    rng = np.random.default_rng(seed)
    m, n, k = rng.integers(20, [90, 90, 600])
    a, b = (
        sample(rng, shape, (float, complex)[rng.integers(2)], rng.uniform(0, 3)) for shape in ((m, k), (k, n))
    )
    grades = np.logspace(0, seed % 3 * 9, k)
    outs = [np.empty((m, n), np.result_type(a, b), order) for order in "CF"]
    with ozaki.record() as log:
        for out in outs:
            ozaki.matmul(
                a * grades, b / grades[:, None], out, method="ozaki2", fallback="raise", device="cpu"
            )
    assert log[0].int8_gemms == log[1].int8_gemms > 0
    np.testing.assert_array_equal(*outs)
