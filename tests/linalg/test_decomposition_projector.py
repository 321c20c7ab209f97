"""`spectral_projector`: its count, its gap, the generalized problem and its errors."""

import numpy as np
import pytest
import scipy.linalg
from decomposition_helpers import check, matrix
from linalg_helpers import assert_close, definite, forced
from oracle import host
from scipy.linalg import LinAlgError

import ozaki
from ozaki import linalg
from validation import spectra

N = 16
METHODS = pytest.mark.parametrize("method", ["auto", "ozaki2"])


def with_gap(count, gap, dtype="d"):
    return spectra.with_eigenvalues(np.random.default_rng(3), spectra.levels_with_gap(N, count, gap), dtype)


@METHODS
@pytest.mark.parametrize("count", [0, 1, N // 2, N - 1, N])
def test_every_count(xp, method, count):
    (p,) = check("spectral_projector", matrix("eigh", N), xp, count=count, method=method)
    assert p.trace() == pytest.approx(count, abs=1e-12)


@METHODS
@pytest.mark.parametrize("gap", [1e-3, 1e-7, 1e-11])
def test_a_narrow_gap_is_still_cut(xp, method, gap):
    check("spectral_projector", with_gap(5, gap), xp, count=5, method=method)


@METHODS
@pytest.mark.parametrize(
    "a",
    [with_gap(5, 0), with_gap(5, 0, "D"), with_gap(5, 1e-9).astype("f"), np.eye(N), np.zeros((N, N))],
    ids=["real", "complex", "single", "identity", "zero"],
)
def test_a_cut_between_equal_eigenvalues_is_refused(xp, method, a):
    with pytest.raises(LinAlgError):
        linalg.spectral_projector(xp.asarray(a), 5, method=method)


@METHODS
def test_equal_eigenvalues_need_no_cut_at_either_end(xp, method):
    for count in 0, N:
        check("spectral_projector", np.eye(N), xp, count=count, method=method)


@pytest.mark.parametrize(("a_type", "b_type"), ["dd", "DD", "dD", "ff"])
def test_with_an_overlap_it_is_the_density_matrix(xp, a_type, b_type):
    a, b = matrix("eigh", N, dtype=a_type), definite(np.random.default_rng(4), N, b_type)
    b = spectra.hermitian_part(b)
    occupied = scipy.linalg.eigh(a, b)[1][:, :3]
    given = xp.asarray(a), 3, xp.asarray(b)
    with forced(xp):
        emulated = linalg.spectral_projector(*given)
    for found in emulated, linalg.spectral_projector(*given):
        assert_close(host(found), occupied @ occupied.conj().T)
    assert (host(given[0]) == a).all() and (host(given[2]) == b).all()


@METHODS
def test_only_the_lower_triangle_is_read_as_in_eigh(xp, method):
    a = matrix("eigh", N, dtype="D")
    lowest = scipy.linalg.eigh(a)[1][:, :4]
    found = linalg.spectral_projector(xp.asarray(np.tril(a)), 4, method=method)
    assert_close(host(found), lowest @ lowest.conj().T)


@METHODS
@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((np.eye(N), -1), ValueError),
        ((np.eye(N), N + 1), ValueError),
        ((np.eye(N), 2.5), TypeError),
        ((np.ones((N, N + 1)), 2), ValueError),
        ((np.ones(N), 1), ValueError),
        ((np.full((N, N), np.nan), 2), ValueError),
        ((matrix("eigh", N), 2, np.eye(N + 1)), ValueError),
        ((matrix("eigh", N), 2, -np.eye(N)), LinAlgError),
    ],
)
def test_wrong_arguments(xp, method, arguments, error):
    with ozaki.options(method=method), pytest.raises(error) as raised:
        linalg.spectral_projector(*(xp.asarray(x) if np.ndim(x) else x for x in arguments))
    assert raised.type is error  # LinAlgError is a kind of ValueError.
