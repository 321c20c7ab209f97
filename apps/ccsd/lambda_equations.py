"""The lambda equations and the unrelaxed density: derivatives of the Lagrangian

    L = E + Σ l1[i,a] Ω[i,a] + ½ Σ l2[i,a,j,b] Ω[i,a,j,b].

∂L/∂t = 0 fixes λ = (l1, l2), and ∂L/∂F is the density. Both come from `equations` by the chain rule, term by
term: `d_y` is ∂L/∂y. As there, residuals lack their diagonal part.
"""

from dataclasses import dataclass

from apps.ccsd.amplitudes import Amplitudes, exchanged, symmetrised
from apps.ccsd.equations import Intermediates, build_intermediates
from apps.ccsd.hamiltonian import Hamiltonian, dress
from apps.ccsd.ladder import particle_ladder
from apps.common.device import Array, namespace
from ozaki import einsum


@dataclass(frozen=True)
class _Derivatives:
    """∂L/∂(intermediate), where both the singles and the doubles need it."""

    fock: Array
    w_holes: Array
    w_exchange: Array
    w_direct: Array
    w_direct_factor: Array  # [i,a,Q]: for ub + 2 b[a,i,Q], which w_direct contracts with b[k,c,Q]
    ring: Array


class LambdaEquations:
    def __init__(self, h: Hamiltonian, t: Amplitudes) -> None:
        self.h, self.t = h, t
        self.w = build_intermediates(h, t)
        self.half_ladder = _half_ladder(h, self.w, t.doubles)

    def residual(self, lam: Amplitudes) -> Amplitudes:
        o, v = self.h.spaces
        w, l2 = self.w, lam.doubles
        d_ring = -0.5 * l2 - exchanged(l2)
        d_direct = einsum("iajb,kcjb->iakc", l2, w.u, alpha=0.5)
        d = _Derivatives(
            fock=self._fock_derivative(lam),
            w_holes=einsum("kalb,iajb->klij", self.t.doubles, l2, alpha=0.5),
            w_exchange=einsum("iajb,kcjb->iakc", d_ring, w.x),
            w_direct=d_direct,
            w_direct_factor=einsum("iakc,kcQ->iaQ", d_direct, w.b[o, v]),
            ring=d_ring,
        )
        return Amplitudes(self._singles_residual(lam, d), self._doubles_residual(lam, d))

    def density(self, lam: Amplitudes) -> Array:
        """What correlation adds to the Hartree–Fock density [p,q], summed over spin."""
        o, v = self.h.spaces
        t1 = self.t.singles
        # The adjoint of x → (1 − T) x (1 + T) is the same transformation by −T, of the transpose.
        density = dress(self._fock_derivative(lam).T[:, :, None], -t1)[:, :, 0].T
        density[o, v] += 2 * t1
        return (density + density.T) / 2

    def _fock_derivative(self, lam: Amplitudes) -> Array:
        (l1, l2), t2 = lam, self.t.doubles
        o, v = self.h.spaces
        d_fock = namespace(l1).empty(self.h.fock.shape)
        d_fock[o, o] = -einsum("kajb,iajb->ki", t2, l2)
        d_fock[o, v] = einsum("kcia,ia->kc", self.w.u, l1)
        d_fock[v, o] = l1.T
        d_fock[v, v] = einsum("iajb,iajc->bc", l2, t2)
        return d_fock

    def _doubles_residual(self, lam: Amplitudes, d: _Derivatives) -> Array:
        (l1, l2), h, w = lam, self.h, self.w
        o, v = h.spaces
        b_ov = w.b[o, v]

        d_ub = b_ov + d.w_direct_factor  # the first term is the energy's
        d_ub += einsum("ki,kaQ->iaQ", d.fock[o, o], b_ov) - einsum("ac,icQ->iaQ", d.fock[v, v], b_ov)
        d_ub += einsum("ib,baQ->iaQ", l1, w.b[v, v]) - einsum("ka,ikQ->iaQ", l1, w.b[o, o])

        d_u = l1[:, :, None, None] * w.fock[o, v]
        einsum("iaQ,kcQ->iakc", d_ub, b_ov, out=d_u, beta=1)
        einsum("iajb,iakc->jbkc", l2, w.w_direct, out=d_u, alpha=0.5, beta=1)
        einsum("iakc,ldkc->iald", d.w_direct, h.exchange, out=d_u, alpha=-0.5, beta=1)

        d_x = einsum("iajb,iakc->jbkc", d.ring, w.w_exchange)
        einsum("iakc,ldkc->iald", d.w_exchange, h.exchange, out=d_x, alpha=-0.5, beta=1)

        d_t2 = particle_ladder(l2, w.b[v, v].transpose(1, 0, 2))
        einsum("klij,iajb->kalb", w.w_holes, l2, out=d_t2, alpha=0.5, beta=0.5)
        einsum("klij,lckd->icjd", d.w_holes, h.exchange, out=d_t2, beta=1)
        einsum("iajb,bc->iajc", l2, w.f_vv, out=d_t2, beta=1)
        einsum("ki,iajb->kajb", w.f_oo, l2, out=d_t2, alpha=-1, beta=1)
        d_t2 += 2 * d_u + exchanged(d_x - d_u)
        return symmetrised(d_t2)

    def _singles_residual(self, lam: Amplitudes, d: _Derivatives) -> Array:
        """A change δT of the singles changes a dressed matrix y by y δT − δT y."""
        (l1, l2), w = lam, self.w
        o, v = self.h.spaces
        b, fock = w.b, w.fock

        d_oovv = d.w_exchange - d.w_direct  # for (ki|ac)
        d_b_vo = einsum("iajb,bjQ->iaQ", l2, b[v, o]) + 2 * d.w_direct_factor
        d_b_vv = einsum("iakc,kiQ->acQ", d_oovv, b[o, o]) + einsum("ia,icQ->acQ", l1, w.ub)
        d_b_oo = einsum("iakc,acQ->kiQ", d_oovv, b[v, v]) - einsum("ia,kaQ->kiQ", l1, w.ub)
        d_b_oo += einsum("klij,ljQ->kiQ", d.w_holes, b[o, o], alpha=2)
        through_integrals = (
            einsum("kiQ,kaQ->ia", d_b_oo, b[o, v])
            + einsum("icQ,caQ->ia", d_b_vo, b[v, v])
            - einsum("ikQ,kaQ->ia", b[o, o], d_b_vo)
            - einsum("icQ,acQ->ia", b[o, v], d_b_vv)
            - einsum("ikjb,kajb->ia", self.half_ladder, l2)
        )
        # The Fock matrix is dressed, and also feels the singles through its mean field.
        through_fock = (
            einsum("pi,pa->ia", d.fock[:, o], fock[:, v])
            - einsum("iq,aq->ia", fock[o], d.fock[v])
            + einsum("iaQ,Q->ia", b[o, v], einsum("pq,pqQ->Q", d.fock, b), alpha=2)
            - einsum("piQ,paQ->ia", einsum("pq,iqQ->piQ", d.fock, b[o]), b[:, v])
        )
        return 2 * fock[o, v] + through_integrals + through_fock


def _half_ladder(h: Hamiltonian, w: Intermediates, t2: Array) -> Array:
    """[k,i,j,b] = Σ t2[i,c,j,d] (kc|bd): how the particle ladder answers a change in the singles."""
    o, v = h.spaces
    xp = namespace(t2)
    t2_by_pair, b_vv = xp.ascontiguousarray(t2.transpose(0, 2, 1, 3)), xp.ascontiguousarray(w.b[v, v])
    return xp.stack(
        [einsum("ijcd,bcd->ijb", t2_by_pair, einsum("cQ,bdQ->bcd", b_kv, b_vv)) for b_kv in w.b[o, v]]
    )
