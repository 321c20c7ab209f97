"""Solvers and decompositions as in `scipy.linalg`, with nearly all their work in emulated products.

Each factorization has one file, under LAPACK's name for it: trsm.py, potrf.py, getrf.py, geqrf.py, gesvd.py
and syevd.py. They are written on the `Matrix` of core/matrix.py, whose backend supplies memory and the
routines for small blocks. decomposition.py holds what the last three share with the matrix functions.

These files import only `scipy`, which loads `scipy.linalg` when that is first used. A call on a GPU seldom
needs it, and it takes longer to import than all of ozaki.
"""

from typing import TYPE_CHECKING

import scipy
from numpy.linalg import LinAlgError

from ozaki.linalg.eigh_keywords import eigh
from ozaki.linalg.exponential import expm
from ozaki.linalg.gesv import inv, solve
from ozaki.linalg.gesvd import polar, svd
from ozaki.linalg.getrf import lu_factor, lu_solve
from ozaki.linalg.potrf import cho_factor, cho_solve, cholesky
from ozaki.linalg.projector import spectral_projector
from ozaki.linalg.qr_modes import qr
from ozaki.linalg.trsm import solve_triangular

if TYPE_CHECKING:
    from scipy.linalg import LinAlgWarning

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


def __getattr__(name: str) -> type[Warning]:
    """Returns SciPy's `LinAlgWarning`, which is looked up late because `scipy.linalg` is slow to import."""
    if name != "LinAlgWarning":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return scipy.linalg.LinAlgWarning


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
