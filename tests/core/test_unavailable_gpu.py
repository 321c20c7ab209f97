"""With `device="auto"`, a call on host arrays succeeds wherever NumPy's would."""

import os
import subprocess
import sys
import textwrap
import types

import numpy as np
import pytest
from gpu_programs import card

import ozaki
from ozaki.core.context import GpuUnavailable
from ozaki.cuda import availability
from ozaki.planning import dispatch


@pytest.fixture
def closed_card(monkeypatch):
    """There seems to be a GPU, which every call would gain from, and which cannot be opened."""

    def visit(*_):
        raise GpuUnavailable("the GPU cannot be opened (it is busy)")

    monkeypatch.setattr(dispatch, "HOST_FLOPS", 1)
    monkeypatch.setattr(availability, "missing", lambda: None)
    monkeypatch.setattr(availability, "current", lambda: 0)
    monkeypatch.setattr(availability, "card", lambda number: card())
    monkeypatch.setitem(sys.modules, "ozaki.cuda.visit", types.SimpleNamespace(visit=visit))


@pytest.mark.parametrize("options", [{}, {"accuracy": "exact"}, {"method": "ozaki2"}])
def test_a_card_that_cannot_be_opened_leaves_the_call_on_the_cpu(closed_card, options):
    a = np.random.default_rng(0).integers(-9, 9, (20, 20)) + 200.0 * np.eye(20)
    with ozaki.options(**options), ozaki.record() as log:
        for left in a, ozaki.prepare(a, "left"):
            assert (ozaki.matmul(left, a) == a @ a).all()
        assert (ozaki.dgemm(1, a, a, 1, np.asfortranarray(a), overwrite_c=1) == a @ a + a).all()
        assert np.allclose(ozaki.linalg.solve(a, a), np.eye(20))
    assert log
    for report in log:
        assert (report.device, report.method != "native") == ("cpu", bool(options))
        assert "it is busy" in report.reason
    for call in ozaki.matmul, ozaki.linalg.solve:
        with pytest.raises(RuntimeError, match="it is busy"):
            call(a, a, device="cuda", **options)


PRELUDE = """
import atexit, multiprocessing, os, sys, threading
import numpy as np
import ozaki

a = np.random.default_rng(0).integers(-9, 9, (3072, 3072)) + 30000.0 * np.eye(3072)

def check(device, reason="", left=a):
    with ozaki.record() as log:
        c = ozaki.matmul(left, a)
    assert (c.sum(1) == a @ a.sum(1)).all()
    assert log[0].device == device and reason in log[0].reason, log[0]
    assert np.allclose(ozaki.linalg.solve(a, c), a)
    os.write(1, b"ok ")
"""
SITUATIONS = {
    "late threads and exit handlers": """
        def late():
            threading.main_thread().join()
            check("cuda")

        check("cuda")
        atexit.register(check, "cuda")
        threading.Thread(target=late).start()
    """,
    "a first call at exit": """
        for _ in range(3):
            atexit.register(check, "cuda")
    """,
    "forked children": """
        def in_child():
            check("cpu", "forked", prepared)

        check("cuda", "", prepared := ozaki.prepare(a, "left"))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(in_child)
        if not os.fork():
            sys.exit()
        assert not os.wait()[1]
        check("cuda")
    """,
    "a child of another user of CUDA": """
        import cupy

        cupy.zeros(1)
        if not os.fork():
            check("cpu", "CUDA does not work")
            check("cpu", "CUDA does not work")
            os._exit(0)
        assert not os.wait()[1]
        check("cuda")
    """,
    "a card that cannot be opened": """
        from unittest import mock
        import cupy

        error = cupy.cuda.runtime.CUDARuntimeError(46)
        with mock.patch.object(cupy.cuda.runtime, "setDevice", side_effect=error):
            check("cpu", "cannot be opened")
            check("cpu", "cannot be opened", ozaki.prepare(a, "left"))
        check("cuda")
    """,
    "a reset": """
        from cuda.bindings import runtime

        check("cuda")
        runtime.cudaDeviceReset()
        check("cpu", "reset")
        check("cpu", "reset")
    """,
    "captures": """
        import cupy, torch

        x, y = torch.zeros(4, device="cuda"), cupy.zeros(4) + 0.0
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x += 1
            check("cpu", "captured")
        graph.replay()
        assert x.sum() == 4
        for non_blocking, outcome in (False, ("cpu", "captured")), (True, ("cuda",)):
            with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
                stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
                y += 1.0
                (other := threading.Thread(target=check, args=outcome)).start()
                other.join()
                stream.end_capture().launch(stream)
                stream.synchronize()
        assert (y.get() == 2).all()
    """,
}


@pytest.mark.gpu
@pytest.mark.parametrize("situation", SITUATIONS)
def test_host_arrays_are_multiplied_and_solved_with(situation):
    if situation == "captures":
        pytest.importorskip("torch")
    # The cost model is told of a slow CPU, so that these sizes go to the GPU on any machine.
    slow_cpu = "from ozaki.planning import dispatch; dispatch.HOST_FLOPS = 1e10\n"
    script = slow_cpu + PRELUDE + textwrap.dedent(SITUATIONS[situation])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "4"}
    command = sys.executable, "-W", "ignore::DeprecationWarning", "-c", script
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout, done.stderr) == (0, "ok " * 3, "")
