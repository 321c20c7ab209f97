"""The molecule and its Hartree–Fock orbitals. PySCF iterates, and the device builds each Fock matrix."""

import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import numpy as np

import ozaki
from apps.ccsd.fitting import Molecule, fitted_integrals
from apps.ccsd.geometry import Atom
from apps.common.device import Array, namespace, to_host
from apps.common.errors import AppError
from ozaki import einsum

CLOSEST_ATOMS = 0.1  # ångström


@dataclass(frozen=True)
class Reference:
    molecule: Molecule
    energy: float
    orbitals: np.ndarray  # [atomic orbital, molecular orbital]
    fock: np.ndarray  # over atomic orbitals
    frozen: int
    occupied: int  # not counting the frozen orbitals

    @property
    def active_orbitals(self) -> np.ndarray:
        return self.orbitals[:, self.frozen :]


def build_molecule(atoms: Sequence[Atom], basis: str, charge: int = 0) -> Molecule:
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


def solve_hartree_fock(molecule: Molecule, xp: ModuleType) -> Reference:
    """Restricted Hartree–Fock, fitted with the JK set that goes with the basis."""
    from pyscf import scf
    from pyscf.data.elements import chemcore

    # Some releases of PySCF count in NumPy's integers, which JSON does not take.
    frozen, doubly_occupied = int(chemcore(molecule)), int(molecule.nelectron) // 2
    if doubly_occupied <= frozen:
        raise AppError("there are no electrons to correlate outside the frozen core")
    if molecule.nao <= doubly_occupied:
        raise AppError(f"basis {molecule.basis!r} leaves no virtual orbitals: choose a larger one")
    solver = scf.RHF(molecule)
    # Every setting then solves the same problem, so a comparison shows the effect on CCSD alone.
    with ozaki.options(method="native", accuracy="entrywise"):
        solver.get_jk = partial(_coulomb_and_exchange, fitted_integrals(molecule, xp, for_correlation=False))
        # The correlation energy is first order in the orbitals' error, so it is the gradient that must be
        # small. Near 1e-8 it all but stops falling.
        solver.run(conv_tol=1e-10, conv_tol_grad=1e-7, max_cycle=100, chkfile=None, direct_scf=False)
        fock = np.asarray(solver.get_fock())
    if not solver.converged:
        raise AppError(f"Hartree–Fock did not converge in {solver.max_cycle} iterations: check the geometry")
    return Reference(molecule, float(solver.e_tot), solver.mo_coeff, fock, frozen, doubly_occupied - frozen)


def _coulomb_and_exchange(
    b: Array, molecule: Molecule, density: np.ndarray, *flags: object, **named_flags: object
) -> tuple[np.ndarray, np.ndarray]:
    """Returns J and K of a symmetric density, in place of PySCF's `get_jk`. Its flags are not needed."""
    xp = namespace(b)
    # The density's rank is about the number of occupied orbitals, which makes K far cheaper.
    weights, vectors = np.linalg.eigh(density)
    kept = abs(weights) > len(weights) * np.finfo(float).eps * abs(weights).max()
    orbitals, weights = xp.asarray(np.ascontiguousarray(vectors[:, kept])), xp.asarray(weights[kept])
    half = ozaki.matmul(orbitals.T, b)  # [m,i,Q]
    coulomb = einsum("mnQ,Q->mn", b, einsum("mi,miQ->Q", orbitals * weights, half))
    exchange = einsum("miQ,niQ->mn", half * weights[:, None], half)
    return to_host(coulomb), to_host(exchange)
