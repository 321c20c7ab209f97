import os
import signal
import time
from fractions import Fraction

import numpy as np
import pytest

import ozaki

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

import ozaki.dask  # noqa: E402

FORCED = {"method": "ozaki2", "fallback": "raise"}
# At 20 bits the result is far from native's, and no entry depends on how rows and columns are chunked.
COARSE = {"accuracy": 20, "device": "cpu", **FORCED}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def computed_by_emulation(lazy):
    with ozaki.record() as log:
        result = lazy.compute(scheduler="synchronous")
    assert {report.method for report in log} == {"ozaki2"}
    assert (lazy.shape, lazy.dtype) == (result.shape, result.dtype)
    return result


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((7, 9), (9, 5)),
        ((9,), (9, 5)),
        ((7, 9), (9,)),
        ((9,), (9,)),
        ((5, 2, 9), (9, 3)),
        ((9,), (5, 9, 3)),
        ((2, 1, 3, 9), (6, 9, 2)),
    ],
)
def test_matmul_follows_numpy(a_shape, b_shape):
    a, b = normal(*a_shape), normal(*b_shape) * (1 + 2j)
    lazy = ozaki.dask.matmul(da.from_array(a, 4), da.from_array(b, 5), accuracy="normwise", **FORCED)
    np.testing.assert_allclose(computed_by_emulation(lazy), a @ b, rtol=0, atol=1e-13, strict=True)


@pytest.mark.parametrize("axes", [0, 1, 2, ([2, 1], [1, 0]), (-1, 0), ([0, 1, 2], [2, 0, 1])])
def test_tensordot_follows_numpy(axes):
    a, b = normal(2, 5, 5), normal(5, 5, 2)
    lazy = ozaki.dask.tensordot(da.from_array(a, 3), b, axes, accuracy="normwise", **FORCED)
    expected = np.tensordot(a, b, axes)
    np.testing.assert_allclose(computed_by_emulation(lazy), expected, rtol=0, atol=1e-13, strict=True)


def test_nothing_is_multiplied_until_asked_and_then_under_the_options_of_the_call():
    a = da.from_array(normal(8, 20), (4, 20))
    with ozaki.record() as log:
        with ozaki.options(**COARSE):
            coarse, fine = ozaki.dask.matmul(a, a.T), ozaki.dask.matmul(a, a.T, accuracy=30)
        assert log == []
        da.compute(coarse, fine, scheduler="synchronous")
    assert sorted((report.method, report.accuracy) for report in log) == (
        [("ozaki2", 20)] * 4 + [("ozaki2", 30)] * 4
    )


def test_exact_rounds_once_though_k_is_chunked():
    a = da.from_array(np.array([[1e16, 1, -1e16]]), 1)
    assert (
        computed_by_emulation(ozaki.dask.matmul(a, da.ones((3, 1), chunks=1), accuracy="exact", **FORCED))
        == 1
    )


def test_the_documented_bound_holds_when_k_is_chunked():
    a, b = normal(3, 200), normal(200, 3)
    result = computed_by_emulation(ozaki.dask.matmul(da.from_array(a, 50), da.from_array(b, 50), **FORCED))
    rational = np.vectorize(Fraction)
    error = abs(rational(result) - rational(a) @ rational(b)).astype(float)
    assert (error <= (4 * np.sqrt(50) + 4) * 2.0**-53 * (abs(a) @ abs(b))).all()


def test_mistakes_are_reported_at_the_call():
    a = da.ones((4, 1), chunks=2)
    with pytest.raises(ValueError, match=r"\(4, 1\) and \(4, 1\)"):
        ozaki.dask.matmul(a, a)
    with pytest.raises(ValueError, match="batches differ"):
        ozaki.dask.matmul(da.ones((2, 3, 3)), da.ones((4, 3, 3)))
    with pytest.raises(ValueError, match=r"shapes \(4, 1\) and \(4, 1\) over axes"):
        ozaki.dask.tensordot(a, a, 1)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        ozaki.dask.matmul(a[a[:, 0] > 0], a.T)
    with pytest.raises(ValueError, match="accuracy"):
        ozaki.dask.matmul(a, a.T, accuracy="good")


@pytest.fixture
def client():
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=4,  # more than a test keeps waiting
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_options_reach_the_workers_and_a_lost_worker_changes_no_bit(client, tmp_path):
    a, b = normal(32, 40), normal(40, 24)
    release = tmp_path / "release"

    def last_rows_wait(chunk, block_id=None):
        deadline = time.monotonic() + 120
        while block_id[0] == 3 and not release.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        return chunk

    left = da.from_array(a, (8, 40)).map_blocks(last_rows_wait, meta=a)
    with ozaki.options(**COARSE):
        product = client.persist(ozaki.dask.matmul(left, da.from_array(b, (40, 8))))
    chunks = distributed.futures_of(product)

    # The victim holds finished chunks, which must be computed again, while others are still to come.
    finished = distributed.wait(chunks, timeout=120, return_when="FIRST_COMPLETED").done.pop()
    victim = client.who_has([finished])[finished.key][0]
    process = client.run(os.getpid, workers=[victim])[victim]
    assert not all(chunk.done() for chunk in chunks)
    os.kill(process, signal.SIGKILL)
    release.touch()

    result = client.compute(product).result(timeout=120)
    assert victim not in client.nthreads()
    np.testing.assert_array_equal(result, ozaki.matmul(a, b, **COARSE))
    assert 1e-9 < abs(result - a @ b).max() < 1e-3


@pytest.mark.gpu
def test_cupy_chunks_on_a_cluster(client):
    import cupy

    a, b = normal(32, 80), normal(80, 24)
    left, right = (da.from_array(x, 40).map_blocks(cupy.asarray, meta=cupy.empty((0, 0))) for x in (a, b))
    lazy = ozaki.dask.matmul(left, right, accuracy=20, **FORCED)
    assert isinstance(lazy._meta, cupy.ndarray)
    # Dask needs RMM or Numba to send a CuPy array to another process, so the chunks stay on one worker.
    on_host = lazy.map_blocks(lambda chunk: chunk.get(), meta=a)
    result = client.compute(on_host, workers=[min(client.nthreads())]).result(timeout=120)
    by_the_reference = ozaki.matmul(a[:, :40], b[:40], **COARSE) + ozaki.matmul(a[:, 40:], b[40:], **COARSE)
    np.testing.assert_array_equal(result, by_the_reference)
