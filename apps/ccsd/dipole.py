"""The dipole moment of a one-particle density."""

import numpy as np

import ozaki
from apps.ccsd.hartree_fock import Reference


def dipole_moment(reference: Reference, correlation_density: np.ndarray) -> np.ndarray:
    """In debye, about the origin of the coordinates. The density is over the correlated orbitals."""
    from pyscf.data.nist import AU2DEBYE

    molecule, orbitals, frozen = reference.molecule, reference.orbitals, reference.frozen
    occupations = 2.0 * (np.arange(orbitals.shape[1]) < frozen + reference.occupied)
    density = np.diag(occupations)
    density[frozen:, frozen:] += correlation_density
    # Like the Hamiltonian's, these integrals are transformed natively whatever the setting.
    with ozaki.options(method="native", accuracy="entrywise", device="cpu"):
        electrons = ozaki.einsum("xmn,mp,pq,nq->x", molecule.intor("int1e_r"), orbitals, density, orbitals)
    nuclei = (molecule.atom_charges()[:, None] * molecule.atom_coords()).sum(axis=0)
    return AU2DEBYE * (nuclei - electrons)
