"""The plain BLAS product of host arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.blas import cherk, zherk  # bound now, before ozaki.patch can replace them

from ozaki.core import epilogue
from ozaki.core.site import Action, Bytes, Frame
from ozaki.core.steps import Blas
from ozaki.core.windows import in_triangle


def link(step: Blas) -> Action:
    stacks, dtype = (step.left, step.right.transposed(), step.out), step.out.dtype
    arrays = [(*stack.layout[:3], stack.at, stack.layout.reach.start) for stack in stacks]
    direct = [each.dtype == dtype and not each.conjugate and _suits_blas(*each.layout[:3]) for each in stacks]

    def multiply(frame: Frame) -> None:
        a, b, out = [
            np.ndarray(shape, own, Bytes.from_address(frame.addresses[name] + offset + low), -low, strides)
            for shape, strides, own, (name, offset), low in arrays
        ]
        a = a if direct[0] else _converted(a, dtype, step.left.conjugate)
        b = b if direct[1] else _converted(b, dtype, step.right.conjugate)
        if frame.alpha == 1 and frame.beta == 0 and not step.triangle:
            np.matmul(a, b, out=out)
            return
        if step.hermitian:
            product = (zherk if dtype == np.complex128 else cherk)(1, a, lower=step.triangle == "lower")
        else:
            product = np.matmul(a, b)  # NumPy itself notices a·aᵀ
        values = epilogue.combined(frame.alpha, product, frame.beta, out if frame.beta else None)
        if step.hermitian:
            epilogue.make_diagonal_real(values)
        np.copyto(out, values, where=in_triangle(step.out.whole, step.triangle))

    return multiply


def _suits_blas(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """Before 2.3, NumPy answers strides that the BLAS cannot take with a slow loop of its own."""
    small, large = sorted(strides[-2:])
    return small == dtype.itemsize < large or 1 in shape[-2:]


def _converted(array: NDArray[Any], dtype: np.dtype[Any], conjugate: bool) -> NDArray[Any]:
    return np.conjugate(array, dtype=dtype) if conjugate else np.array(array, dtype)
