"""The CCSD energy and residual.

With the singles absorbed in the Hamiltonian, the equations have the shape of CCD. Residuals are returned
without their diagonal part, (orbital energy differences) × (amplitudes), which the solver adds. That is
the largest term, so keeping it out of the products helps convergence at 32 bits.
"""

from dataclasses import dataclass

from apps.ccsd.amplitudes import Amplitudes, exchanged, symmetrised
from apps.ccsd.hamiltonian import Hamiltonian, dress, dressed_fock, dressed_virtual_block
from apps.ccsd.ladder import particle_ladder
from apps.common.device import Array, namespace
from ozaki import einsum


@dataclass(frozen=True)
class Intermediates:
    """What the amplitude and the lambda equations both need. Every integral here is T1-transformed."""

    energy: float
    fock: Array  # [p,q]
    b: Array  # [p,q,Q]
    x: Array  # [i,a,j,b] = t2[j,a,i,b]
    u: Array  # [i,a,j,b] = 2 t2 − x
    ub: Array  # [i,a,Q] = Σ u[i,a,k,c] b[k,c,Q]
    f_oo: Array  # [k,i] = F[k,i] + Σ u[i,d,l,c] (kd|lc)
    f_vv: Array  # [b,c] = F[b,c] − Σ u[k,b,l,d] (kc|ld)
    w_holes: Array  # [k,l,i,j] = (ki|lj) + Σ t2[i,c,j,d] (kc|ld)
    w_exchange: Array  # [i,a,k,c] = (ki|ac) − ½ Σ x[i,a,l,d] (lc|kd)
    w_direct: Array  # [i,a,k,c] = 2 (ai|kc) − (ki|ac) + ½ Σ u[i,a,l,d] (2 (ld|kc) − (lc|kd))


def build_intermediates(h: Hamiltonian, t: Amplitudes) -> Intermediates:
    t1, t2 = t
    o, v = h.spaces
    xp = namespace(t2)
    fock, b = dressed_fock(h, t1), dress(h.b, t1)
    b_oo, b_ov = xp.ascontiguousarray(b[o, o]), xp.ascontiguousarray(b[o, v])
    x = xp.ascontiguousarray(exchanged(t2))
    u = 2 * t2 - x
    ub = einsum("iakc,kcQ->iaQ", u, b_ov)

    pair_energies = einsum("kdQ,idQ->ki", b_ov, ub)
    energy = float(pair_energies.trace() + (t1 * (h.fock[o, v] + fock[o, v])).sum())
    f_oo = fock[o, o] + pair_energies
    f_vv = fock[v, v] - einsum("kbQ,kcQ->bc", ub, b_ov)

    w_holes = einsum("kiQ,ljQ->klij", b_oo, b_oo) + einsum("lckd,icjd->klij", h.exchange, t2)
    w_exchange = einsum("kiQ,acQ->iakc", b_oo, b[v, v], out=xp.empty_like(t2))
    w_direct = -w_exchange
    einsum("iald,kcld->iakc", x, h.exchange, out=w_exchange, alpha=-0.5, beta=1)
    einsum("iald,kcld->iakc", u, h.exchange, out=w_direct, alpha=-0.5, beta=1)
    einsum("iaQ,kcQ->iakc", ub + 2 * b[v, o].transpose(1, 0, 2), b_ov, out=w_direct, beta=1)
    return Intermediates(energy, fock, b, x, u, ub, f_oo, f_vv, w_holes, w_exchange, w_direct)


def first_order_residual(h: Hamiltonian) -> Amplitudes:
    """The residual at zero amplitudes, from which one step gives MP2's."""
    o, v = h.spaces
    return Amplitudes(h.fock[o, v], exchanged(h.exchange))


def amplitude_residual(h: Hamiltonian, t: Amplitudes) -> tuple[Amplitudes, float]:
    """The residual and the correlation energy at t."""
    # The ladder takes the most memory, so it comes before the intermediates exist.
    ladder = particle_ladder(t.doubles, dressed_virtual_block(h.b, t.singles))
    w = build_intermediates(h, t)
    return Amplitudes(_singles_residual(h, w), _doubles_residual(h, w, t.doubles, ladder)), w.energy


def _singles_residual(h: Hamiltonian, w: Intermediates) -> Array:
    o, v = h.spaces
    return (
        w.fock[v, o].T
        + einsum("iakc,kc->ia", w.u, w.fock[o, v])
        + einsum("idQ,adQ->ia", w.ub, w.b[v, v])
        - einsum("kiQ,kaQ->ia", w.b[o, o], w.ub)
    )


def _doubles_residual(h: Hamiltonian, w: Intermediates, t2: Array, r: Array) -> Array:
    """Adds the other terms to the particle ladder `r`, and returns the symmetrised sum.

    Terms that are symmetric already enter at half weight.
    """
    o, v = h.spaces
    b_vo = namespace(t2).ascontiguousarray(w.b[v, o].transpose(1, 0, 2))

    # The integrals (ai|bj) and the particle ladder
    einsum("iaQ,jbQ->iajb", b_vo, b_vo, out=r, alpha=0.5, beta=0.5)
    # The hole ladder
    einsum("klij,kalb->iajb", w.w_holes, t2, out=r, alpha=0.5, beta=1)
    # The exchange ring
    ring = einsum("iakc,jbkc->iajb", w.w_exchange, w.x)
    r -= exchanged(ring)
    ring *= 0.5
    r -= ring
    # The direct ring
    einsum("iakc,jbkc->iajb", w.w_direct, w.u, out=r, alpha=0.5, beta=1)
    # The Fock terms
    einsum("iajc,bc->iajb", t2, w.f_vv, out=r, beta=1)
    einsum("ki,kajb->iajb", w.f_oo, t2, out=r, alpha=-1, beta=1)
    return symmetrised(r)
