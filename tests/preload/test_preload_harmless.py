"""Programs that a preloaded library could harm. Each must print and end as it does without ozaki."""

import graphlib
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from ozaki.hooks.preload import library

EXACT = "--accuracy", "exact", "--device", "cpu"
MODES = pytest.mark.parametrize("options", [EXACT, ("--dry-run",)], ids=["forced", "dry"])


def hazards(runner, *flags, compiler="cc"):
    for name in "libblas.so", "other.so":
        runner.build(name, "blas.c", compiler=compiler)
    runner.build("plugin.so", "plugin.c", "-lblas", "-pthread", compiler=compiler)
    return runner.build(
        "hazards", "hazards.c", *flags, "-lblas", "-lm", "-pthread", "-ldl", compiler=compiler
    )


def with_plugin(runner, source):
    hazards(runner)
    return runner.script(source)


@pytest.mark.parametrize(
    ("situation", "calls", "emulated"),
    [
        ("directed_rounding", 8, 2),
        ("flags", 5, 5),
        ("fiber", 1, 1),
        ("late_thread", 1, 1),
        ("waiting_constructor", 1, 1),
        ("listing_libraries", 1, 1),
        ("children", 2, 2),
        ("descriptors", 3, 2),
        ("limits", 1, 0),
    ],
)
def test_a_c_program(runner, situation, calls, emulated):
    assert runner.run_alike(hazards(runner), situation).counts == {"dgemm": (calls, emulated)}


def test_a_trap_is_taken_where_the_blas_would_take_it(runner):
    assert runner.run_alike(hazards(runner), "trap").returncode == -signal.SIGFPE


def test_a_handler_may_jump_out_of_a_call(runner):
    runner.run_alike(hazards(runner), "jumping_handler")


def test_libraries_may_come_and_go_on_another_thread(runner):
    calls, _ = runner.run_alike(hazards(runner), "unloading_meanwhile", options=()).counts["dgemm"]
    assert calls > 10


def test_the_loaders_locks_are_not_needed_in_a_dry_run_either(runner):
    done = runner.run_alike(
        hazards(runner), "waiting_constructor", "listing_libraries", options=["--dry-run"]
    )
    assert done.counts == {"dgemm": (2, 0)}


def test_a_program_may_start_a_python_of_its_own(runner):
    if not library.libpython():
        pytest.skip("needs a shared libpython")
    done = runner.run_alike(hazards(runner), "own_python", LIBPYTHON=str(library.libpython()))
    assert (done.output, done.counts) == ("6\n42\n6\n", {"dgemm": (2, 2)})


def test_a_leak_checker_finds_nothing_of_ours(runner):
    done = runner.run_alike(hazards(runner, "-fsanitize=address"), "print_sum")
    assert (done.returncode, done.counts) == (0, {"dgemm": (1, 1)})


def test_valgrind_runs_the_program_as_usual(runner):
    if not shutil.which("valgrind"):
        pytest.skip("needs valgrind")
    done = runner.run_alike("valgrind", "-q", "--error-exitcode=9", hazards(runner), "print_sum")
    assert (done.returncode, done.counts) == (0, {"dgemm": (1, 1)})


def test_the_library_builds_and_runs_with_glibc_2_28(runner, tmp_path):
    if not (root := os.environ.get("OLD_GLIBC_SYSROOT")):
        pytest.skip("needs OLD_GLIBC_SYSROOT, such as the sysroot of conda-forge's sysroot_linux-64=2.28")
    flags = f'--sysroot="{root}" -B"{root}/usr/lib64" -L"{root}/lib64" -L"{root}/usr/lib64"'
    (compiler := tmp_path / "old-cc").write_text(f'#!/bin/sh\nexec cc {flags} "$@"\n')
    compiler.chmod(0o755)
    old_loader = (
        f"-Wl,--dynamic-linker={root}/lib64/ld-linux-x86-64.so.2,--disable-new-dtags,-rpath,{root}/lib64"
    )
    program, variables = hazards(runner, old_loader, compiler=compiler), {"OZAKI_CACHE_DIR": str(tmp_path)}
    assert f"{root}/lib64/libc.so.6" in runner.plain(program, LD_TRACE_LOADED_OBJECTS="1").output
    small = runner.run_alike(program, "small_calls", options=(), CC=str(compiler), **variables)
    forced = runner.run_alike(program, "waiting_constructor", "children", CC=str(compiler), **variables)
    assert (small.counts, forced.counts) == ({"dgemm": (601, 0)}, {"dgemm": (3, 3)})


def test_a_failure_before_anything_is_written_ends_in_the_original(runner, tmp_path):
    (broken := tmp_path / "broken").mkdir()
    (broken / "cupy.py").write_text("raise ModuleNotFoundError(name='cupy')")
    path = runner.script("""
        import numpy as np
        from scipy.linalg.blas import dsymm

        a = np.asfortranarray(np.arange(9.0).reshape(3, 3))
        print(dsymm(1.0, a, a, 1.0, a.copy("F"), overwrite_c=1))
    """)
    runner.environment["PYTHONPATH"] = f"{broken}:{runner.environment['PYTHONPATH']}"
    done = runner.run_alike(sys.executable, path, options=("--method", "ozaki2", "--device", "cuda"))
    assert done.counts == {"dsymm": (1, 0)} and "CuPy is not installed" in done.warnings[0]


def test_numpy_hears_of_overflow_and_invalid_operations(runner):
    path = runner.script("""
        import numpy as np

        np.seterr(over="raise", invalid="raise")
        for dtype in "fdFD":
            huge = np.finfo(dtype).max ** 0.75
            for x, y in (huge, huge), (np.inf, 0), (np.nan, 1), (2, 3):
                try:
                    print(abs(np.full((2, 3), x, dtype) @ np.full((3, 2), y, dtype))[0, 0])
                except FloatingPointError as error:
                    print(error)
    """)
    done = runner.run_alike(sys.executable, path)
    assert done.output.count("overflow") == done.output.count("invalid") == 4
    assert set(done.counts.values()) == {(4, 4)}


