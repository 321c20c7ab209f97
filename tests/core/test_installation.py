"""The messages that users get when CUDA is absent or broken, and the cache of compiled kernels."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ozaki.cuda import compiler

WANTS_A_GPU = """
import sys, ozaki
assert "cupy" not in sys.modules
assert ozaki.dgemm(1, [[2.0]], [[3.0]]) == 6
try:
    ozaki.dgemm(1, [[2.0]], [[3.0]], device="cuda")
except RuntimeError as error:
    print(error)
"""
NO_DEVICES = "class cuda:\n class runtime:\n  getDeviceCount = int"


@pytest.mark.parametrize(
    ("cupy", "message"),
    [
        ("raise ModuleNotFoundError(name='cupy')", "CuPy is not installed"),
        (
            "raise ImportError('libcudart.so.13: no such file')",
            "does not import (libcudart.so.13: no such file)",
        ),
        (NO_DEVICES, "no CUDA GPU is visible"),
    ],
)
def test_a_missing_gpu_gets_one_clear_line(tmp_path, cupy, message):
    (tmp_path / "cupy.py").write_text(cupy)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    run = subprocess.run([sys.executable, "-c", WANTS_A_GPU], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    (line,) = run.stdout.splitlines()
    assert message in line


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Stands in for NVRTC, and lists what it was asked for."""
    asked = []

    def build(*what):
        asked.append(what)
        return repr(what).encode() * 9999, ""

    monkeypatch.setenv("OZAKI_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (13, 0))
    monkeypatch.setattr(compiler, "build", build)
    return asked


def test_each_variant_is_compiled_once(builds):
    wanted = [("prove", (("FEW", few),), card) for few in (1, 2) for card in ("sm_80", "sm_90a")]
    first = [compiler.cubin(*each) for each in wanted]
    assert [compiler.cubin(*each) for each in wanted] == first
    assert len(set(first)) == len(builds) == 4


@pytest.mark.parametrize(
    "damage", [lambda good: b"", lambda good: good[:-1], lambda good: good[:99] + b"?" + good[100:]]
)
def test_a_corrupt_entry_is_replaced(builds, damage):
    good = compiler.cubin("prove", (), "sm_80")
    (entry,) = compiler.cache_directory().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiler.cubin("prove", (), "sm_80") == compiler.cubin("prove", (), "sm_80") == good
    assert len(builds) == 2


def test_an_unwritable_cache_only_costs_time(builds, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    assert compiler.cubin("prove", (), "sm_80") == compiler.cubin("prove", (), "sm_80")
    assert len(builds) == 2


def test_writers_at_the_same_time_leave_one_whole_entry(builds):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: compiler.cubin("prove", (), "sm_80"), range(32)))) == 1
    builds.clear()
    compiler.cubin("prove", (), "sm_80")
    assert not builds
    assert len(list(compiler.cache_directory().iterdir())) == 1
