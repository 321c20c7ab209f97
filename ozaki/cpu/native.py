"""The plain BLAS product of host arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.blas import cherk, zherk  # bound now, before ozaki.patch can replace them

from ozaki import epilogue, layout
from ozaki.cpu import result
from ozaki.job import Job, Target
from ozaki.operand import PLAIN, Stack


def native(job: Job, target: Target) -> None:
    out, steps = target.out, target.epilogue
    a, b = _matrices(job.left.stack, job.dtype), _matrices(job.right.stack, job.dtype)
    if steps == PLAIN and not job.triangle and layout.is_flat(out):
        np.matmul(a, b.mT, out=out.array.reshape(*out.batch_shape, out.rows, out.columns))
        return
    if target.hermitian and a.ndim == 2:
        herk = zherk if job.dtype == np.complex128 else cherk
        product = herk(1, a, lower=job.triangle == "lower")
    else:
        product = np.matmul(a, b.mT)  # NumPy itself notices a·aᵀ
    addend = result.optional(steps.addend, out.whole)
    values = epilogue.combined(steps.alpha, product.reshape(out.whole.shape), steps.beta, addend)
    result.store(target, out.whole, values, np.asarray(layout.in_triangle(out.whole, job.triangle)))


def _matrices(stack: Stack, dtype: np.dtype[Any]) -> NDArray[Any]:
    array = stack.array.reshape(*stack.batch_shape, stack.rows, stack.columns).astype(dtype, copy=False)
    if stack.conjugate:
        return array.conj()
    small, large = sorted(array.strides[-2:])
    # Before 2.3, NumPy answers strides that the BLAS cannot take with a slow loop of its own.
    return array if small == dtype.itemsize < large or 1 in array.shape[-2:] else array.copy()
