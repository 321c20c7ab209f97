"""FP64 matrix products on INT8 tensor cores, with a proved error bound on every entry."""

from ozaki import linalg
from ozaki.api.blas import (
    cgemm,
    chemm,
    cher2k,
    cherk,
    csymm,
    csyr2k,
    csyrk,
    ctrmm,
    dgemm,
    dsymm,
    dsyr2k,
    dsyrk,
    dtrmm,
    sgemm,
    ssymm,
    ssyr2k,
    ssyrk,
    strmm,
    zgemm,
    zhemm,
    zher2k,
    zherk,
    zsymm,
    zsyr2k,
    zsyrk,
    ztrmm,
)
from ozaki.api.frameworks.compilers import options, record
from ozaki.api.matmul import explain, grouped_matmul, matmul
from ozaki.api.prepared import Prepared, prepare
from ozaki.api.tensors import dot, einsum, tensordot, transpose
from ozaki.hooks import patch
from ozaki.linalg.trsm import ctrsm, dtrsm, strsm, ztrsm
from ozaki.report import FallbackError, FallbackWarning, Report

__version__ = "0.3.0"

__all__ = [
    "FallbackError",
    "FallbackWarning",
    "Prepared",
    "Report",
    "cgemm",
    "chemm",
    "cher2k",
    "cherk",
    "csymm",
    "csyr2k",
    "csyrk",
    "ctrmm",
    "ctrsm",
    "dgemm",
    "dot",
    "dsymm",
    "dsyr2k",
    "dsyrk",
    "dtrmm",
    "dtrsm",
    "einsum",
    "explain",
    "grouped_matmul",
    "linalg",
    "matmul",
    "options",
    "patch",
    "prepare",
    "record",
    "sgemm",
    "ssymm",
    "ssyr2k",
    "ssyrk",
    "strmm",
    "strsm",
    "tensordot",
    "transpose",
    "zgemm",
    "zhemm",
    "zher2k",
    "zherk",
    "zsymm",
    "zsyr2k",
    "zsyrk",
    "ztrmm",
    "ztrsm",
]
