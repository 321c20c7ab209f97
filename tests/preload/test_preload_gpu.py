"""Programs that call cuBLAS and cuSOLVER, or whose host products go to the GPU."""

import importlib.util
import json
import re
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
TORCH = """
        import torch

        torch.set_default_device("cuda")
        torch.set_default_dtype(torch.float64)
"""


def test_every_symbol_agrees_with_its_original(runner):
    from cuda.pathfinder import load_nvidia_dynamic_lib

    libraries = [load_nvidia_dynamic_lib(name).abs_path for name in ("cublas", "cublasLt", "cusolver")]
    script = Path(__file__).parent / "programs" / "every_symbol.py"
    done = runner.run(
        "--method", "ozaki2", "--accuracy", "normwise", sys.executable, script, "cuda", *libraries
    )
    calls = json.loads(done.output)
    assert sum(calls.values()) == 3 * 30 + 16 + 24 + 4 + 16
    assert (done.counts, done.warnings) == ({name: (count, count) for name, count in calls.items()}, [])


@needs_torch
def test_pytorchs_products_are_exact_on_any_stream_and_in_the_backward_pass(runner):
    path = runner.script(
        TORCH
        + """
        row, ones = torch.tensor([[1e16, 1, -1e16]] * 4), torch.ones(3, 4)
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros(4, 3)
            torch.cuda._sleep(200_000_000)
            late += row
            assert (late @ ones == 1).all() and ((late * 1j) @ (ones + 0j) == 1j).all()
        torch.cuda.synchronize()
        assert (torch.bmm(torch.stack([row, 2 * row]), torch.stack([ones, ones]))[1] == 2).all()
        bias = torch.arange(4.0)
        assert (torch.nn.functional.linear(row, ones.T.contiguous(), bias) == bias + 1).all()
        x = torch.ones(4, 4, requires_grad=True)
        (x @ row).backward(torch.ones(4, 3))
        assert (x.grad == 1).all()
    """
    )
    done = runner.run("--accuracy", "exact", sys.executable, path)
    assert (done.counts, done.warnings) == ({"dgemm": (5, 5), "zgemm": (1, 1)}, [])


def test_a_repeated_solve_runs_from_a_trace_with_the_same_bits(runner):
    path = runner.script("""
        import cupy
        import cupyx.scipy.linalg as linalg
        from ozaki.cuda.replay import Replay

        runs, run_python = [], Replay.run_python
        Replay.run_python = lambda self, *given: runs.append(given[-1]) or run_python(self, *given)

        def solved(seed, scale=1):
            g = cupy.random.default_rng(seed).standard_normal((200, 200))
            a = (g + g.T + 100 * cupy.eye(200)) * scale
            lu, pivots = linalg.lu_factor(a)
            results = lu, pivots, cupy.linalg.cholesky(a), linalg.solve_triangular(a, g * scale, lower=True)
            assert abs(cupy.tril(a / scale) @ results[-1] - g).max() < 1e-6
            return [each.get().tobytes() for each in results]

        first = solved(0)
        assert solved(1) != first == solved(0)
        assert [type(queue).__name__ for queue in runs] == ["Queue"] * 3 + ["Tracer"] * 3
        solved(2, scale=2.0**-1000)
        assert "Resumer" in [type(queue).__name__ for queue in runs] and solved(0) == first
    """)
    done = runner.run("--method", "ozaki2", sys.executable, path)
    assert [done.counts[name] for name in ("dgetrf", "dpotrf", "dtrsm")] == [(5, 5)] * 3


@needs_torch
def test_a_graph_and_a_full_card_run_as_before(runner):
    path = runner.script(
        TORCH
        + """
        a, b, out = torch.rand(4096, 4096), torch.rand(4096, 4096), torch.empty(4096, 4096)
        right = a @ b
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            c = a @ b
        graph.replay()
        assert torch.allclose(c, right, rtol=1e-12)
        small = torch.rand(64, 64)
        small @ small

        import cupy
        from ozaki.cuda import stream_pool

        def refuse(*_):
            raise cupy.cuda.runtime.CUDARuntimeError(2)

        stream_pool.Allocation = refuse  # other tests share the card, so it only seems full
        assert torch.allclose(torch.mm(a, b, out=out), right, rtol=1e-12)
    """
    )
    done = runner.run(sys.executable, path)
    assert (done.counts, done.warnings) == ({"dgemm": (4, 1)}, [])


HOST = """
        import os
        import numpy as np

        a, b = np.random.default_rng(0).integers(-9, 9, (2, 4096, 4096)).astype(float)

        def is_right(*_):
            return bool(((a @ b).sum(1) == np.einsum("ik,k", a, b.sum(1))).all())
"""


