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
QM9 = (
    "2\ngdb 1\t157.7\t157.7\t157.7\t\n" + BODY + "{}\n[O]Cl\t[O]Cl\t\nInChI=1S/ClO/c1-2\tInChI=1S/ClO/c1-2\n"
)


def extended(comment, row):
    rows = [
        row.format(symbol="O", z=8, pos="-1.5 0.25 0.0"),
        row.format(symbol="Cl", z=17, pos="0.001 0.5 20.0"),
    ]
    return "\n".join(["2", comment, *rows, ""])


CHARGE_FIRST = extended("Properties=species:S:1:charge:R:1:pos:R:3", "{symbol} -0.4 {pos}")
EXTENDED = {
    "usual": ('Lattice="9 0 0 0 9 0 0 0 9" Properties=species:S:1:pos:R:3 pbc="F F F"', "{symbol} {pos}"),
    "charge first": ("Properties=species:S:1:charge:R:1:pos:R:3", "{symbol} -0.4 {pos}"),
    "forces first": ("energy=-1 Properties=species:S:1:forces:R:3:pos:R:3", "{symbol} 1 2 3 {pos}"),
    "species last": ("Properties=pos:R:3:species:S:1", "{pos} {symbol}"),
    "index first": ("Properties=id:I:1:species:S:1:pos:R:3", "1 {symbol} {pos}"),
    "atomic numbers": ("Properties=mass:R:1:Z:I:1:pos:R:3", "1.0 {z} {pos}"),
    "labels and atomic numbers": ("Properties=species:S:1:Z:I:1:pos:R:3", "1 {z} {pos}"),
    "quoted and spaced": ('properties = "species:S:1:tag:S:1:pos:R:3"', "{symbol} a {pos}"),
    "after an apostrophe": ("Ada's Properties=species:S:1:q:R:1:pos:R:3", "{symbol} 1 {pos}"),
    "quoted in another key": ('was="Properties=species:S:1:q:R:1:pos:R:3"', "{symbol} {pos} 1"),
    "other names": ("Properties=element:S:1:coords:R:3", "{symbol} {pos}"),
    "last columns left off": ("Properties=species:S:1:pos:R:3:forces:R:3", "{symbol} {pos}"),
    "only the word": ("Properties = unknown", "{symbol} {pos}"),
}

