"""The suites that have no test file of their own, at tiny sizes. On the CPU, SciPy stands in for cuBLAS."""

import json
from pathlib import Path

import pytest
from scipy.linalg import blas

import ozaki
from benchmarks import tables
from benchmarks.case import Settings
from benchmarks.cli import main
from benchmarks.measure import stage_seconds
from benchmarks.run import select
from benchmarks.suites import SUITES, dispatch
from validation import cublas
from validation.device import cpu, gpu

TINY = Settings(seconds=1e-4, shrink=256)
STRIDES = {"shapes": 3, "ragged": 2, "dispatch": 21}  # their cases are much alike


class HostBlas:
    def __init__(self, device):
        pass

    def gemm(self, a, b, trans_a, trans_b):
        return blas.get_blas_funcs("gemm", (a,))(1, a, b, trans_a=trans_a, trans_b=trans_b)

    def rank_k(self, a):
        return (blas.zherk if a.dtype.kind == "c" else blas.dsyrk)(1, a)


def measured(suite, case, device):
    row = {"suite": suite, "name": case.name, "goal": case.goal}
    for piece in case.measure(device):
        row |= piece
    return row


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("suite", ["shapes", "peers", "hard", "jobs", "ragged", "calls", "dispatch"])
def test_cases_are_measured_and_pass_their_checks(suite, device, monkeypatch):
    if suite == "peers" and not (device == "cuda" and cublas.has_emulation()):
        pytest.skip("needs cuBLAS's emulation")
    if device == "cpu":
        for module in ("benchmarks.job", "benchmarks.suites.jobs"):
            monkeypatch.setattr(f"{module}.Cublas", HostBlas)
    where = gpu() if device == "cuda" else cpu()
    for case in SUITES[suite].cases(TINY)[:: STRIDES.get(suite, 1)]:
        # Left to itself, the library would run products this small natively.
        with ozaki.options(method="auto" if suite == "dispatch" else "ozaki2"):
            row = measured(suite, case, where)
        assert "failure" not in row, row
        assert row["times"].keys() == {"cublas", *dispatch.METHODS} if "times" in row else row["seconds"] > 0
        assert tables.line(row).endswith("| ok |")


def test_the_dispatch_sweep_is_large_and_follows_the_seed():
    first, again, other = ({case.name for case in dispatch.cases(Settings(seed=s))} for s in (0, 0, 1))
    assert first == again
    assert min(len(first), len(other)) >= 100
    assert len(first & other) < 10


@pytest.mark.parametrize(
    ("best", "auto", "close"),
    [(1e-5, 2.9e-5, True), (1e-5, 3.1e-5, False), (1e-2, 1.04e-2, True), (1e-2, 1.06e-2, False)],
)
def test_auto_may_lose_five_percent_or_twenty_microseconds(best, auto, close):
    times = {"cublas": 2 * best, "ozaki2": best, "ozaki1": 3 * best, "auto": auto}
    row = {"name": "shape", "times": times, "methods": {"auto": {"method": "native"}}}
    assert f"on {int(close)} of 1 shapes" in dispatch.summary([row])


def test_a_step_in_the_clock_is_no_loss_but_a_slower_call_is():
    auto = [1, 1, 2, 2, 2]
    rounds = {"auto": auto, "cublas": [1, 1, 1, 2, 2], "ozaki2": [0.9 * time for time in auto]}
    assert dispatch.typical_times(rounds) == pytest.approx({"auto": 2, "cublas": 2, "ozaki2": 1.8})


def test_only_keeps_the_case_that_a_row_is_compared_with():
    chosen = select(SUITES["hard"].cases(Settings()), ["NaN"])
    assert [case.name for case in chosen] == ["clean", "one row of NaN"]


def test_saved_results_are_printed_and_drawn_without_a_gpu(tmp_path, capsys):
    rows = [
        {"suite": "shapes", "name": "real 8", "flops": 6e12, "native_seconds": 3.0, "seconds": 2.0},
        {"suite": "shapes", "name": "complex 8", "failure": "a wrong entry"},
        {"suite": "peers", "name": "real 8", "flops": 6e12, "native_seconds": 3.0, "seconds": 6.0},
    ]
    saved = {"machine": {"card": "Card", "cupy": "14"}, "settings": {"seconds": 1, "shrink": 1}, "rows": rows}
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    assert main(["--load", str(tmp_path / "saved.json"), "--plot", str(tmp_path / "plot.png")]) == 1
    printed = capsys.readouterr().out
    assert "| real 8 | 2.0 | 3.0 | 1.50× |" in printed
    assert "FAILED complex 8: a wrong entry" in printed
    assert (tmp_path / "plot.png").exists()


@pytest.mark.parametrize("rows", [7, [{}], [{"suite": "shapes"}], [{"suite": "shapes", "name": "real 8"}]])
def test_damaged_results_get_one_line_and_nothing_is_written(tmp_path, capsys, rows):
    saved = {"machine": {"card": "Card", "cupy": "14"}, "settings": {"seconds": 1, "shrink": 1}, "rows": rows}
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    with pytest.raises(SystemExit, match="2"):
        main(["--load", str(tmp_path / "saved.json"), "--plot", str(tmp_path / "plot.png")])
    output, errors = capsys.readouterr()
    assert "saved.json" in errors
    assert not output and not (tmp_path / "plot.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "The benchmarks need a CUDA GPU"),
        (["shape"], "choose from calls, decompositions"),
        (["--only", "nothing"], "no case has"),
        (["--seconds", "0"], "must be positive"),
        (["--load", __file__], "not written by --json"),
    ],
)
def test_what_cannot_run_gets_one_line(monkeypatch, capfd, arguments, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for the worker, which is a new process
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line


@pytest.mark.gpu
def test_the_multiply_stage_counts_the_products_that_cublas_makes(monkeypatch):
    where = gpu()
    a = where.xp.random.default_rng(0).standard_normal((256, 256))
    monkeypatch.setattr(where.xp.cuda, "get_elapsed_time", lambda *_: 1e3)  # so seconds count launches
    profile = Path(__file__).parents[1] / "profiles" / "cublas.json"
    with ozaki.record() as log, ozaki.options(method="ozaki2", profile=profile):
        stages = stage_seconds(lambda: ozaki.matmul(a, a.copy()), where)
    assert log[0].method == "ozaki2"
    # Each modulus takes a product and a reduction. One of the INT8 GEMMs may be the proof's.
    assert stages["multiply"] >= 2 * (log[0].int8_gemms - 1) > 2
