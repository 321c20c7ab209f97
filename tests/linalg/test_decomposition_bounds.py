"""The bounds of QR, SVD, polar, eigh and the projector on hard matrices, with residuals in long double.

Emulation is slow on the CPU, so there each family is forced in one type and shape. A GPU takes all the types.
"""

import itertools

import numpy as np
import pytest
from decomposition_helpers import GENERAL, check, matrix, watching_hand_overs, widest_gap
from linalg_helpers import forced

import ozaki
from validation.decompositions import backward_errors, families

CPU_SHAPES = (17, 17), (37, 16), (16, 21)
GPU_SHAPES = (70, 70), (150, 41), (33, 67)
# These need no product, so they may be answered without one.
TRIVIAL = "zero", "one entry", "shift", "identity", "diagonal"
# In double precision, our own methods must finish these.
EASY = "random", "clustered", "orthonormal", "tiny", "huge"
ECONOMIC = {"qr": {"mode": "economic"}, "svd": {"full_matrices": False}, "polar": {"side": "left"}}


def emulating(xp, family):
    if family in TRIVIAL:
        return ozaki.options(method="ozaki2", device="cpu" if xp is np else "cuda")
    return forced(xp)


def variants(xp, turn):
    """Yields the types and shapes that a forced test tries. They rotate with `turn`."""
    if xp is np:
        yield "dDdfDdF"[turn % 7], CPU_SHAPES[turn % 3]
    else:
        yield from ((dtype, GPU_SHAPES[(turn + i) % 3]) for i, dtype in enumerate("dDfF"))


@pytest.mark.parametrize("family", families.GENERAL)
@pytest.mark.parametrize("function", GENERAL)
def test_general_matrices_when_forced(xp, function, family):
    turn = list(families.GENERAL).index(family) + GENERAL.index(function)
    for dtype, shape in variants(xp, turn):
        keywords = ECONOMIC[function] if turn % 2 else {}
        with watching_hand_overs() as handed_over:
            check(function, matrix(function, *shape, dtype, family), xp, emulating(xp, family), **keywords)
        assert not (family in EASY and dtype in "dD" and handed_over)


@pytest.mark.parametrize("family", families.HERMITIAN)
def test_eigh_when_forced(xp, family):
    for dtype, shape in variants(xp, list(families.HERMITIAN).index(family)):
        check("eigh", matrix("eigh", min(shape), dtype=dtype, family=family), xp, emulating(xp, family))


@pytest.mark.parametrize("family", [name for name in families.HERMITIAN if name not in ("zero", "identity")])
def test_the_projector_when_forced(xp, family):
    for dtype, shape in variants(xp, list(families.HERMITIAN).index(family) + 1):
        a = matrix("eigh", min(shape), dtype=dtype, family=family)
        count = int(backward_errors.gaps(a).argmax()) + 1
        with watching_hand_overs() as handed_over:
            check("spectral_projector", a, xp, emulating(xp, family), count=count)
        assert not (family in EASY and dtype in "dD" and handed_over)


@pytest.mark.parametrize("family", families.GENERAL)
@pytest.mark.parametrize("function", GENERAL)
def test_general_matrices_by_default(xp, function, family):
    for dtype, shape in itertools.product("dDfF", [*CPU_SHAPES, (1, 1), (1, 4), (5, 1)]):
        check(function, matrix(function, *shape, dtype, family), xp)


@pytest.mark.parametrize("family", families.HERMITIAN)
def test_hermitian_matrices_by_default(xp, family):
    for dtype, order in itertools.product("dDfF", (1, 2, 19)):
        a = matrix("eigh", order, dtype=dtype, family=family)
        check("eigh", a, xp)
        check("spectral_projector", a, xp, count=widest_gap(a))


@pytest.mark.parametrize(
    "family", ["random", "graded spectrum", "graded entries", "clustered", "two levels", "tiny", "huge"]
)
def test_eigh_as_on_a_card_with_weak_fp64(xp, family):
    for dtype in "dD":
        a = matrix("eigh", 18 if xp is np else 200, dtype=dtype, family=family)
        with watching_hand_overs() as handed_over:
            check("eigh", a, xp, forced(xp, profile="RTX 4090"))
        assert not handed_over


@pytest.mark.parametrize("function", [*GENERAL, "eigh", "spectral_projector"])
@pytest.mark.parametrize("options", [{"method": "ozaki1"}, {"method": "auto", "accuracy": "exact"}], ids=str)
def test_the_other_ways_to_force_emulation(xp, function, options):
    keywords = {"count": 5} if function == "spectral_projector" else {}
    check(function, matrix(function, 16), xp, forced(xp, **options), **keywords)


def test_eigenvectors_chosen_by_index_are_as_orthonormal(xp):
    """LAPACK's syevr, which is SciPy's default, is ten times over the bound on some of these."""
    for seed in range(12):
        check("eigh", matrix("eigh", 18, family="graded spectrum", seed=seed), xp, subset_by_index=(0, 17))
