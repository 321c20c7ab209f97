"""PyTorch and JAX on the GPU keep their own memory and streams."""

import numpy as np
import pytest
from oracle import emulated, pair, used

import ozaki

pytestmark = pytest.mark.gpu

FORCED = {"method": "ozaki2", "fallback": "raise"}
CALLS = {
    "matmul": lambda x: ozaki.matmul(x, x, bias=1.0, activation="gelu"),
    "native": lambda x: ozaki.matmul(x[::2, ::2], x[::2, ::2], activation="gelu", method="native"),
    "einsum": lambda x: ozaki.einsum("ij,jk,kl,mn->il", x, x, x, x),
    "elementwise": lambda x: ozaki.einsum("ij,ij->ji", x, x, method="auto"),
    "one operand": lambda x: ozaki.einsum("ij->j", x),
    "dsyrk": lambda x: ozaki.dsyrk(1, x, 2, x),
    "prepared": lambda x: ozaki.matmul(ozaki.prepare(x, "left"), x),
    "grouped": lambda x: ozaki.grouped_matmul([x, x[:50]], [x, x])[1],
}


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")
    return torch


@pytest.fixture(params=["torch", "jax"])
def put(request):
    """Gives a function that copies a NumPy array to the GPU, as an array of PyTorch or of JAX."""
    if request.param == "torch":
        torch = request.getfixturevalue("torch")
        yield lambda array: torch.tensor(array, device="cuda")
        return
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX built for CUDA")
    with jax.enable_x64(True):
        yield jax.numpy.asarray


@pytest.mark.parametrize("name", CALLS)
def test_results_and_scratch_never_come_from_cupys_pool(cupy, put, name):
    def refuse(size):
        raise AssertionError("CuPy's allocator was asked")

    a = np.random.default_rng(1).integers(-9, 9, (60, 60)) / 64
    with ozaki.options(**FORCED):
        expected = CALLS[name](a)
        with cupy.cuda.using_allocator(refuse), ozaki.record() as log:
            result = CALLS[name](x := put(a))
    assert type(result) is type(x) and all(report.device == "cuda" for report in log)
    np.testing.assert_allclose(cupy.from_dlpack(result).get(), expected, rtol=1e-14, atol=1e-15)


def test_a_result_that_another_stream_still_reads_is_not_overwritten(torch):
    ones, reader = torch.ones((512, 512), dtype=torch.float64, device="cuda"), torch.cuda.Stream()
    twos, c = 2 * ones, ozaki.matmul(ones, ones, **FORCED)
    c.clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(reader):
        torch.cuda._sleep(500_000_000)
        seen = c.clone()
    c.record_stream(reader)
    del c
    later = ozaki.matmul(twos, twos, **FORCED)
    torch.cuda.synchronize()
    assert (seen == 512).all() and (later == 2048).all()


def test_pytorch_captures_the_default_accuracy(torch):
    (easy, b), (hard, _) = pair(3, 60, 50, 300), pair(4, 60, 50, 300, phi=20)
    a, right = torch.tensor(easy, device="cuda"), torch.tensor(b, device="cuda")
    workspace, graph = torch.empty(2**22, dtype=torch.uint8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), ozaki.record() as log:
        c = ozaki.matmul(a, right, method="ozaki2", workspace=workspace)
    assert log[0].method == "ozaki2"
    for left in hard, easy:
        a.copy_(torch.tensor(left))
        graph.replay()
        assert used(c.cpu().numpy()[:9], left[:9], b, factor=300 if left is hard else None) <= 1


def test_cupys_current_stream_is_left_as_it_was(cupy, torch):
    x, stream = torch.eye(4, dtype=torch.float64, device="cuda"), cupy.cuda.Stream()
    stream.use()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            for call in CALLS.values():
                call(x)
                assert cupy.cuda.get_current_stream() == stream
    finally:
        cupy.cuda.Stream.null.use()


def test_a_cupy_operand_on_its_own_stream_is_waited_for(cupy, torch):
    a, b = pair(2, 64, 64, 64)
    left, right, late = torch.tensor(a, device="cuda"), cupy.asarray(b), cupy.zeros((64, 64))
    ozaki.matmul(left, right, **FORCED)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        busy = cupy.ones(2**25)
        for _ in range(200):
            busy += 1
        late[...] = right
        c = ozaki.matmul(left, late, **FORCED).cpu().numpy()
    np.testing.assert_array_equal(c, emulated(np, a, b)[0])
