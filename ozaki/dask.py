"""Matrix products of Dask arrays, chunk by chunk, on whichever scheduler computes them.

The options in force at the call travel in the graph. Each pair of chunks is one product with its own
proof. Where k has several chunks, their products are then added in ordinary floating point.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

import ozaki
from ozaki.api.matmul import result_shape
from ozaki.api.tensors import paired_axes, tensordot_plan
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


def matmul(a: Any, b: Any, **options: Unpack[Options]) -> da.Array:
    """`numpy.matmul` of Dask arrays, lazily. The chunks may be NumPy or CuPy arrays."""
    a, b = _with_known_shape(a), _with_known_shape(b)
    batch_ndim = len(result_shape(a.shape, b.shape, ())) - (a.ndim > 1) - (b.ndim > 1)
    batch = [f"batch{axis}" for axis in range(batch_ndim)]
    rows, columns = ["m"] * (a.ndim > 1), ["n"] * (b.ndim > 1)
    terms = [*batch, *rows, "k"][-a.ndim :], [*batch, "k", *columns][-b.ndim :], batch + rows + columns
    return _contract("matmul", a, b, terms, options)


def tensordot(a: Any, b: Any, axes: Any = 2, **options: Unpack[Options]) -> da.Array:
    """`numpy.tensordot` of Dask arrays, lazily. The chunks may be NumPy or CuPy arrays."""
    a, b = _with_known_shape(a), _with_known_shape(b)
    network = tensordot_plan(a.shape, b.shape, *(axes := paired_axes(axes))).network
    return _contract("tensordot", a, b, (*network.labels, network.output), options, axes=axes)


def _with_known_shape(x: Any) -> da.Array:
    x = da.asanyarray(x)
    if any(math.isnan(size) for size in x.shape):
        raise ValueError(f"the shape {x.shape} is not known yet: call compute_chunk_sizes() on the array")
    return x


def _contract(
    function: str, a: da.Array, b: da.Array, terms: Sequence[Sequence[str]], options: Options, **others: Any
) -> da.Array:
    """Apply `ozaki.<function>` to every pair of chunks. `terms` label the axes of both, and of the result."""
    settings, (a_labels, b_labels, kept) = resolve(options), terms
    if on_gpu(settings.workspace):
        raise ValueError("workspace must be None or a number of bytes here: workers cannot share a buffer")
    summed = [label for label in a_labels if label not in kept]
    if settings.accuracy == "exact":  # a sum over chunks of k would round a second time
        a = a.rechunk({a_labels.index(label): -1 for label in summed})
        b = b.rechunk({b_labels.index(label): -1 for label in summed})

    dtype, labels = np.result_type(a.dtype, b.dtype), [*summed, *kept]
    meta = meta_from_array(b if on_gpu(meta_from_array(b)) else a, len(labels), dtype)
    layout = {"token": f"ozaki-{function}", "adjust_chunks": dict.fromkeys(summed, 1), "meta": meta}
    multiply = functools.partial(_multiply_chunks, function, len(summed), others | settings._asdict())
    partial_products = da.blockwise(multiply, labels, a, a_labels, b, b_labels, **layout)
    return partial_products.sum(axis=tuple(range(len(summed))), dtype=dtype) if summed else partial_products


def _multiply_chunks(function: str, summed_ndim: int, keywords: dict[str, Any], a: Array, b: Array) -> Array:
    return getattr(ozaki, function)(a, b, **keywords)[(np.newaxis,) * summed_ndim]
