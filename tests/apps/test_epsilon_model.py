"""The silicon model against the values of BerkeleyGW's test, and its options."""

import json

import numpy as np
import pytest

import ozaki
from apps.common.device import to_host
from apps.epsilon.bands import solve_bands
from apps.epsilon.cli import main
from apps.epsilon.crystal import cube, k_points, sphere, squared_length
from apps.epsilon.transitions import Model, build_transitions

# q along the third axis: G-vectors, ε₀₀ and (ε⁻¹)₀₀.
REFERENCES = {
    "0.001": (65, 16.9619547514149, 0.0650198678428007),
    "0.5": (76, 3.1043208107546914, 0.36141535117630236),
}


@pytest.mark.parametrize("q", REFERENCES)
@pytest.mark.parametrize(
    "options",
    [
        "--method native",
        "--method ozaki2",
        "--method ozaki2 --accuracy normwise",
        "--method ozaki2 --accuracy normwise --routine zgemm",
    ],
)
def test_heads_to_ten_decimals(capsys, device, q, options):
    with ozaki.options(fallback="raise"):
        assert main(["--q", "0", "0", q, "--device", device, "--json", *options.split()]) == 0
    result = json.loads(capsys.readouterr().out)
    g_vectors, *heads = REFERENCES[q]
    assert (result["transitions"], result["g_vectors"]) == (1792, g_vectors)
    assert [result["epsilon_head"], result["inverse_head"]] == pytest.approx(heads, abs=5e-11, rel=0)
    assert result["emulated_share"] == (0 if "native" in options else 1)


def test_band_energies(xp):
    energies = to_host(solve_bands(np.full(3, 0.25), 11, 18, xp).energies)
    assert energies[[0, 9]] == pytest.approx([-0.1283435360829054, 1.3282472551260550], abs=1e-12, rel=0)


def test_matrix_elements_are_truly_complex():
    m = build_transitions(np.array([0, 0, 0.5]), Model(k_grid=1), np).m
    assert 0.5 < np.linalg.norm(m.imag) / np.linalg.norm(m.real) < 2


@pytest.mark.parametrize(("divisions", "count"), [(2, 32), (4, 256)])
def test_unfolded_grid(divisions, count):
    assert len(k_points(divisions)) == count


@pytest.mark.parametrize("centre", [(0, 0, 0), (0.5, 0.5, 0.5), (3.25, -2.5, 0.75)])
def test_a_large_sphere_misses_no_vector(centre):
    everything = cube(20).reshape(-1, 3)
    inside = everything[squared_length(everything + centre) < 80]
    assert sorted(map(tuple, sphere(np.array(centre), 80))) == sorted(map(tuple, inside))


def test_options_scale_the_sum(capsys):
    assert main(["--cutoff", "13", "--bands", "30", "--k-grid", "1", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["transitions"] == 4 * 4 * 26
    assert result["g_vectors"] > 200
    assert 1 / result["epsilon_head"] < result["inverse_head"] < 1  # local fields weaken the screening


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--q 0 0 0", "diverges"),
        ("--q 1 0 -1", "diverges"),
        ("--q 0 0 nan", "finite"),
        ("--q 0 0 5.5", "G = 0 lies outside"),
        ("--bands 4", "more than the 4"),
        ("--bands 500", "too few for 500 bands"),
    ],
)
def test_impossible_models_are_refused(capsys, options, message):
    assert main(options.split()) == 1
    assert message in capsys.readouterr().err
