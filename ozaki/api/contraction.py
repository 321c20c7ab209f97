"""Runs a network of pairwise products on NumPy and CuPy arrays, through views alone."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ozaki import product
from ozaki.api import arrays
from ozaki.api.arrays import DType
from ozaki.api.network import Network, Operand, grouped
from ozaki.api.subscripts import Labels
from ozaki.operand import Array, Epilogue, Stack
from ozaki.settings import Settings


class _Tensor(NamedTuple):
    array: Array
    labels: Labels

    def ordered(self, labels: Labels) -> Array:
        return self.array if labels == self.labels else self.array.transpose(_axes(self.labels, labels))

    def spread(self, labels: Labels) -> Array:
        """A view with the axes `labels`, those it lacks being of size 1."""
        array = self.ordered(tuple(label for label in labels if label in self.labels))
        return array[(*(slice(None) if label in self.labels else None for label in labels), ...)]


@functools.lru_cache(maxsize=4096)
def _axes(old: Labels, new: Labels) -> tuple[int, ...]:
    return tuple(map(old.index, new))


def beyond_native(settings: Settings, dtype: DType) -> bool:
    """Whether the accuracy asked for rules out even a sum in the array library's own arithmetic."""
    accuracy = settings.accuracy
    return accuracy == "exact" or (isinstance(accuracy, int) and accuracy > np.finfo(dtype).nmant + 1)


def contract(
    network: Network, operands: Sequence[Array], out: Array, alpha: complex, beta: complex, settings: Settings
) -> None:
    """out = alpha·contraction + beta·out. Only the last product writes to `out`."""
    dtype = out.dtype
    tensors = {
        number: _view(arrays.as_factor(array, dtype), operand)
        for number, (array, operand) in enumerate(zip(operands, network.operands, strict=True))
    }
    if not network.steps:
        one = _Tensor(arrays.library(arrays.gpu_of(out)).ones((), arrays.real_type(dtype)), ())
        _multiply(tensors[0], one, _Tensor(out, network.output), alpha, beta, settings)
        return
    *early, last = network.steps
    for number, step in enumerate(early, len(operands)):
        left, right = tensors.pop(step.left), tensors.pop(step.right)  # which frees each once it is used
        is_complex = "c" in (left.array.dtype.kind, right.array.dtype.kind)
        result = arrays.empty(
            network.shape_of(step.labels),
            dtype if is_complex else arrays.real_type(dtype),
            arrays.gpu_of(left.array, right.array),
        )
        tensors[number] = _Tensor(result, step.labels)
        _multiply(left, right, tensors[number], 1, 0, settings)
    _multiply(tensors[last.left], tensors[last.right], _Tensor(out, network.output), alpha, beta, settings)


def scaled_sum(result: Array, alpha: complex, beta: complex, out: Array) -> Array:
    """alpha·result + beta·out in any library's own arithmetic. A factor of 1 multiplies nothing."""
    with np.errstate(all="ignore"):
        if alpha != 1:
            result = alpha * result
        if beta != 0:
            result = result + (out if beta == 1 else beta * out)
    return result


def _view(array: Array, operand: Operand) -> _Tensor:
    if operand.dropped:
        array = array.squeeze(operand.dropped)
    for first, second in operand.diagonals:
        array = array.diagonal(0, first, second)
    return _Tensor(array, operand.labels)


def _multiply(
    left: _Tensor, right: _Tensor, out: _Tensor, alpha: complex, beta: complex, settings: Settings
) -> None:
    dtype, gpu = out.array.dtype, arrays.gpu_of(out.array)
    left_is_larger = left.array.size >= right.array.size
    strict = beyond_native(settings, dtype)
    left, right = _share_sums(left, right, out, strict)
    right, left = _share_sums(right, left, out, strict)
    batch, rows, columns, inner = grouped(left.labels, right.labels, out.labels, left_is_larger)

    elementwise = not inner and not (rows and columns)
    if elementwise and alpha != 0 and settings.method in ("auto", "native") and not strict:
        a, b = (arrays.moved(tensor.spread(out.labels), gpu) for tensor in (left, right))
        with np.errstate(all="ignore"):
            result = arrays.library(gpu).multiply(a, b, dtype=dtype)
        out.array[...] = scaled_sum(result, alpha, beta, out.array)
        return

    a, b = left.ordered(batch + rows + inner), right.ordered(batch + columns + inner)
    a, b = arrays.as_factors(a, b, dtype, gpu)
    target = Stack(out.ordered(batch + rows + columns), len(batch), len(rows))
    alpha, beta = (x if x.imag else float(x.real) for x in (alpha, beta))
    product.multiply(
        Stack(a, len(batch), len(rows)),
        Stack(b, len(batch), len(columns)),
        target,
        settings,
        Epilogue(alpha, beta, target if beta else None),
        column_major=bool(rows) and out.labels[-1] == rows[-1],
    )


def _share_sums(tensor: _Tensor, partner: _Tensor, out: _Tensor, strict: bool) -> tuple[_Tensor, _Tensor]:
    """Leave `tensor` no summed label that `partner` lacks.

    Summing such labels first is cheap but rounds. If `strict`, the partner is broadcast along them
    instead, so that they join k and the whole sum is still rounded once.
    """
    lone = tuple(x for x in tensor.labels if x not in partner.labels and x not in out.labels)
    if not lone:
        return tensor, partner
    array, axes = tensor.array, _axes(tensor.labels, lone)
    if strict:
        labels = lone + partner.labels
        shape = (*(array.shape[axis] for axis in axes), *partner.array.shape)
        xp = arrays.library(arrays.gpu_of(partner.array))
        return tensor, _Tensor(xp.broadcast_to(partner.spread(labels), shape), labels)
    dtype = out.array.dtype
    with np.errstate(all="ignore"):
        total = array.sum(axes, dtype if array.dtype.kind == "c" else arrays.real_type(dtype))
    return _Tensor(arrays.as_array(total), tuple(x for x in tensor.labels if x not in lone)), partner
