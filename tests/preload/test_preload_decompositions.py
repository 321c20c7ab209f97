"""QR, the SVD and the symmetric eigenproblem under `ozaki run`, on host arrays."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy

from ozaki.core.cards import PROFILES
from ozaki.hooks.preload import estimates

FORCED = "--method", "ozaki2", "--accuracy", "normwise", "--device", "cpu"
EVERY_DECOMPOSITION = str(Path(__file__).parent / "programs" / "every_decomposition.py")
MATRICES = """
        import numpy as np
        import pytest
        import scipy.linalg
        from scipy.linalg import lapack

        a = np.random.default_rng(0).standard_normal((24, 18))
        h = a[:18] + a[:18].T
        definite = h / 40 + np.eye(18)

        def product(x, y):
            return np.einsum("ik,kj", x, y)
"""


@pytest.fixture
def wheels():
    paths = [path for x in (np, scipy) for path in Path(x.__path__[0] + ".libs").glob("libscipy_openblas*")]
    if len(paths) < 2:
        pytest.skip("needs NumPy and SciPy from their wheels")
    return paths


@pytest.fixture
def reference_lapack(system_library):
    """Returns Debian's reference LAPACK, which asks a shared BLAS for its products."""
    system_library("lapack")
    return next(Path("/usr/lib").glob("*/lapack/liblapack.so.3"), None) or pytest.skip("needs liblapack3")


def test_every_symbol_and_form_agrees_with_its_original(runner, wheels):
    done = runner.run(*FORCED, EVERY_DECOMPOSITION, "host", *wheels)
    calls = json.loads((runner.folder / "calls.json").read_text())
    assert len(calls) == 4 * 11
    assert (done.counts, done.warnings) == ({name: tuple(counts) for name, counts in calls.items()}, [])


@pytest.mark.usefixtures("wheels")
def test_the_functions_of_numpy_and_scipy_are_taken_and_their_queries_not_counted(runner):
    path = runner.script(
        MATRICES
        + """
        for library in np.linalg, scipy.linalg:
            assert np.allclose(product(*library.qr(a)), a)
            u, s, vh = library.svd(a, full_matrices=False)
            assert np.allclose(product(u * s, vh), a)
            w, x = library.eigh(h)
            assert np.allclose(product(h, x), x * w)
        assert np.allclose(scipy.linalg.svd(a, compute_uv=False, lapack_driver="gesvd"), s)
        for subset in None, (2, 4):
            w, x = scipy.linalg.eigh(h, definite, subset_by_index=subset)
            assert len(w) == (3 if subset else 18) and np.allclose(product(h, x), product(definite, x) * w)
    """
    )
    done = runner.run("--method", "ozaki2", "--device", "cpu", path)
    twice, once = ("dgeqrf", "dorgqr", "dgesdd"), ("dgesvd", "dsyevd", "dsyevr", "dsygvd", "dsygvx")
    assert done.counts == dict.fromkeys(twice, (2, 2)) | dict.fromkeys(once, (1, 1))
    assert not done.warnings


@pytest.mark.usefixtures("wheels")
def test_what_ozaki_cannot_vouch_for_gets_the_originals_bits_and_is_listed(runner):
    path = runner.script(
        MATRICES
        + """
        import hashlib

        def show(*arrays):
            print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest())

        show(*lapack.dgesvd(a * np.logspace(0, -30, 18)))
        show(*lapack.dsygvd(h, h))
        show(*scipy.linalg.eigh(h, subset_by_value=(0, 3)))
        show(*scipy.linalg.qr(a, mode="r", pivoting=True))
        a[5, 2] = h[5, 2] = np.nan
        show(*lapack.dgeqrf(a)[:2], lapack.dorgqr(a, np.ones(18))[0])
        show(*lapack.dgesdd(a)[3:], *lapack.dsyevd(h, lower=1)[::2])
    """
    )
    done = runner.run_alike(sys.executable, path, options=("--method", "ozaki2", "--device", "cpu"))
    names = "dgesvd", "dsygvd", "dsyevr", "dgeqp3", "dgeqrf", "dorgqr", "dgesdd", "dsyevd"
    assert done.counts == dict.fromkeys(names, (1, 0))
    for name, why in zip(names, ("graded", "definite", "this form", "this form", *["NaN"] * 4), strict=True):
        assert re.search(f"{name} .*{why}", done.errors)


