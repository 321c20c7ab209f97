"""The decompositions' trials of `python -m validation`, and that their measures find wrong results."""

import numpy as np
import pytest
import scipy.linalg

import ozaki
from validation import plots
from validation.cli import main
from validation.decompositions import backward_errors, families, forward_errors


@pytest.fixture
def validate(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "draw_all", lambda results, folder: None)

    def run(device, *names):
        only = [f"--only={name}" for name in names]
        return main(["--device", device, "--out", str(tmp_path), "--processes", "1", *only])

    return run


def test_the_decompositions_pass_validation(validate, device, capsys):
    assert (
        validate(device, "decompositions: graded spectrum, complex", "exponentials: large corner, real") == 0
    )
    printed = capsys.readouterr().out
    assert printed.count("| kept |") == 2 and "8 solves and factorizations" in printed


def test_validation_finds_a_few_wrong_digits_in_each(validate, monkeypatch, capsys):
    def spoil(honest):
        def spoiled(*arguments, **keywords):
            results = honest(*arguments, **keywords)
            for result in results if isinstance(results, tuple) else [results]:
                result[0] *= 1 + 1e-11
            return results

        return spoiled

    for name in "qr", "svd", "polar", "eigh", "spectral_projector", "expm":
        monkeypatch.setattr(ozaki.linalg, name, spoil(getattr(ozaki.linalg, name)))
    assert validate("cpu", "decompositions: random, real", "exponentials: norm 30, real") == 1
    printed = capsys.readouterr().out
    assert "BROKEN: 8" in printed and printed.count("over the bound") == 8


def drawn(table, name, dtype="d"):
    return families.draw(table[name], np.random.default_rng(0), 6, 6, dtype)


def broken(errors):
    return [name for name, error in errors.items() if error > backward_errors.limit(np.eye(6))]


@pytest.mark.parametrize("family", ["random", "tiny", "huge"])
def test_results_with_small_residuals_can_still_be_wrong(family):
    a = drawn(families.HERMITIAN, family, "D")
    values, vectors = np.linalg.eigh(a)
    assert broken(backward_errors.of_eigh(a, values, vectors)) == []
    assert broken(backward_errors.of_eigh(a, values[::-1], vectors[:, ::-1])) == ["Λ rises"]
    assert broken(backward_errors.of_polar(a, np.eye(6), a)) == ["P semidefinite"]
    assert broken(backward_errors.of_qr(a, np.eye(6), a)) == ["R triangular"]
    assert broken(backward_errors.of_svd(a, vectors, values, vectors.conj().T)) == [
        "Σ falls to no less than 0"
    ]
    highest = vectors[:, 4:] @ vectors[:, 4:].conj().T
    assert broken(backward_errors.of_projector(a, highest, 2)) == ["the lowest levels"]


def test_a_small_column_is_held_to_its_own_norm():
    a = drawn(families.GENERAL, "graded columns")
    q, r = np.linalg.qr(a)
    r[:, abs(a).max(0).argmin()] = 0
    assert broken(backward_errors.of_qr(a, q, r)) == ["A − QR"]


def test_a_large_corner_does_not_hide_the_diagonal_blocks():
    a = drawn(families.EXPONENTS, "large corner")
    true, found = forward_errors.TrueExponential(a), scipy.linalg.expm(a)
    limit = forward_errors.exponential_limit(6, true.error(found))
    found[0, 0] += 1e-9
    assert true.error(found) > limit