SAVED = {
    "clean": CLEAN.encode(),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Latin-1 comment": f"2\nin Ångström\n{BODY}".encode("latin-1"),
    "big-endian UTF-16": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "cp1252 comment": f"2\n“Å” – 3 € …\n{BODY}".encode("cp1252"),
    "DOS end of file": CLEAN.rstrip().encode() + b"\x1a\x1a",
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
    "Mathematica exponents": b"2\n\nO -15.*^-1 2.5*^-1 0\nCl 1*^-3 0.5 2.*^1\n",
    "Mathematica exponents and no comment": b"2\nO -15.*^-1 2.5*^-1 0\nCl 1*^-3 0.5 2.*^1\n",
    "QM9": QM9.format("1341.307\t1341.3284\t1562.6731\t3038.3205").encode(),
    "QM9 with one frequency": QM9.format("4138.3").encode(),
    "QM9 with a frequency like an element": QM9.format("36.0\t91.5\t156.7\t303.2").encode(),
    "notes": (CLEAN + "\nenergy: -534.1\nAs optimized in 12 steps\n0 2\n854.2 1.0 2.0 3.0\n$end\n").encode(),
    **{f"extended: {name}": extended(*form).encode() for name, form in EXTENDED.items()},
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
    "column of indices": ("2\n\n1 9 0 0 0\n2 1 0 0 0.9\n", "first column numbers the atoms"),
    "huge count": ("9" * 5000 + "\n\n" + BODY, "line 1 should give the number of atoms"),
    "QM9 with too few atoms": ("3" + QM9.format("36.0 91.5 156.7 303.2")[1:], "is 3, but 2 atoms follow"),
    "QM9 with too many atoms": ("1" + QM9.format("4138.3")[1:], "is 1, but 2 atoms follow"),
    "QM9 twice": (2 * QM9.format("4138.3"), "line 8 starts a second geometry"),
    "too few atoms, and a note": ("3" + CLEAN[1:] + "end\n", "2 atoms follow; line 5 should be an element"),
    "an atom after a note": (CLEAN + "and\nH 0 0 0\n", "line 5 should be an element"),
    "a mistyped atom past the count": (CLEAN + "H 0,5 1,5\n", "line 5 should be an element"),
    "a labelled atom past the count": (CLEAN + "H_a 0 0 0\n", "line 5: unknown element 'H_a'"),
    "a numbered atom past the count": (CLEAN + "1 0 0 0\n", "is 2, but 3 atoms follow"),
    "extended with too many atoms": ("1" + CHARGE_FIRST[1:], "is 1, but 2 atoms follow"),
    "extended twice": (2 * CHARGE_FIRST, "line 5 starts a second geometry"),
    "a declared column missing": (CHARGE_FIRST.replace("-0.4 ", ""), "4 columns, but Properties lists 5"),
    "no positions": (CHARGE_FIRST.replace("pos", "forces"), "has no pos:R:3"),
    "flat positions": (CHARGE_FIRST.replace("pos:R:3", "pos:R:2"), "has no pos:R:3"),
    "no elements": (extended("Properties=type:I:1:pos:R:3", "1 {pos}"), "neither species:S:1 nor Z:I:1"),
    "a name declared twice": (CHARGE_FIRST.replace("charge", "species"), "cannot be read"),
    "Properties cut short": (CHARGE_FIRST.replace("pos:R:3", "pos:R"), "list of name:type:count"),
    "more columns than a file holds": (CHARGE_FIRST.replace("R:1", f"R:{10**12}"), "list of name:type:count"),
    "odd electrons": (CLEAN, "odd number of electrons (25)"),
    "repeated atom": ("2\n\nH 0 0 1\nH 0 0 1\n", "atoms 1 and 2 are only 0.000 Å apart"),
}


@pytest.mark.parametrize("saved", SAVED)
def test_saved_forms_read_like_the_clean_one(tmp_path, saved):
    path = tmp_path / "molecule.xyz"
    path.write_bytes(SAVED[saved])
    assert load_molecule(str(path)) == ATOMS


@pytest.mark.parametrize(
    "text",
    [
        "2\nProperties=species:S:1:charge:R:1:pos:R:3\nF -0.4 0 0 0\nH 0.4 0 0 0.92\n",
        "2\ngdb 1\nF 0 0 0 -0.4\nH 0 0 0.92 0.4\n4138.3\nF\tF\nInChI=1S/FH/h1H\tInChI=1S/FH/h1H\n",
        "2\n\nF 2.1997*^-6 0 0\nH 0 0 9.2*^-1\n",
    ],
    ids=["extended", "QM9", "Mathematica"],
)
def test_each_dialect_gives_the_energy_of_hydrogen_fluoride(tmp_path, capsys, text):
    path = tmp_path / "molecule.xyz"
    path.write_text(text)
    assert main([str(path), "--basis", "sto-3g", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["hf_energy"] == pytest.approx(-98.5711934, abs=1e-7, rel=0)


@pytest.mark.parametrize("mistake", WRONG)
def test_wrong_files_are_refused(tmp_path, capsys, mistake):
    text, message = WRONG[mistake]
    path = tmp_path / "molecule.xyz"
    path.write_text(text)
    assert main([str(path)]) == 1
    output, errors = capsys.readouterr()
    assert message in errors and not output


@pytest.mark.parametrize("content", [CLEAN.encode("utf-32"), CLEAN.encode("utf-16-le"), b"\x89PNG\r\n\xff"])
def test_a_file_that_is_not_text_in_a_known_encoding_is_refused(tmp_path, capsys, content):
    path = tmp_path / "molecule.xyz"
    path.write_bytes(content)
    assert main([str(path)]) == 1
    assert "molecule.xyz: line 1 should give the number of atoms" in capsys.readouterr().err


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
