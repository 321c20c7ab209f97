"""The Hamiltonian over the correlated orbitals, and its T1 transformation."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

import ozaki
from apps.ccsd.fitting import fitted_integrals
from apps.ccsd.hartree_fock import Reference
from apps.common.device import Array
from ozaki import einsum


@dataclass(frozen=True)
class Hamiltonian:
    occupied: int
    gaps: Array  # [i,a] = F[a,a] − F[i,i]
    fock: Array  # [p,q], less its diagonal: that acts through `gaps`, and so needs no matrix product
    b: Array  # [p,q,Q], with (pq|rs) = Σ b[p,q,Q] b[r,s,Q]
    exchange: Array  # [k,c,l,d] = (kd|lc), which the T1 transformation leaves alone

    @property
    def spaces(self) -> tuple[slice, slice]:
        """The occupied and the virtual orbitals."""
        return slice(self.occupied), slice(self.occupied, None)


def build_hamiltonian(reference: Reference, xp: ModuleType) -> Hamiltonian:
    o, v = slice(reference.occupied), slice(reference.occupied, None)
    orbitals = xp.asarray(np.ascontiguousarray(reference.active_orbitals))
    # Every setting then solves the same problem, so a comparison shows the effect on CCSD alone.
    with ozaki.options(method="native", accuracy="entrywise"):
        fock = einsum("mp,mn,nq->pq", orbitals, xp.asarray(reference.fock), orbitals)
        b = ozaki.matmul(orbitals.T, fitted_integrals(reference.molecule, xp, for_correlation=True))
        b = einsum("mp,mqQ->pqQ", orbitals, b)
        exchange = xp.ascontiguousarray(einsum("kdQ,lcQ->kcld", b[o, v], b[o, v]))
    energies = fock.diagonal().copy()
    gaps = energies[None, v] - energies[o, None]
    return Hamiltonian(reference.occupied, gaps, fock - xp.diag(energies), b, exchange)


def dress(x: Array, t1: Array) -> Array:
    """(1 − T) x (1 + T) on the first two axes of x[p,q,Q], where T[a,i] = t1[i,a]."""
    o, v = slice(len(t1)), slice(len(t1), None)
    dressed = x.copy()
    dressed[:, o] += einsum("ic,pcQ->piQ", t1, x[:, v])
    einsum("ka,kqQ->aqQ", t1, dressed[o], out=dressed[v], alpha=-1, beta=1)
    return dressed


def dressed_virtual_block(x: Array, t1: Array) -> Array:
    """Returns the virtual-virtual block of `dress(x, t1)`, in packed memory."""
    o, v = slice(len(t1)), slice(len(t1), None)
    return einsum("ka,kcQ->acQ", t1, x[o, v], out=x[v, v].copy(), alpha=-1, beta=1)


def dressed_fock(h: Hamiltonian, t1: Array) -> Array:
    """The Fock matrix of the transformed Hamiltonian, less the part that `gaps` accounts for."""
    o, v = h.spaces
    coulomb = einsum("pqQ,Q->pq", h.b, einsum("kc,kcQ->Q", t1, h.b[o, v]))
    exchange = einsum("pkQ,qkQ->pq", einsum("kc,pcQ->pkQ", t1, h.b[:, v]), h.b[:, o])
    return dress((h.fock + 2 * coulomb - exchange)[:, :, None], t1)[:, :, 0]
