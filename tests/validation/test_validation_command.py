"""`python -m validation` passes the library, and fails one that has been tampered with."""

import json

import numpy as np
import pytest

import ozaki
from validation import plans, plots
from validation.cli import main
from validation.device import NoGpuError


@pytest.fixture
def validate(tmp_path, monkeypatch):
    """Runs a smaller quick plan, and gives its exit status and the labels of the broken results."""
    size = plans.Size(m=12, n=11, k=64, sample_side=5)
    for name in ("QUICK", "QUICK_ON_GPU"):
        monkeypatch.setattr(plans, name, plans.Plan(size, timed=size))

    def run(*arguments, device="cpu"):
        status = main(["--device", device, "--out", str(tmp_path), "--processes", "1", *map(str, arguments)])
        trials = json.loads((tmp_path / "results.json").read_text(encoding="utf-8"))["trials"]
        return status, {label for t in trials for label, result in t["results"].items() if "broken" in result}

    return run


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(plots, "draw_all", lambda results, folder: None)


@pytest.fixture
def tamper(monkeypatch, no_plots):
    """Lets `spoil(c, a, b)` change Ozaki-II's products at one accuracy."""

    def install(accuracy, spoil):
        honest = ozaki.matmul

        def matmul(a, b, **options):
            c = honest(a, b, **options)
            if (options["method"], options["accuracy"]) == ("ozaki2", accuracy):
                spoil(c, a, b)
            return c

        monkeypatch.setattr(ozaki, "matmul", matmul)

    return install


def test_the_library_passes_and_everything_is_written(validate, device, tmp_path, capsys):
    only = ("--only", "real phi 0.5", "--only", "complex Inf")
    assert validate(*only, "--processes", 2, device=device) == (0, set())
    printed = capsys.readouterr()
    assert "| real phi 0.5 |" in printed.out
    assert "Every promise was kept" in printed.out
    assert "[4/4" in printed.err
    written = {path.name for path in tmp_path.glob("*.png")}
    assert written == {"error-vs-phi.png", "error-vs-bits.png", "speed-vs-error.png"}


@pytest.mark.parametrize("accuracy", ["entrywise", "normwise", "exact", 32, 55])
@pytest.mark.parametrize("index", [(0, 0), (11, 10), (6, 7)])
def test_one_wrong_entry_is_found_wherever_it_is(validate, tamper, accuracy, index):
    def spoil(c, a, b):
        c[index] += 1e-6 if accuracy == 32 else 1e-11

    tamper(accuracy, spoil)
    label = f"ozaki2 {accuracy}" + " bits" * isinstance(accuracy, int)
    assert validate("--only", "real normal") == (1, {label})


def test_exact_is_held_to_the_last_bit(validate, tamper):
    tamper("exact", lambda c, a, b: np.nextafter(c.imag, np.inf, out=c.imag))
    assert validate("--only", "complex normal") == (1, {"ozaki2 exact"})


def test_errors_inside_the_bound_can_still_break_the_rms_limit(validate, tamper, capsys):
    tamper("entrywise", lambda c, a, b: np.add(c, 4 * 2.0**-53 * (abs(a) @ abs(b)), out=c))
    assert validate("--only", "real normal") == (1, {"ozaki2 entrywise"})
    assert "the rms error is" in capsys.readouterr().out


def test_a_lost_nan_is_found(validate, tamper):
    tamper("entrywise", lambda c, a, b: np.nan_to_num(c[6, 7:8], copy=False))
    assert validate("--only", "real Inf and NaN") == (1, {"ozaki2 entrywise"})


def test_exact_may_refuse_nothing(validate, tamper):
    def refuse(c, a, b):
        raise ValueError("too wide")

    tamper("exact", refuse)
    assert validate("--only", "real Demmel, b = 500")[0] == 1


def test_saved_results_print_the_same_and_keep_their_status(validate, tamper, tmp_path, capsys):
    tamper("entrywise", lambda c, a, b: c.fill(np.nan))
    validate("--only", "real normal")
    first = capsys.readouterr().out
    assert validate("--load", tmp_path / "results.json") == (1, {"ozaki2 entrywise"})
    assert capsys.readouterr().out == first


