"""CCSD against reference energies and against PySCF."""

import contextlib
import functools
import io
import json
from pathlib import Path

import numpy as np
import pytest

import ozaki
from apps.ccsd.cli import main
from apps.ccsd.fitting import fitted_integrals

df, gto, scf, dfccsd = (pytest.importorskip(f"pyscf.{name}") for name in ("df", "gto", "scf", "cc.dfccsd"))

WATER = str(Path(__file__).with_name("water.xyz"))
# Hartree–Fock and correlation energies in cc-pVDZ, from PySCF 2.15.1.
WATER_ENERGIES = (-76.026582110864, -0.211562773658)
DIMER_ENERGIES = (-152.062490646930, -0.424712907673)


@functools.cache
def ccsd(*argv):
    with contextlib.redirect_stdout(io.StringIO()) as output, ozaki.options(fallback="raise"):
        assert main([*argv, "--json"]) == 0
    return json.loads(output.getvalue())


def energies(result):
    return result["hf_energy"], result["correlation_energy"]


def pyscf_ccsd(molecule, frozen):
    hf = scf.RHF(molecule).density_fit(auxbasis=df.make_auxbasis(molecule)).run(conv_tol=1e-13)
    solver = dfccsd.RCCSD(hf, frozen=frozen)
    solver.with_df = df.DF(molecule, auxbasis=df.make_auxbasis(molecule, mp2fit=True))
    solver.run(conv_tol=1e-11, conv_tol_normt=1e-8)
    assert solver.converged
    return hf, solver


def test_water_matches_the_reference_natively(device):
    result = ccsd(WATER, "--device", device, "--method", "native")
    assert energies(result) == pytest.approx(WATER_ENERGIES, abs=1e-9, rel=0)
    assert [result[size] for size in ("frozen", "occupied", "virtual", "auxiliary")] == [1, 4, 19, 84]
    assert result["emulated_share"] == 0
    assert result["device"].startswith(device)
    assert len(result["iterations"]) <= 16  # which needs DIIS


@pytest.mark.parametrize(("accuracy", "tolerance"), [("normwise", 1e-12), ("32", 1e-9)])
def test_emulated_water_matches_native(device, accuracy, tolerance):
    native = ccsd(WATER, "--device", device, "--method", "native")
    result = ccsd(WATER, "--device", device, "--method", "ozaki2", "--accuracy", accuracy)
    assert result["emulated_share"] == 1
    assert result["converged"] and result["residual"] < 1e-9
    assert energies(result) == pytest.approx(WATER_ENERGIES, abs=1e-9, rel=0)
    assert abs(result["correlation_energy"] - native["correlation_energy"]) < tolerance


def test_few_bits_show_in_the_energy():
    options = (WATER, "--device", "cpu", "--iterations", "1")
    native = ccsd(*options, "--method", "native")
    rough = ccsd(*options, "--method", "ozaki2", "--accuracy", "10")
    assert 1e-10 < abs(rough["correlation_energy"] - native["correlation_energy"]) < 1e-2


def test_water_dimer_by_its_s22_name():
    pytest.importorskip("ase")
    assert energies(ccsd("water-dimer")) == pytest.approx(DIMER_ENERGIES, abs=1e-9, rel=0)


def test_fitting_functions_that_repeat_are_dropped(monkeypatch):
    molecule = gto.M(atom="H 0 0 0; H 0 0 0.74", basis="6-31g", verbose=0)
    functions = gto.basis.load("cc-pvdz-ri", "H")
    expected = df.DF(molecule, auxbasis={"H": functions})
    monkeypatch.setattr(df, "make_auxbasis", lambda *_, **__: {"H": 2 * functions})
    b = fitted_integrals(molecule, np, for_correlation=True)
    pairs = b[np.tril_indices(molecule.nao)]
    np.testing.assert_allclose(pairs @ pairs.T, expected.ao2mo(np.eye(molecule.nao)), rtol=0, atol=1e-11)


def test_sums_over_the_fitting_functions_need_no_proof_entry_by_entry():
    molecule = gto.M(atom=WATER, basis="cc-pvtz", verbose=0)
    rows = fitted_integrals(molecule, np, for_correlation=True)[0]
    report = ozaki.explain(rows, rows.T.copy(), method="ozaki2", device="cpu")
    assert report.method == "ozaki2" and report.int8_gemms <= 15 and "magnitudes" not in report.reason


def test_dipole_matches_pyscf(device):
    molecule = gto.M(atom=WATER, basis="cc-pvdz", verbose=0)
    hf, solver = pyscf_ccsd(molecule, frozen=1)
    expected = hf.dip_moment(dm=solver.make_rdm1(ao_repr=True), verbose=0)
    assert np.linalg.norm(expected - hf.dip_moment(verbose=0)) > 0.1
    assert ccsd(WATER, "--device", device, "--dipole")["dipole"] == pytest.approx(expected, abs=1e-6, rel=0)


@pytest.mark.filterwarnings("ignore:Basis may be available")
@pytest.mark.parametrize(
    ("atoms", "basis", "charge", "ecp", "frozen"),
    [
        ("H 0 0 0\nH 0 0 0.74", "sto-3g", 0, None, 0),  # one orbital of each kind
        ("O 0.1 0 0\nH 0.3 0.4 0.8", "6-31g(d,p)", -1, None, 1),
        ("I 0 0 0\nH 0 0 1.61", "def2-svp", 0, {"I": "def2-svp"}, 4),
    ],
    ids=["minimal", "ion", "core potential"],
)
def test_other_molecules_match_pyscf(tmp_path, atoms, basis, charge, ecp, frozen):
    path = tmp_path / "molecule.xyz"
    path.write_text(f"2\n\n{atoms}\n")
    result = ccsd(str(path), "--basis", basis, "--charge", str(charge), "--device", "cpu")
    molecule = gto.M(atom=atoms, basis={"default": basis}, charge=charge, ecp=ecp, verbose=0)
    hf, solver = pyscf_ccsd(molecule, frozen)
    assert energies(result) == pytest.approx((hf.e_tot, solver.e_corr), abs=1e-8, rel=0)
