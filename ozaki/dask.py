"""Matrix products of Dask arrays, chunk by chunk, on whichever scheduler computes them.

The options in force at the call travel in the graph. Each pair of chunks is one product with its own
proof. Where k has several chunks, their products are then added in ordinary floating point.
"""

import functools
import math
from collections.abc import Sequence
from typing import Unpack

import numpy as np

import ozaki
from ozaki.api.matmul_plan import result_shape
from ozaki.api.tensors import TensordotAxes, paired_axes, tensordot_contraction
from ozaki.core.layout import Array, on_gpu
from ozaki.core.settings import Options, resolve

try:
    import dask.array as da
    from dask.array.utils import meta_from_array
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'ozaki.dask needs Dask: install ozaki with its "dask" extra ({error})', name=error.name
    ) from error

__all__ = ["matmul", "tensordot"]


def matmul(a: Array, b: Array, **options: Unpack[Options]) -> da.Array:
    """Return `numpy.matmul` of two Dask arrays, lazily. The chunks may be NumPy or CuPy arrays."""
    a, b = _with_known_shape(a), _with_known_shape(b)
    rows = ["m"] if a.ndim > 1 else []
    columns = ["n"] if b.ndim > 1 else []
    batch_ndim = len(result_shape(a.shape, b.shape, ())) - len(rows) - len(columns)
    batch = [f"batch{axis}" for axis in range(batch_ndim)]
    a_labels = [*batch, *rows, "k"][-a.ndim :]
    b_labels = [*batch, "k", *columns][-b.ndim :]
    return _contract("matmul", a, b, a_labels, b_labels, batch + rows + columns, options)


def tensordot(a: Array, b: Array, axes: TensordotAxes = 2, **options: Unpack[Options]) -> da.Array:
    """Return `numpy.tensordot` of two Dask arrays, lazily. The chunks may be NumPy or CuPy arrays."""
    a, b = _with_known_shape(a), _with_known_shape(b)
    a_axes, b_axes = paired_axes(axes)
    network = tensordot_contraction(a.shape, b.shape, a_axes, b_axes).network
    a_labels, b_labels = network.labels
    return _contract("tensordot", a, b, a_labels, b_labels, network.output, options, axes=(a_axes, b_axes))


def _with_known_shape(x: Array) -> da.Array:
    """Returns the operand as a Dask array, or raises if the sizes of its chunks are not known yet."""
    x = da.asanyarray(x)
    if any(math.isnan(size) for size in x.shape):
        raise ValueError(f"the shape {x.shape} is not known yet: call compute_chunk_sizes() on the array")
    return x


def _contract(
    function: str,
    a: da.Array,
    b: da.Array,
    a_labels: Sequence[str],
    b_labels: Sequence[str],
    kept: Sequence[str],
    options: Options,
    **keywords: object,
) -> da.Array:
    """Returns a Dask array that applies `ozaki.<function>` to every pair of chunks, and sums the products.

    The labels name the axes of `a` and of `b`, and `kept` names those of the result.
    """
    settings = resolve(options)
    if on_gpu(settings.workspace):
        raise ValueError("workspace must be None or a number of bytes here: workers cannot share a buffer")
    summed = [label for label in a_labels if label not in kept]
    if settings.accuracy == "exact":  # A sum over chunks of k would round a second time.
        a = a.rechunk({a_labels.index(label): -1 for label in summed})
        b = b.rechunk({b_labels.index(label): -1 for label in summed})

    dtype = np.result_type(a.dtype, b.dtype)
    labels = [*summed, *kept]
    meta = meta_from_array(b if on_gpu(meta_from_array(b)) else a, len(labels), dtype)
    multiply = functools.partial(_multiply_chunks, function, len(summed), keywords | settings._asdict())
    partial_products = da.blockwise(
        multiply,
        labels,
        a,
        a_labels,
        b,
        b_labels,
        token=f"ozaki-{function}",
        adjust_chunks=dict.fromkeys(summed, 1),
        meta=meta,
    )
    return partial_products.sum(axis=tuple(range(len(summed))), dtype=dtype) if summed else partial_products


def _multiply_chunks(
    function: str, summed_ndim: int, keywords: dict[str, object], a: Array, b: Array
) -> Array:
    """Returns the product of two chunks, with a leading axis of size 1 for each axis that was summed."""
    return getattr(ozaki, function)(a, b, **keywords)[(np.newaxis,) * summed_ndim]
