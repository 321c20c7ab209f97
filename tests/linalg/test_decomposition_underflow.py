"""Matrices on which cuSOLVER's reflectors underflow. Every one of them goes whole to the library."""

import numpy as np
import pytest
from decomposition_helpers import check
from oracle import host, sample

from ozaki import linalg


def underflowing(family, rows, columns, dtype):
    rng, tiny = np.random.default_rng(40), np.finfo(dtype).tiny * 1e8
    if family == "equal":
        return np.ones((rows, columns), dtype)
    if family == "checkered":
        return (np.add.outer(range(rows), range(columns)) % 2).astype(dtype)
    if family == "equal, then random":
        return np.hstack([np.ones((rows, columns - 5)), sample(rng, (rows, 5), dtype)]).astype(dtype)
    scales = np.geomspace(1, tiny, rows)[:: -1 if family == "rising rows" else 1]
    return (sample(rng, (rows, columns), dtype) * scales[:, None]).astype(dtype)


FAMILIES = pytest.mark.parametrize(
    "family", ["equal", "checkered", "equal, then random", "falling rows", "rising rows"]
)
TYPES = pytest.mark.parametrize("dtype", "fdD")


@FAMILIES
@TYPES
def test_eigh(xp, family, dtype):
    a = underflowing(family, 100, 100, dtype)
    a = np.tril(a, -1) + np.tril(a, -1).conj().T + np.diag(a.diagonal().real)
    check("eigh", a, xp)
    expected = np.linalg.eigvalsh(a.astype(complex))
    error = abs(host(linalg.eigh(xp.asarray(a), eigvals_only=True)) - expected).max()
    assert error <= 500 * np.finfo(dtype).eps * abs(expected).max()


@FAMILIES
@TYPES
@pytest.mark.parametrize("shape", [(130, 60), (40, 130)])
def test_qr_and_svd(xp, family, dtype, shape):
    a = underflowing(family, *shape, dtype)
    check("qr", a, xp, mode="economic")
    check("svd", a, xp, full_matrices=False)
    expected = np.linalg.svd(a.astype(complex), compute_uv=False)
    error = abs(host(linalg.svd(xp.asarray(a), compute_uv=False)) - expected).max()
    assert error <= 500 * np.finfo(dtype).eps * expected[0]
