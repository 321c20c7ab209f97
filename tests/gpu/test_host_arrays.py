"""Tests of NumPy operands on the GPU. In a small workspace they stream as if larger than the card."""

import numpy as np
import pytest
from oracle import emulated, pair, sample

import ozaki

pytestmark = pytest.mark.gpu
streamed_or_not = pytest.mark.parametrize("workspace", [None, 1_500_000])


@pytest.fixture(autouse=True)
def small_parcels(monkeypatch):
    from ozaki.cuda import transfer

    monkeypatch.setattr(transfer, "PARCEL", 50_000)
    monkeypatch.setattr(transfer, "LARGEST_DIRECT", 9_000)


def on_both(call, method, workspace):
    """Checks that a call gives the same result on the GPU as on the reference."""
    expected = call(method="ozaki2", device="cpu")
    with ozaki.record() as log:
        result = call(method=method, device="cuda", workspace=workspace)
    assert isinstance(result, np.ndarray)
    assert (log[0].device, log[0].method) == ("cuda", method)
    assert log[0].workspace <= (workspace or np.inf)
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-11 * (method == "native"))


@streamed_or_not
@pytest.mark.parametrize("method", ["ozaki2", "native"])
def test_memory_mapped_and_strided_operands(tmp_path, method, workspace):
    a, b = pair(1, 300, 400, 150)
    np.save(tmp_path / "a.npy", a)
    mapped, c = np.load(tmp_path / "a.npy", mmap_mode="r"), sample(np.random.default_rng(2), (300, 200))
    on_both(lambda **options: ozaki.dgemm(2, mapped, b[::-1, ::2], 3, c, **options), method, workspace)
    on_both(
        lambda **options: ozaki.matmul(mapped, b, bias=b[0], activation="relu", **options), method, workspace
    )


@streamed_or_not
@pytest.mark.parametrize("method", ["ozaki2", "native"])
def test_permuted_tensors_and_triangles(method, workspace):
    rng = np.random.default_rng(3)
    t, v, c = sample(rng, (2, 15, 9, 14, 8)), sample(rng, (8, 13, 9, 12)), sample(rng, (200, 200), complex)
    on_both(lambda **options: ozaki.einsum("zicjd,dacb->zaijb", t, v, **options), method, workspace)
    on_both(
        lambda **options: ozaki.matmul(t.reshape(2, 210, 72), v.reshape(72, 156), **options),
        method,
        workspace,
    )
    on_both(lambda **options: ozaki.zherk(1, c[:, :40], 0.5, c, lower=1, **options), method, workspace)


@streamed_or_not
def test_balancing_and_repair(workspace):
    a, b = pair(4, 300, 200, 100)
    grades = np.logspace(-50, 50, 100)
    a, b = a * grades, b / grades[:, None]
    a[250, 0] = np.nan
    with ozaki.record() as log:
        c = ozaki.matmul(a, b, method="ozaki2", device="cuda", workspace=workspace)
    assert (log[0].method, log[0].native_entries) == ("ozaki2", 200)
    np.testing.assert_array_equal(c, emulated(np, a, b, fallback="native")[0])


def test_a_gpu_that_is_not_there():
    with pytest.raises(ValueError, match="does not exist"):
        ozaki.matmul(*pair(5, 2, 2, 2), device="cuda:99")
