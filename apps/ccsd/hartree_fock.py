"""What PySCF supplies: the molecule, its Hartree–Fock orbitals, and integrals over atomic orbitals."""

import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from apps.ccsd.geometry import Atom
from apps.common.errors import AppError

CLOSEST_ATOMS = 0.1  # ångström
# PySCF reserves nothing on account of this limit (in MB), but past it keeps the integrals on disk.
PYSCF_MEMORY = 32_000


@dataclass(frozen=True)
class Reference:
    molecule: Any  # a pyscf.gto.Mole
    energy: float
    orbitals: np.ndarray  # [atomic orbital, molecular orbital]
    fock: np.ndarray  # over atomic orbitals
    frozen: int
    occupied: int  # not counting the frozen orbitals

    @property
    def active_orbitals(self) -> np.ndarray:
        return self.orbitals[:, self.frozen :]


def build_molecule(atoms: Sequence[Atom], basis: str, charge: int = 0) -> Any:
    from pyscf import gto

    for (i, first), (j, second) in itertools.combinations(enumerate(atoms, start=1), 2):
        if (distance := math.dist(first.position, second.position)) < CLOSEST_ATOMS:
            raise AppError(f"atoms {i} and {j} are only {distance:.3f} Å apart")
    electrons = sum(gto.charge(atom.symbol) for atom in atoms) - charge
    if electrons <= 0:
        raise AppError(f"a charge of {charge} leaves no electrons")
    if electrons % 2:
        raise AppError(
            f"the molecule has an odd number of electrons ({electrons}), and this CCSD is closed-shell; "
            "for an ion, give --charge"
        )
    symbols = sorted({atom.symbol for atom in atoms})
    with warnings.catch_warnings(action="ignore"):  # PySCF advertises another package before it raises
        for symbol in symbols:
            _check_basis(basis, symbol)
        core_potentials = {symbol: basis for symbol in symbols if _has_core_potential(basis, symbol)}
    return gto.M(
        atom=[tuple(atom) for atom in atoms],
        basis=basis,
        ecp=core_potentials,
        charge=charge,
        verbose=0,
        max_memory=PYSCF_MEMORY,
    )


def _check_basis(basis: str, symbol: str) -> None:
    from pyscf import gto

    try:
        gto.format_basis({symbol: basis})
    except (RuntimeError, KeyError, OSError, ValueError, AssertionError) as error:
        raise AppError(f"unknown basis {basis!r}, or it has no functions for {symbol}") from error


def _has_core_potential(basis: str, symbol: str) -> bool:
    """Bases such as def2 leave out the cores of heavy atoms, and are wrong without their potential."""
    from pyscf import gto

    try:
        return bool(gto.basis.load_ecp(basis, symbol))
    except (RuntimeError, OSError, TypeError):  # PySCF has no file of that name, as for 6-31g(d,p)
        return False


def solve_hartree_fock(molecule: Any) -> Reference:
    """Restricted Hartree–Fock, fitted with the JK set that goes with the basis."""
    from pyscf import scf
    from pyscf.data.elements import chemcore

    # Some releases of PySCF count in NumPy's integers, which JSON does not take.
    frozen, doubly_occupied = int(chemcore(molecule)), int(molecule.nelectron) // 2
    if doubly_occupied <= frozen:
        raise AppError("there are no electrons to correlate outside the frozen core")
    if molecule.nao <= doubly_occupied:
        raise AppError(f"basis {molecule.basis!r} leaves no virtual orbitals: choose a larger one")
    with warnings.catch_warnings(action="ignore"):
        solver = scf.RHF(molecule).density_fit(auxbasis=_auxiliary_basis(molecule, mp2fit=False))
    # The correlation energy is first order in the orbitals' error, so it is the gradient that must be small.
    # Near 1e-8 it all but stops falling.
    solver.run(conv_tol=1e-10, conv_tol_grad=1e-7, max_cycle=100, chkfile=None)
    if not solver.converged:
        raise AppError(f"Hartree–Fock did not converge in {solver.max_cycle} iterations: check the geometry")
    fock = np.asarray(solver.get_fock())
    return Reference(molecule, float(solver.e_tot), solver.mo_coeff, fock, frozen, doubly_occupied - frozen)


def fitted_integrals(molecule: Any) -> np.ndarray:
    """B[Q, μ ≥ ν] in the RI set that goes with the basis, such that (μν|κλ) = Σ B[Q,μν] B[Q,κλ]."""
    from pyscf import df

    with warnings.catch_warnings(action="ignore"):
        auxiliary = _auxiliary_basis(molecule, mp2fit=True)
    return df.incore.cholesky_eri(molecule, auxbasis=auxiliary, max_memory=PYSCF_MEMORY)


def _auxiliary_basis(molecule: Any, mp2fit: bool) -> Any:
    from pyscf import df

    # Given a basis's bare name, PySCF 2.10 to 2.14 fail to find the set for 6-31g(d,p).
    by_element = molecule.copy()
    by_element.basis = {"default": molecule.basis}
    return df.make_auxbasis(by_element, mp2fit=mp2fit)
