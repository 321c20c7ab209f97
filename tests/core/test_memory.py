"""How products are cut into blocks when the workspace is capped or memory runs out."""

import re

import numpy as np
import pytest
from oracle import emulated, host, pair, sample

import ozaki
from ozaki.core.context import OutOfMemory
from ozaki.core.stack import Shape
from ozaki.engine.run import Run
from ozaki.planning import tiling


def least_workspace(call):
    """Returns the bytes that the call asks for when it is given too small a workspace."""
    with pytest.raises(ValueError, match="too small") as refusal:
        call(workspace=100)
    return int(re.search(r"at least (\d+) bytes", str(refusal.value))[1])


@pytest.mark.parametrize(
    ("dtype", "phi", "options"),
    [
        (float, 0.5, {}),
        (complex, 0.5, {}),
        (float, 2, {"method": "ozaki1"}),
        (float, 2, {"accuracy": "exact"}),
    ],
)
def test_the_least_workspace_named_is_the_least_and_changes_no_bit(xp, dtype, phi, options):
    a, b = pair(1, 150, 130, 300, dtype, phi)
    whole, untiled = emulated(xp, a, b, **options)
    least = least_workspace(lambda workspace: emulated(xp, a, b, workspace=workspace, **options))
    with pytest.raises(ValueError, match=f"at least {least} bytes"):
        emulated(xp, a, b, workspace=least - 1, **options)
    for cap in least, (least + untiled.workspace) // 2:
        tiled, report = emulated(xp, a, b, workspace=cap, **options)
        np.testing.assert_array_equal(tiled, whole)
        assert report.workspace <= cap < untiled.workspace


@pytest.mark.parametrize("phi", [0.5, 2])
def test_repairs_do_not_depend_on_the_workspace(xp, phi):
    a, b = pair(2, 1500 if phi < 1 else 200, 140, 200, phi=phi)
    a[130, :2] *= 1e200
    b[:2, [3, 70, 139]] = 0
    whole, untiled = emulated(xp, a, b, fallback="native")
    tiled, report = emulated(xp, a, b, fallback="native", workspace=untiled.workspace // 2)
    assert report.method == "ozaki2"
    assert report.native_entries == untiled.native_entries > 0
    assert np.sum(tiled != whole) <= report.native_entries
    assert (abs(tiled - whole) <= 1e-13 * (abs(a) @ abs(b))).all()


def test_broadcast_batches_are_tiled(xp):
    rng = np.random.default_rng(3)
    a, b = sample(rng, (3, 1, 2, 40, 50)), sample(rng, (4, 1, 50, 30))
    whole, untiled = emulated(xp, a, b)
    np.testing.assert_allclose(whole, a @ b, rtol=0, atol=1e-13)
    for share in 2, 3, 5:
        np.testing.assert_array_equal(emulated(xp, a, b, workspace=untiled.workspace // share)[0], whole)


@pytest.mark.parametrize("lower", [0, 1])
def test_rank_k_updates_are_tiled(xp, lower):
    a = xp.asarray(sample(np.random.default_rng(4), (200, 260), complex))
    with ozaki.options(method="ozaki2", fallback="raise", device="cpu"):
        whole = host(ozaki.zherk(1, a, lower=lower))
        np.testing.assert_array_equal(host(ozaki.zherk(1, a, lower=lower, workspace=900_000)), whole)
    expected = (np.tril if lower else np.triu)(host(a) @ host(a).conj().T)
    np.testing.assert_allclose(whole, expected, rtol=0, atol=1e-11)


def test_failed_allocations_lead_to_smaller_blocks(monkeypatch):
    a, b = pair(5, 200, 200, 200)
    whole, untiled = emulated(np, a, b)
    allocate, limit = Run._allocate, untiled.workspace // 3

    def scarce(run, region, size):
        if run.held + size > limit:
            raise OutOfMemory
        return allocate(run, region, size)

    monkeypatch.setattr(Run, "_allocate", scarce)
    np.testing.assert_array_equal(emulated(np, a, b)[0], whole)
    limit = 50_000
    with pytest.raises(MemoryError):
        emulated(np, a, b)


@pytest.mark.parametrize(("planes", "gibibytes"), [(14, 3), (30, 6.5)])
def test_the_headline_size_is_one_block_within_its_allowance(planes, gibibytes):
    chosen = tiling.fitting(
        Shape(8192, 8192, 8192), tiling.Footprint(planes, planes, planes), int(gibibytes * 2**30), False
    )
    assert len(list(chosen.blocks())) == 1


def test_sizes_past_the_limit_are_refused_quickly():
    long = np.broadcast_to(1.0, (1, 2**31))
    with pytest.raises(ValueError, match="too long"):
        ozaki.matmul(long, long.T, method="ozaki2", device="cpu")
