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
    assert assert_all_emulated(done) == 2 * (42 + 30)


def test_every_symbol_of_the_system_agrees_with_its_original(runner, system_library):
    system_library("lapack")
    options = "--method", "ozaki1", "--accuracy", "normwise", "--device", "cpu"
    assert (
        assert_all_emulated(runner.run(*options, EVERY_SYMBOL, "host", "libblas.so.3", "liblapack.so.3"))
        == 42 + 30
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


def test_openmp_threads_never_hang_though_their_caller_holds_the_gil(runner):
    runner.build("libblas.so", "blas.c")
    runner.build("plugin.so", "plugin.c", "-fopenmp", "-lblas")
    path = runner.script("""
        import ctypes

        without_gil, with_gil = ctypes.CDLL("./plugin.so"), ctypes.PyDLL("./plugin.so")
        assert without_gil.in_parallel(20) == 20
        assert with_gil.on_other_threads() == 0
        print(sum(with_gil.in_parallel(12) for _ in range(4)))
    """)
    done = runner.run(*EXACT, path)
    assert int(done.output) >= 4 * 3  # the calling thread's own
    assert done.counts == {"dgemm": (20 + 3 + 48, 20 + int(done.output))}
    assert len(done.warnings) == 1 and "Python's lock" in done.warnings[0]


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


def test_an_interrupted_solve_never_returns_wrong_digits(runner):
    path = runner.script("""
        import numpy as np
        from ozaki.linalg import getrf

        def interrupted(*arguments, factor=getrf._factor):
            factor(*arguments)
            raise KeyboardInterrupt

        getrf._factor = interrupted
        a = np.random.default_rng(0).standard_normal((40, 40))
        try:
            x = np.linalg.solve(a, a)
            print("returned")
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert runner.run(*EXACT, path).output == "interrupted\n"


def test_a_child_forked_during_another_threads_first_call_goes_on(runner):
    path = runner.script(
        CANCEL
        + """
        import os, sys, threading

        threading.Thread(target=cancel).start()
        while "ozaki" not in sys.modules:
            pass
        if not os.fork():
            os._exit(cancel() not in (0, 1))
        assert not os.wait()[1]
    """
    )
    assert runner.run(*EXACT, sys.executable, path).counts["dgemm"][0] == 2


def test_a_caught_call_warns_where_it_cannot_raise(runner):
    path = runner.script("import numpy as np; print(np.array([[np.inf, 1], [1, 1]]) @ np.ones((2, 2)))")
    done = runner.run("--method", "ozaki2", "--fallback", "raise", "--device", "cpu", path)
    assert done.output.split() == ["[[inf", "inf]", "[", "2.", "2.]]"]
    assert "script.py:1: FallbackWarning" in done.errors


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
