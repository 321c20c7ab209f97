"""The decompositions at thousands of rows. The matrices are made and judged on the GPU."""

import math

import numpy as np
import pytest
from decomposition_helpers import watching_hand_overs
from linalg_helpers import U, forced

import ozaki
from ozaki import linalg
from validation import frobenius, spectra

pytestmark = pytest.mark.gpu

N = 4096
POWER_STEPS = 20


@pytest.fixture
def cupy():
    cupy = pytest.importorskip("cupy")
    yield cupy
    cupy.get_default_memory_pool().free_all_blocks()


def clusters(count):
    """Returns values about 1, 2 and 3, at distances from 1e-3 down to rounding."""
    return 1 + np.arange(count) % 3 + 1e-3 * spectra.decades(count, 14)


SPECTRA = {
    "graded": lambda count: spectra.decades(count, 16),
    "clustered": clusters,
    "singular": lambda count: np.maximum(np.linspace(1, -1, count), 0),
}


def general(cupy, family, dtype, rows=N, columns=N):
    rng = cupy.random.default_rng(1)
    if family in SPECTRA:
        return spectra.with_singular_values(
            rng, rows, columns, SPECTRA[family](min(rows, columns)), dtype, cupy
        )
    if family == "constant":
        return cupy.full((rows, columns), 0.1, dtype)
    a = spectra.gaussian(rng, rows, columns, dtype)
    if family == "graded entries":
        a *= cupy.asarray(spectra.decades(rows, 10))[:, None] * cupy.asarray(spectra.decades(columns, 10))
    return a


def hermitian(cupy, family, dtype, order=N):
    if family in SPECTRA:
        return spectra.with_eigenvalues(cupy.random.default_rng(2), SPECTRA[family](order), dtype, cupy)
    return spectra.hermitian_part(general(cupy, family, dtype, order, order))


def least_norm(a):
    """Returns a lower bound on the 2-norm, by the power method."""
    x = a[int(abs(a).sum(1).argmax())].conj()
    for _ in range(POWER_STEPS):
        x = (a @ (x / frobenius.norm(x))).conj() @ a
        x = x.conj()
    return frobenius.norm(a @ x) / frobenius.norm(x)


def assert_within_bound(residual, norm=1.0):
    """The Frobenius norm is no less than the 2-norm, so this is stricter than the bound c·n·u."""
    assert frobenius.norm(residual) <= 10 * max(residual.shape) * U * norm


def assert_orthonormal(cupy, q):
    tall = q if q.shape[0] >= q.shape[1] else q.T
    assert_within_bound(tall.conj().T @ tall - cupy.eye(tall.shape[1]))


def assert_eigenpairs(cupy, a, values, vectors):
    assert frobenius.of_eigh(a, values, vectors) <= frobenius.LIMIT
    assert_within_bound(a @ vectors - vectors * values, least_norm(a))
    assert_orthonormal(cupy, vectors)
    assert (values[:-1] <= values[1:]).all()


