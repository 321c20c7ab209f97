import re
from fractions import Fraction

import numpy as np
import pytest

import ozaki
from ozaki.cli import main
from ozaki.cli.check import largest_error
from ozaki.cuda import availability


def int8_gemms(output):
    rows = [line.split() for line in output.splitlines() if re.match("(real|complex) ", line)]
    return {(row[0], row[1]): int(row[4]) for row in rows}


def test_check_passes(device, capsys):
    assert main(["check", "--device", device, "--size", "128"]) == 0
    output = capsys.readouterr().out
    counts = int8_gemms(output)
    assert counts["real", "native"] == counts["complex", "native"] == 0
    assert 0 < counts["real", "ozaki2"] <= 14 < counts["complex", "ozaki2"] <= 30
    assert ("GPU: " in output) == (device == "cuda")
    assert "Passed" in output


def test_check_as_a_command_ignores_the_accuracy_in_the_environment(python):
    done = python("-m", "ozaki", "check", "--size", "32", OZAKI_DEVICE="cpu", OZAKI_ACCURACY="16")
    assert done.returncode == 0, done.stderr
    assert len(int8_gemms(done.stdout)) == 4


@pytest.mark.parametrize("factor", [1 + 1e-13, np.nan])
def test_a_wrong_product_fails(monkeypatch, capsys, factor):
    matmul = ozaki.matmul

    def spoilt(a, b, **options):
        return matmul(a, b, **options) * (factor if options["method"] == "ozaki2" else 1)

    monkeypatch.setattr(ozaki, "matmul", spoilt)
    assert main(["check", "--device", "cpu", "--size", "32"]) == 1
    output = capsys.readouterr()
    assert "real ozaki2 product is off" in output.err
    assert "complex ozaki2 product is off" in output.err
    assert "Passed" not in output.out


def test_a_product_that_was_not_emulated_fails(monkeypatch, capsys):
    matmul = ozaki.matmul
    monkeypatch.setattr(ozaki, "matmul", lambda a, b, **_: matmul(a, b, method="native", device="cpu"))
    assert main(["check", "--device", "cpu", "--size", "32"]) == 1
    assert "was not emulated" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("asked", "broken", "status"), [("auto", False, 0), ("auto", True, 1), ("cuda", False, 1)]
)
def test_no_usable_gpu_gets_one_message(monkeypatch, capsys, asked, broken, status):
    monkeypatch.setattr(availability, "missing", lambda: "the cause")
    monkeypatch.setattr(availability, "broken", lambda: broken)
    assert main(["check", "--device", asked, "--size", "32"]) == status
    output = capsys.readouterr()
    assert (output.out + output.err).count("the cause") == 1
    assert len(output.err.splitlines()) == status


@pytest.mark.parametrize(
    ("argv", "named"),
    [(["check", "--device", "gpu"], "device"), (["check", "--size", "0"], "--size"), (["run"], "script")],
)
def test_bad_arguments_are_named(capsys, argv, named):
    with pytest.raises(SystemExit) as stopped:
        main(argv)
    assert stopped.value.code == 2
    assert named in capsys.readouterr().err.splitlines()[-1]


def test_the_reference_agrees_with_rational_arithmetic():
    a, b = np.random.default_rng(0).standard_normal((2, 50, 2)).view(complex)
    computed = a.T @ b
    ar, ai, br, bi = (np.array([Fraction(x) for x in part.flat]) for part in (a.real, a.imag, b.real, b.imag))
    error = complex(
        ar @ br - ai @ bi - Fraction(computed.item().real), ar @ bi + ai @ br - Fraction(computed.item().imag)
    )
    expected = abs(error) * 2**53 / (abs(a).T @ abs(b)).item()
    assert largest_error(a.T, b, computed) == pytest.approx(expected, rel=1e-12)
