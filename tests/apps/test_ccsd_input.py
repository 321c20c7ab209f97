"""XYZ files as people save them, and the mistakes that must stop the program."""

import json
from pathlib import Path

import pytest

from apps.ccsd.cli import main
from apps.ccsd.geometry import Atom, load_molecule

WATER = str(Path(__file__).with_name("water.xyz"))
ATOMS = [Atom("O", (-1.5, 0.25, 0.0)), Atom("Cl", (0.001, 0.5, 20.0))]
BODY = "O -1.5 0.25 0.0\nCl 0.001 0.5 20.0\n"
CLEAN = "2\na comment\n" + BODY

SAVED = {
    "clean": CLEAN.encode(),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Latin-1 comment": f"2\nin Ångström\n{BODY}".encode("latin-1"),
    "tabs": CLEAN.replace(" ", "\t").encode(),
    "lower case": CLEAN.lower().encode(),
    "upper case": CLEAN.upper().encode(),
    "atomic numbers": CLEAN.replace("O ", "8 ").replace("Cl ", "17 ").encode(),
    "numbered atoms": CLEAN.replace("O ", "O1 ").replace("Cl ", "Cl2 ").encode(),
    "empty comment": f"2\n\n{BODY}".encode(),
    "missing comment": f"2\n{BODY}".encode(),
    "charge and spin as the comment": f"2\n0 1\n{BODY}".encode(),
    "comment shaped like an atom": f"2\n0 1 -76.0 0.5\n{BODY}".encode(),
    "blank lines around": f"\n  2 atoms\nwater\n{BODY}\n \n".encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "extra columns": b"2\n\nO -1.5 0.25 0.0 -0.8 x\nCl 0.001 0.5 20.0 0.4 y\n",
    "Fortran exponents": b"2\n\nO -1.5D0 2.5d-01 0.0-100\nCl 1.E-3 +.5 0.2D+02\n",
    "typographic minus": CLEAN.replace("-", "−").encode(),
}

WRONG = {
    "too few atoms": ("3\n\n" + BODY, "count on line 1 is 3, but 2 atoms follow"),
    "too many atoms": ("1\n\n" + BODY, "count on line 1 is 1, but 2 atoms follow"),
    "too many atoms and no comment": ("1\n" + BODY, "count on line 1 is 1, but 2 atoms follow"),
    "no count": (BODY, "line 1 should give the number of atoms"),
    "empty": ("\n", "the file is empty"),
    "two geometries": (CLEAN + CLEAN, "line 5 starts a second geometry"),
    "unknown element": (CLEAN.replace("Cl", "Xx"), "line 4: unknown element 'Xx'"),
    "unknown element and no comment": ("2\n" + BODY.replace("O", "Qq"), "line 2: unknown element 'Qq'"),
    "unknown atomic number": (CLEAN.replace("Cl", "200"), "line 4: unknown element '200'"),
    "missing coordinate": (CLEAN.replace(" 20.0", ""), "line 4 should be an element and three"),
    "decimal comma": (CLEAN.replace("0.25", "0,25"), "line 3: the coordinate '0,25' is not a number"),
    "not finite": (CLEAN.replace("0.25", "nan"), "the coordinate 'nan' is not a number"),
    "column of charges": ("2\n\nH 1.0 0 0 0\nF 9.0 0 0 0.9\n", "second column holds nuclear charges"),
    "odd electrons": (CLEAN, "odd number of electrons (25)"),
    "repeated atom": ("2\n\nH 0 0 1\nH 0 0 1\n", "atoms 1 and 2 are only 0.000 Å apart"),
}


@pytest.mark.parametrize("saved", SAVED)
def test_saved_forms_read_like_the_clean_one(tmp_path, saved):
    path = tmp_path / "molecule.xyz"
    path.write_bytes(SAVED[saved])
    assert load_molecule(str(path)) == ATOMS


@pytest.mark.parametrize("mistake", WRONG)
def test_wrong_files_are_refused(tmp_path, capsys, mistake):
    text, message = WRONG[mistake]
    path = tmp_path / "molecule.xyz"
    path.write_text(text)
    assert main([str(path)]) == 1
    output, errors = capsys.readouterr()
    assert message in errors and not output


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["missing.xyz"], "there is no file missing.xyz"),
        ([WATER, "--basis", "cc-pvxz"], "unknown basis 'cc-pvxz'"),
        ([WATER, "--basis", "6-31q"], "unknown basis '6-31q'"),
        ([WATER, "--basis", ""], "unknown basis ''"),
        ([WATER, "--charge", "1"], "odd number of electrons (9)"),
        ([WATER, "--charge", "8"], "no electrons to correlate"),
        ([WATER, "--charge", "10"], "leaves no electrons"),
        ([WATER, "--charge", "-4", "--basis", "sto-3g"], "no virtual orbitals"),
        ([WATER, "--dipole", "--iterations", "2"], "--dipole needs converged amplitudes"),
    ],
)
def test_wrong_arguments_are_refused(capsys, argv, message):
    assert main(argv) == 1
    assert message in capsys.readouterr().err


def test_a_misspelt_s22_name_gets_a_suggestion(capsys):
    pytest.importorskip("ase")
    assert main(["watter_dimer"]) == 1
    assert "S22 name such as Water_dimer" in capsys.readouterr().err


@pytest.mark.parametrize(("option", "status"), [("--max-iterations", 1), ("--iterations", 0)])
def test_no_convergence_is_an_error_unless_timing(capsys, option, status):
    assert main([WATER, option, "2", "--json"]) == status
    output, errors = capsys.readouterr()
    result = json.loads(output)
    assert not result["converged"] and len(result["iterations"]) == 2
    assert ("did not converge in 2 iterations" in errors) == bool(status)
    assert f"energy {result['correlation_energy']:.12f}  residual {result['residual']:.2e}" in errors
