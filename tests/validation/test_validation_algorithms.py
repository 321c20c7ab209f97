"""Each algorithm does what its name says."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from validation.algorithms import ALGORITHMS, boundary_elements


def inputs_and_result(name, size):
    module = ALGORITHMS[name].module
    inputs = module.set_up(np, np.random.default_rng(0), size)
    return inputs, module.run(np, np.matmul, *inputs)


def test_purification_projects_on_the_lower_half_of_the_states():
    (hamiltonian,), p = inputs_and_result("purification", 216)
    energies, states = np.linalg.eigh(hamiltonian)
    assert energies[107] < -1 and energies[108] > 1
    assert_allclose(p @ p, p, rtol=0, atol=1e-14)
    assert p.trace() == pytest.approx(108, abs=1e-11)
    assert_allclose(p, states[:, :108] @ states[:, :108].T, rtol=0, atol=1e-13)


def test_lowdin_gives_the_inverse_square_root():
    (overlap,), result = inputs_and_result("Löwdin", 200)
    assert_allclose(result, scipy.linalg.inv(scipy.linalg.sqrtm(overlap)), rtol=0, atol=1e-12)


def test_the_gaussian_process_gives_the_conditional_covariance():
    _, posterior = inputs_and_result("Gaussian process", 100)
    points = np.random.default_rng(0).random((200, 3))
    joint = np.exp(-0.5 * (cdist(points, points) / 0.15) ** 2) + np.diag([0.01] * 100 + [0] * 100)
    conditional = np.linalg.cholesky(joint)[100:, 100:]
    assert_allclose(posterior, conditional @ conditional.T, rtol=0, atol=1e-12)


def test_the_schur_complement_inverts_a_block_of_the_inverse():
    _, complement = inputs_and_result("boundary elements", 100)
    whole = boundary_elements.single_layer(np, np.random.default_rng(0), 200)
    assert_allclose(complement @ np.linalg.inv(whole)[100:, 100:], np.eye(100), rtol=0, atol=1e-12)


def test_a_uniform_source_on_the_sphere_has_its_known_potential():
    k = 2 * np.pi / (8 * np.sqrt(4 * np.pi / 400))
    potential = boundary_elements.single_layer(np, np.random.default_rng(0), 400).sum(axis=1)
    assert_allclose(potential, np.exp(1j * k) * np.sin(k) / k, rtol=0.05)


def test_the_propagator_is_the_exponential_of_an_ising_chain():
    _, u = inputs_and_result("propagator", 64)

    def pauli(matrix, spin):
        return np.kron(np.kron(np.eye(32 >> spin), matrix), np.eye(1 << spin))

    x, z = ([pauli(matrix, spin) for spin in range(6)] for matrix in ([[0, 1], [1, 0]], [[1, 0], [0, -1]]))
    fields = np.random.default_rng(0).random(6) - 0.5
    hamiltonian = -sum(z[i] @ z[i + 1] for i in range(5)) - sum(x[i] + fields[i] * z[i] for i in range(6))
    assert_allclose(u, scipy.linalg.expm(-1j * hamiltonian), rtol=0, atol=1e-12)


def test_plane_waves_decay_and_their_rotation_keeps_the_density():
    (psi, energies, _), (overlap, kinetic, rotated) = inputs_and_result("plane waves", 24)
    assert abs(psi[-1]).max() < 1e-3 * abs(psi[0]).max()
    assert overlap.trace() == pytest.approx(24, rel=0.2)
    assert_allclose(overlap, np.einsum("gi,gj->ij", psi.conj(), psi), rtol=0, atol=1e-14)
    assert_allclose(kinetic, np.einsum("gi,g,gj->ij", psi.conj(), energies, psi), rtol=0, atol=1e-14)
    assert_allclose(np.linalg.norm(rotated, axis=1), np.linalg.norm(psi, axis=1), rtol=1e-13)


def test_the_grid_gives_a_density_and_the_derivative_of_its_exchange_energy():
    (values, weights, density_matrix), (density, potential) = inputs_and_result("density on a grid", 64)

    def density_of(matrix):
        return np.einsum("gi,ij,gj->g", values, matrix, values)

    def exchange_energy(matrix):
        return -0.75 * (3 / np.pi) ** (1 / 3) * weights @ density_of(matrix) ** (4 / 3)

    assert_allclose(density, density_of(density_matrix), rtol=1e-11)
    step = 1e-7 * np.eye(64)
    change = exchange_energy(density_matrix + step) - exchange_energy(density_matrix - step)
    assert change == pytest.approx(2e-7 * potential.trace(), rel=1e-5)
    assert (weights @ values**2).mean() == pytest.approx(1, rel=0.1)
    assert values.shape == (16 * 64, 64)


def test_the_walk_keeps_its_probability_and_takes_4096_steps():
    (step,), result = inputs_and_result("Markov chain", 150)
    assert 10 < np.count_nonzero(step) / 150 < 20
    assert result.min() >= 0
    assert_allclose(result.sum(axis=1), 1, rtol=1e-11)
    walker = np.eye(150)[0]
    for _ in range(4096):
        walker = walker @ step
    assert_allclose(result[0], walker, rtol=1e-11)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_run_can_be_repeated_and_follows_the_seed(name):
    def numbers(run):
        result = run(np.matmul)
        return result[-1] if isinstance(result, tuple) else result

    first, again, other = (ALGORITHMS[name].prepare(np, 20, seed) for seed in (0, 0, 1))
    expected = numbers(first)
    assert_array_equal(numbers(first), expected)
    assert_array_equal(numbers(again), expected)
    assert not np.array_equal(numbers(other), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALGORITHMS)
def test_cupy_gives_what_numpy_does(name):
    import cupy

    class HostNumbers:
        def __getattr__(self, method):
            return lambda shape: cupy.asarray(getattr(rng, method)(shape))

    rng, module = np.random.default_rng(0), ALGORITHMS[name].module
    inputs, expected = inputs_and_result(name, 64)
    made = module.set_up(cupy, HostNumbers(), 64)
    result = module.run(cupy, cupy.matmul, *made)
    if not isinstance(result, tuple):
        result, expected = (result,), (expected,)
    for ours, numpys in zip(made + result, inputs + expected, strict=True):
        assert_allclose(ours.get(), numpys, rtol=0, atol=1e-9 * abs(numpys).max())


def test_operands_are_those_of_the_product_asked_for():
    chain = ALGORITHMS["Markov chain"]
    (step, _), (left, right) = chain.operands(1, 30), chain.operands(2, 30)
    assert_array_equal(left, step @ step)
    assert_array_equal(right, left)
    with pytest.raises(ValueError, match="no product 13"):
        chain.operands(13, 30)