def test_host_calls_leave_cuda_to_the_program_and_its_children(runner):
    path = runner.script(
        HOST
        + """
        import multiprocessing

        def on_gpu(_):
            import cupy

            return int(cupy.arange(4).sum())

        def solves(_):
            dominant = a + 999 * np.eye(4096)
            return np.allclose(np.linalg.solve(dominant, dominant), np.eye(4096))

        assert is_right() and is_right() and is_right()  # The later calls use pinned memory.
        assert "libcuda" not in open("/proc/self/maps").read()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert [pool.map(each, [0]) for each in (is_right, solves, on_gpu)] == [[True], [True], [6]]
    """
    )
    done = runner.run(path)
    assert (done.counts["dgemm"], done.counts["dgesv"][0], done.warnings) == ((4, 4), 1, [])
    assert "on cpu" not in done.errors


def test_interval_arithmetic_keeps_its_enclosures_and_numpy_its_overflow(runner):
    path = runner.script(
        HOST
        + """
        import ctypes, platform
        import pytest

        down, up = (0x400, 0x800) if platform.machine() == "x86_64" else (0x800000, 0x400000)
        x, y, bounds = np.eye(2560), np.ones((2560, 2560)), []
        x[:, 0] += 2.0**-60
        for mode in down, up, 0:
            ctypes.CDLL("libm.so.6").fesetround(mode)
            bounds.append((x @ y)[5, 5])
        assert bounds == [1, 1 + 2.0**-52, 1]
        with np.errstate(over="raise"), pytest.raises(FloatingPointError):
            (1e200 * a) @ (1e200 * b)
    """
    )
    done = runner.run("taskset", "-c", "0", sys.executable, path, OPENBLAS_NUM_THREADS="1")
    assert done.counts["dgemm"][0] == 4 and "directed rounding" in done.errors
    assert re.search(r"4096×4096×4096 +float64 +\w+ on cuda", done.errors)


@needs_torch
def test_host_calls_in_a_capture_after_a_reset_and_on_a_late_thread(runner):
    path = runner.script(
        HOST
        + """
        import threading, torch
        from cuda.bindings import runtime
        from scipy.linalg.blas import dsymm

        def late():
            threading.main_thread().join()
            c = dsymm(1.0, np.ones((4096, 4096)), b, 1.0, np.asfortranarray(a), overwrite_c=1)
            print((c == a + b.sum(0)).all(), flush=True)
            runtime.cudaDeviceReset()
            print(is_right(), flush=True)
            os._exit(0)  # PyTorch could not clean up after the reset.

        x = torch.zeros(4, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x += 1
            assert is_right()
        graph.replay()
        assert x.sum() == 4
        threading.Thread(target=late).start()
    """
    )
    done = runner.run(path)
    assert (done.output, done.warnings) == ("True\nTrue\n", [])
    assert (done.counts["dgemm"], done.counts["dsymm"][0]) == ((2, 2), 1) and "on cpu" not in done.errors


def test_four_ranks_share_one_card(runner):
    path = runner.script(HOST + "        assert is_right() and is_right()")
    done = runner.run(
        "sh", "-c", 'for _ in 1 2 3 4; do "$0" "$1" && echo ok & done; wait', sys.executable, path
    )
    assert (done.output, done.counts, done.summary["processes"]) == ("ok\n" * 4, {"dgemm": (8, 8)}, 4)


@pytest.mark.parametrize(("is_warm", "is_dry"), [(False, False), (True, False), (False, True)])
def test_a_call_behind_a_gate_that_the_program_opens_next_is_passed_on(runner, is_warm, is_dry):
    path = runner.script(f"""
        import ctypes
        import cupy, cupyx, numpy
        from cuda.bindings import driver
        from cupy.cuda import device
        from cupy_backends.cuda.libs import cublas

        a, c, gate = cupy.ones((4096, 4096)), cupy.ones((4096, 4096)), cupyx.zeros_pinned(1, "u4")
        one, stream = numpy.ones(1), cupy.cuda.Stream(non_blocking=True)

        def add_product(n):
            handle, matrix, scalar = device.get_cublas_handle(), (a.data.ptr, n), one.ctypes.data
            cublas.dgemm(handle, 0, 0, n, n, n, scalar, *matrix, *matrix, scalar, c.data.ptr, n)

        cupy.cuda.Device().synchronize()
        with stream:
            # cuBLAS may itself wait when it first loads a kernel, so its own is used once before the gate.
            inside = ctypes.CDLL(None).ozaki_set_inside
            inside({not is_warm}), add_product(4096), inside(True), add_product(4096), inside(False)
            for turn in 1, 2:
                assert not driver.cuStreamWaitValue32(stream.ptr, gate.ctypes.data, turn, 0)[0]
                add_product(4096)
                gate[0] = turn
            stream.synchronize()
            add_product(4096)
            assert (c == 1 + 5 * 4096).all()
    """)
    done = runner.run(*["--dry-run"] * is_dry, path)
    assert (done.counts, done.warnings) == ({"dgemm": (3 + is_warm, 0 if is_dry else 1 + is_warm)}, [])
    assert (" of the data" if is_dry else "stayed blocked") in done.errors


