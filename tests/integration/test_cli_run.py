import re
import textwrap

import pytest

from ozaki.cli.tally import ROWS_SHOWN


@pytest.fixture
def script(tmp_path):
    def write(source):
        (tmp_path / "job").mkdir()
        (tmp_path / "job" / "neighbour.py").write_text("")
        (tmp_path / "job" / "script.py").write_text(textwrap.dedent(source))
        return "job/script.py"

    return write


def test_the_script_sees_what_python_would_show_it(python, script):
    path = script("""
        import __main__, pickle, sys
        import neighbour

        class Point: pass

        x: int = 0
        pickle.dumps(Point())
        print(__name__, __file__, __spec__, __package__, __doc__, __annotations__, sys.argv, sys.path)
        print(sorted(globals()), vars(__main__) is globals())
        sys.exit(7)
    """)
    arguments = [path, "--method", "mine", "--", "-h", "two words"]
    plain, ours = python(*arguments), python("-m", "ozaki", "run", *arguments)
    assert (ours.returncode, ours.stdout) == (7, plain.stdout)
    assert "no matrix product was caught" in ours.stderr


@pytest.mark.parametrize("source", ["def f():\n    raise KeyError('lost')\nf()", "def f(:"])
def test_a_failure_reads_as_under_python(python, script, source):
    path = script(source)
    plain, ours = python(path), python("-m", "ozaki", "run", path)
    assert ours.returncode == plain.returncode == 1
    assert ours.stderr.startswith(plain.stderr)


def test_a_missing_script_gets_one_line(python):
    done = python("-m", "ozaki", "run", "absent.py")
    assert (done.returncode, done.stderr) == (
        2,
        "ozaki: cannot open 'absent.py': No such file or directory\n",
    )


def test_spawned_children_can_return_the_scripts_own_classes(python, script):
    path = script("""
        import multiprocessing

        class Answer: pass

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(type(pool.apply_async(Answer).get(60)) is Answer)
    """)
    done = python("-m", "ozaki", "run", path)
    assert done.stdout == "True\n", done.stderr


def test_the_table_counts_late_threads_and_direct_calls_though_the_script_fails(python, script):
    path = script("""
        import threading
        import numpy as np
        from scipy.linalg.blas import dgemm
        import ozaki

        def after_the_last_line():
            threading.main_thread().join()
            dgemm(1.0, a, a.T)

        a = np.random.default_rng(0).standard_normal((10, 30))
        dgemm(1.0, a, a.T)
        ozaki.matmul(a.T, a, method="native")
        threading.Thread(target=after_the_last_line).start()
        raise RuntimeError
    """)
    done = python("-m", "ozaki", "run", "--method", "ozaki2", "--accuracy", "40", "--device", "cpu", path)
    assert done.returncode == 1
    assert re.search(r"3 matrix products in .* s, 2 emulated \(40.0% of the arithmetic\)", done.stderr)
    assert re.search(r" 2 +10×10×30 +float64 +ozaki2 on cpu +\S", done.stderr)
    assert re.search(r" 1 +30×30×10 +float64 +native on cpu +\S", done.stderr)


@pytest.mark.gpu
def test_the_table_holds_the_gpus_time_not_the_launchs(python, script):
    path = script("""
        import time
        import cupy

        a = cupy.ones((4096, 4096))
        float((a[:64] @ a)[0, 0])
        began = time.perf_counter()
        for _ in range(20):
            c = a @ a
        c.device.synchronize()
        print(time.perf_counter() - began)
    """)
    done = python("-m", "ozaki", "run", "--method", "native", path)
    row = re.search(r"(\S+) +20 +4096×4096×4096 +float64 +native on cuda", done.stderr)
    assert row, done.stderr
    assert float(row[1]) > 0.5 * float(done.stdout)


def test_a_long_job_of_ever_new_shapes_keeps_exact_counts(python, script):
    path = script("""
        import numpy as np
        import ozaki

        a = np.ones((6000, 3))
        for m in range(1, len(a) + 1):
            ozaki.matmul(a[:m], a[:3, :2])
    """)
    _, _, table = python("-m", "ozaki", "run", path).stderr.partition("\n6000 matrix products")
    _, _, *rows, others, _ = table.splitlines()
    assert len(rows) == ROWS_SHOWN
    assert sum(int(row.split()[2]) for row in [*rows, others]) == 6000
