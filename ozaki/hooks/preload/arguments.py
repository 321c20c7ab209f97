"""Turns a caught call's sizes, flags and pointers into the arguments of ozaki's own routine for it."""

import ctypes
import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ozaki.api.arguments import TYPES
from ozaki.core.cache import cached
from ozaki.core.context import Context
from ozaki.core.layout import Device, DType, Layout, real_type
from ozaki.core.library import Library
from ozaki.core.raw import Raw
from ozaki.core.stack import Triangle
from ozaki.hooks.preload.routines import FLAGS, INTEGERS, ROUTINES
from ozaki.hooks.preload.structs import Element, Operand, Request

_TYPES = tuple(TYPES.values())
_PARTS: tuple[Triangle | None, ...] = None, "lower", "upper"  # This is `enum part` in c/call.h.
_ROUTINES = tuple(ROUTINES.values())
_NAMES = [routine.argument_names for routine in _ROUTINES]
_FLAG_NAMES = [[name for name in names if name in FLAGS or name in INTEGERS] for names in _NAMES]


class Arguments:
    """Reads the flags, scalars and arrays of a caught call from its request.

    The request's addresses count from `base`, and `library` gives the stream and the allocator.
    """

    def __init__(self, request: Request, library: Library, base: int = 0) -> None:
        self.request, self.library, self.base = request, library, base
        self.routine, self.dtype = _ROUTINES[request.routine], _TYPES[request.type]
        self.device: Device = None if request.device < 0 else request.device
        self.context: Context = cached(library.context, self.device)
        self.names = _NAMES[request.routine]
        self.operands: dict[str, Operand] = {
            name: each
            for name, each in zip(self.routine.operands, request.operands, strict=False)
            if each.is_given
        }
        self.is_written_to = False  # A decomposition sets this when it starts to store its results.
        self.decades = 0  # An SVD sets this to the span of its singular values.

    def flags(self) -> dict[str, int]:
        """Returns the call's flags, such as `lower` and `trans_a`, numbered as in SciPy's wrappers."""
        return {name: getattr(self.request, name) for name in _FLAG_NAMES[self.request.routine]}

    def triangle_of(self, name: str) -> Triangle | None:
        """Returns the one triangle of an operand that the routine touches, or None if it is the whole."""
        return _PARTS[self.operands[name].part]

    @functools.cached_property
    def scalars(self) -> dict[str, complex]:
        """Returns alpha and beta, if the routine has them. Reading them waits for any that are on the GPU."""
        return {name: self._read_scalar(name) for name in ("alpha", "beta") if name in self.names}

    def stand_in_scalars(self) -> dict[str, complex]:
        """Returns an alpha and a beta with which to plan the call before its own can be read."""
        return {name: int(name == "alpha") for name in ("alpha", "beta") if name in self.names}

    def _read_scalar(self, name: str) -> complex:
        """Returns alpha or beta from the caller's memory, as a float unless it has an imaginary part."""
        address = self.base + getattr(self.request, name)
        dtype = real_type(self.dtype) if name in self.routine.real_scalars else self.dtype
        if self.request.scalars_on_device:
            number = self._download(address, dtype, 1).item()
        else:
            number = np.frombuffer(ctypes.string_at(address, dtype.itemsize), dtype).item()
        return number if number.imag else number.real

    def _download(self, address: int, dtype: DType, count: int) -> NDArray[np.generic]:
        """Returns a copy of `count` numbers from the memory of the call's device."""
        with self.context.entered():
            return self.context.download(address, dtype, (count,))

    @functools.cached_property
    def arrays(self) -> dict[str, Raw]:
        """Returns the operands by name. An optional one is left out if it is the array that it defaults to.

        If the call gives lists of addresses, only the shapes here are true, and `batches` has the rest.
        """
        arrays = {name: self._array_of(operand) for name, operand in self.operands.items()}
        return {
            name: raw
            for name, raw in arrays.items()
            if raw != arrays.get(self.routine.operands[name].default)
        }

    def _array_of(self, operand: Operand) -> Raw:
        """Returns an operand's address and layout, with a batch axis unless the whole batch shares it."""
        request = self.request
        address = self.base + operand.address
        dtype = self._type_of(operand)
        size = dtype.itemsize
        leading_bytes = operand.leading * size
        shape: tuple[int, ...] = operand.rows, operand.columns
        strides: tuple[int, ...] = (leading_bytes, size) if operand.row_major else (size, leading_bytes)
        if request.batch > 1 and (operand.stride or request.listed or operand.is_written):
            stride = operand.leading * max(shape) if request.listed else operand.stride
            shape, strides = (request.batch, *shape), (stride * size, *strides)
        layout = Layout(shape, strides, dtype, self.device, aligned=address % size == 0)
        return Raw(address, layout, self.library)

    def _type_of(self, operand: Operand) -> DType:
        """Returns the type of an operand's entries."""
        if operand.element == Element.SCALAR:
            return self.dtype
        if operand.element == Element.REAL:
            return real_type(self.dtype)
        if operand.element == Element.STATUS and self.device is not None:
            return np.dtype(np.int32)  # cuSOLVER's `info` has 32 bits even where its pivots have 64.
        return np.dtype(f"i{self.request.width}")

    def batches(self) -> list[dict[str, Raw]]:
        """Returns the arrays for each call that ozaki must make to its own routine.

        One call does it all, unless the caller gave lists of addresses that are not evenly spaced.
        """
        return list(self._listed_batches()) if self.request.listed else [self.arrays]

    def _listed_batches(self) -> Iterator[dict[str, Raw]]:
        """Reads the lists of addresses. Yields one strided batch if they allow that, or else each member."""
        count, size, arrays = self.request.batch, self.dtype.itemsize, self.arrays
        lists = {name: self._download(raw.address, np.dtype(np.int64), count) for name, raw in arrays.items()}
        # These are the distinct distances in bytes from one member of an operand to the next.
        steps = {name: np.unique(np.diff(addresses)).tolist() or [0] for name, addresses in lists.items()}
        is_evenly_spaced = steps["c"][0] > 0 and all(
            len(x) == 1 and x[0] >= 0 and x[0] % size == 0 for x in steps.values()
        )
        for member in range(1 if is_evenly_spaced else count):
            batch = {}
            for name, raw in arrays.items():
                address = int(lists[name][member])
                step = steps[name][0] if is_evenly_spaced else 0
                matrix_axes = raw.layout.axes[-2:]
                axes = ((count, step), *matrix_axes) if step else matrix_axes
                layout = Layout.of(axes, self.dtype, self.device, aligned=address % size == 0)
                batch[name] = Raw(address, layout, self.library)
            yield batch