def test_idle_scratch_goes_back_to_the_card(runner):
    path = runner.script("""
        import time
        import cupy
        from cupy.cuda import runtime

        a = cupy.ones((4096, 4096))
        for stream in cupy.cuda.Stream.null, cupy.cuda.Stream():
            with stream:
                c = a @ a
        from ozaki.cuda import stream_pool

        def reserved():
            return runtime.memPoolGetAttribute(stream_pool.of(0), runtime.cudaMemPoolAttrReservedMemCurrent)

        busy, deadline = reserved(), time.monotonic() + 30
        while reserved() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert busy > 2**28 and not reserved()
        assert ((a @ a) == 4096).all()
    """)
    assert runner.run(path).counts == {"dgemm": (3, 3)}


def test_a_failure_in_cublass_first_interface_restores_what_it_overwrote(runner):
    path = runner.script("""
        import ctypes
        import cupy
        from cuda.pathfinder import load_nvidia_dynamic_lib
        from ozaki.api import level3

        def failing(*arguments, gemm=level3.gemm, **named):
            result = gemm(*arguments, **named)
            if "execute" not in named:
                raise RuntimeError("planted")
            return result

        level3.gemm, a, c = failing, cupy.ones((64, 64)), cupy.ones((64, 64))
        ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path).cublasInit()
        no, one = ctypes.c_char(b"N"), ctypes.c_double(1)
        left, result = ((ctypes.c_void_p(x.data.ptr), 64) for x in (a, c))
        ctypes.CDLL(None).cublasDgemm(no, no, 64, 64, 64, one, *left, *left, one, *result)
        assert (c == 65).all()
    """)
    done = runner.run("--method", "ozaki2", path)
    assert done.counts == {"dgemm": (1, 0)} and "planted" in done.warnings[0]


@needs_torch
def test_a_batch_that_shares_both_factors_keeps_each_members_addend(runner):
    path = runner.script(
        TORCH
        + """
        a, b, c = torch.ones(8, 9), torch.ones(9, 7), torch.arange(3.0)[:, None, None].repeat(1, 8, 7)
        assert (torch.baddbmm(c, a.expand(3, 8, 9), b.expand(3, 9, 7)) == c + 9).all()
    """
    )
    assert runner.run("--method", "ozaki2", path).counts == {"dgemm": (1, 1)}


@needs_torch
def test_a_dry_run_has_the_gpus_time_and_a_forecast(runner):
    path = runner.script(
        TORCH
        + """
        a = torch.rand(8192, 8192)
        for _ in range(21):
            a @ a
        torch.cuda.synchronize()
    """
    )
    done = runner.run("--dry-run", path)
    assert done.counts == {"dgemm": (21, 0)} and "Estimated saving" in done.errors
    # The host queues these at once, but no card has the 100 TFLOPS that would finish them sooner than this.
    assert done.summary["routines"]["dgemm"]["seconds"] > 21 * 2 * 8192**3 / 100e12
    assert " of the data" in done.errors and done.summary["forecast"]["entrywise"] > 0


def test_the_forecast_and_the_verdict_follow_the_data_on_the_gpu(runner):
    path = runner.script("""
        import sys
        import cupy

        sites = cupy.arange(4096)
        a = cupy.random.default_rng(0).standard_normal((4096, 8192)).view(complex)
        a *= cupy.exp(-abs(sites[:, None] - sites) * float(sys.argv[1]))
        with cupy.cuda.Stream():
            print({complex((a @ a).sum()) for _ in range(30)})
    """)
    dry = runner.run_alike(sys.executable, path, "0.07", options=["--dry-run"])
    forecast = dry.summary["forecast"]
    assert forecast["entrywise"] < 0.1 * forecast["normwise"] and forecast["normwise"] > 0
    assert re.search("zgemm +the data is too hard", dry.errors)
    done = runner.run(path, "0", OZAKI_CACHE_DIR=str(runner.folder / "empty"))
    assert done.summary["compile_seconds"] > 0 and "Compiling took" in done.errors
    assert float(re.search(r"(\S+) +\S+ +30 +4096×4096×4096", done.errors)[1]) != 0


