"""The commands in an ASCII locale, and under variables that change cuBLAS's arithmetic."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}


@pytest.fixture
def in_ascii(python):
    def run(*arguments):
        done = python("-m", *arguments, **ASCII)
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.mark.parametrize("command", ["ozaki", "apps.ccsd", "apps.epsilon", "validation", "benchmarks"])
def test_help(in_ascii, command):
    assert in_ascii(command, "--help").stdout.startswith("usage: ")


def test_check(in_ascii):
    assert "u·|A||B|" in in_ascii("ozaki", "check", "--size", "16", "--device", "cpu").stdout


def test_run_leaves_the_scripts_streams_alone_and_still_prints_its_table(python, in_ascii, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, ozaki\n"
        "print([(stream.encoding, stream.errors) for stream in (sys.stdout, sys.stderr)])\n"
        "sys.stderr = sys.stdout\n"
        "ozaki.matmul([[1.0]], [[1.0]])\n"
    )
    done = in_ascii("ozaki", "run", "script.py")
    assert done.stdout == python("script.py", **ASCII).stdout
    assert "1×1×1" in done.stderr


def test_ccsd_with_an_accent_in_the_files_name(in_ascii, tmp_path):
    shutil.copy(ROOT / "tests/apps/water.xyz", tmp_path / "água.xyz")
    done = in_ascii(
        "apps.ccsd", "água.xyz", "--basis=sto-3g", "--device=cpu", "--compare", "--plot=times.svg"
    )
    assert "Hartree–Fock" in done.stdout and "Hartree–Fock" in done.stderr
    assert "CCSD of água" in (tmp_path / "times.svg").read_text(encoding="utf-8")


def test_epsilon(in_ascii):
    assert "head of ε⁻¹" in in_ascii("apps.epsilon", "--k-grid", "1", "--device", "cpu").stdout


def test_validation_with_an_accent_in_the_files_name(in_ascii, tmp_path):
    np.save(tmp_path / "é.npy", np.eye(2))
    done = in_ascii("validation", "é.npy", "é.npy", "--device", "cpu", "--out", ".")
    assert "é.npy @ é.npy" in done.stdout
    assert (tmp_path / "results.md").read_text(encoding="utf-8") + "\n" == done.stdout


def test_benchmarks(in_ascii, tmp_path):
    rows = [{"suite": "shapes", "name": "real 8", "flops": 6e12, "native_seconds": 3.0, "seconds": 2.0}]
    saved = {"machine": {"card": "Card", "cupy": "14"}, "settings": {"seconds": 1, "shrink": 1}, "rows": rows}
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    assert "1.50×" in in_ascii("benchmarks", "--load", "saved.json").stdout


EMULATION = ["CUBLAS_EMULATE_DOUBLE_PRECISION", "CUBLAS_EMULATE_SINGLE_PRECISION"]
SINGLE_AND_PEER = ["CUPY_TF32", "NVIDIA_TF32_OVERRIDE", "CUBLAS_FIXEDPOINT_EMULATION_MANTISSA_BIT_COUNT"]


@pytest.mark.parametrize(
    ("command", "variables"),
    [
        ("apps.epsilon --device cuda", EMULATION),
        ("validation --device cuda", EMULATION + SINGLE_AND_PEER),
        ("benchmarks", EMULATION + SINGLE_AND_PEER),
    ],
)
def test_cuda_loads_without_the_variables_that_change_native_arithmetic(python, tmp_path, command, variables):
    (tmp_path / "cupy.py").write_text(
        "import os, pathlib\npathlib.Path('seen').write_text(' '.join(os.environ))\nraise ImportError\n"
    )
    python("-m", *command.split(), CUBLAS_WORKSPACE_CONFIG=":16:8", **dict.fromkeys(variables, "1"))
    seen = set((tmp_path / "seen").read_text().split())
    assert "CUBLAS_WORKSPACE_CONFIG" in seen
    assert not seen & set(variables)
