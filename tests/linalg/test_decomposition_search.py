"""A seeded search for matrices that break the bounds. `OZAKI_SEARCH_SEEDS=1000` makes it longer."""

import os

import numpy as np
import pytest
from decomposition_helpers import GENERAL, check, widest_gap

import ozaki
from validation import spectra
from validation.decompositions import families

SEEDS = int(os.environ.get("OZAKI_SEARCH_SEEDS", 8))


def spectrum(draw):
    """Returns steps, slopes and clusters at random depths, which may go past rounding."""
    rng, depth = draw.rng, draw.rng.uniform(0, draw.digits + 3)
    plateaus = rng.uniform(0, depth, rng.choice([2, 3, draw.rank]))
    values = 10.0 ** -rng.choice(
        plateaus - plateaus.min(), draw.rank, p=rng.dirichlet(np.ones(len(plateaus)))
    )
    return values * (1 + 10.0 ** -rng.uniform(0, draw.digits + 1) * rng.random(draw.rank))


def hard_matrix(draw, hermitian):
    """Returns a matrix of some spectrum or family, after some of the changes that trouble algorithms."""
    rng, table = draw.rng, families.HERMITIAN if hermitian else families.GENERAL
    if rng.random() < 0.5:
        a = table[rng.choice([name for name in table if name not in ("tiny", "subnormal", "huge")])](draw)
    elif hermitian:
        a = draw.eigenvalues(draw.signs() * spectrum(draw))
    else:
        a = draw.singular_values(spectrum(draw))
    if rng.random() < 0.2:
        a = a + 10.0 ** -rng.uniform(3, draw.digits + 3) * draw.gaussian()
    if rng.random() < 0.2:
        a = a * (rng.random(a.shape) < rng.uniform(0.05, 0.5))
    if rng.random() < 0.15:
        a = np.triu(np.tril(a, rng.integers(4)), -rng.integers(draw.rows))
    for axis_shape in (draw.rows, 1), (1, draw.columns):
        if rng.random() < 0.2:
            a = a * 10.0 ** -rng.uniform(0, rng.uniform(0, 2 * draw.digits), axis_shape)
    if hermitian:
        a = spectra.hermitian_part(a)
    if a.any() and rng.random() < 0.3:
        a = a / np.linalg.norm(a, 2) * 2.0 ** (rng.uniform(-0.98, 0.98) * np.finfo(draw.dtype).maxexp)
    return a.astype(draw.dtype)


@pytest.mark.parametrize("function", [*GENERAL, "eigh", "spectral_projector"])
@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_matrix_breaks_the_bounds(xp, function, seed):
    rng = np.random.default_rng([seed, *function.encode()])
    rows, columns = rng.integers(16, 25 if xp is np else 100, 2).tolist()
    if function not in GENERAL or rng.random() < 0.3:
        columns = rows
    elif rng.random() < 0.3:
        rows *= 4
    draw = families.Draw(rng, rows, columns, np.dtype(rng.choice(list("dddDDfF"))))
    a = hard_matrix(draw, hermitian=function not in GENERAL)
    keywords = {
        "qr": {"mode": str(rng.choice(["full", "economic"]))},
        "svd": {"full_matrices": bool(rng.integers(2))},
        "polar": {"side": str(rng.choice(["right", "left"]))},
    }.get(function, {})
    if function == "spectral_projector":
        keywords = {"count": widest_gap(a)}
    check(function, a, xp, ozaki.options(method="ozaki2", device="cpu" if xp is np else "cuda"), **keywords)