FORCED = "--method", "ozaki2", "--accuracy", "normwise"
# These check the results of PyTorch or CuPy on the host, where the script's own calls are not counted.
CHECKS = """
        import ctypes
        import numpy as np

        def checked(test):
            def uncounted(*arrays):
                arrays = [x.get() if hasattr(x, "get") else x.cpu().resolve_conj().numpy() for x in arrays]
                ctypes.CDLL(None).ozaki_set_inside(True)
                for actual, right in test(*arrays):
                    assert np.linalg.norm(actual - right) <= 1e-11 * np.linalg.norm(right)
                ctypes.CDLL(None).ozaki_set_inside(False)

            return uncounted

        def orthonormal(q):
            return q.conj().T @ q, np.eye(q.shape[1])

        @checked
        def check_qr(a, q, r):
            return orthonormal(q), (q @ np.triu(r), a)

        @checked
        def check_svd(a, u, s, vh):
            return orthonormal(u), orthonormal(vh.conj().T), (u[:, : len(s)] * s @ vh[: len(s)], a)

        @checked
        def check_singular_values(a, s):
            return [(s, np.linalg.svd(a, compute_uv=False))]

        @checked
        def check_eigh(a, w, x):
            return orthonormal(x), (a @ x, x * w), (w, np.sort(w))

        def random(rows, columns, dtype=float):
            parts = np.random.default_rng(0).standard_normal((2, rows, columns))
            return parts[0] + 1j * parts[1] if dtype is complex else parts[0]
"""
LIBRARIES = [
    pytest.param("import torch as xp; on_gpu = lambda a: xp.tensor(a, device='cuda')", marks=needs_torch),
    "import cupy as xp; on_gpu = xp.array",
]
in_both_libraries = pytest.mark.parametrize("library", LIBRARIES, ids=["torch", "cupy"])


def test_every_decomposition_of_cusolver_agrees_with_its_original(runner):
    from cuda.pathfinder import load_nvidia_dynamic_lib

    script = Path(__file__).parent / "programs" / "every_decomposition.py"
    done = runner.run(*FORCED, sys.executable, script, "cuda", load_nvidia_dynamic_lib("cusolver").abs_path)
    calls = json.loads((runner.folder / "calls.json").read_text())
    assert len(calls) == 4 * 5
    assert (done.counts, done.warnings) == ({name: tuple(counts) for name, counts in calls.items()}, [])


@in_both_libraries
@pytest.mark.parametrize("dtype", ["float", "complex"])
def test_qr_svd_and_eigh_are_taken_when_emulation_is_forced(runner, library, dtype):
    path = runner.script(f"""{CHECKS}
        {library}
        tall, wide, square = (on_gpu(random(*shape, {dtype})) for shape in ((150, 40), (40, 70), (70, 70)))
        for a, mode in (tall, "reduced"), (tall, "complete"), (wide, "reduced"):
            check_qr(a, *xp.linalg.qr(a, mode))
        for a, full in (tall, False), (tall, True), (wide, False), (wide, True):
            check_svd(a, *xp.linalg.svd(a, full))
        is_torch = xp.__name__ == "torch"
        s = xp.linalg.svdvals(tall) if is_torch else xp.linalg.svd(tall, compute_uv=False)
        check_singular_values(tall, s)
        check_svd(wide, *xp.linalg.svd(wide, False, **({{"driver": "gesvd"}} if is_torch else {{}})))
        hermitian = square + square.conj().T
        check_eigh(hermitian, *xp.linalg.eigh(xp.tril(hermitian), "L"))
        check_eigh(hermitian, *xp.linalg.eigh(xp.triu(hermitian), "U"))
    """)
    done = runner.run(*FORCED, sys.executable, path)
    names = "dgeqrf dorgqr dgesvd dsyevd" if dtype == "float" else "zgeqrf zungqr zgesvd zheevd"
    assert done.counts == dict(zip(names.split(), [(3, 3), (3, 3), (6, 6), (2, 2)], strict=True))
    assert not done.warnings and "passed on" not in done.errors