@pytest.mark.parametrize("is_dry", [False, True])
def test_the_products_inside_a_call_that_is_passed_on_count_under_its_name(runner, reference_lapack, is_dry):
    path = runner.script(f"""
        import ctypes
        import numpy as np

        ctypes.CDLL("{reference_lapack}", ctypes.RTLD_GLOBAL)
        m, n = 300, 136  # LAPACK first calls its own dgeqrf, which makes products only above 128 columns.
        graded = np.random.default_rng(0).standard_normal((m, n)) * np.logspace(0, -30, n)
        a, s, work, info = graded.copy("F"), np.empty(n), np.empty(2**14), np.ones(1, "i")

        def call(name, *arguments):
            arrays = [np.array(x, "i") if isinstance(x, int) else np.asarray(x) for x in arguments]
            ctypes.CDLL(None)[name](*(ctypes.c_void_p(x.ctypes.data) for x in arrays))

        call("dgesvd_", b"N", b"N", m, n, a, m, s, work, 1, work, 1, work, len(work), info)
        ctypes.CDLL(None).ozaki_set_inside(True)
        assert not info and np.allclose(s, np.linalg.svd(graded, compute_uv=False), 1e-9, 0)
        ctypes.CDLL(None).ozaki_set_inside(False)
        call("dgemm_", b"N", b"N", 2, 2, 2, 1.0, a, m, a, m, 0.0, work, 2)
    """)
    done = runner.run(*["--dry-run"] * is_dry, "--method", "ozaki2", "--device", "cpu", path)
    assert (done.counts, done.warnings) == (dict.fromkeys(("dgesvd", "dgemm"), (1, not is_dry)), [])
    if not is_dry:
        assert re.search("dgesvd +passed on, but for products inside it: the matrix is graded", done.errors)
        assert 0 < float(re.search(r"([\d.]+)% of the arithmetic", done.errors)[1]) < 50


@pytest.mark.usefixtures("wheels")
def test_small_calls_stay_in_c_and_a_programs_own_calls_count_once(runner):
    path = runner.script(
        MATRICES
        + """
        import ozaki.linalg

        np.linalg.qr(a), np.linalg.svd(a), np.linalg.eigh(h + 0j)
        ozaki.linalg.svd(a + 0j, method="ozaki2", device="cpu")
        ozaki.linalg.eigh(h, device="cpu")
    """
    )
    done = runner.run(path)
    native = "dgeqrf", "dorgqr", "dgesdd", "zheevd", "dsyevd"
    assert done.counts == dict.fromkeys(native, (1, 0)) | {"zgesvd": (1, 1)}
    assert done.errors.count("too small to gain") == 4


@pytest.mark.parametrize(
    ("name", "dtype", "work", "card", "least", "most"),
    [
        ("gesdd", float, 5, "H200", 4, 12),
        ("geqrf", float, 2 / 3, "H200", 1.1, 3),
        ("syevd", complex, 28 / 3, "H200", 1, 1),
        ("syevd", float, 7 / 3, "RTX 4090", 1.5, 9),
    ],
)
def test_a_forecast_counts_a_gain_only_where_the_call_would_be_taken(name, dtype, work, card, least, most):
    call = estimates.Call(name, np.dtype(dtype), 8192, 8192, 8192, 1, work * 8192**3)
    native = estimates.library_seconds(call, PROFILES[card])
    ours = estimates.our_seconds(call, PROFILES[card], "entrywise", estimates.Difficulty())
    assert least <= native / (ours or native) <= most