@pytest.mark.parametrize("types", [("f8", "f8"), (">f8", "c16"), ("f4", "f4"), ("i4", "f8")])
def test_own_pair(validate, no_plots, device, tmp_path, capsys, types):
    rng = np.random.default_rng(0)
    np.save(tmp_path / "a.npy", (100 * rng.standard_normal((40, 5))).astype(types[0]).T)
    np.save(tmp_path / "b.npy", rng.standard_normal((40, 600)).astype(types[1]))
    assert validate(tmp_path / "a.npy", tmp_path / "b.npy", device=device) == (0, set())
    assert "about as accurate as native" in capsys.readouterr().out


def write_archive(path):
    with path.open("wb") as file:
        np.savez(file, a=np.eye(3))


def write_truncated(path):
    np.save(path, np.eye(3))
    path.write_bytes(path.read_bytes()[:-8])


def header_alone(shape):
    def write(path):
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<f8", "fortran_order": False, "shape": shape}
            )
            file.write(bytes(32))

    return write


def write_unclosed_header(path):
    np.save(path, np.eye(3))
    path.write_bytes(path.read_bytes().replace(b"}", b" "))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "cannot read"),
        (lambda path: path.mkdir(), "cannot read"),
        (lambda path: path.write_text(""), "saved by numpy.save"),
        (lambda path: path.write_text("1,2,3\n4,5,6\n"), "saved by numpy.save"),
        (write_archive, "saved by numpy.save"),
        (write_truncated, "saved by numpy.save"),
        (write_unclosed_header, "saved by numpy.save"),
        (header_alone((10**9, 10**9)), "a header that asks for too much memory"),
        (header_alone((10**30, 3)), "saved by numpy.save"),
        (lambda path: np.save(path, np.full((3, 3), None)), "saved by numpy.save"),
        (lambda path: np.save(path, np.full((3, 3), "x")), "use float32"),
        (lambda path: np.save(path, np.ones(3)), "not shape (3,)"),
        (lambda path: np.save(path, np.ones((0, 3))), "not shape (0, 3)"),
        (lambda path: np.save(path, np.ones((3, 2))), "of shape (3, 2), by"),
    ],
)
def test_a_bad_file_gets_one_line(validate, tmp_path, capsys, write, message):
    write(tmp_path / "a.npy")
    np.save(tmp_path / "b.npy", np.eye(3))
    with pytest.raises(SystemExit, match="2"):
        validate(tmp_path / "a.npy", tmp_path / "b.npy")
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert "a.npy" in line


def test_a_product_too_large_for_memory_gets_one_line(validate, tmp_path, capsys):
    np.save(tmp_path / "a.npy", np.ones((5_000_000, 1), bool))  # 200 TB: more than a process can address
    np.save(tmp_path / "b.npy", np.ones((1, 5_000_000), bool))
    with pytest.raises(SystemExit, match="2"):
        validate(tmp_path / "a.npy", tmp_path / "b.npy")
    (line,) = capsys.readouterr().err.splitlines()
    assert "b.npy does not fit in memory" in line
    assert not (tmp_path / "results.json").exists()


@pytest.mark.parametrize(
    "trials",
    ["7", "[{}]", '[{"name": "x", "group": "bits", "results": {}}]', "[" * 100_000],
    ids=["no list", "no name", "nothing to draw", "endless"],
)
def test_damaged_results_get_one_line_and_nothing_is_written(tmp_path, capsys, trials):
    (tmp_path / "saved.json").write_text(f'{{"device": "CPU", "on_gpu": false, "trials": {trials}}}')
    with pytest.raises(SystemExit, match="2"):
        main(["--load", str(tmp_path / "saved.json"), "--out", str(tmp_path / "out")])
    output, errors = capsys.readouterr()
    assert "saved.json is not a results.json" in errors
    assert not output and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--full"], "needs a CUDA GPU"), (["a.npy"], "two files"), (["--only", "nothing"], "no trial has")],
)
def test_a_bad_command_gets_one_line(validate, monkeypatch, capsys, arguments, message):
    def no_gpu():
        raise NoGpuError("none here")

    monkeypatch.setattr("validation.cli.gpu", no_gpu)
    with pytest.raises(SystemExit, match="2"):
        validate(*arguments, device="auto")
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
