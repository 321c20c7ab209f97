"""What `ozaki run` and `ozaki env` do around a program."""

import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ozaki.hooks.preload import library

PRODUCT = "import numpy as np; print((np.array([[1e16, 1, -1e16]] * 2) @ np.ones((3, 2)))[0, 0], flush=True)"
RUN = sys.executable, "-m", "ozaki", "run"


def test_arguments_streams_environment_and_status_are_the_programs(runner):
    shell = (
        "sh",
        "-c",
        'cat; printf "[%s]" "$@" "$LC_CTYPE"; grep ^Sig[BI] /proc/self/status; echo said >&2; exit 9',
    )
    command, variables = (
        (*shell, "sh", "--method", "", "a b", "$x"),
        {"stdin": "typed", "LANG": "C", "LC_ALL": ""},
    )
    alone, done = runner.plain(*command, **variables), runner.run(*command, status=9, **variables)
    assert done.output == alone.output and done.output.startswith("typed[--method][][a b][$x]")
    assert done.errors.startswith("said\n") and done.summary["processes"] == 0


def test_a_module_sees_what_python_would_show_it(runner):
    runner.script(
        "import sys; print(__name__, __spec__.name, sys.argv, sys.path, sorted(globals()))\n" + PRODUCT
    )
    alone, done = (
        runner.plain(sys.executable, "-m", "script", "-h", "--d", "--", "x"),
        runner.run("-m", "script", "-h", "--d", "--", "x"),
    )
    assert (done.output, done.counts) == (alone.output, {"dgemm": (1, 0)})


@pytest.mark.parametrize(("ending", "status"), [("os._exit(3)", 3), ("os.kill(os.getpid(), 9)", -9)])
def test_the_summary_survives_any_ending(runner, ending, status):
    path = runner.script(f"{PRODUCT}\nimport os, ozaki; ozaki.matmul(np.eye(2), np.eye(2)); {ending}")
    done = runner.run("--accuracy", "exact", path, status=status)
    assert (done.summary["version"], done.summary["processes"], done.counts) == (1, 1, {"dgemm": (2, 2)})


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 4)])
def test_a_signal_reaches_the_program(runner, number, status):
    path = runner.script(f"import signal; signal.signal(2, lambda *_: exit(4))\n{PRODUCT}\ninput()")
    with runner.start(*RUN, "--summary", "summary.json", path, OPENBLAS_NUM_THREADS="2") as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == status
    assert runner.summary()["routines"]["dgemm"]["calls"] == 1


def test_a_signal_to_the_whole_group_comes_once(runner):
    path = runner.script("""
        import os, signal

        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.killpg(0, signal.SIGUSR1)
        print([bool(signal.sigtimedwait([signal.SIGUSR1], 0.5)) for _ in range(2)])
    """)
    done = runner.plain("setsid", "--wait", *RUN, sys.executable, path, OPENBLAS_NUM_THREADS="1")
    assert (done.returncode, done.output) == (0, "[True, False]\n")


def test_the_status_survives_an_ignored_child_signal_and_a_full_disk(runner):
    command = *RUN, "--summary", "/dev/full", "sh", "-c", "exit 7"
    done = runner.plain("bash", "-c", 'trap "" CHLD; exec "$@"', "bash", *command)
    assert done.returncode == 7 and "counts are lost" in done.errors


def test_the_ranks_of_one_job_add_up_in_one_summary(runner):
    path = runner.script(f"{PRODUCT}\ninput()")
    (runner.folder / "summary.json").write_text('{"processes": 7, "seconds": 1, "routines": {}}')
    ranks = [runner.start(*RUN, "--summary", "summary.json", path) for _ in range(2)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        rank.communicate("\n", timeout=60)
    assert (runner.summary()["processes"], runner.summary()["routines"]["dgemm"]["calls"]) == (2, 2)


def test_a_dry_run_changes_no_bit_and_prices_another_card(runner):
    path = runner.script("""
        import hashlib
        import numpy as np
        from scipy.linalg.blas import dgemm

        a = np.random.default_rng(0).standard_normal((1024, 1024))
        print(hashlib.sha256((a @ a + dgemm(0.7, a, a) + np.linalg.solve(a, a)).tobytes()).hexdigest())
    """)
    done = runner.run("--dry-run", "--accuracy", "exact", "--profile", "rtx4090", path)
    assert (done.output, done.counts) == (
        runner.plain(sys.executable, path).output,
        {"dgemm": (2, 0), "dgesv": (1, 0)},
    )
    assert re.search(r"Products took \d+% of the run's", done.errors) and "RTX 4090" in done.errors
    default, normwise, bits = map(float, re.findall(r"products (\S+)× as fast", done.errors))
    assert 1.5 < default <= normwise < bits


def test_env_gives_lines_for_a_shell_whatever_the_folders_name(runner, tmp_path):
    cache = tmp_path / "it's a `cache`"
    lines = runner.plain(
        sys.executable, "-m", "ozaki", "env", "--accuracy", "exact", OZAKI_CACHE_DIR=str(cache)
    ).output
    assert all(line.startswith("export ") for line in lines.splitlines())
    done = runner.plain("sh", "-c", f'{lines}"$0" -c "$1"', sys.executable, PRODUCT)
    assert (done.output, done.errors) == ("1.0\n", "")


def test_with_no_compiler_the_program_runs_and_hears_how_to_mend_that(runner, tmp_path):
    done = runner.run(runner.script(PRODUCT), CC="no-such-compiler", OZAKI_CACHE_DIR=str(tmp_path / "cache"))
    assert (done.output, done.counts) == ("0.0\n", {})
    assert "no C compiler" in done.errors and "install gcc" in done.errors


def test_a_summary_that_cannot_be_written_stops_the_run_before_it_starts(runner):
    done = runner.plain(*RUN, "--summary", "absent/summary.json", "echo", "ran")
    assert (done.returncode, done.output) == (2, "") and "absent/summary.json" in done.errors


def test_a_damaged_library_is_built_again(tmp_path, monkeypatch):
    builds = []
    monkeypatch.setattr(library, "compile_to", lambda path: builds.append(path.write_bytes(b"code")))
    path = library.built(tmp_path)
    whole = library.built(tmp_path).read_bytes()
    os.truncate(path, 3)
    assert (library.built(tmp_path).read_bytes(), len(builds)) == (whole, 2)


def test_ranks_that_start_together_compile_the_library_once(tmp_path, monkeypatch):
    builds = []

    def compile_slowly(path):
        time.sleep(0.2)
        builds.append(path.write_bytes(b"code"))

    monkeypatch.setattr(library, "compile_to", compile_slowly)
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(library.built, [tmp_path] * 4))
    assert path.read_bytes().startswith(b"code") and len(builds) == 1
