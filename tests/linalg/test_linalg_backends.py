"""What a new factorization can rely on: a backend's norms, and its way of calling LAPACK or cuSOLVER."""

import numpy as np
import pytest
from linalg_helpers import assert_close
from oracle import host, sample

from ozaki.core.backend import Vector, Workspace
from ozaki.linalg.call import SolverCall
from ozaki.linalg.task import Task


class Geqrf(Task):
    name = "geqrf"

    @property
    def multiply_adds(self):
        return self.order**2 * (max(self.m, self.n) - self.order / 3)

    def smallest_leaf(self, card):
        return None


def task_for(operands):
    return Geqrf(*operands.layouts["a"].shape[-2:], operands.lapack_type())


def householder_qr(a):
    """All that a factorization with two results needs, in one place."""

    def work(backend, q, r, a):
        matrix = backend.load(a, q, by_columns=True)
        m, n, members = matrix.rows, matrix.columns, matrix.members
        tau, infos = Vector(backend.empty(n, 1, members)), backend.integers(members)
        backend.lapack("geqrf", m, n, matrix, tau, Workspace(), infos)
        upper = matrix[:n, :].copy()
        backend.clear_above(upper.T)
        backend.lapack(
            "ungqr" if backend.dtype.kind == "c" else "orgqr", m, n, n, matrix, tau, Workspace(), infos
        )
        assert not infos.read().any()
        backend.store(matrix, q)
        backend.store(upper, r)

    call = SolverCall(task_for, {"device": "cpu"}, a=a)
    m, n, dtype = call.task.m, call.task.n, call.task.dtype
    return call.run(work, [((m, n), dtype), ((n, n), dtype)])


@pytest.mark.parametrize("dtype", "dF")
@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_new_factorization_needs_no_change_to_the_backends(xp, dtype, batch):
    a = sample(np.random.default_rng(30), (*batch, 50, 20), dtype)
    for found, expected in zip(householder_qr(xp.asarray(a)), np.linalg.qr(a), strict=True):
        assert_close(host(found), expected)


@pytest.mark.parametrize("dtype", "fdD")
@pytest.mark.parametrize("shape", [(1, 1), (1, 3000), (700, 1), (300, 77), (500, 3, 2), (3, 40, 70)])
@pytest.mark.parametrize("spoiler", [None, np.inf, np.nan])
def test_norms_of_any_shape(xp, dtype, shape, spoiler):
    a = sample(np.random.default_rng(31), shape, dtype)
    if spoiler:
        a.flat[-1] = spoiler
    found = []

    def work(backend, _result, a):
        for matrix in backend.view(a), backend.view(a).T:
            found.append((backend.start_norm_range(matrix)(), backend.one_norms(matrix)))

    SolverCall(task_for, {"device": "cpu"}, a=xp.asarray(a)).run(work, ["a"])
    for (norm_range, norms), axis in zip(found, (-2, -1), strict=True):
        sums = np.where(np.isfinite(a), abs(a), np.nan).sum(axis, dtype=float)
        np.testing.assert_allclose(norms, np.atleast_1d(sums.max(-1)), rtol=1e-5)
        np.testing.assert_allclose(norm_range.greatest, sums.max(), rtol=1e-5)
        assert spoiler or norm_range.least == pytest.approx(sums.min(), rel=1e-5)


@pytest.mark.parametrize("dtype", ["i4", "i8", "u2"])
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("last", [4, 5, 2**15])
def test_pivots_of_any_type_and_layout_are_checked_and_counted_from_1(xp, dtype, step, last):
    given, found = np.array([3, 1, 4, 3, last], dtype), []

    def work(backend, _result, a, piv):
        pivots = backend.load_pivots(piv, 5)
        found.append(pivots and backend.start_read(pivots)().tolist())

    spread = xp.asarray(given.repeat(step))[::step]
    SolverCall(task_for, {"device": "cpu"}, a=xp.eye(5), piv=spread).run(work, ["a"])
    assert found == [[4, 2, 5, 4, 5] if last == 4 else None]


@pytest.mark.parametrize("shape", [(7, 5), (2100, 2100), (900, 3, 3)])
def test_the_review_of_an_lu(xp, shape):
    a = np.ones(shape)
    a[..., 0, 0], a[..., min(shape[-2:]) - 1, -1] = -9, 0.25

    def work(backend, _result, a):
        matrix = backend.view(a)
        count = matrix.members * matrix.columns
        pivots, infos = backend.integers(count), backend.integers(matrix.members)
        from_0 = backend.integers(count, np.dtype(np.int32))
        pivots.write(np.arange(count) + 1)
        infos.write(np.arange(matrix.members) + 2)
        wait_for_diagonal, wait_for_infos = backend.start_lu_review(matrix, pivots, from_0, infos)
        assert wait_for_diagonal() == (0.25, 9)
        assert (wait_for_infos() == np.arange(matrix.members) + 2).all()
        assert (from_0.read() == np.arange(count)).all()

    SolverCall(task_for, {"device": "cpu"}, a=xp.asarray(a)).run(work, ["a"])
