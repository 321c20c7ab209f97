import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from api_helpers import assert_equal, emulated, host, integers, normal

import ozaki
from ozaki.core.settings import Settings, process_wide, resolve


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in Settings._fields:
        monkeypatch.delenv(f"OZAKI_{name.upper()}", raising=False)


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_each_source_beats_the_one_below_and_leaves_other_options_alone(monkeypatch):
    assert resolve({}) == Settings("entrywise", "auto", "native", None, None, "auto")
    monkeypatch.setenv("OZAKI_ACCURACY", "20")
    monkeypatch.setenv("OZAKI_MAX_BITS", "60")
    with process_wide({"accuracy": 30, "method": "ozaki1"}):
        assert resolve({}) == Settings(30, "ozaki1", max_bits=60)
        with ozaki.options(accuracy=40, fallback="warn"), ozaki.options(device="cpu"):
            assert resolve({}) == Settings(40, "ozaki1", "warn", 60, None, "cpu")
            assert resolve({"accuracy": 50, "max_bits": None}) == Settings(50, "ozaki1", "warn", device="cpu")
    assert resolve({}) == Settings(20, max_bits=60)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("accuracy", " normwise ", "normwise"),
        ("accuracy", "", "entrywise"),
        ("method", "ozaki2", "ozaki2"),
        ("fallback", "raise", "raise"),
        ("max_bits", "None", None),
        ("workspace", "2e9", 2_000_000_000),
        ("device", "cuda:1", "cuda:1"),
    ],
)
def test_environment_variables(name, text, value, monkeypatch):
    monkeypatch.setenv(f"OZAKI_{name.upper()}", text)
    assert getattr(resolve({}), name) == value


def test_a_bad_environment_variable_is_named(monkeypatch):
    monkeypatch.setenv("OZAKI_METHOD", "fast")
    with pytest.raises(ValueError, match=r"OZAKI_METHOD.*\"ozaki2\".*not 'fast'"):
        ozaki.matmul(np.eye(2), np.eye(2))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("accuracy", ["high", "32", 7, 107, 32.5, True, None, [32]]),
        ("method", ["ozaki", 2, None, np.array(["auto", "auto"])]),
        ("fallback", ["ignore", False]),
        ("max_bits", [0, -1, 1.5, "60", True]),
        ("workspace", [-1, 0.5, "1GB", float("inf"), np.zeros(8, "uint8"), bytearray(8)]),
        ("device", ["gpu", "cuda:", "cuda:-1", "cuda:0\n", 0]),
    ],
)
def test_a_bad_value_names_the_option_and_what_it_takes(name, values):
    for value in values:
        with pytest.raises(ValueError, match=f"^{name} must be .* or .*, not "):
            ozaki.matmul(np.eye(2), np.eye(2), **{name: value})
        with pytest.raises(ValueError, match=f"^{name} must be"), ozaki.options(**{name: value}):
            pass


def test_numpy_integers_are_numbers():
    assert type(resolve({"accuracy": np.int32(32)}).accuracy) is int


@pytest.mark.parametrize("other", [{"method": "native"}, {"max_bits": 60}])
def test_exact_excludes_what_would_round(other):
    with ozaki.options(**other), pytest.raises(ValueError, match=f"exact.*{next(iter(other))}"):
        ozaki.matmul(np.eye(2), np.eye(2), accuracy="exact")


def test_blocks_are_undone_by_an_error():
    with pytest.raises(KeyError), process_wide({"method": "native"}), ozaki.options(accuracy=32):
        raise KeyError
    assert resolve({}) == Settings()


def test_only_process_wide_options_reach_other_threads():
    with ozaki.options(accuracy=32), process_wide({"method": "ozaki2"}), process_wide({"fallback": "raise"}):
        assert on_another_thread(lambda: resolve({})) == Settings(method="ozaki2", fallback="raise")


def test_process_wide_blocks_may_end_out_of_order():
    first, second = process_wide({"accuracy": 20, "method": "ozaki2"}), process_wide({"accuracy": 30})
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert resolve({}) == Settings(30)
    assert resolve({}) == Settings()


def test_tasks_keep_their_own_options():
    async def task(bits):
        with ozaki.options(accuracy=bits):
            await asyncio.sleep(0)
            return resolve({}).accuracy

    async def both():
        return await asyncio.gather(task(20), task(30))

    assert asyncio.run(both()) == [20, 30]


def test_eight_threads_get_what_they_would_alone(device, xp):
    a, budgets = xp.asarray(normal(0, (24, 24))), [20, 21, 22, 23] * 2
    barrier = threading.Barrier(len(budgets))

    def work(bits, wait=barrier.wait):
        with emulated(device, accuracy=bits) as log:
            wait(60)
            result = host(ozaki.matmul(a, a))
            wait(60)
        assert log[0].accuracy == bits
        return result

    alone = [work(bits, wait=lambda _: None) for bits in budgets]
    with ThreadPoolExecutor(len(budgets)) as pool:
        for together, expected in zip(pool.map(work, budgets), alone, strict=True):
            assert_equal(together, expected)


def test_importing_ozaki_imports_no_gpu_library():
    code = "import sys, ozaki; ozaki.Report; print(sorted({'cupy', 'torch', 'jax'} & set(sys.modules)))"
    path = {"PYTHONPATH": os.path.dirname(ozaki.__path__[0])}
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | path, capture_output=True, text=True
    )
    assert result.stdout.strip() == "[]", result.stderr


@pytest.mark.gpu
def test_any_device_buffer_becomes_bytes_over_the_same_memory():
    import cupy

    array, pointer = cupy.empty((512, 1024), order="F"), cupy.cuda.alloc(1 << 22)
    a = integers(0, (8, 8))
    for buffer, address in [(array, array.data.ptr), (pointer, pointer.ptr), (pointer.mem, pointer.ptr)]:
        flat = resolve({"workspace": buffer}).workspace
        assert (flat.shape, flat.dtype, flat.data.ptr) == ((1 << 22,), np.uint8, address)
    with emulated("cuda", workspace=array):
        assert_equal(ozaki.matmul(cupy.asarray(a), cupy.asarray(a)), a @ a)
    with pytest.raises(ValueError, match="contiguous"):
        resolve({"workspace": array[::2]})
    with pytest.raises(ValueError, match="threads cannot share"), process_wide({"workspace": array}):
        pass
