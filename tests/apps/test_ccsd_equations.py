"""The pieces of CCSD on random tensors, where no symmetry of a molecule can hide a wrong index."""

import dataclasses

import numpy as np
import pytest

import ozaki
from apps.ccsd import ladder
from apps.ccsd.amplitudes import Amplitudes, pack, symmetrised, unpack
from apps.ccsd.diis import Diis
from apps.ccsd.equations import amplitude_residual
from apps.ccsd.halves import split_halves
from apps.ccsd.hamiltonian import Hamiltonian
from apps.ccsd.ladder import blocks, particle_ladder
from apps.ccsd.lambda_equations import LambdaEquations
from apps.common.device import to_host

OCCUPIED, VIRTUAL, AUXILIARY = 3, 5, 7


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def random_amplitudes(rng, virtual=VIRTUAL):
    shape = (OCCUPIED, virtual)
    return Amplitudes(0.2 * rng.normal(size=shape), 0.1 * symmetrised(rng.normal(size=shape * 2)))


def random_symmetric(rng, *trailing):
    x = 0.2 * rng.normal(size=(OCCUPIED + VIRTUAL, OCCUPIED + VIRTUAL, *trailing))
    return x + x.swapaxes(0, 1)


def random_hamiltonian(rng):
    b = random_symmetric(rng, AUXILIARY)
    b_ov = b[:OCCUPIED, OCCUPIED:]
    exchange = np.einsum("kdQ,lcQ->kcld", b_ov, b_ov)
    return Hamiltonian(OCCUPIED, np.ones((OCCUPIED, VIRTUAL)), random_symmetric(rng), b, exchange)


def lagrangian(h, t, lam):
    residual, energy = amplitude_residual(h, t)
    return energy + np.vdot(lam.singles, residual.singles) + np.vdot(lam.doubles, residual.doubles) / 2


def slope(function, step=1e-5):
    return (function(step) - function(-step)) / (2 * step)


@pytest.mark.parametrize("size", [1, 31, 32, 70])
def test_halves_at_the_edges_of_tiles(xp, rng, size):
    x = rng.normal(size=(2, size, 3, size))
    p, q = np.array([0, 1, 1]), np.array([2, 0, 1])
    halves = to_host(split_halves(xp.asarray(x), p, q))
    lower = np.tril_indices(size)
    halves, padding = np.split(halves, [len(lower[0])], axis=2)
    assert not padding.any()
    for n in range(len(p)):
        matrix = x[p[n], :, q[n], :]
        np.testing.assert_array_equal(halves[:, n], [(matrix + matrix.T)[lower], (matrix - matrix.T)[lower]])


@pytest.mark.parametrize(("occupied", "virtual"), [(3, 1), (3, 3), (3, 13), (1, 5)])
def test_ladder_equals_the_plain_sum(monkeypatch, xp, rng, occupied, virtual):
    monkeypatch.setattr(ladder, "_block_bytes", lambda xp: 20 * 8 * virtual**2)
    t2 = random_amplitudes(rng, virtual).doubles[:occupied, :, :occupied]
    b = rng.normal(size=(virtual, virtual, AUXILIARY))  # dressed integrals are not symmetric
    expected = np.einsum("icjd,acQ,bdQ->iajb", t2, b, b, optimize=True)
    np.testing.assert_allclose(to_host(particle_ladder(xp.asarray(t2), xp.asarray(b))), expected, atol=1e-12)


def test_four_virtual_integrals_are_never_whole(rng):
    virtual = 12
    with ozaki.record() as log:
        particle_ladder(random_amplitudes(rng, virtual).doubles, rng.normal(size=(virtual, virtual, 7)))
    assert max(report.batch * report.shape[0] * report.shape[1] for report in log) <= virtual**4 / 4


@pytest.mark.parametrize(("virtual", "limit"), [(486, 12 * 10**9), (538, 2**28), (13, 8 * 13**2), (1, 8)])
def test_blocks_cover_each_pair_once_within_the_limit(virtual, limit):
    covered, sizes = np.zeros((virtual, virtual), int), []
    for block in blocks(virtual, limit):
        covered[block] += 1
        sizes.append(8 * covered[block].size * virtual**2)
    assert (covered[np.tril_indices(virtual)] == 1).all()
    assert limit / 2 < sizes[0] == max(sizes) <= limit


def test_packing_loses_nothing(xp, rng):
    t = random_amplitudes(rng)
    vector = pack(Amplitudes(*map(xp.asarray, t)))
    assert vector.size == t.singles.size + 6 * VIRTUAL**2
    for found, expected in zip(unpack(vector, OCCUPIED, VIRTUAL), t, strict=True):
        np.testing.assert_array_equal(to_host(found), expected)


@pytest.mark.parametrize("singles", [0, 1], ids=["doubles", "singles"])
def test_lambda_residual_is_the_gradient_of_the_lagrangian(rng, singles):
    h, t, lam, direction = random_hamiltonian(rng), *(random_amplitudes(rng) for _ in range(3))
    d1, d2 = singles * direction.singles, (1 - singles) * direction.doubles
    expected = slope(lambda s: lagrangian(h, Amplitudes(t.singles + s * d1, t.doubles + s * d2), lam))
    with ozaki.options(method="ozaki2", accuracy="normwise", fallback="raise"), ozaki.record() as log:
        residual = LambdaEquations(h, t).residual(lam)
    assert {report.method for report in log} == {"ozaki2"}
    assert np.vdot(residual.singles, d1) + np.vdot(residual.doubles, d2) / 2 == pytest.approx(expected, 1e-7)


def test_density_is_the_response_to_a_one_electron_term(rng):
    h, t, lam = random_hamiltonian(rng), random_amplitudes(rng), random_amplitudes(rng)
    field = random_symmetric(rng)
    expected = slope(lambda s: lagrangian(dataclasses.replace(h, fock=h.fock + s * field), t, lam))
    assert np.vdot(LambdaEquations(h, t).density(lam), field) == pytest.approx(expected, 1e-7)


def test_diis_solves_a_linear_problem_on_which_plain_steps_diverge(rng):
    matrix, target = np.diag([0.5, 1.5, 2.5, 3.0]), rng.normal(size=4)
    diis, x = Diis(), np.zeros(4)
    for _ in range(5):
        step = matrix @ x - target
        x = diis.extrapolate(x - step, step)
    np.testing.assert_allclose(matrix @ x, target, atol=1e-9)
