"""Python programs whose compiled code calls a BLAS."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy

EXACT = "--accuracy", "exact", "--device", "cpu"
EVERY_SYMBOL = str(Path(__file__).parent / "programs" / "every_symbol.py")
CANCEL = """
        import numpy as np

        def cancel():
            return (np.array([[1e16, 1, -1e16]] * 2) @ np.ones((3, 2)))[0, 0]
"""


def assert_all_emulated(done):
    calls = json.loads(done.output)
    assert done.counts == {name: (count, count) for name, count in calls.items()}
    assert not done.warnings
    return sum(calls.values())


def test_every_symbol_of_the_wheels_agrees_with_its_original(runner):
    wheels = [path for x in (np, scipy) for path in Path(x.__path__[0] + ".libs").glob("libscipy_openblas*")]
    if len(wheels) < 2:
        pytest.skip("needs NumPy and SciPy from their wheels")
    done = runner.run(
        "--method", "ozaki2", "--accuracy", "normwise", "--device", "cpu", EVERY_SYMBOL, "host", *wheels
    )
    assert assert_all_emulated(done) == 2 * (46 + 30)


def test_every_symbol_of_the_system_agrees_with_its_original(runner, system_library):
    system_library("lapack")
    options = "--method", "ozaki1", "--accuracy", "normwise", "--device", "cpu"
    assert (
        assert_all_emulated(runner.run(*options, EVERY_SYMBOL, "host", "libblas.so.3", "liblapack.so.3"))
        == 46 + 30
    )


def test_numpys_products_are_exactly_rounded(runner):
    path = runner.script("""
        from fractions import Fraction
        import numpy as np

        rng = np.random.default_rng(0)
        a = rng.standard_normal((9, 30)) * 10.0 ** rng.integers(-8, 8, (9, 30))
        b = rng.standard_normal((30, 7))
        rational = np.vectorize(Fraction, [object])
        for x, y in (a, b), (a.T, a):
            assert (x @ y == (rational(x) @ rational(y)).astype(float)).all()
    """)
    assert runner.run(*EXACT, sys.executable, path).counts == {"dgemm": (1, 1), "dsyrk": (1, 1)}


@pytest.mark.parametrize("options", [(), EXACT])
def test_a_product_seen_both_ways_counts_once(runner, options):
    path = runner.script("""
        import numpy as np
        import scipy.linalg
        import ozaki, ozaki.linalg

        a = np.random.default_rng(0).standard_normal((20, 20))
        scipy.linalg.blas.dgemm(1.0, a, a)
        ozaki.matmul(a, a)
        ozaki.explain(a, a)
        ozaki.dsyrk(1.0, a)
        ozaki.linalg.lu_factor(a)
    """)
    forced = bool(options)
    assert runner.run(*options, path).counts == {
        "dgemm": (2, 2 * forced),
        "dsyrk": (1, forced),
        "dgetrf": (1, forced),
    }


def test_threads_children_and_subprocesses_are_covered(runner):
    path = runner.script(
        CANCEL
        + """
        import multiprocessing, subprocess, sys
        from concurrent.futures import ThreadPoolExecutor

        if __name__ == "__main__":
            assert set(ThreadPoolExecutor(4).map(lambda _: cancel(), range(8))) == {1}
            for method in "fork", "spawn":
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert pool.apply(cancel) == 1
            command = f"{sys.executable} -c 'import script; assert script.cancel() == 1'"
            subprocess.run(command, shell=True, check=True)
    """
    )
    done = runner.run(*EXACT, path)
    assert (done.counts, done.summary["processes"]) == ({"dgemm": (11, 11)}, 4)


def test_openmp_threads_are_served_though_their_caller_holds_the_gil(runner):
    runner.build("libblas.so", "blas.c")
    runner.build("plugin.so", "plugin.c", "-fopenmp", "-lblas")
    path = runner.script("""
        import ctypes

        with_gil = ctypes.PyDLL("./plugin.so")
        assert with_gil.in_parallel(20) == 20 and with_gil.on_other_threads() == 3
    """)
    done = runner.run(*EXACT, path)
    assert (done.counts, done.warnings) == ({"dgemm": (23, 23)}, [])


def test_a_signal_waits_until_the_result_is_whole(runner):
    path = runner.script("""
        import signal
        import numpy as np

        def interrupt(*_):
            raise KeyboardInterrupt

        a, c = np.random.default_rng(0).integers(-9, 9, (300, 300)), np.zeros((300, 300))
        x, y = a.astype(float), a.astype(float)
        x[:2, :2] @ y[:2, :2]
        signal.signal(signal.SIGALRM, interrupt)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            np.matmul(x, y, out=c)
            signal.pause()
        except KeyboardInterrupt:
            print((c == a @ a).all() or not c.any(), signal.getsignal(signal.SIGALRM) is interrupt)
    """)
    done = runner.run(*EXACT, path)
    assert (done.output, done.warnings) == ("True True\n", [])


def test_a_child_forked_during_another_threads_first_call_goes_on(runner):
    path = runner.script(
        CANCEL
        + """
        import os, threading, time

        threading.Thread(target=cancel).start()
        time.sleep(0.05)  # The helper takes far longer than this to start.
        if not os.fork():
            os._exit(int(cancel() != 1))
        assert not os.wait()[1]
    """
    )
    assert runner.run(*EXACT, sys.executable, path).counts == {"dgemm": (2, 2)}


def test_a_caught_call_warns_where_it_cannot_raise(runner):
    path = runner.script("import numpy as np; print(np.array([[np.inf, 1], [1, 1]]) @ np.ones((2, 2)))")
    done = runner.run("--method", "ozaki2", "--fallback", "raise", "--device", "cpu", path)
    assert done.output.split() == ["[[inf", "inf]", "[", "2.", "2.]]"]
    assert len(done.warnings) == 1 and "FallbackWarning: 2 of 4 entries" in done.warnings[0]


def test_numpys_solvers_keep_their_results_and_errors(runner):
    path = runner.script("""
        import numpy as np
        import pytest

        a = np.random.default_rng(0).standard_normal((40, 40))
        assert np.allclose(np.linalg.solve(a, a[:, :3]), np.eye(40, 3))
        lower = np.linalg.cholesky(square := np.einsum("ik,jk", a, a))
        assert np.allclose(lower @ lower.T, square)
        pytest.raises(np.linalg.LinAlgError, np.linalg.cholesky, square - 3 * np.eye(40))
        pytest.raises(np.linalg.LinAlgError, np.linalg.solve, a * (np.arange(40) != 30), a)
    """)
    done = runner.run("--method", "ozaki2", "--device", "cpu", path)
    assert done.counts == {"dgesv": (2, 2), "dpotrf": (2, 2), "dsyrk": (1, 1)}


@pytest.mark.parametrize("dtype", ["float", "complex"])
def test_numpys_large_solves_are_offered_before_numpy_copies_them(runner, dtype):
    path = runner.script(f"""
        import numpy as np
        import pytest

        rng = np.random.default_rng(0)
        a = (rng.integers(-2, 3, (512, 512)) + 300 * np.eye(512)).astype({dtype})
        x = rng.integers(-9, 9, (512, 2))
        b, before = np.einsum("ik,kj", a, x), a.copy()
        assert np.allclose(np.linalg.solve(a, np.asfortranarray(b)), x) and (a == before).all()
        assert np.allclose(np.linalg.solve(np.asfortranarray(a), b[:, 0].copy()), x[:, 0])
        a[:, 9] = 0
        pytest.raises(np.linalg.LinAlgError, np.linalg.solve, a, b)

        # A call that comes by LAPACK's name would reach this.
        np.linalg._umath_linalg.solve = None
        np.linalg.solve(before, b)
    """)
    done = runner.run("--method", "ozaki2", "--accuracy", "32", "--device", "cpu", path)
    assert (done.counts, done.warnings) == ({"dgesv" if dtype == "float" else "zgesv": (4, 4)}, [])


@pytest.mark.parametrize("options", [EXACT, ("--dry-run", *EXACT)])
def test_pyscfs_products_are_offered_whole(runner, options):
    pytest.importorskip("pyscf")
    path = runner.script("""
        import sys, types
        import numpy as np

        sys.modules["pytblis"] = types.ModuleType("pytblis")
        from pyscf import lib

        a = np.zeros((3, 3000))  # PySCF would give each thread a part of these long sums.
        a[:, [0, 1000, -1]] = 1e16, 1, -1e16
        c = lib.dot(a, np.ones((3000, 2)), 2, np.ones((3, 2)), 1)
        z = lib.dot((1j * a).T.copy().T, np.ones((3000, 2), complex))
        print(c[2, 1], z[2, 1], vars(lib.numpy_helper).get("EINSUM_BACKEND"))
    """)
    done = runner.run(*options, path, OMP_NUM_THREADS="3")
    if "--dry-run" in options:
        assert done.output.endswith(" pytblis\n") == runner.plain(sys.executable, path).output.endswith(
            " pytblis\n"
        )
        assert {emulated for _, emulated in done.counts.values()} == {0}
    else:
        assert (done.output, done.counts) == ("3.0 1j None\n", {"dgemm": (1, 1), "zgemm": (1, 1)})


def test_a_workspace_query_is_the_originals_and_is_not_counted(runner):
    path = runner.script("""
        import numpy as np
        from scipy.linalg import lapack

        a = np.random.default_rng(0).standard_normal((30, 30))
        size, _ = lapack.dgetri_lwork(30)
        lu, pivots, _ = lapack.dgetrf(a)
        inverse, info = lapack.dgetri(lu, pivots, int(size))
        lu[7, 7] = 0
        print(size, info, np.allclose(inverse, np.linalg.inv(a)), lapack.dgetri(lu, pivots)[1])
    """)
    assert runner.run_alike(sys.executable, path).counts["dgetri"][0] == 2
