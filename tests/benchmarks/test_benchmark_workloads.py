"""The whole programs at tiny sizes."""

import importlib.util
import math

import pytest

from benchmarks import tables
from benchmarks.case import Settings
from benchmarks.suites import workloads
from validation.device import Device

TINY = Settings(seconds=0, shrink=256)
NEEDS = {"gaussian_process": "gpytorch", "jax_gaussian_process": "jax", "jax_product": "jax"}


def test_every_program_passes_its_own_check(device, tmp_path):
    names = [name for name in workloads.GOALS if importlib.util.find_spec(NEEDS.get(name, "torch"))]
    if not names:
        pytest.skip("needs PyTorch or JAX")
    runs = workloads.run_programs(names, TINY, Device(device, "", None), tmp_path)
    assert [run["name"] for run in runs] == names
    for run in runs:
        assert run["residual"] <= run["tolerance"] and any(run["answer"]), run


def test_no_program_names_ozaki_in_an_import():
    files = {path.stem: path.read_text(encoding="utf-8") for path in workloads.MAIN.parent.glob("*.py")}
    assert files.keys() == {*workloads.GOALS, "main", "workload"}
    for package in "ozaki", "validation", "benchmarks":
        assert not any(f"import {package}" in text or f"from {package}" in text for text in files.values())


def test_a_program_is_timed_with_and_without_ozaki(device):
    pytest.importorskip("torch")
    row = {"suite": "workloads", "name": "tall_qr"}
    for piece in workloads.measure(["tall_qr"], TINY, Device(device, "", None)):
        row |= piece
    assert row["cold_first"] > 0 and row["summary"]["version"] == 1 and tables.line(row).endswith("| ok |")
    assert row["ours"][0]["steps"] == row["alone"][0]["steps"] and row["forecast"] == 0
    assert "1 of the 11 programs" in workloads.summary([row])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"residual": 1e-9}, "residual of 1e-09 with ozaki"),
        ({"residual": math.nan}, "residual of nan"),
        ({"answer": [1.0, 2.000001]}, "answers"),
        ({"answer": [math.nan, 2.0]}, "answers"),
    ],
)
def test_a_wrong_result_is_a_fault(change, message):
    right = {"name": "program", "residual": 1e-15, "tolerance": 1e-10, "answer": [1.0, 2.0]}
    assert workloads.fault(right, right) is None
    assert message in workloads.fault(right, right | change)
