"""With `method="auto"`, a product succeeds whenever the native one would."""

import os
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
from oracle import check, emulated, pair

import ozaki
from ozaki.core.context import KernelError
from ozaki.cuda import binaries, compiler
from ozaki.engine import outcomes

pytestmark = pytest.mark.gpu

SIZE = 3072  # This is large enough for "auto" to emulate.


@pytest.fixture
def whole_numbers(cupy):
    a, b = cupy.random.default_rng(1).integers(-99, 99, (2, SIZE, SIZE)).astype(float)
    return a, b, a @ b


def auto(*operands):
    """Returns the product and its report, with the method left to ozaki."""
    with ozaki.record() as log:
        return ozaki.matmul(*operands), log[0]


@pytest.mark.parametrize("spare", [0, 2**20, 2**23])
def test_a_pool_at_its_limit_means_native(cupy, whole_numbers, spare):
    a, b, expected = whole_numbers
    pool = cupy.cuda.MemoryPool()
    out = cupy.empty((SIZE, SIZE))
    assert auto(a, b, out)[1].method == "ozaki2"
    pool.set_limit(spare + 1)
    out.fill(0)
    with cupy.cuda.using_allocator(pool.malloc):
        _, report = auto(a, b, out)
    assert report.method == "native" and "memory" in report.reason
    assert (out == expected).all()


def test_an_allocator_may_raise_anything(cupy):
    left, right = pair(1, 500, 500, 500)
    expected, report = emulated(cupy, left, right)
    a, b, out = cupy.asarray(left), cupy.asarray(right), cupy.zeros((500, 500))
    allocate = cupy.cuda.get_allocator()

    def stingy(size):
        if size > report.workspace // 3:
            raise RuntimeError("no")
        return allocate(size)

    with cupy.cuda.using_allocator(stingy):
        ozaki.matmul(a, b, out, method="ozaki2", fallback="raise")
    np.testing.assert_array_equal(out.get(), expected)


def test_a_workspace_in_which_tiling_would_lose_means_native(cupy, whole_numbers):
    a, b, expected = whole_numbers
    with ozaki.options(workspace=2**22):
        c, report = auto(a, b)
    assert report.method == "native" and "this workspace" in report.reason
    assert (c == expected).all()


def test_a_kernel_that_does_not_compile_means_native_and_one_warning(monkeypatch, whole_numbers):
    from ozaki.cuda import driver

    def broken(*_):
        raise KernelError("NVRTC 9.9 cannot compile this\nat length")

    a, b, expected = whole_numbers
    monkeypatch.setattr(compiler, "stored", lambda *_: None)
    monkeypatch.setattr(compiler, "cubin", broken)
    monkeypatch.setattr(binaries, "_outcomes", {})
    monkeypatch.setattr(driver, "_module", driver._module.__wrapped__)
    monkeypatch.setattr(outcomes, "_warned", threading.Lock())
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        results = [auto(a, b), auto(a, b.T.copy().T)]
    assert [("NVRTC 9.9" in str(each.message)) for each in heard] == [True]
    for c, report in results:
        assert (report.method, report.reason.partition(";")[0]) == ("native", "NVRTC 9.9 cannot compile this")
        assert (c == expected).all()
    with pytest.raises(RuntimeError, match=r"NVRTC 9\.9"):
        ozaki.matmul(a, b, method="ozaki2")


def test_host_arrays_on_a_full_card_stay_on_the_cpu(monkeypatch, cupy):
    monkeypatch.setattr(cupy.cuda.runtime, "memGetInfo", lambda: (2**21, 2**36))
    cupy.get_default_memory_pool().free_all_blocks()
    monkeypatch.setattr(
        "ozaki.engine.product.LEAST_FREE", cupy.get_default_memory_pool().free_bytes() + 2**22
    )
    a, b = pair(2, 300, 300, 300)
    with ozaki.options(device="cuda"):
        c, report = auto(a, b)
    assert (report.method, report.device) == ("native", "cpu") and "memory" in report.reason
    check(c[:5, :5], report, a[:5], b[:, :5])


def test_the_scratch_of_host_arrays_goes_back(monkeypatch, cupy):
    monkeypatch.setattr("ozaki.cuda.context.MOST_KEPT", 2**20)
    (pool := cupy.get_default_memory_pool()).free_all_blocks()
    before = pool.total_bytes()
    with ozaki.record() as log:
        ozaki.matmul(*pair(3, 1500, 1500, 200), method="ozaki2", device="cuda")
    assert log[0].workspace > 2**25 and pool.total_bytes() <= before


def test_native_is_fp64_whatever_the_environment():
    """Emulated with a few bits, as these variables ask of cuBLAS, the product would be far off."""
    script = """if True:
        import cupy, numpy, ozaki
        a = numpy.random.default_rng(0).standard_normal((1024, 1024))
        for x, tolerance in (a, 1e-11), (a + 1j * a.T, 1e-11), (a.astype("f"), 1e-3):
            assert abs(ozaki.matmul(cupy.asarray(x), x, method="native").get() - x @ x).max() < tolerance
    """
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "CUBLAS_EMULATE_DOUBLE_PRECISION": "1",
        "CUBLAS_EMULATION_STRATEGY": "eager",
        "CUBLAS_FIXEDPOINT_EMULATION_MANTISSA_BIT_COUNT": "15",
    }
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
