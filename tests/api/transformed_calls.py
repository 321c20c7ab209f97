"""Calls for the tests of PyTorch's and JAX's transformations, each with the einsum that it stands for."""

import re
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from api_helpers import integers

import ozaki
from ozaki import linalg
from ozaki.api.frameworks import forecast


class Case(NamedTuple):
    call: object
    subscripts: str
    shapes: tuple
    types: str

    def operands(self, seed=0):
        """Returns whole numbers, so that every derivative has one right value."""
        return [integers(seed + i, *each) for i, each in enumerate(zip(self.shapes, self.types, strict=True))]

    def expected(self, xp, *operands):
        where = {"device": operands[0].device} if xp.__name__ == "torch" else {}
        wide = sum(x.sum() for x in operands).dtype
        return xp.einsum(self.subscripts, *(x * xp.ones(1, dtype=wide, **where) for x in operands))


def _einsum(subscripts, shapes, types):
    return Case(lambda *operands: ozaki.einsum(subscripts, *operands), subscripts, shapes, types)


CASES = {
    "matmul": Case(ozaki.matmul, "ij,jk", ((2, 3), (3, 2)), "dd"),
    "complex": Case(ozaki.matmul, "ij,jk", ((2, 3), (3, 2)), "DD"),
    "vectors": Case(ozaki.matmul, "k,k", ((3,), (3,)), "Dd"),
    "broadcast": Case(ozaki.matmul, "...ij,...jk", ((2, 1, 2, 3), (3, 3, 1)), "dD"),
    "stack and vector": Case(ozaki.matmul, "bij,j", ((2, 2, 3), (3,)), "fd"),
    "tensordot": Case(
        lambda a, b: ozaki.tensordot(a, b, ([0, 2], [1, 0])), "kil,lk", ((2, 3, 4), (4, 2)), "dd"
    ),
    "dot": Case(ozaki.dot, "ik,jkl", ((2, 3), (2, 3, 2)), "FF"),
    "diagonal and lone sum": _einsum("iij,jkl->ki", ((2, 2, 3), (3, 2, 2)), "dD"),
    "three operands": _einsum("ij,jk,kl->li", ((2, 3), (3, 2), (2, 4)), "ffD"),
    "elementwise": _einsum("ij,ij->ji", ((2, 3), (1, 3)), "dd"),
}

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

# A sum of these is 1 exactly, and 0 if it is rounded on the way.
CANCELLING = np.array([[1e16, 1, -1e16]])


@contextmanager
def emulating(device, least=1, **options):
    """Forces emulation on `device`, and checks that the block ran at least so many products, all that way."""
    with ozaki.options(method="ozaki2", fallback="raise", device=device, **options), ozaki.record() as log:
        yield log
    assert len(log) >= least and {(x.method, x.device) for x in log} == {("ozaki2", device)}


def every_routine_and_solver():
    """Returns a call of each BLAS routine and solver, on a positive definite `a` and a square `b`."""
    calls = {
        "cholesky": lambda a, b: linalg.cholesky(a),
        "cho_solve": lambda a, b: linalg.cho_solve(linalg.cho_factor(a), b),
        "lu_solve": lambda a, b: linalg.lu_solve(linalg.lu_factor(a), b),
        "solve_triangular": linalg.solve_triangular,
        "solve": linalg.solve,
        "inv": lambda a, b: linalg.inv(a),
    }
    for name in ozaki.__all__:
        if re.fullmatch(r"[sdcz](gemm|(sy|he)(mm|r2k)|tr[ms]m)", name):
            calls[name] = partial(getattr(ozaki, name), 1)
        elif re.fullmatch(r"[sdcz](sy|he)rk", name):
            calls[name] = lambda a, b, name=name: getattr(ozaki, name)(1, a)
    return calls


@contextmanager
def jax_doubles():
    """Enables JAX's double precision for a block, on every thread and in every version."""
    import jax

    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)


def delegate_on_the_cpu_too(monkeypatch):
    """Lets frameworks make small products on the CPU too.

    Returns a list that gains each product that ozaki computes itself.
    """
    from ozaki.engine import product

    monkeypatch.setattr(forecast, "has_plain_blas", lambda device: True)
    multiply = product.multiply
    made = []

    def watched(problem, *others):
        made.append(problem)
        return multiply(problem, *others)

    monkeypatch.setattr(product, "multiply", watched)
    return made
