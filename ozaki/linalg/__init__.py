"""Solvers and decompositions as in `scipy.linalg`, with nearly all their work in emulated products.

Each factorization has one file, under LAPACK's name for it: trsm.py, potrf.py, getrf.py, geqrf.py, gesvd.py
and syevd.py. They are written on the `Matrix` of core/matrix.py, whose backend supplies memory and the
routines for small blocks. decomposition.py holds what the last three share with the matrix functions.
"""

from scipy.linalg import LinAlgError, LinAlgWarning

from ozaki.linalg.eigh_keywords import eigh
from ozaki.linalg.exponential import expm
from ozaki.linalg.gesv import inv, solve
from ozaki.linalg.gesvd import polar, svd
from ozaki.linalg.getrf import lu_factor, lu_solve
from ozaki.linalg.potrf import cho_factor, cho_solve, cholesky
from ozaki.linalg.projector import spectral_projector
from ozaki.linalg.qr_modes import qr
from ozaki.linalg.trsm import solve_triangular

__all__ = [
    "LinAlgError",
    "LinAlgWarning",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "eigh",
    "expm",
    "inv",
    "lu_factor",
    "lu_solve",
    "polar",
    "qr",
    "solve",
    "solve_triangular",
    "spectral_projector",
    "svd",
]
