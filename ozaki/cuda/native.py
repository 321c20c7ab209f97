"""The plain cuBLAS product. Only what cuBLAS cannot read or write in place is copied."""

from __future__ import annotations

import functools
from typing import Any

import cupy
import numpy as np

from ozaki import epilogue, layout
from ozaki.cuda import cublas
from ozaki.cuda.staging import Staged
from ozaki.job import Job, Target
from ozaki.operand import Epilogue, Stack, Triangle, Window
from ozaki.planning import tiling


def native(job: Job, target: Target) -> cublas.Gemm | None:
    """Returns the cuBLAS call, right factor first, if one call on the arrays in place made the product."""
    left, right, out, steps = job.left.stack, job.right.stack, target.out, target.epilogue
    capacity = min([stack.capacity for stack in (out, steps.addend, steps.bias) if stack])
    limits = left.capacity, right.capacity, capacity
    if min(limits) == np.inf:
        return _multiply(left, right, out, steps, job.triangle, target.hermitian)
    left, right, out = map(_flat, (left, right, out))
    steps = steps.mapped(_flat)
    chosen = tiling.fitting(job.shape, tiling.Footprint(0, 0, 0, limits=limits), 0, job.triangle is not None)
    for block in chosen.blocks(job.triangle):
        triangle = job.triangle if block.out.rows == block.out.columns else None
        factors = _part(block.left, left), _part(block.right, right)
        _multiply(
            *factors,
            _part(block.out, out),
            steps.mapped(functools.partial(_part, block.out)),
            triangle,
            target.hermitian,
        )
        job.workspace.deliver()
    if out is not target.out:
        target.out.array[...] = out.array.reshape(target.out.array.shape)
    return None


def _flat(stack: Stack) -> Stack:
    if isinstance(stack, Staged) or layout.is_flat(stack):
        return stack
    return Stack(stack.array.reshape(stack.whole.shape), 1, 1, stack.conjugate)


def _part(window: Window, stack: Stack) -> Stack:
    batch = window.batch_shape
    if isinstance(stack, Staged):
        stack, window = stack.on_device(window)
    array = stack.array.reshape(stack.whole.shape)[window.slices]
    return Stack(array.reshape(*batch, *array.shape[1:]), len(batch), 1, stack.conjugate)


def _multiply(
    left: Stack, right: Stack, out: Stack, steps: Epilogue, triangle: Triangle | None, hermitian: bool
) -> cublas.Gemm | None:
    """cuBLAS is column-major, so it is asked for outᵀ = right · leftᵀ."""
    dtype, batch, result = out.dtype, out.batch_shape, out
    c = _as_is(out, batch, natural=True)
    if c is None or c.operation != cublas.PLAIN:
        result = out.holding(out.array.copy() if triangle else cupy.empty(out.array.shape, dtype))
        c = _as_is(result, batch, natural=True)
        assert c
    if steps.addend and steps.addend.array is not result.array:
        where = layout.in_triangle(out.whole, triangle, cupy) if triangle else None
        cupy.copyto(result.array, steps.addend.array, where=where)

    a, a_owner = _operand(right, dtype, batch, natural=False, hermitian=hermitian and bool(triangle))
    gemm, b_owner = None, left
    if triangle:
        name = "herk" if hermitian else "syrk"
        cublas.rank_k(name, dtype, triangle == "lower", out.rows, left.columns, steps.alpha, a, steps.beta, c)
    else:
        b, b_owner = _operand(left, dtype, batch, natural=True)
        gemm = cublas.gemm(dtype, (out.count, out.columns, out.rows, left.columns), a, b, c)
        gemm(steps.alpha, a.address, b.address, steps.beta, c.address)
    if steps.bias or steps.activation or result is not out:
        out.array[...] = epilogue.activated(result.array, steps.bias and steps.bias.array, steps.activation)
    return gemm if (a_owner, b_owner, result) == (right, left, out) else None


def _operand(
    stack: Stack, dtype: np.dtype[Any], batch: tuple[int, ...], natural: bool, hermitian: bool = False
) -> tuple[cublas.Matrices, Stack]:
    matrices = _as_is(stack, batch, natural) if stack.dtype == dtype else None
    if matrices and not (hermitian and matrices.operation == cublas.TRANSPOSED):
        return matrices, stack
    # A copy that cuBLAS reads untransposed, as that is the way every routine accepts.
    source = stack if natural else stack.transposed()
    array = source.array
    if stack.count > 1:
        array = cupy.broadcast_to(array, batch + array.shape[len(batch) :])
    copy = source.holding(array.astype(dtype, order="C"))
    if copy.conjugate:
        cupy.conjugate(copy.array, out=copy.array)
    step = copy.rows * copy.columns * (stack.count > 1)
    return cublas.Matrices(cublas.PLAIN, copy.array.data.ptr, copy.columns, step), copy


def _as_is(stack: Stack, batch: tuple[int, ...], natural: bool) -> cublas.Matrices | None:
    """The stack for cuBLAS: as columns × rows if `natural`, else as rows × columns."""
    array = stack.array
    found = _strides(
        array.shape, array.strides, stack.row_ndim, stack.dtype.itemsize, batch, natural, stack.conjugate
    )
    return found and cublas.Matrices(found[0], array.data.ptr, found[1], found[2])


@functools.lru_cache(maxsize=4096)
def _strides(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    row_ndim: int,
    size: int,
    batch: tuple[int, ...],
    natural: bool,
    conjugate: bool,
) -> tuple[int, int, int] | None:
    start, split = len(batch), len(batch) + row_ndim
    matrices = layout.merged(
        batch, tuple(stride * (count > 1) for count, stride in zip(shape[:start], strides, strict=False))
    )
    rows, columns = (
        layout.merged(shape[start:split], strides[start:split]),
        layout.merged(shape[split:], strides[split:]),
    )
    if len(matrices + rows + columns) > 3 or matrices[0][1] < 0 or any(stride % size for stride in strides):
        return None
    first, second = (columns[0], rows[0]) if natural else (rows[0], columns[0])
    choices = (
        [(cublas.ADJOINT, second, first)]
        if conjugate
        else [(cublas.PLAIN, first, second), (cublas.TRANSPOSED, second, first)]
    )
    for operation, (height, step), (width, stride) in choices:
        leading = stride // size if width > 1 else height
        if (step == size or height == 1) and height <= leading < 2**31:
            return operation, leading, matrices[0][1] // size
    return None
