"""Checks of the array that a caller passes as `out`."""

import numpy as np

from ozaki.arrays import adapters
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.layout import Array, Device, Layout, Sizes


def as_output(out: Array) -> Array:
    """Returns the array that the caller means by `out`, or None. Raises if it cannot be written to.

    As for NumPy's ufuncs, `out` may be a tuple of one array.
    """
    if type(out) is tuple and len(out) == 1:
        (out,) = out
    if out is None:
        return None
    library = adapters.library_of(out)
    if library is NUMPY and not isinstance(out, np.ndarray):
        raise TypeError(f"out must be an array, not {type(out).__name__}")
    if refusal := library.refusal_to_write(out):
        raise ValueError(f"cannot write to out: {refusal}")
    return out


def check_output(out: Layout, device: Device, shape: Sizes) -> None:
    """Raises unless an array of this layout can hold a result that has this device and shape."""
    if out.device != device:
        raise TypeError("out is on the host but an operand is on the GPU; pass an out that is on that GPU")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    if out.overlaps_itself():
        raise ValueError("entries of out share memory, as in a broadcast array, so it cannot hold a result")


def assign(out: Array, result: Array) -> Array:
    """Copies a result that PyTorch or JAX computed itself into `out`, and returns `out`."""
    if adapters.is_tensor(out):
        # PyTorch counts strides in entries, so each entry is treated as one byte.
        layout = Layout(tuple(out.shape), out.stride(), np.dtype("B"), device=None)
    else:
        layout = Layout(tuple(out.shape), out.strides, out.dtype, device=None)
    check_output(layout, None, tuple(result.shape))
    out[...] = result
    return out
