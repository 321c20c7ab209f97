"""The scratch that a jitted product takes from XLA."""

import numpy as np
import pytest
from api_helpers import integers
from gpu_programs import card, layout

import ozaki
from ozaki.api.frameworks.forecast import scratch_bytes
from ozaki.api.frameworks.pair import Pair
from ozaki.core.settings import Settings
from ozaki.cuda import availability

jax = pytest.importorskip("jax")


def test_an_arena_reuses_what_is_dropped_and_never_overlaps():
    from ozaki.api.frameworks.xla_callbacks import Arena

    arena = Arena(256, 4096)
    first, second = arena.take(100), arena.take(1000)
    assert (first[0], second[0], arena.take(3000)) == (512, 1024, None)
    del second
    assert arena.take(3000)[0] == 1024


def test_the_scratch_holds_the_planes_or_keeps_to_the_cap(monkeypatch):
    monkeypatch.setattr(availability, "card", lambda number: card())
    square = layout((8192, 8192))
    sizes = [
        scratch_bytes(
            Pair("ik", "kj", "ij", np.dtype(float), 1, Settings(method="ozaki2", workspace=cap)),
            square,
            square,
        )
        for cap in (None, 2**28)
    ]
    assert 3 * 14 * 8192**2 < sizes[0] < 2**33 and 2**27 < sizes[1] < 2**28 + 2**23


@pytest.mark.gpu
@pytest.mark.parametrize(("options", "from_xla"), [({}, True), ({"accuracy": "exact"}, False)])
def test_jitted_products_keep_to_xlas_stream_and_memory(options, from_xla, monkeypatch):
    from ozaki.api.frameworks.xla_callbacks import Arena

    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX built for CUDA")
    take, taken = Arena.take, []

    def watched(arena, size):
        taken.append(bool(block := take(arena, size)))
        return block

    def chain(matmul, x, w):
        for _ in range(3):  # XLA is still writing each operand when it calls ozaki.
            x = matmul(x % 5, w)
        return x

    monkeypatch.setattr(Arena, "take", watched)
    x, w = integers(0, (1500, 1000)), integers(1, (1000, 1000))
    with jax.enable_x64(True), ozaki.options(method="ozaki2", **options), ozaki.record() as log:
        result = jax.jit(chain, static_argnums=0)(ozaki.matmul, x, w)
    np.testing.assert_array_equal(result, chain(np.matmul, x, w))
    assert [(report.method, report.device) for report in log] == [("ozaki2", "cuda")] * 3
    assert taken and (all(taken) or not from_xla)
