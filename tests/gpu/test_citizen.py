"""A product must respect the caller's streams, threads, graphs and memory pool."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import emulated, pair, sample, used

import ozaki

pytestmark = pytest.mark.gpu


def test_work_waits_for_input_on_the_callers_stream(cupy):
    a, b = pair(1, 200, 200, 200)
    expected, _ = emulated(np, a, b)
    with cupy.cuda.Stream(non_blocking=True):
        source, right, late = cupy.asarray(a), cupy.asarray(b), cupy.zeros(a.shape)
        ozaki.matmul(source, right, method="ozaki2")  # This call compiles the kernels.
        busy = cupy.ones(2**25)
        for _ in range(50):
            busy += 1
        late[...] = source
        np.testing.assert_array_equal(
            ozaki.matmul(late, right, method="ozaki2", fallback="raise").get(), expected
        )


def test_threads_share_neither_options_nor_scratch(cupy):
    a, b = pair(2, 150, 140, 130)
    accuracies = ["entrywise", "normwise", "exact", 20, 21, 32, 33, 50]

    def work(accuracy):
        with cupy.cuda.Stream(non_blocking=True), ozaki.options(accuracy=accuracy):
            return [emulated(cupy, a, b)[0] for _ in range(10)]

    with ThreadPoolExecutor(8) as pool:
        for accuracy, results in zip(accuracies, pool.map(work, accuracies), strict=True):
            expected, _ = emulated(np, a, b, accuracy=accuracy)
            assert all((each == expected).all() for each in results)


@pytest.mark.parametrize("size", [2**20, 2**24])
def test_a_captured_graph_replays_on_new_data(cupy, size):
    first, second = pair(3, 200, 150, 300), pair(4, 200, 150, 300, phi=2)
    second[0][7, 3] = np.inf
    with cupy.cuda.Stream(non_blocking=True) as stream:
        (a, b), out = map(cupy.asarray, first), cupy.empty((200, 150))
        options = {"method": "ozaki2", "accuracy": 50, "workspace": cupy.empty(size, "uint8")}
        stream.begin_capture()
        ozaki.matmul(a, b, out, **options)
        graph = stream.end_capture()
        others = [cupy.full(2**power, 7.0) for power in range(6, 21)]
        for left, right in first, second:
            a.set(left), b.set(right)
            graph.launch(stream)
            np.testing.assert_array_equal(
                out.get(), emulated(np, left, right, accuracy=50, fallback="native")[0]
            )
        assert all((each == 7).all() for each in others)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("accuracy", ["entrywise", "normwise"])
@pytest.mark.parametrize(("method", "size"), [("ozaki2", 900_000), ("ozaki2", 2**24), ("ozaki1", 2**24)])
def test_a_captured_proof_keeps_its_promise_on_any_data(cupy, dtype, accuracy, method, size):
    cases = [pair(seed, 70, 66, 300, dtype, phi) for seed, phi in enumerate([0.5, 1.5, 3, 30, 0.5])]
    cases.append((np.triu(cases[0][0], 130), np.triu(cases[0][1])))
    with cupy.cuda.Stream(non_blocking=True) as stream, ozaki.record() as log:
        (a, b), out = map(cupy.asarray, cases[0]), cupy.empty((70, 66), dtype)
        options = {"method": method, "accuracy": accuracy, "workspace": cupy.empty(size, "uint8")}
        stream.begin_capture()
        ozaki.matmul(a, b, out, **options)
        graph = stream.end_capture()
        assert log[0].method == method and "captured" in log[0].reason
        for number, (left, right) in enumerate(cases):
            a.set(left), b.set(right)
            graph.launch(stream)
            # Harder data has repaired entries, which have only the BLAS's bound.
            is_easy = accuracy == "normwise" or number in (0, 4)
            assert used(out.get()[::3], left[::3], right, accuracy, None if is_easy else 302) <= 1
            if number == 4 and (accuracy, method) == ("entrywise", "ozaki2"):
                np.testing.assert_array_equal(out.get(), emulated(np, left, right)[0])
        a[5, 5] = np.nan
        graph.launch(stream)
        assert np.isnan(out.get()).sum(axis=1).tolist() == [66 * (row == 5) for row in range(70)]


def test_a_product_that_must_wait_refuses_capture(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        (a, b), out = map(cupy.asarray, pair(5, 20, 20, 20)), cupy.empty((20, 20))
        ozaki.matmul(a, b, out, method="ozaki2")
        stream.begin_capture()
        try:
            with pytest.raises(RuntimeError, match="CUDA graph"):
                ozaki.matmul(a, b, out, method="ozaki2")
        finally:
            stream.end_capture()


@pytest.mark.parametrize("phi", [0.5, 2])
def test_the_reported_workspace_is_the_pools_peak(cupy, monkeypatch, phi):
    a, b = map(cupy.asarray, pair(6, 300, 200, 400, phi=phi))
    out = cupy.empty((300, 200))
    pool = cupy.get_default_memory_pool()
    allocate = cupy.cuda.alloc
    seen = []

    def watched(size):
        memory = allocate(size)
        seen.append(pool.used_bytes())
        return memory

    monkeypatch.setattr(cupy.cuda, "alloc", watched)
    before = pool.used_bytes()
    with ozaki.record() as log:
        ozaki.matmul(a, b, out, method="ozaki2")
    assert log[0].workspace == max(seen) - before
    assert pool.used_bytes() == before


def test_a_full_pool_means_smaller_blocks_and_then_a_clean_error(cupy):
    left, right = pair(7, 500, 500, 500)
    expected, report = emulated(cupy, left, right)
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        a, b, out = cupy.asarray(left), cupy.asarray(right), cupy.zeros((500, 500))
        pool.set_limit(pool.total_bytes() + 200_000)
        with pytest.raises(MemoryError):
            ozaki.matmul(a, b, out, method="ozaki2")
        assert not out.get().any()
        pool.set_limit(pool.used_bytes() + report.workspace // 3)
        ozaki.matmul(a, b, out, method="ozaki2", fallback="raise")
    np.testing.assert_array_equal(out.get(), expected)


def test_a_card_without_a_kernel_goes_native_and_says_why(cupy, pretend):
    pretend(capability=(7, 5))
    a, b = pair(8, 20, 20, 20)
    c, report = emulated(cupy, a, b, fallback="native")
    assert report.method == "native"
    assert "no INT8 kernel" in report.reason
    np.testing.assert_allclose(c, a @ b, rtol=0, atol=1e-13)


def test_later_processes_compile_nothing(tmp_path):
    script = (
        "import numpy, ozaki; a = numpy.ones((9, 9)) / 3; ozaki.matmul(a, a, method='ozaki2', device='cuda')"
    )
    environment = {**os.environ, "OZAKI_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    processes = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    no_compiler = "from ozaki.cuda import compiler; compiler.build = None; "
    subprocess.run([sys.executable, "-c", no_compiler + script], env=environment, check=True)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float32, complex])
def test_a_repeated_native_call_takes_new_data_and_heeds_overlap(cupy, order, dtype):
    for seed in range(3):
        a, b = pair(seed, 30, 30, 30, dtype)
        left, right, out = (cupy.asarray(x, order=order) for x in (a, b, b))
        with ozaki.record() as log:
            ozaki.einsum("ik,kj->ij", left, right, out=out, alpha=seed + 1, beta=seed)
            ozaki.einsum("ik,kj->ij", left, right, out=left)
        assert [report.method for report in log] == ["native"] * 2
        np.testing.assert_allclose(out.get(), (seed + 1) * a @ b + seed * b, rtol=0, atol=1e-4)
        np.testing.assert_allclose(left.get(), a @ b, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("left", "right"),
    [((9, 9), (9, 9)), ((9,), (9, 5)), ((9,), (9,)), ((3, 4, 9), (9, 5)), ((4, 9), (2, 9, 1))],
)
def test_a_repeated_matmul_heeds_layout_type_and_options(cupy, left, right):
    rng = np.random.default_rng(9)
    for dtype, order, method in itertools.product(
        [float, int, complex], "CF", ["auto", "auto", "ozaki2"] * 2
    ):
        a, b = (9 * sample(rng, left, np.result_type(dtype, float))).astype(dtype), sample(rng, right)
        with ozaki.record() as log:
            c = ozaki.matmul(cupy.asarray(a, order=order), cupy.asarray(b), method=method)
        assert [report.method for report in log] == [method.replace("auto", "native")]
        assert (c.shape, c.dtype) == ((a @ b).shape, (a @ b).dtype)
        np.testing.assert_allclose(c.get(), a @ b, rtol=0, atol=1e-12)


def test_a_workspace_that_overlaps_an_operand_is_refused(cupy):
    buffer = cupy.ones((400, 400))
    with pytest.raises(ValueError, match="overlaps"):
        ozaki.matmul(buffer[:9], cupy.ones((400, 9)), method="ozaki2", workspace=buffer)
    assert (buffer == 1).all()


@pytest.mark.parametrize("method", ["ozaki2", "native"])
def test_a_captured_call_keeps_its_copies_in_its_workspace(cupy, method):
    """The call copies one operand because `out` overlaps it, and the other because it holds integers."""
    values = np.random.default_rng(10).integers(-9, 9, (60, 60))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, b = cupy.asarray(values, float), cupy.asarray(values)
        options = {"method": method, "accuracy": 50, "workspace": cupy.empty(2**21, "uint8")}
        ozaki.matmul(a.copy(), b, bias=1.0, **options)
        stream.begin_capture()
        ozaki.matmul(a, b, a, bias=1.0, **options)
        graph = stream.end_capture()
        others = [cupy.full(2**power, 7.0) for power in range(6, 18) for _ in range(4)]
        graph.launch(stream)
        np.testing.assert_array_equal(a.get(), values @ values + 1)
        assert all((each == 7).all() for each in others)


def test_a_native_call_gives_the_same_bits_however_often_it_was_made(cupy):
    rng = np.random.default_rng(11)
    for m, n, k in [(1, 322, 241), *rng.integers(1, 400, (20, 3)).tolist()]:
        a, b = (
            cupy.asarray(sample(rng, (2 * x, 2 * y)), order=rng.choice(["C", "F"]))
            for x, y in ((m, k), (k, n))
        )
        a, b = a[:m, 1 : k + 1], b[:: rng.choice([-2, 2]), :n]
        first, *later = (ozaki.matmul(a, b, accuracy=20).get() for _ in range(3))
        assert all((first == each).all() for each in later)
