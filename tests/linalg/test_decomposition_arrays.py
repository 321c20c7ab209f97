"""The decompositions on batches, on views, on each library's arrays, and with little memory."""

import numpy as np
import pytest
import scipy.linalg
from decomposition_helpers import FUNCTIONS, assert_within_bounds, flattened, matrix, on_host
from linalg_helpers import assert_close, definite, forced
from oracle import host

import ozaki
from ozaki import linalg
from ozaki.api import level3
from validation import spectra

N, COUNT = 16, 4
EVERY = pytest.mark.parametrize("function", FUNCTIONS)


def call(function, a, **options):
    arguments = [COUNT] if function == "spectral_projector" else []
    return flattened(getattr(linalg, function)(a, *arguments, **options))


def assert_right(function, a, results):
    if function == "expm":
        assert_close(host(results[0]), scipy.linalg.expm(a), units=N)
    else:
        assert_within_bounds(function, a, results, count=COUNT)


@EVERY
@pytest.mark.parametrize(("method", "batch"), [("auto", (2, 1, 3)), ("ozaki2", (2,))])
def test_batches(xp, function, method, batch):
    members = np.stack([matrix(function, N + 2, N, seed=seed) for seed in range(np.prod(batch))])
    stack = members.reshape(*batch, *members.shape[1:])
    with ozaki.record() as log:
        results = call(function, xp.asarray(stack), method=method)
    assert method == "auto" or any(report.method == method for report in log)
    for index in np.ndindex(batch):
        assert_right(function, stack[index], [result[index] for result in results])


@EVERY
def test_an_empty_batch(xp, function):
    of_one = call(function, xp.asarray(matrix(function, 6, 5)))
    found = call(function, xp.zeros((2, 0, *matrix(function, 6, 5).shape)))
    assert [result.shape for result in found] == [(2, 0, *result.shape) for result in of_one]


def test_a_and_b_broadcast(xp):
    stack = np.stack([matrix("eigh", 6, seed=seed) for seed in range(2)])[:, None]
    overlaps = np.stack([spectra.hermitian_part(definite(np.random.default_rng(i), 6)) for i in range(3)])
    values, _ = on_host(linalg.eigh(xp.asarray(stack), xp.asarray(overlaps)))
    projectors = host(linalg.spectral_projector(xp.asarray(stack), 2, xp.asarray(overlaps)))
    for i, j in np.ndindex(2, 3):
        expected, vectors = scipy.linalg.eigh(stack[i, 0], overlaps[j])
        assert_close(values[i, j], expected)
        assert_close(projectors[i, j], vectors[:, :2] @ vectors[:, :2].T)


LAYOUTS = {
    "column-major": lambda a, xp: xp.asfortranarray(xp.asarray(a)),
    "strided": lambda a, xp: xp.asarray(np.kron(a, [[1, 0, 0], [0, 0, 0]]).astype(a.dtype))[::2, ::3],
    "reversed": lambda a, xp: xp.asarray(a[::-1, ::-1].copy())[::-1, ::-1],
    "part of a larger one": lambda a, xp: xp.asarray(np.pad(a, 1, constant_values=np.nan))[1:-1, 1:-1],
}


@EVERY
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_stay_unchanged(xp, function, layout):
    a = matrix(function, N + 1, N, "dD"[list(LAYOUTS).index(layout) % 2])
    view = LAYOUTS[layout](a, xp)
    with forced(xp):
        emulated = call(function, view)
    for results in emulated, call(function, view):
        assert_right(function, a, results)
        assert not any(xp.may_share_memory(result, view) for result in results)
    assert (host(view) == a).all()


@pytest.mark.parametrize("function", ["qr", "svd", "polar"])
def test_a_broadcast_row_which_cannot_be_written(xp, function):
    view = xp.broadcast_to(xp.arange(1.0, N + 1), (N + 1, N))
    for method in "auto", "ozaki2":
        assert_right(function, host(view.copy()), call(function, view, method=method))


@EVERY
def test_the_other_byte_order(function):
    a = matrix(function, 5)
    assert_right(function, a, call(function, a.astype(a.dtype.newbyteorder())))


@EVERY
@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_tensors_and_jax_arrays(function, library, device):
    module, a = pytest.importorskip(library), matrix(function, N + 1, N, "F")
    if library == "torch":
        given = module.asarray(a.conj(), device=device).conj()  # PyTorch only marks it as conjugated.
    else:
        jax = pytest.importorskip("jax")
        given = jax.device_put(a, jax.devices(device)[0])

    def as_numpy(array):
        return np.asarray(array.resolve_conj().cpu() if library == "torch" else array)

    with ozaki.options(method="ozaki2", device="cpu"), ozaki.record() as log:
        emulated = call(function, given)
    assert ("ozaki2", device) in {(report.method, report.device) for report in log}
    for results in emulated, call(function, given):
        assert all(type(result) is type(given) and result.device == given.device for result in results)
        assert_right(function, a, list(map(as_numpy, results)))
    assert (as_numpy(given) == a).all()


@EVERY
def test_a_second_call_gives_the_same_bits(xp, function):
    a = xp.asarray(matrix(function, N))
    with forced(xp):
        first, second = (on_host(call(function, a)) for _ in range(2))
    assert [result.tobytes() for result in first] == [result.tobytes() for result in second]


@EVERY
@pytest.mark.parametrize("failing", [0, 2])
def test_the_library_takes_over_when_a_product_has_no_memory(xp, function, failing, monkeypatch):
    gemm, calls = level3.gemm, []

    def short_of_memory(*arguments, **keywords):
        calls.append(arguments)
        if len(calls) == failing + 1:
            raise MemoryError
        return gemm(*arguments, **keywords)

    monkeypatch.setattr(level3, "gemm", short_of_memory)
    a = matrix(function, N)
    assert_right(function, a, call(function, xp.asarray(a), method="ozaki2"))
    assert len(calls) > failing


@pytest.mark.parametrize("function", ["qr", "svd", "polar", "eigh"])
def test_each_member_of_a_batch_has_its_own_scale(xp, function):
    stack = np.stack([matrix(function, 7, 5, family=name) for name in ("tiny", "huge", "zero", "random")])
    results = call(function, xp.asarray(stack))
    for i, member in enumerate(stack):
        assert_right(function, member, [result[i] for result in results])


@EVERY
@pytest.mark.gpu
def test_host_arrays_visit_the_gpu(function):
    cupy, a = pytest.importorskip("cupy"), matrix(function, 50, 40, "D")
    with forced(cupy):
        results = call(function, a)
    assert all(type(result) is np.ndarray for result in results)
    assert_right(function, a, results)


@EVERY
@pytest.mark.gpu
def test_input_that_is_still_being_made_on_another_stream(function):
    cupy, a = pytest.importorskip("cupy"), matrix(function, 50, 40)
    source, given, large = cupy.asarray(a), cupy.zeros(a.shape), cupy.ones((8192, 8192))
    call(function, source, method="ozaki2")  # This compiles the kernels, which would give the stream time.
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True), forced(cupy):
        large @ large
        given[...] = source
        results = on_host(call(function, given))
    assert_right(function, a, results)
