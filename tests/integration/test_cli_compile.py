"""`ozaki compile`, and the head start that `ozaki run` gives the same work. NVRTC is stood in for."""

import os
import subprocess
import sys

import gpu_programs
import pytest
from gpu_programs import emulated, first, layout, problem

from ozaki.cli import head_start, main
from ozaki.cli.usual_kernels import usual_variants
from ozaki.core import cards
from ozaki.core.context import KernelError
from ozaki.core.settings import Settings
from ozaki.cuda import availability, binaries, compiler, solver_launches
from ozaki.cuda.launches import launches
from ozaki.hooks.preload import library


@pytest.fixture(autouse=True)
def no_gpu_and_no_library(monkeypatch):
    monkeypatch.delenv("OZAKI_PROFILE", raising=False)
    monkeypatch.setattr(availability, "missing", lambda: "no CUDA GPU is visible")
    monkeypatch.setattr(library, "built", lambda folder: None)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_the_usual_variants_serve_products_of_other_sizes_and_the_solvers(capability):
    on = gpu_programs.card(capability)
    programs = list(gpu_programs.usual(on))
    for dtype, accuracy, (m, n, k) in (
        ("d", "entrywise", (2500, 3001, 2222)),
        ("d", "normwise", (20000, 20000, 20000)),
        ("D", "entrywise", (1024, 1024, 43500)),
        ("D", "entrywise", (9000, 9000, 9000)),
        ("D", "normwise", (8000, 8000, 512)),
    ):
        a, b = layout((m, k), dtype, order="F"), layout((k, n), dtype)
        opening = first(problem(a, b, method="auto", accuracy=accuracy), on)
        programs += [opening, *(emulated(opening.outcome, x) for x in opening.outcome.candidates.budgets)]
    needed = {launch.variant for each in programs for step in each.head for launch in launches(step, on)}
    needed |= {launch.variant for launch in solver_launches.samples(on)}
    assert needed <= set(usual_variants(on, Settings()))


@pytest.mark.parametrize(
    ("name", "architecture", "multiply"),
    [("H100", "sm_90a", "multiply_hopper"), ("B200", "sm_100", "multiply_cublas")],
)
def test_a_named_card_needs_no_gpu_and_is_compiled_for_once(builds, capsys, name, architecture, multiply):
    assert main(["compile", "--profile", name]) == 0
    assert {each for _, _, each in builds} == {architecture}
    assert multiply in {source for source, _, _ in builds}
    assert f"{len(builds)} of {len(builds)}" in capsys.readouterr().out
    builds.clear()
    assert main(["compile", "--profile", name]) == 0
    assert not builds


def test_a_profiles_file_tells_the_card_by_its_name(builds, capsys, tmp_path):
    file, profile = tmp_path / "card.json", cards.PROFILES["H100"]._replace(multiprocessors=114)
    file.write_text(profile._replace(name="NVIDIA H100 PCIe").as_json())
    assert main(["compile", "--profile", str(file)]) == 0
    assert {dict(macros)["MOST_BLOCKS"] for source, macros, _ in builds if source == "panel"} == {114}
    file.write_text(profile._replace(name="Mystery").as_json())
    assert main(["compile", "--profile", str(file)]) == 1
    assert "Mystery" in capsys.readouterr().err


def test_the_machines_own_card_is_compiled_for_unless_another_is_named(builds, monkeypatch):
    monkeypatch.setattr(availability, "missing", lambda: None)
    monkeypatch.setattr(availability, "card", lambda number: gpu_programs.card((8, 9)))
    monkeypatch.setenv("OZAKI_PROFILE", "A100")
    for argv, architecture in (["compile"], "sm_89"), (["compile", "--profile", "A100"], "sm_80"):
        builds.clear()
        assert main(argv) == 0
        assert {each for _, _, each in builds} == {architecture}


def test_each_failure_is_named(builds, capsys, monkeypatch, tmp_path):
    def fail(*_):
        raise KernelError("NVRTC is too old")

    assert main(["compile"]) == 1
    assert "--profile takes A100" in capsys.readouterr().err
    monkeypatch.setattr(compiler, "build", fail)
    assert main(["compile", "--profile", "H100"]) == 1
    assert "NVRTC is too old" in capsys.readouterr().err
    (tmp_path / "file").touch()
    monkeypatch.setenv("OZAKI_CACHE_DIR", str(tmp_path / "file"))
    assert main(["compile", "--profile", "H100"]) == 1
    assert "OZAKI_CACHE_DIR" in capsys.readouterr().err


STAND_INS = """
import os, threading
import gpu_programs
from ozaki.cuda import availability, compiler

availability.card = lambda number: gpu_programs.card()
compiler.nvrtc_version = lambda: (13, 0)
compiler.build = lambda *what: threading.Event().wait() if "HANG" in os.environ else (b"code", "")
"""


@pytest.fixture
def started(builds, monkeypatch, tmp_path):
    """Makes the machine seem to have a GPU, and lists the processes that are started."""
    processes, start = [], subprocess.Popen

    def noted(*arguments, **keywords):
        processes.append(start(*arguments, **keywords))
        return processes[-1]

    (tmp_path / "sitecustomize.py").write_text(STAND_INS)
    (tmp_path / "cupy.py").touch()
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(head_start, "_DRIVER_FILES", [tmp_path])
    monkeypatch.setattr(binaries, "usable_cores", lambda: 4)
    monkeypatch.setattr(subprocess, "Popen", noted)
    return processes


def test_the_head_start_fills_the_cache_once(started):
    with head_start.compiling(Settings(), os.environ):
        (process,) = started
        assert os.getpriority(os.PRIO_PROCESS, process.pid) == 19
        assert os.getpgid(process.pid) != os.getpgid(0)
        with head_start.compiling(Settings(), os.environ):  # This stands for another rank.
            assert len(started) == 1
        assert process.wait() == 0
    assert all(compiler.stored(*each, "sm_90a") for each in usual_variants(gpu_programs.card(), Settings()))
    with head_start.compiling(Settings(), os.environ):
        assert len(started) == 1


def test_the_head_start_ends_with_the_run_and_is_taken_up_by_the_next(started):
    hanging = {**os.environ, "HANG": "1"}
    with head_start.compiling(Settings(), hanging):
        pass
    assert started[0].wait() < 0
    with head_start.compiling(Settings(), hanging):
        started[1].stdin.close()  # This is all that it sees if `ozaki run` is killed.
        assert started[1].wait() == 0
    with head_start.compiling(Settings(), hanging):
        assert len(started) == 3


@pytest.mark.parametrize("cause", ["device", "method", "hidden", "driver", "cache"])
def test_there_is_no_head_start_where_it_cannot_help(started, monkeypatch, tmp_path, cause):
    settings = {"device": Settings(device="cpu"), "method": Settings(method="native")}.get(cause, Settings())
    if cause == "hidden":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    elif cause == "driver":
        monkeypatch.setattr(head_start, "_DRIVER_FILES", [tmp_path / "absent"])
    elif cause == "cache":
        (tmp_path / "cache").write_text("a file is in the way")
    with head_start.compiling(settings, os.environ):
        assert not started