@in_both_libraries
@pytest.mark.parametrize("options", [(), ("--dry-run",)], ids=["default", "dry"])
def test_large_decompositions_are_listed_once_by_name(runner, library, options):
    path = runner.script(f"""{CHECKS}
        {library}
        tall, square = on_gpu(random(16384, 2048)), on_gpu(random(2048, 2048))
        check_qr(tall, *xp.linalg.qr(tall))
        check_svd(square, *xp.linalg.svd(square))
        check_eigh(square + square.T, *xp.linalg.eigh(square + square.T))
    """)
    done = runner.run(*options, sys.executable, path, OPENBLAS_NUM_THREADS="8")
    assert {name: calls for name, (calls, _) in done.counts.items()} == dict.fromkeys(
        ("dgeqrf", "dorgqr", "dgesvd", "dsyevd"), 1
    )
    assert not done.warnings and all(x["seconds"] > 0 for x in done.summary["routines"].values())
    if options:
        assert not any(emulated for _, emulated in done.counts.values()) and "Estimated saving" in done.errors
    else:
        assert not re.search("(dgeqrf|dgesvd) .*(passed on|own routine|too small|its own check)", done.errors)


def test_a_graded_or_infinite_matrix_gets_cusolvers_own_result(runner):
    path = runner.script("""
        import cupy, numpy

        a = cupy.array(numpy.random.default_rng(0).standard_normal((512, 512)))
        print(cupy.linalg.svd(a * cupy.logspace(0, -30, 512), compute_uv=False)[-3:].get())
        a[3, 3] = numpy.inf
        print(bool(cupy.isfinite(cupy.linalg.qr(a, "r")).all()))
    """)
    done = runner.run_alike(sys.executable, path, options=())
    assert (done.counts, done.warnings) == ({"dgesvd": (1, 0), "dgeqrf": (1, 0)}, [])
    assert "graded" in done.errors


def test_a_decomposition_that_fails_late_leaves_the_matrix_to_the_original(runner):
    path = runner.script(f"""{CHECKS}
        import cupy
        from ozaki.linalg import geqrf

        def failing(a, factor=geqrf.factor):
            factor(a)
            raise RuntimeError("planted")

        geqrf.factor, a = failing, cupy.array(random(150, 40))
        check_qr(a, *cupy.linalg.qr(a))
    """)
    done = runner.run(*FORCED, path)
    assert done.counts["dgeqrf"][0] == 1 and "planted" in done.warnings[0]


def test_gesvdjs_residual_and_sweeps_are_those_of_the_latest_call(runner):
    path = runner.script("""
        import cupy, numpy
        from cupy.cuda import device
        from cupy_backends.cuda.libs import cusolver

        handle, parameters = device.get_cusolver_handle(), cusolver.createGesvdjInfo()
        for n in 40, 8, 40:  # An order of 8 is never taken.
            a, u, v = cupy.array(numpy.random.default_rng(0).standard_normal((3, n, n)))
            s, info = cupy.empty(n), cupy.empty(1, "i")
            matrices = a.data.ptr, n, s.data.ptr, u.data.ptr, n, v.data.ptr, n
            work = cupy.empty(cusolver.dgesvdj_bufferSize(handle, 1, 0, n, n, *matrices, parameters))
            workspace = work.data.ptr, work.size
            cusolver.dgesvdj(handle, 1, 0, n, n, *matrices, *workspace, info.data.ptr, parameters)
            cupy.cuda.Device().synchronize()
            assert info == 0 and cusolver.xgesvdjGetResidual(handle, parameters) < 1e-10
            assert (cusolver.xgesvdjGetSweeps(handle, parameters) > 0) == (n == 8)
        cusolver.destroyGesvdjInfo(parameters)
    """)
    done = runner.run(*FORCED, path)
    assert done.counts["dgesvd"][0] == 3 and done.counts["dgesvd"][1] >= 2 and not done.warnings


def test_large_decompositions_of_host_arrays_go_to_the_gpu(runner):
    path = runner.script(f"""{CHECKS}
        import scipy.linalg

        a = random(3072, 3072)
        hermitian = a + a.T
        found = np.linalg.qr(a), np.linalg.svd(a), np.linalg.eigh(hermitian), scipy.linalg.eigh(hermitian)
        ctypes.CDLL(None).ozaki_set_inside(True)
        (q, r), (u, s, vh), *pairs = found
        assert np.allclose(q @ r, a) and np.allclose(u * s @ vh, a)
        assert all(np.allclose(x * w @ x.T, hermitian) for w, x in pairs)
    """)
    done = runner.run(path, OPENBLAS_NUM_THREADS="8")
    assert done.counts.keys() == {"dgeqrf", "dorgqr", "dgesdd", "dsyevd", "dsyevr"} and not done.warnings
    assert not re.search("on cpu +d(gesdd|syev)", done.errors)
