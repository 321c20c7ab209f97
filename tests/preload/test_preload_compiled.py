"""C and Fortran programs under `ozaki run`. Most have the library built with the sanitizers."""

import re
import shutil
from pathlib import Path

import pytest

from ozaki.hooks.preload import library

EXACT = "--accuracy", "exact", "--device", "cpu"


def citizen(runner, *flags):
    runner.build("libblas.so", "blas.c", *flags)
    return runner.build("citizen", "citizen.c", *flags, "-lblas", "-lm", "-pthread", "-ldl", "-rdynamic")


def test_the_programs_state_stays_its_own(sanitized):
    done = sanitized.run(*EXACT, citizen(sanitized), "state", LANG="C.UTF-8")
    assert done.counts == {"dgemm": (2, 2)}


def test_threads_and_a_forked_child_are_served(sanitized):
    done = sanitized.run(*EXACT, citizen(sanitized), "threads_and_children")
    assert (done.counts, done.summary["processes"], done.warnings) == ({"dgemm": (21, 21)}, 2, [])


def test_threads_pass_the_thread_sanitizer(thread_sanitized):
    program = citizen(thread_sanitized)
    thread_sanitized.build("plugin.so", "plugin.c", "-lblas")
    done = thread_sanitized.run(*EXACT, program, "threads_and_children", "while_loading", "wide_copy")
    assert (done.counts, done.warnings) == ({"dgemm": (24, 24)}, [])


def test_a_thread_may_be_cancelled_and_a_signal_awaited(runner):
    done = runner.run(*EXACT, citizen(runner), "awaited_signal", "cancelled_thread", OPENBLAS_NUM_THREADS="2")
    calls, emulated = done.counts["dgemm"]
    assert calls == emulated >= 3


def test_a_program_that_looks_for_an_optional_blas_gets_its_product(runner):
    source = runner.folder / "optional.c"
    source.write_text(
        '#include "cancel.h"\n#pragma weak dgemm_\nint main() { return dgemm_ ? sum_of_three(1, 2, 3) : 6; }'
    )
    done = runner.run(runner.build("optional", source, f"-I{Path(__file__).parent}/programs"), status=6)
    assert done.counts == {"dgemm": (1, 0)}


def test_a_program_that_looks_for_an_optional_lapack_has_its_query_answered(sanitized):
    done = sanitized.run(sanitized.build("optional", "optional_lapack.c"))
    assert done.output == "37 18\n1.000 3.000 5.000\n"
    assert done.counts == {"dsyevd": (1, 0)}


def test_a_program_with_no_lapack_gets_scipys_for_the_calls_that_ozaki_passes_on(sanitized):
    long_integers = ["64"] * ("openblas64" in library.python_variables()["OZAKI_LAPACK"])
    done = sanitized.run(sanitized.build("optional", "optional_forms.c"), *long_integers)
    assert done.output == "0: 2 -5.000\n0: 1 3.000\n4\n" + "0: 2 -5.000\n" * len(long_integers)
    assert done.counts == {"dgeqp3": (1 + len(long_integers), 0), "dsyevx": (1, 0), "dsygv": (1, 0)}


def test_an_illegal_call_reaches_a_handler_that_never_returns(sanitized):
    done = sanitized.run(*EXACT, citizen(sanitized), "illegal_arguments")
    assert done.counts == {"dgemm": (2, 1)}


def test_the_first_call_may_come_from_an_exit_handler(sanitized):
    done = sanitized.run(*EXACT, citizen(sanitized), "at_exit", status=5)
    assert (done.output, done.counts) == ("1\n", {"dgemm": (1, 1)})


def test_small_stacks_and_constructors_are_served(sanitized):
    program = citizen(sanitized)
    sanitized.build("plugin.so", "plugin.c", "-lblas")
    done = sanitized.run(*EXACT, program, "small_stack", "while_loading")
    assert (done.counts, done.warnings) == ({"dgemm": (3, 3)}, [])


def test_small_calls_count_once_and_never_start_the_helper(sanitized):
    done = sanitized.run("env", "OZAKI_PYTHON=", citizen(sanitized), "many_shapes")
    assert (done.counts, done.warnings) == ({"dgemm": (65000, 0)}, [])
    assert done.summary["routines"]["dgemm"]["empty"] == 15000


def test_host_calls_need_no_libpython(runner):
    done = runner.run(*EXACT, "env", "OZAKI_LIBPYTHON=", citizen(runner), "print_sum", "print_sum")
    assert (done.output, done.counts, done.warnings) == ("1\n1\n", {"dgemm": (2, 2)}, [])


