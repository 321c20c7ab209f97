import functools
import sys

import pytest


@functools.cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except Exception:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def no_recordings():
    """A recording from an earlier test would bypass whatever this one patches."""
    if module := sys.modules.get("ozaki.cuda.recording"):
        module.known.clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the NumPy twin and on the GPU."""
    return request.param


@pytest.fixture
def xp(device):
    """The array library of `device`."""
    return pytest.importorskip("cupy" if device == "cuda" else "numpy")
