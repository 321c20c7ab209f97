"""Cholesky, LU and solves as in `scipy.linalg`, with nearly all their work in emulated products.

Each factorization has one file, under LAPACK's name for it: trsm.py, potrf.py and getrf.py. They are written
on the `Matrix` of core/matrix.py, whose backend supplies memory and the routines for small blocks.
"""

from scipy.linalg import LinAlgError, LinAlgWarning

from ozaki.linalg.gesv import inv, solve
from ozaki.linalg.getrf import lu_factor, lu_solve
from ozaki.linalg.potrf import cho_factor, cho_solve, cholesky
from ozaki.linalg.trsm import solve_triangular

__all__ = [
    "LinAlgError",
    "LinAlgWarning",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "inv",
    "lu_factor",
    "lu_solve",
    "solve",
    "solve_triangular",
]
