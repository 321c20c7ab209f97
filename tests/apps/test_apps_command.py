"""The command line that the applications share."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ozaki
from apps.ccsd import cli as ccsd
from apps.ccsd import ladder
from apps.common import timing
from apps.common.comparison import emulated_share
from apps.common.device import select_device
from apps.common.errors import AppError
from apps.epsilon import cli as epsilon

ROOT = Path(__file__).parents[2]
WATER = str(Path(__file__).with_name("water.xyz"))


def python_m(*argv):
    return subprocess.run([sys.executable, "-m", *map(str, argv)], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("main", "argv"),
    [(ccsd.main, [WATER, "--basis", "6-31g", "--iterations", "2"]), (epsilon.main, ["--k-grid", "1"])],
    ids=["ccsd", "epsilon"],
)
def test_comparison_and_its_plot(monkeypatch, tmp_path, capsys, device, main, argv):
    if main is ccsd.main:
        pytest.importorskip("pyscf")
    monkeypatch.setattr(timing, "SUSTAIN_SECONDS", 0.01)
    monkeypatch.setattr(timing, "CPU_SECONDS", 0.01)
    drawn, redrawn, saved = tmp_path / "drawn.png", tmp_path / "redrawn.png", tmp_path / "result.json"
    assert main([*argv, "--device", device, "--compare", "--method=ozaki2", "--json", f"--plot={drawn}"]) == 0
    saved.write_text(capsys.readouterr().out)
    native, default, normwise, rough = rows = json.loads(saved.read_text())["comparison"]
    assert [row["setting"] for row in rows] == ["native", "default", "normwise", "32 bits"]
    assert (native["emulated_share"], normwise["emulated_share"], rough["emulated_share"]) == (0, 1, 1)
    assert max(default["difference"], normwise["difference"]) < 1e-12
    assert normwise["difference"] < rough["difference"] < 1e-8
    assert rough["speedup"] == native["seconds"] / rough["seconds"]

    assert python_m("apps.common.plot", saved, redrawn).returncode == 0
    assert redrawn.read_bytes() == drawn.read_bytes()


@pytest.mark.parametrize(
    ("main", "argv", "module", "routine"),
    [
        (ccsd.main, [WATER, "--basis=sto-3g", "--iterations=1"], ladder, "einsum"),
        (ccsd.main, [WATER, "--basis=sto-3g", "--iterations=3"], ladder, "einsum"),
        (epsilon.main, ["--k-grid=1"], ozaki, "zherk"),
    ],
    ids=["one iteration", "three iterations", "epsilon"],
)
def test_a_comparison_never_times_compiling(monkeypatch, capsys, main, argv, module, routine):
    """On a made-up clock, a product takes a second, and an hour more if its data or its options are new."""
    if main is ccsd.main:
        pytest.importorskip("pyscf")
    multiply, seen, clock = getattr(module, routine), set(), SimpleNamespace(seconds=0)

    def compile_and_multiply(*arguments, **keywords):
        with ozaki.record() as log:
            result = multiply(*arguments, **keywords)
        kernel = log[0].accuracy, log[0].reason, result.tobytes()
        clock.seconds += 1 if kernel in seen else 3600
        seen.add(kernel)
        return result

    monkeypatch.setattr(module, routine, compile_and_multiply)
    monkeypatch.setattr("apps.common.device.time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    assert main([*argv, "--device=cpu", "--compare", "--json"]) == 0
    for row in json.loads(capsys.readouterr().out)["comparison"]:
        assert row["seconds"] < 3600 and row["speedup"] == 1
        assert all(iteration["seconds"] > 3600 for iteration in row.get("iterations", ()))


@pytest.mark.parametrize("content", [b"[]", b'{"comparison": []}', b"\x89PNG"])
def test_a_file_that_is_no_comparison_is_named(tmp_path, content):
    (tmp_path / "result.json").write_bytes(content)
    done = python_m("apps.common.plot", tmp_path / "result.json", tmp_path / "drawn.png")
    assert done.returncode == 2
    assert "result.json is not the output of --compare --json" in done.stderr


def test_comparison_as_a_table(capsys):
    assert epsilon.main(["--compare", "--device", "cpu"]) == 0
    output = capsys.readouterr().out
    assert "3.104320810755" in output
    native = next(line for line in output.splitlines() if line.startswith("| native"))
    assert native.replace("|", " ").split()[2:] == ["1.00×", "0.0e+00", "0.0%"]


def test_share_is_weighted_by_arithmetic():
    a = np.random.default_rng(0).normal(size=(3, 8, 32))
    with ozaki.record() as log:
        ozaki.matmul(a, a.mT, method="ozaki2", device="cpu", fallback="raise")
        ozaki.matmul(a[0], a[0].T, method="native", device="cpu")
    assert emulated_share(log) == 0.75


def test_programs_keep_json_and_progress_apart():
    done = python_m("apps.ccsd", WATER, "--basis", "sto-3g", "--device", "cpu", "--json")
    assert done.returncode == 0
    assert json.loads(done.stdout)["correlation_energy"] < 0
    assert "residual" in done.stderr


def test_programs_fail_without_a_traceback():
    done = python_m("apps.epsilon", "--q", 0, 0, 0, "--device", "cpu")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: ") and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--method fast", "ozaki2"),
        ("--accuracy 3", "accuracy"),
        ("--accuracy exact --method native", "exact"),
        ("--device tpu", "auto, cpu, cuda or cuda:N"),
        ("--device cuda:99", "cuda"),
        ("--compare --accuracy 32", "drop --accuracy"),
        ("--plot times.svg", "add --compare"),
        ("--compare --plot no/such/times.svg", "there is no folder"),
        ("--compare --plot times.txt", "extension"),
    ],
)
def test_bad_options_are_refused_before_any_work(capsys, options, message):
    assert epsilon.main(options.split()) == 1
    errors = capsys.readouterr().err
    assert errors.startswith("error: ") and message in errors


def test_without_cupy_auto_means_the_cpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert select_device("auto").xp is np
    with pytest.raises(AppError, match="needs CuPy"):
        select_device("cuda")


def test_a_missing_dependency_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ase.data", None)
    assert ccsd.main(["Water_dimer"]) == 1
    assert "ase is not installed: run pip install '.[apps]'" in capsys.readouterr().err
