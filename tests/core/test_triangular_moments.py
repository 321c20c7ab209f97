"""Beside a triangular factor, the moments are taken over the columns that each sum runs through."""

import numpy as np
import pytest
from oracle import check, host, sample

import ozaki
from ozaki.engine import adp
from ozaki.planning.search import Native


@pytest.fixture
def rows_of(monkeypatch):
    """Gives a function that returns the records that trmm measures for a's rows and for b's columns."""

    def measure(xp, a, b, lower):
        found = []
        monkeypatch.setattr(adp, "plan", lambda evidence: found.extend(evidence.rows) or Native("measured"))
        trmm = ozaki.ztrmm if a.dtype.kind == "c" else ozaki.dtrmm
        trmm(1, xp.asarray(a), xp.asarray(b), lower=lower, method="ozaki2", device="cpu")
        return sorted(found, key=len, reverse=True)

    return measure


def columns(rng, k, dtype):
    """Returns columns that are flat, spread out, decaying either way, or zero or tiny at either end."""
    b = sample(rng, (k, 9), dtype, 0.5)
    t = np.linspace(0, 1, k)
    b[:, 0], b[:, 1] = 1.1, sample(rng, k, dtype, 2)
    for number, weights in enumerate([9**t, 9**-t, t > 0.4, t < 0.6, 1e-30 + (t > 0.2), 1e-7 + (t < 0.7)], 2):
        b[:, number] *= weights
    return b


@pytest.mark.parametrize("lower", [0, 1])
@pytest.mark.parametrize(("k", "dtype"), [(100, float), (257, complex), (700, float), (4225, float)])
def test_the_floor_is_a_lower_bound_and_close_on_flat_data(rows_of, xp, lower, k, dtype):
    # Only the kernel needs the longest k: past 4096, each of its lanes takes several chunks.
    k = min(k, 1025) if xp is np else k
    rng = np.random.default_rng(k)
    a, b = np.full((k, k), 1.3, dtype), columns(rng, k, dtype)
    a[1::4], a[2::4] = sample(rng, a[1::4].shape, dtype, 0.5), np.linspace(0.1, 2, k)
    left, right = rows_of(xp, a, b, lower)
    floors = np.outer(left["mean"], right["mean"]) - np.outer(left["deviation"], right["deviation"])
    truth = abs(np.tril(a) if lower else np.triu(a)) @ abs(b)
    shares = np.ldexp(floors.astype(float), left["top"][:, None] + right["top"]) / np.maximum(truth, 1e-200)
    assert shares.max() <= 1
    long = shares[k // 2 :] if lower else shares[: k // 2]
    assert long.max() > 0.9 and (k < 700 or long[:, [0, 8]].min() > 0.1)
    if xp is not np:
        for ours, references in zip((left, right), rows_of(np, a, b, lower), strict=True):
            np.testing.assert_array_equal(ours, references)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [{}, {"lower": 1}, {"side": 1}, {"trans_a": 1}])
def test_they_prove_most_of_an_ordinary_trmm(flags):
    xp = pytest.importorskip("cupy")
    rng = np.random.default_rng(0)
    k = 4096
    a, b = sample(rng, (k, k), phi=0.5), sample(rng, (k, 256), phi=0.5)
    with ozaki.options(method="ozaki2", device="cpu"), ozaki.record() as log:
        c = host(ozaki.dtrmm(1, xp.asarray(a), xp.asarray(b.T if "side" in flags else b), **flags))
    triangle = np.tril(a) if "lower" in flags else np.triu(a).T if flags else np.triu(a)
    assert "row statistics" in log[0].reason and log[0].native_entries < 0.2 * c.size
    check((c.T if "side" in flags else c)[::273, ::64], log[0], triangle[::273], b[:, ::64])