def test_if_ozaki_fails_the_original_runs(runner):
    done = runner.run(*EXACT, citizen(runner), "print_sum", "print_sum", OZAKI_WORKSPACE="1")
    assert (done.output, done.counts) == ("0\n0\n", {"dgemm": (2, 0)})
    assert len(done.warnings) == 1 and "workspace" in done.warnings[0]


@pytest.mark.parametrize(("flags", "result"), [((), "1\n"), (("-DWITHOUT_DCOPY",), "0\n")])
def test_wide_integers_under_plain_names_are_read_rightly_or_not_at_all(sanitized, flags, result):
    done = sanitized.run(*EXACT, citizen(sanitized, "-DINTEGER=int64_t", *flags), "print_sum")
    assert (done.output, done.counts, len(done.warnings)) == (result, {"dgemm": (1, not flags)}, len(flags))


def test_each_call_goes_on_to_its_callers_own_blas(sanitized):
    for mark in 16, 32, 64:
        sanitized.build(f"libblas{mark}.so", "blas.c", f"-DMARK={mark}")
        sanitized.build(f"plugin{mark}.so", "plugin.c", f"-lblas{mark}")
    command = (
        sanitized.build("loader", "loader.c", "-ldl"),
        "./plugin16.so",
        "./plugin32.so",
        "-",
        "./plugin64.so",
    )
    alone, done = sanitized.plain(*command, "./plugin16.so"), sanitized.run(*command, "./plugin16.so")
    assert len(set(alone.output.split())) == 3
    assert (done.output, done.counts) == (alone.output, {"dgemm": (4, 0)})


@pytest.mark.parametrize("hash_style", ["gnu", "sysv"])
@pytest.mark.parametrize(
    "order", ["+./libblas8.so ./plugin16.so", "./plugin16.so +./libblas8.so ./plugin32.so"]
)
def test_a_blas_that_was_opened_globally_comes_first_as_it_does_for_the_loader(runner, order, hash_style):
    for mark in 8, 16, 32:
        runner.build(f"libblas{mark}.so", "blas.c", f"-DMARK={mark}", f"-Wl,--hash-style={hash_style}")
        runner.build(f"plugin{mark}.so", "plugin.c", f"-lblas{mark}")
    done = runner.run_alike(runner.build("loader", "loader.c", "-ldl"), *order.split(), options=())
    assert done.counts == {"dgemm": (order.count("plugin"), 0)}


def test_a_blas_in_the_users_own_preload_still_gets_the_calls(runner):
    theirs = str(runner.folder / runner.build("theirs.so", "blas.c", "-DMARK=8"))
    program = citizen(runner)
    alone, done = (
        runner.plain(program, "print_sum", LD_PRELOAD=theirs),
        runner.run(program, "print_sum", LD_PRELOAD=theirs),
    )
    assert done.output == alone.output != "0\n"
    assert done.counts == {"dgemm": (1, 0)}


def test_cublas_gets_what_is_passed_on_as_it_came(sanitized):
    sanitized.build("libcublas.so", "cublas.c")
    done = sanitized.run(sanitized.build("program", "cublas.c", "-DMAIN", "-lcublas"))
    assert done.counts == {"dgemm": (1, 0), "sgemm": (2, 0), "zgemm": (1, 0)}
    for row in "2 +9 of 600×700×4294967301 +float32", "1 +300×400×500 +float64":
        assert re.search(rf" {row} +native on cuda +.gemm +it asks for a lower precision", done.errors)
    assert re.search(r" 1 +3×4×5 +complex128 +native on cuda +zgemm +too small", done.errors)


def test_a_static_program_runs_and_hears_why_nothing_is_caught(runner):
    source = runner.folder / "static.c"
    source.write_text("int main(void) { return 3; }")
    done = runner.run(runner.build("static", source, "-static"), status=3)
    assert "linked statically" in done.errors and "link it to shared libraries" in done.errors


def test_fortran_with_the_systems_blas_and_lapack(runner, system_library):
    if not shutil.which("gfortran"):
        pytest.skip("needs gfortran")
    program = runner.build(
        "solve", "solve.f90", system_library("lapack"), system_library("blas"), compiler="gfortran"
    )
    done = runner.run(*EXACT, program)
    total, info, error = map(float, done.output.split())
    assert (total, info) == (1, 0) and error < 1e-11
    assert done.counts == {"dgemm": (1, 1), "dgesv": (1, 1)}
    assert runner.run("--dry-run", *EXACT, program).output == runner.plain(program).output
