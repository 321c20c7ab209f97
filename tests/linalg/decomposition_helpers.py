"""Calls each decomposition on a hard matrix, and holds its result to the bounds."""

import contextlib
from unittest import mock

import numpy as np
from oracle import host

from ozaki import linalg
from ozaki.linalg.decomposition import Decomposition
from validation.decompositions import backward_errors, families

GENERAL = "qr", "svd", "polar"
FUNCTIONS = *GENERAL, "eigh", "spectral_projector", "expm"
CLEAR_GAP = 1e-2  # A gap of this share of the norm is far over rounding, in either precision.


def matrix(function, rows, columns=None, dtype="d", family=None, seed=0):
    """Returns a matrix of the kind that the function takes. Only the first three can take an oblong one."""
    rng = np.random.default_rng(seed)
    if function in GENERAL:
        return families.draw(families.GENERAL[family or "random"], rng, rows, columns or rows, dtype)
    if function == "expm":
        return families.draw(families.EXPONENTS[family or "norm 1"], rng, rows, rows, dtype)
    return families.draw(families.HERMITIAN[family or "random"], rng, rows, rows, dtype)


def flattened(results):
    if isinstance(results, tuple | list):
        return [array for result in results for array in flattened(result)]
    return [results]


def on_host(results):
    return [host(array) for array in flattened(results)]


def errors_of(function, a, results, count=None, side="right"):
    if function == "spectral_projector":
        return backward_errors.of_projector(a, *results, count)
    if function == "polar":
        return backward_errors.of_polar(a, *results, side)
    return getattr(backward_errors, f"of_{function}")(a, *results)


def assert_within_bounds(function, a, results, **keywords):
    results, limit = on_host(results), backward_errors.limit(a)
    for result in results:
        assert result.dtype == (a.dtype if result.ndim == 2 else a.real.dtype)
    errors = errors_of(function, a, results, **keywords)
    broken = {name: error for name, error in errors.items() if not error <= limit}
    assert not broken, f"{function} of {a.dtype}{a.shape} has errors over {limit} u: {broken}"


def check(function, a, xp, block=None, **keywords):
    """Calls the function inside the `block`, and checks its bounds and that the input is unchanged."""
    given = xp.array(a)
    with block or contextlib.nullcontext():
        results = getattr(linalg, function)(given, **keywords)
    assert all(type(result) is xp.ndarray for result in flattened(results))
    assert (host(given) == a).all()
    assert_within_bounds(function, a, results, **{k: keywords[k] for k in ("count", "side") if k in keywords})
    return on_host(results)


def widest_gap(a):
    """Returns the count of eigenvalues under the widest gap, or the whole order if that gap is not clear."""
    gaps = backward_errors.gaps(a)
    return int(gaps.argmax()) + 1 if gaps.max(initial=0) > CLEAR_GAP else len(a)


@contextlib.contextmanager
def watching_hand_overs():
    """Lists the routines whose own method was tried and gave up. The bounds alone would not show that."""
    attempt, names = Decomposition.attempt, []

    def watched(task, a, ours, library):
        def instead(a):
            if task.leaf_on(a.backend):
                names.append(task.name)
            return library(a)

        return attempt(task, a, ours, instead)

    with mock.patch.object(Decomposition, "attempt", watched):
        yield names
