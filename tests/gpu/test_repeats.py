"""A repeated product runs the program that was built for the first. No result or report may show it."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import emulated, host, pair

import ozaki
from ozaki.engine.program import ProgramBuilder

pytestmark = pytest.mark.gpu

OPTIONS = {"method": "ozaki2", "device": "cpu"}


@pytest.fixture
def built(monkeypatch):
    """Lists the titles of the programs that are built for the GPU."""
    build, programs = ProgramBuilder.program, []

    def watched(builder, title, *arguments, **keywords):
        if builder.card:
            programs.append(title)
        return build(builder, title, *arguments, **keywords)

    monkeypatch.setattr(ProgramBuilder, "program", watched)
    return programs


def assert_same(cupy, product, operands, kept):
    """Checks a product on the GPU against the reference, and returns the GPU's report.

    `kept` holds on to memory, so that the next call finds its operands and its scratch elsewhere.
    """
    on_gpu = [cupy.asarray(x) for x in operands]
    with ozaki.options(**OPTIONS), ozaki.record() as log:
        expected, result = product(*(x.copy("K") for x in operands)), product(*on_gpu)
    kept += [on_gpu, result, [cupy.full(2**power, 7.0) for power in range(6, 18)]]
    reference, report = log
    assert (report.method, report.bound) == ("ozaki2", reference.bound)
    assert report.reason.startswith(reference.reason)
    assert np.sum(host(result) != expected) <= report.native_entries == reference.native_entries
    assert all((each == 7).all() for sentinels in kept[2::3] for each in sentinels)
    return report


PRODUCTS = {
    "matmul": lambda a, b, c: ozaki.matmul(a, b),
    "one operand twice": lambda a, b, c: ozaki.matmul(a, a.T),
    "reversed batches": lambda a, b, c: ozaki.matmul(a.reshape(2, 35, 300)[::-1], b[::-1]),
    "bias": lambda a, b, c: ozaki.matmul(a, b, bias=c[0]),
    "in place": lambda a, b, c: ozaki.zgemm(2j, a, b, 3, c, overwrite_c=1),
    "addend": lambda a, b, c: ozaki.zgemm(2j, a, b, 3, c),
    "triangle": lambda a, b, c: ozaki.zherk(2, a, lower=1),
    "bits": lambda a, b, c: ozaki.matmul(a.real, b.imag, accuracy=40),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_repeat_takes_new_data_at_new_addresses(cupy, built, name):
    kept, reports = [], []
    for seed in range(5):
        a, b = pair(seed, 70, 90, 300, complex)
        reports.append(assert_same(cupy, PRODUCTS[name], (a, b, np.asfortranarray(a @ b)), kept))
    assert built == ["emulated product"]
    assert len({report.workspace for report in reports}) == 1


def test_harder_data_still_gets_a_plan_of_its_own(cupy):
    kept, gemms, grades = [], set(), np.logspace(-30, 30, 300)
    for seed, kind in enumerate(["plain"] * 3 + ["heavy", "graded", "infinite", "plain"] * 3):
        a, b = pair(seed, 70, 90, 300, phi=2 if kind == "heavy" else None)
        if kind == "graded":
            a, b = a * grades, b / grades[:, None]
        if kind == "infinite":
            a[3, 4] = np.inf
        gemms.add(assert_same(cupy, ozaki.matmul, (a, b), kept).int8_gemms)
    assert len(gemms) > 1


def test_scalars_and_shared_addresses_are_arguments_of_a_run(cupy, built):
    kept, (a, b) = [], pair(1, 80, 80, 80)
    for _ in range(3):
        assert_same(cupy, lambda a: ozaki.dgemm(2, a, a), [a], kept)
    assert_same(cupy, lambda a: ozaki.dgemm(3, a, a), [a], kept)
    assert_same(cupy, lambda a, b: ozaki.dgemm(2, a, b), [a, b], kept)
    assert len(built) == 1


def test_a_repeat_makes_do_with_less_memory(cupy):
    left, right = pair(2, 500, 500, 500)
    expected, _ = emulated(np, left, right)
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc), ozaki.options(fallback="raise", **OPTIONS):
        a, b, out = cupy.asarray(left), cupy.asarray(right), cupy.zeros((500, 500))
        with ozaki.record() as log:
            for _ in range(3):
                ozaki.matmul(a, b, out)
        pool.free_all_blocks()
        pool.set_limit(pool.used_bytes() + log[0].workspace // 3)
        for _ in range(3):
            out.fill(0)
            ozaki.matmul(a, b, out)
            np.testing.assert_array_equal(out.get(), expected)


def test_threads_share_a_program(cupy):
    pairs = [pair(seed, 150, 140, 130) for seed in range(8)]

    def work(operands):
        with cupy.cuda.Stream(non_blocking=True):
            return [emulated(cupy, *operands)[0] for _ in range(30)]

    with ThreadPoolExecutor(8) as pool:
        for operands, results in zip(pairs, pool.map(work, pairs), strict=True):
            expected, _ = emulated(np, *operands)
            assert all((each == expected).all() for each in results)


def test_threads_may_race_to_load_a_kernel(cupy, monkeypatch):
    from ozaki.cuda import binaries, compiler, driver

    a, b = pair(4, 70, 90, 300)
    stored, delays = compiler.stored, iter([0, 0.5])

    def late_for_the_second_thread(*variant):
        time.sleep(0.1 + next(delays, 0))
        return stored(*variant)

    monkeypatch.setattr(compiler, "stored", late_for_the_second_thread)
    monkeypatch.setattr(binaries, "_outcomes", {})
    driver._module.cache_clear()
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: emulated(cupy, a, b)[0], range(8)))
    assert all((each == emulated(np, a, b)[0]).all() for each in results)


def test_a_launch_may_be_a_threads_first_call_to_cuda(cupy):
    a, b = pair(3, 70, 90, 300)
    with ozaki.options(**OPTIONS):
        left, right = ozaki.prepare(cupy.asarray(a), "left"), ozaki.prepare(cupy.asarray(b), "right")
        expected, out = ozaki.matmul(left, right).get(), cupy.zeros((70, 90))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ozaki.matmul, left, right, out, fallback="raise", **OPTIONS).result()
    cupy.cuda.Device().synchronize()
    np.testing.assert_array_equal(out.get(), expected)
