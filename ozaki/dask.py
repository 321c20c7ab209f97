"""Matrix products of Dask arrays, chunk by chunk, on whichever scheduler computes them.

The options in force at the call travel in the graph. Each pair of chunks is one product with its own
proof. Where k has several chunks, their products are then added in ordinary floating point.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

import ozaki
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
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"matmul takes no scalars, and the shapes are {a.shape} and {b.shape}")
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}: the inner sizes differ")
    try:
        batch_ndim = len(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    except ValueError:
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}: the batches differ") from None

    batch = [f"batch{axis}" for axis in range(batch_ndim)]
    rows, columns = ["m"] * (a.ndim > 1), ["n"] * (b.ndim > 1)
    a_labels = [*batch, *rows, "k"][-a.ndim :]
    b_labels = [*batch, "k", *columns][-b.ndim :]
    return _contract("matmul", a, a_labels, b, b_labels, batch + rows + columns, options)


def tensordot(a: Any, b: Any, axes: Any = 2, **options: Unpack[Options]) -> da.Array:
    """`numpy.tensordot` of Dask arrays, lazily. The chunks may be NumPy or CuPy arrays."""
    a, b = _with_known_shape(a), _with_known_shape(b)
    if isinstance(axes, numbers.Integral):
        axes = range(-int(axes), 0), range(int(axes))
    a_axes, b_axes = (normalize_axis_tuple(each, x.ndim) for each, x in zip(axes, (a, b), strict=True))
    if [a.shape[axis] for axis in a_axes] != [b.shape[axis] for axis in b_axes]:
        raise ValueError(
            f"cannot contract axes {a_axes} of shape {a.shape} with axes {b_axes} of shape {b.shape}"
        )

    a_labels = [f"k{a_axes.index(axis)}" if axis in a_axes else f"m{axis}" for axis in range(a.ndim)]
    b_labels = [f"k{b_axes.index(axis)}" if axis in b_axes else f"n{axis}" for axis in range(b.ndim)]
    kept = [label for label in a_labels + b_labels if not label.startswith("k")]
    return _contract("tensordot", a, a_labels, b, b_labels, kept, options, axes=(a_axes, b_axes))


def _with_known_shape(x: Any) -> da.Array:
    x = da.asanyarray(x)
    if any(math.isnan(size) for size in x.shape):
        raise ValueError(f"the shape {x.shape} is not known yet: call compute_chunk_sizes() on the array")
    return x


def _contract(
    function: str,
    a: da.Array,
    a_labels: Sequence[str],
    b: da.Array,
    b_labels: Sequence[str],
    kept: Sequence[str],
    options: Options,
    **arguments: Any,
) -> da.Array:
    """Apply `ozaki.<function>` to every pair of chunks, and add along the labels that are not kept."""
    settings = resolve(options)
    if on_gpu(settings.workspace):
        raise ValueError("workspace must be None or a number of bytes here: workers cannot share a buffer")
    summed = [label for label in a_labels if label not in kept]
    if settings.accuracy == "exact":  # a sum over chunks of k would round a second time
        a = a.rechunk({a_labels.index(label): -1 for label in summed})
        b = b.rechunk({b_labels.index(label): -1 for label in summed})

    dtype = np.result_type(a.dtype, b.dtype)
    labels = [*summed, *kept]
    partial_products = da.blockwise(
        _multiply_chunks,
        labels,
        a,
        a_labels,
        b,
        b_labels,
        token=f"ozaki-{function}",
        adjust_chunks=dict.fromkeys(summed, 1),
        meta=meta_from_array(b if on_gpu(meta_from_array(b)) else a, len(labels), dtype),
        function=function,
        summed_ndim=len(summed),
        keywords={**arguments, **settings._asdict()},
    )
    return partial_products.sum(axis=tuple(range(len(summed))), dtype=dtype) if summed else partial_products


def _multiply_chunks(a: Array, b: Array, function: str, summed_ndim: int, keywords: dict[str, Any]) -> Array:
    multiply: Callable[..., Array] = getattr(ozaki, function)
    return multiply(a, b, **keywords)[(np.newaxis,) * summed_ndim]
