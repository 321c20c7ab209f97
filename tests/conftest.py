import collections
import functools
import gc
import importlib
import os

import pytest

from ozaki.core.cache import cached
from ozaki.core.steps import OPEN, Multiply
from ozaki.cuda import binaries, compiler
from ozaki.engine import product, program

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes three quarters of the card


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="fail if this optional package cannot be imported, rather than skip its tests",
    )
    parser.addoption(
        "--every", type=int, default=1, metavar="N", help="run only the first of every N cases of each test"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    counts, kept = collections.Counter(), []
    for item in items:
        test, _, _case = item.nodeid.partition("[")
        if counts[test] % config.getoption("every") == 0:
            kept.append(item)
        counts[test] += 1
    items[:] = kept


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection of garbage walks every test and all of PyTorch.


def pytest_configure(config):
    for package in config.getoption("require"):
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise pytest.UsageError(f"{package} is required, but cannot be imported: {error}") from error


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
def no_programs():
    """A program from an earlier test would bypass whatever this one patches."""
    cached.cache_clear()


class Steps(list):
    def on_gpu(self):
        return [step for step, device in zip(self, self.devices, strict=True) if device is not None]


@pytest.fixture
def steps_run(monkeypatch):
    """Lists the steps that are carried out, but for those whose gate stays shut."""
    link, steps = program._link, Steps()
    steps.devices = []

    def note(step, frame):
        if (gate := getattr(step, "gate", OPEN)) == OPEN or frame.selection()[0] == gate.level:
            steps.append(step)
            steps.devices.append(frame.context.device)

    def watched(some, card, *sequel):
        return [*link(some, card, *sequel), *(functools.partial(note, step) for step in some)]

    monkeypatch.setattr(program, "_link", watched)
    return steps


@pytest.fixture
def sums_of_magnitudes(monkeypatch):
    """Lists what each product of magnitudes leaves, for results of up to 64 × 64."""
    link, found = program._link, []

    def note(step, frame):
        _, rows, columns = step.block.out.shape
        found.append(frame.download(step.sums, "f4", (rows, 64 if frame.card else columns))[:, :columns])

    def watched(steps, card, *_sequel):
        for step in steps:
            yield from link([step], card)
            if isinstance(step, Multiply) and step.scheme.floating:
                yield functools.partial(note, step)

    monkeypatch.setattr(program, "_link", watched)
    return found


@pytest.fixture
def addresses_seen(monkeypatch):
    """Lists the addresses that the product routine is given, in place of running it."""
    seen = []
    monkeypatch.setattr(
        product, "multiply", lambda problem, context, addresses, *_: seen.append(dict(addresses))
    )
    return seen


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Empties the kernel cache, stands in for NVRTC, and lists the source, macros and card of each build."""
    asked = []

    def build(*what):
        asked.append(what)
        return repr(what).encode() * 9, ""

    monkeypatch.setenv("OZAKI_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (13, 0))
    monkeypatch.setattr(compiler, "build", build)
    monkeypatch.setattr(binaries, "_outcomes", {})
    return asked


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the NumPy reference and on the GPU."""
    return request.param


@pytest.fixture
def xp(device):
    """The array library of `device`."""
    return pytest.importorskip("cupy" if device == "cuda" else "numpy")
