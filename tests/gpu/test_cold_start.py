"""First calls on an empty kernel cache, each in a process of its own."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

# It checks a product and a solve, and prints a digest of their bits and the seconds of compiling.
FIRST_CALLS = """
import hashlib
import cupy, numpy as np, ozaki
from ozaki.cuda import binaries

a, b = np.random.default_rng(0).standard_normal((2, 300, 300))
c = ozaki.matmul(cupy.asarray(a), cupy.asarray(b), method="ozaki2", fallback="raise").get()
assert (c == ozaki.matmul(a, b, method="ozaki2", device="cpu")).all()
x = ozaki.linalg.solve(cupy.asarray(a), cupy.asarray(b), method="ozaki2").get()
assert abs(a @ x - b).max() < 1e-9
print(hashlib.sha256(c.tobytes() + x.tobytes()).hexdigest(), binaries.seconds_waited())
"""
DEFAULT_CALLS = """
import cupy, ozaki
from ozaki.cuda import binaries

for dtype in float, complex:
    a, b = cupy.random.default_rng(0).standard_normal((2, 8192, 8192)).astype(dtype)
    with ozaki.record() as log:
        ozaki.matmul(a, b)
        ozaki.matmul(a, b, accuracy="normwise")
        ozaki.linalg.solve(a, b)
    assert log[0].method == "ozaki2"
print(binaries.seconds_waited())
"""


def start(cache, *arguments):
    environment = {**os.environ, "OZAKI_CACHE_DIR": str(cache), "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, text=True)


def words_from(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output.split()


def test_eight_processes_on_one_empty_cache_get_the_bits_of_a_full_one(tmp_path):
    processes = [start(tmp_path, "-c", FIRST_CALLS) for _ in range(8)]
    digests, seconds = zip(*map(words_from, processes), strict=True)
    later_digest, later_seconds = words_from(start(tmp_path, "-c", FIRST_CALLS))
    assert set(digests) == {later_digest}
    assert max(map(float, seconds)) > float(later_seconds) == 0


def test_after_ozaki_compile_default_calls_compile_nothing(tmp_path):
    words_from(start(tmp_path, "-m", "ozaki", "compile"))
    assert words_from(start(tmp_path, "-c", DEFAULT_CALLS)) == ["0.0"]
