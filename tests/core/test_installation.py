"""What `import ozaki` loads, and the messages that users get when CUDA is absent or broken."""

import os
import subprocess
import sys

import pytest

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


IMPORTS_LITTLE = """
import sys, numpy as np, ozaki, ozaki.hooks.preload.device_calls
assert "LinAlgWarning" in dir(ozaki.linalg)
with ozaki.patch():
    for method in "native", "ozaki2":
        assert (ozaki.matmul(np.eye(3), np.eye(3), method=method, device="cpu") == np.eye(3)).all()
    assert "scipy.linalg" not in sys.modules
    assert ozaki.linalg.solve([[2.0]], [4.0], device="cpu") == 2
import scipy.linalg
assert ozaki.linalg.LinAlgWarning is scipy.linalg.LinAlgWarning
assert ozaki.linalg.LinAlgError is scipy.linalg.LinAlgError
"""


def test_scipys_linear_algebra_is_imported_only_when_it_is_used():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", IMPORTS_LITTLE], env=environment, check=True)
