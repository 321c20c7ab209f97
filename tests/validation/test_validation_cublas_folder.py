"""`--cublas` and `--cusolver`, on tiny libraries that are linked as NVIDIA's are."""

import argparse
import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.cli import main
from validation import cusolver

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
CHOOSE = """
import argparse, ctypes, sys
from validation import cublas_folder
cublas_folder.add_option(parser := argparse.ArgumentParser())
parser.parse_args(["--cublas", sys.argv[1]])
"""


def build(folder, name, source, *needs):
    folder.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{name},-rpath,$ORIGIN", "-o", folder / name]
    command = ["cc", *flags, "-xc", "-", "-xnone", *(folder / need for need in needs)]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """An old cuBLAS with a library that is linked to it, as CuPy is, and a new one as pip lays it out."""
    root = tmp_path_factory.mktemp("cublas")
    for folder, number in (root / "old", 1), (root / "new/nvidia/cu13/lib", 2):
        build(folder, "libcublasLt.so.13", f"int lt(void) {{ return {number}; }}")
        source = f"int lt(void); int both(void) {{ return {10 * number} + lt(); }}"
        build(folder, "libcublas.so.13", source, "libcublasLt.so.13")
    build(root / "old", "user.so", "int both(void); int seen(void) { return both(); }", "libcublas.so.13")
    return root


def python(code, releases):
    command = [sys.executable, "-c", CHOOSE + code, releases / "new", releases / "old/user.so"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_later_libraries_get_both_files_from_the_folder(releases):
    done = python("print(cublas_folder.load().both(), ctypes.CDLL(sys.argv[2]).seen())", releases)
    assert done.stdout.split() == ["22", "22"], done.stderr


def test_two_releases_are_never_mixed(releases):
    done = python("ctypes.CDLL(sys.argv[2]); cublas_folder.load()", releases)
    assert "already loaded a libcublasLt.so.13" in done.stderr


@pytest.mark.parametrize(
    ("files", "message"), [([], "holds 0"), (["libcublas.so.13"], "Lt.so.13 is missing")]
)
def test_a_folder_without_both_files_is_refused(tmp_path, capsys, files, message):
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(SystemExit, match="2"):
        main(["--cublas", str(tmp_path)])
    assert message in capsys.readouterr().err


def test_a_second_cusolver_calls_its_own_functions(tmp_path, monkeypatch):
    """The first is global, as it is once PyTorch has loaded it. These have a release that no real one has."""
    for folder, number in ("old", 1), ("new/nvidia/cu13/lib", 2):
        source = f"int solver_inner(void) {{ return {number}; }}"
        source += f"int solver_outer(void) {{ return {10 * number} + solver_inner(); }}"
        build(tmp_path / folder, "libcusolver.so.99", source)
    old = str(tmp_path / "old/libcusolver.so.99")
    monkeypatch.setattr(cusolver, "installed", lambda: ctypes.CDLL(old, os.RTLD_GLOBAL))
    monkeypatch.setenv(cusolver.VARIABLE, "")
    assert cusolver.chosen.__wrapped__() is None
    cusolver.add_option(parser := argparse.ArgumentParser())
    parser.parse_args(["--cusolver", str(tmp_path / "new")])
    assert cusolver.chosen.__wrapped__().solver_outer() == 22
    assert ctypes.CDLL("libcusolver.so.99").solver_outer() == 11


def test_a_folder_without_cusolver_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--cusolver", str(tmp_path)])
    assert "must hold one libcusolver.so.NN, and holds 0" in capsys.readouterr().err