@MODES
def test_an_extension_may_keep_the_gil_while_it_waits_for_its_thread(runner, options):
    path = with_plugin(
        runner,
        """
        import ctypes

        (function := ctypes.PyDLL("./plugin.so").on_a_thread).restype = ctypes.c_double
        print(function())
        """,
    )
    assert runner.run_alike(sys.executable, path, options=options).counts["dgemm"][0] == 1


@MODES
def test_a_first_call_may_meet_a_python_callback_of_the_loaders(runner, options):
    path = with_plugin(
        runner,
        """
        import ctypes, threading, time

        plugin, is_listing = ctypes.PyDLL("./plugin.so"), threading.Event()
        (function := plugin.sum_here).restype = ctypes.c_double

        @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
        def visit(*_):
            is_listing.set()
            time.sleep(0.1)  # To go on, it then needs the GIL, which the call below keeps.
            return 1

        threading.Thread(target=ctypes.CDLL(None).dl_iterate_phdr, args=(visit, None)).start()
        is_listing.wait()
        print(function())
        """,
    )
    assert runner.run_alike(sys.executable, path, options=options).counts["dgemm"][0] == 1


def test_a_jax_script_may_end_with_a_solve_pending(runner):
    pytest.importorskip("jax")
    path = runner.script("""
        import jax, numpy as np

        solve, a = jax.jit(jax.numpy.linalg.solve), np.eye(120, dtype="f") + 0.01
        solve(a, a).block_until_ready()
        pending = solve(a, a)
        print("done")
    """)
    done = runner.run_alike(sys.executable, path, JAX_PLATFORMS="cpu")
    assert done.counts["sgetrf"][1] >= 1


WAYS = {
    "script": lambda runner, *rest: runner.run(*EXACT, *rest),
    "program": lambda runner, *rest: runner.run(*EXACT, sys.executable, *rest),
    "dry run": lambda runner, *rest: runner.run("--dry-run", *rest),
    "env": lambda runner, *rest: runner.plain(
        "sh", "-c", 'eval "$("$0" -P -m ozaki env --accuracy exact)"; "$0" "$@"', sys.executable, *rest
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("has_sitecustomize", [False, True])
def test_every_way_shows_the_script_what_python_would(runner, way, has_sitecustomize):
    (job := runner.folder / "job").mkdir()
    (job / "tempfile.py").write_text("own = True")
    if has_sitecustomize:
        (site := runner.folder / "site").mkdir()
        (site / "sitecustomize.py").write_text("print('customized', __file__)")
        runner.environment["PYTHONPATH"] += f":{site}"
    (job / "main.py").write_text(
        "import sys\n"
        "print(sorted(sys.modules), sys.path, sys.modules.get('sitecustomize'))\n"
        "import os, tempfile\n"
        "print(tempfile.own)\n"
        "del sys.modules['tempfile'], sys.path[0]\n"
        "os.environ['OPENBLAS_NUM_THREADS'] = '1'\n"
        "from scipy.linalg.blas import zherk\n"
        "print(zherk(1 + 1j, [[1, 2j], [3, 4]]))\n"
        "print(len(os.listdir('/proc/self/task')), 'ozaki' in sys.modules)\n"
    )
    runner.environment["OPENBLAS_NUM_THREADS"] = "2"
    alone, done = runner.plain(sys.executable, "job/main.py"), WAYS[way](runner, "job/main.py")
    assert alone.output.endswith("1 False\n"), alone.errors
    assert done.output.endswith(alone.output)  # ozaki's own Python runs the user's sitecustomize too.


def device_program(runner):
    runner.build("libcuda.so", "cuda.c")
    runner.build("caller.so", "cuda.c", "-DMAIN", "-lcuda", "-pthread")
    return runner.build("program", "cuda.c", "-DMAIN", "-lcuda", "-pthread", "-ldl")


def test_destroyed_contexts_and_streams_are_never_used(sanitized):
    done = sanitized.run_alike(device_program(sanitized), "destroyed", options=())
    assert done.counts == {"dgemm": (4, 0)} and "6 events" in done.errors


@pytest.mark.parametrize(
    ("situation", "why"), [("fiber", "on a fiber"), ("constructor", "while a library was being loaded")]
)
def test_a_device_call_is_passed_on_where_python_would_not_be_safe(runner, situation, why):
    done = runner.run_alike(device_program(runner), situation, options=())
    assert (done.counts, done.warnings) == ({"dgemm": (1, 0)}, []) and why in done.errors


def test_a_device_call_is_passed_on_from_a_thread_that_python_does_not_know(runner):
    device_program(runner)
    path = runner.script("import ctypes; ctypes.PyDLL('./caller.so').on_a_thread()")
    assert "Python does not know" in runner.run_alike(sys.executable, path, options=()).errors


def test_a_python_that_the_program_has_not_started_is_not_started_for_it(runner):
    if not library.libpython():
        pytest.skip("needs a shared libpython")
    done = runner.run_alike(device_program(runner), "plain", options=(), LD_PRELOAD=str(library.libpython()))
    assert "Python is not running" in done.errors


def test_the_c_files_do_not_call_each_other_in_circles():
    headers = {
        path.stem: set(re.findall(r'#include "(\w+)\.h"', path.read_text())) - {path.stem}
        for path in Path(library.SOURCES).glob("*.c")
    }
    order = list(graphlib.TopologicalSorter(headers).static_order())
    assert order.index("link_map") < order.index("originals") < order.index("catch")
