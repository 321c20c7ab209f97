"""The passes of which the decompositions are made, on each device, against NumPy's own expressions."""

import numpy as np
import pytest
from linalg_helpers import assert_close
from oracle import host, sample

from ozaki.cpu import entrywise
from ozaki.linalg import algebra
from ozaki.linalg.call import SolverCall
from ozaki.linalg.gesvd import Gesvd

TYPES = pytest.mark.parametrize("dtype", "fdFD")


def task_for(operands):
    return Gesvd(*operands.shape("a")[-2:], operands.lapack_type())


def after(work, xp, a, *others):
    """Returns a copy of `a`, in its own order, after `work` has had it and the others as matrices."""
    arrays = {name: xp.array(each) for name, each in zip("axyz", (a, *others), strict=False)}
    call = SolverCall(task_for, {"device": "cpu"}, **arrays)
    call.run(lambda backend, _result, *raws: work(*map(backend.view, raws)), ["a"])
    return host(arrays["a"])


@TYPES
@pytest.mark.parametrize("shape", [(1, 1), (70, 33), (3, 5, 40)])
@pytest.mark.parametrize("order", "CF")
def test_a_weighted_sum(xp, dtype, shape, order):
    rng, (*batch, m, n) = np.random.default_rng(41), shape
    a, x, y = sample(rng, shape, dtype), sample(rng, shape, dtype), sample(rng, (*batch, n, m), dtype)
    a = a if order == "C" else a.mT.copy().mT
    rows, columns = rng.standard_normal((*batch, m)), rng.standard_normal((*batch, n))

    def work(a, x, y):
        algebra.combine(a, (2, a), (-1, x), (0.5, y.H), shift=3, row_weights=rows, column_weights=columns)

    expected = (2 + rows[..., None] + columns[..., None, :]) * a - x + 0.5 * y.mT.conj() + 3 * np.eye(m, n)
    assert_close(after(work, xp, a, x, y), expected.astype(dtype), units=4)


@TYPES
@pytest.mark.parametrize("order", [1, 32, 75])
def test_a_hermitian_sum_in_place(xp, dtype, order):
    a = sample(np.random.default_rng(42), (order, order), dtype)
    halved = after(lambda a: algebra.combine(a, (0.5, a), (0.5, a.H), hermitian=True), xp, a)
    assert (halved == halved.conj().T).all()
    assert_close(halved, (a + a.conj().T) / 2, units=1)
    lower = np.where(np.tri(order, dtype=bool), a, np.nan).astype(dtype)
    mirrored = after(lambda a: algebra.combine(a, (1, a), hermitian=True), xp, lower)
    assert (mirrored == np.tril(a, -1) + np.tril(a, -1).conj().T + np.diag(a.diagonal().real)).all()


def test_noise_is_the_same_on_every_device_and_looks_random(xp):
    noise = after(lambda a: algebra.combine(a, noise=1), xp, np.full((300, 200), np.nan))
    assert (noise == entrywise._noise(300, 200)).all()
    assert abs(noise).max() <= 1 and abs(noise.mean()) < 0.01 and abs(noise.var() - 1 / 3) < 0.01
    assert np.linalg.cond(noise) < 15  # The Marchenko-Pastur law gives about 10.


@TYPES
@pytest.mark.parametrize("shape", [(1, 1), (33, 70), (1100, 1000)])
def test_the_frobenius_norm(xp, dtype, shape):
    a, found = sample(np.random.default_rng(43), shape, dtype), []
    after(lambda a: found.extend([algebra.frobenius(a), algebra.frobenius(a.T)]), xp, a)
    assert found == pytest.approx(
        [np.linalg.norm(a.astype(complex))] * 2, rel=100 * float(np.finfo(dtype).eps)
    )


@TYPES
@pytest.mark.parametrize("order", [1, 37, 64])
def test_the_signed_lu_gives_lapacks_reflectors(xp, dtype, order):
    a = sample(np.random.default_rng(44), (2 * order, order), dtype)
    q, r = np.linalg.qr(a)
    top = (q * np.sign(r.diagonal().real))[:order]
    reflectors, tau = np.linalg.qr(a, mode="raw")
    factors = after(algebra.factor_signed, xp, top)
    assert_close(np.tril(factors, -1), np.tril(reflectors.T[:order], -1))
    assert_close(factors.diagonal() * np.sign(factors.diagonal().real), tau)