GENERAL_CASES = pytest.mark.parametrize(
    ("family", "dtype", "shape", "scale"),
    [
        ("random", "d", (N, N), 1),
        ("random", "D", (N, N // 2), 2.0**1000),
        ("graded", "d", (N, N), 1),
        ("graded", "D", (N // 2, N), 1),
        ("graded entries", "D", (N, N), 1),
        ("clustered", "d", (N, N), 2.0**-900),
        ("singular", "d", (N, N), 1),
        ("constant", "d", (N, N), 1),
    ],
)


@GENERAL_CASES
def test_qr(cupy, family, dtype, shape, scale):
    a = general(cupy, family, dtype, *shape)
    with forced(cupy):
        q, r = linalg.qr(a * scale, mode="economic")
    r = r * (1 / scale)
    assert frobenius.of_qr(a, q, r) <= frobenius.LIMIT
    errors, norms = (cupy.linalg.norm(x, axis=0) for x in (a - q @ r, a))
    assert (errors <= 10 * N * U * norms).all() and not cupy.tril(r, -1).any()
    assert_orthonormal(cupy, q)


@GENERAL_CASES
def test_svd(cupy, family, dtype, shape, scale):
    a = general(cupy, family, dtype, *shape)
    with forced(cupy), watching_hand_overs() as handed_over:
        u, values, vh = linalg.svd(a * scale, full_matrices=False)
    values = values / scale
    assert "gesvd" not in handed_over or family in ("singular", "constant")
    assert frobenius.of_svd(a, u, values, vh) <= frobenius.LIMIT
    assert_within_bound(a - u * values @ vh, least_norm(a))
    assert_orthonormal(cupy, u)
    assert_orthonormal(cupy, vh)
    assert (values[:-1] >= values[1:]).all() and values[-1] >= 0


@GENERAL_CASES
def test_polar(cupy, family, dtype, shape, scale):
    a = general(cupy, family, dtype, *shape)
    with forced(cupy), watching_hand_overs() as handed_over:
        u, p = linalg.polar(a * scale)
    p, norm = p * (1 / scale), least_norm(a)
    assert "gesvd" not in handed_over or family in ("singular", "constant")
    assert frobenius.of_polar(a, u, p) <= frobenius.LIMIT
    assert_within_bound(a - u @ p, norm)
    assert_orthonormal(cupy, u)
    assert float(cupy.linalg.eigvalsh(p)[0]) >= -10 * N * U * norm


@pytest.mark.parametrize("function", ["qr", "svd", "polar", "eigh"])
def test_a_zero_matrix(cupy, function):
    a = cupy.zeros((N, N))
    results = getattr(linalg, function)(a, method="ozaki2")
    assert getattr(frobenius, f"of_{function}")(a, *results) <= frobenius.LIMIT


@pytest.mark.parametrize(
    ("family", "dtype"), [("random", "D"), ("graded", "d"), ("clustered", "D"), ("singular", "d")]
)
def test_eigh(cupy, family, dtype):
    a = hermitian(cupy, family, dtype)
    with forced(cupy):
        results = linalg.eigh(a)
    assert_eigenpairs(cupy, a, *results)


@pytest.mark.parametrize(("count", "gap", "dtype"), [(N // 4, 0.02, "d"), (N // 2, 1e-6, "D"), (7, 0.1, "d")])
def test_the_projector(cupy, count, gap, dtype):
    levels = spectra.levels_with_gap(N, count, gap)
    a = spectra.with_eigenvalues(cupy.random.default_rng(3), levels, dtype, cupy)
    with forced(cupy):
        p = linalg.spectral_projector(a, count)
    assert frobenius.of_projector(a, p, count) <= frobenius.PROJECTOR_LIMIT
    assert_within_bound(p @ p - p)
    assert_within_bound(a @ p - p @ a)
    assert float((a.conj() * p).sum().real) == pytest.approx(levels[:count].sum(), abs=gap / 2)


@pytest.mark.parametrize(("factor", "dtype"), [(1, "d"), (10j, "D")])
def test_expm(cupy, factor, dtype):
    vectors = spectra.orthonormal(cupy.random.default_rng(4), N, N, dtype, cupy)
    values = factor * cupy.linspace(-1, 1, N)
    a = vectors * values @ vectors.conj().T
    with forced(cupy):
        found = linalg.expm(a)
    assert frobenius.distance(found, vectors * cupy.exp(values) @ vectors.conj().T) <= frobenius.LIMIT


def multiply_adds(report):
    """Returns a product's multiply-adds in all, and those of them that were native FP64."""
    each, entries = report.shape[2], report.batch * math.prod(report.shape[:2])
    if report.dtype.char not in "dD":
        return each * entries, 0
    return each * entries, each * (entries if report.method == "native" else report.native_entries)


@pytest.mark.parametrize("family", ["random", "clustered", "graded"])
def test_eigh_as_on_an_rtx_4090(cupy, family):
    a = hermitian(cupy, family, "d", 2 * N)
    with ozaki.options(profile="RTX 4090"), ozaki.record() as log, watching_hand_overs() as handed_over:
        results = linalg.eigh(a)
    assert_eigenpairs(cupy, a, *results)
    assert log and not handed_over
    if family == "random":
        total, native = map(sum, zip(*map(multiply_adds, log), strict=True))
        assert total > len(a) ** 3 and native < 0.05 * total


@pytest.mark.parametrize("function", ["qr", "svd", "polar", "eigh", "spectral_projector", "expm"])
def test_memory_that_is_enough_for_the_library_is_enough(cupy, function):
    """The profile makes our own algorithms the first choice at this order."""
    order, count = N // 2, 500
    levels = spectra.levels_with_gap(order, count, 0.02)
    a = spectra.with_eigenvalues(cupy.random.default_rng(5), levels, "d", cupy)
    arguments = (a, count) if function == "spectral_projector" else (a,)

    def call_with_limit(limit, method):
        pool = cupy.cuda.MemoryPool()
        pool.set_limit(limit)
        with cupy.cuda.using_allocator(pool.malloc):
            return getattr(linalg, function)(
                *arguments, method=method, profile="RTX 4090"
            ), pool.total_bytes()

    expected, library_bytes = call_with_limit(0, "native")  # A limit of 0 means none.
    found, _ = call_with_limit(library_bytes + a.nbytes, "auto")
    if isinstance(found, tuple):
        assert getattr(frobenius, f"of_{function}")(a, *found) <= frobenius.LIMIT
    else:
        assert frobenius.distance(found, expected) <= frobenius.PROJECTOR_LIMIT
