"""Density fitting. PySCF supplies the raw integrals, and the fit is made on the device."""

import warnings
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import scipy.linalg

from apps.common.device import Array
from ozaki import einsum

Molecule: TypeAlias = Any  # This is a pyscf.gto.Mole.

# If the metric is singular, its eigenvalues below this are dropped, as they are in PySCF.
LEAST_EIGENVALUE = 1e-7
# CCSD's index Q is lengthened to a multiple of this, for which native products are faster.
ALIGNMENT = 32


def fitted_integrals(molecule: Molecule, xp: ModuleType, for_correlation: bool) -> Array:
    """Returns B[μ,ν,Q] over atomic orbitals, such that (μν|κλ) = Σ B[μ,ν,Q] B[κ,λ,Q].

    The fitting functions are the basis's RI set `for_correlation`, and otherwise its JK set. The RI set is
    rotated, which may also make Q a little longer than the set.
    """
    from pyscf import df

    auxiliary = auxiliary_functions(molecule, for_correlation)
    inverse_root = _inverse_root(auxiliary.intor("int2c2e", hermi=1))
    if for_correlation:
        inverse_root = einsum("RQ,QP->RP", _rotation(len(inverse_root)), inverse_root)
    raw = df.incore.aux_e2(molecule, auxiliary, aosym="s2ij").reshape(-1, auxiliary.nao)  # [μ ≥ ν, P]
    packed = einsum("Px,QP->xQ", xp.asarray(raw.T), xp.asarray(inverse_root))
    del raw
    m, n = np.indices((molecule.nao, molecule.nao))
    row, column = np.maximum(m, n), np.minimum(m, n)
    return packed.take(xp.asarray(row * (row + 1) // 2 + column), axis=0)


def auxiliary_functions(molecule: Molecule, for_correlation: bool) -> Molecule:
    """Returns the molecule with the fitting functions as its basis."""
    from pyscf import df

    # Given a basis's bare name, PySCF 2.10 to 2.14 fail to find the set for 6-31g(d,p).
    by_element = molecule.copy()
    by_element.basis = {"default": molecule.basis}
    with warnings.catch_warnings(action="ignore"):  # PySCF advertises another package if it lacks a set.
        return df.make_auxmol(molecule, df.make_auxbasis(by_element, mp2fit=for_correlation))


def _inverse_root(metric: np.ndarray) -> np.ndarray:
    """Returns a matrix W such that WᵀW is the inverse of the Coulomb metric (P|Q)."""
    try:
        lower = scipy.linalg.cholesky(metric, lower=True)
    except np.linalg.LinAlgError:
        values, vectors = scipy.linalg.eigh(metric, subset_by_value=(LEAST_EIGENVALUE, np.inf))
        return (vectors / np.sqrt(values)).T
    return scipy.linalg.solve_triangular(lower, np.eye(len(lower)), lower=True)


def _rotation(size: int) -> np.ndarray:
    """Returns `size` random orthonormal columns, the same on every run, that mix the fitting functions.

    A rotation along Q changes no integral (μν|κλ). Without one, each B[μ,ν,:] is large only for the fitting
    functions near μ and ν, and ozaki must prove a sum over Q entry by entry, from a product of magnitudes.
    With one, every B[μ,ν,:] is spread evenly, and statistics of the rows prove the whole product at once.
    """
    return np.linalg.qr(np.random.default_rng(0).standard_normal((size + -size % ALIGNMENT, size))).Q
