"""A caught call's sizes, flags and pointers, as the arguments of ozaki's own routine for it."""

import ctypes
import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ozaki.arrays.library import Library
from ozaki.arrays.raw_pointers import Raw
from ozaki.core.cache import cached
from ozaki.core.context import Context
from ozaki.core.layout import Device, DType, Layout, real_type
from ozaki.hooks.preload.routines import FLAGS, ROUTINES
from ozaki.hooks.preload.structs import Element, Operand, Request

_TYPES = tuple(map(np.dtype, "fdFD"))
_ROUTINES = tuple(ROUTINES.values())


class Arguments:
    """Reads a request. Its addresses count from `base`, and `library` gives the stream and the allocator."""

    def __init__(self, request: Request, library: Library, base: int = 0) -> None:
        self.request, self.library, self.base = request, library, base
        self.routine, self.dtype = _ROUTINES[request.routine], _TYPES[request.type]
        self.device: Device = None if request.device < 0 else request.device
        self.context: Context = cached(library.context, self.device)
        self.names = (self.routine.arguments or self.routine.offered).split()
        self.operands: dict[str, Operand] = {
            name: each
            for name, each in zip(self.routine.operands, request.operands, strict=False)
            if each.is_given
        }

    def flags(self) -> dict[str, int]:
        return {name: getattr(self.request, name) for name in self.names if name in FLAGS}

    @functools.cached_property
    def scalars(self) -> dict[str, complex]:
        """Alpha and beta, as far as the routine has them. Reading them waits for any that are on the GPU."""
        return {name: self._scalar(name) for name in ("alpha", "beta") if name in self.names}

    def stand_in_scalars(self) -> dict[str, complex]:
        """Returns an alpha and a beta with which to plan the call before its own can be read."""
        return {name: int(name == "alpha") for name in ("alpha", "beta") if name in self.names}

    def _scalar(self, name: str) -> complex:
        address = self.base + getattr(self.request, name)
        dtype = real_type(self.dtype) if name in self.routine.real_scalars else self.dtype
        if self.request.scalars_on_device:
            number = self._read(address, dtype, 1).item()
        else:
            number = np.frombuffer(ctypes.string_at(address, dtype.itemsize), dtype).item()
        return number if number.imag else number.real

    def _read(self, address: int, dtype: DType, count: int) -> NDArray[np.generic]:
        with self.context.entered():
            return self.context.download(address, dtype, (count,))

    @functools.cached_property
    def arrays(self) -> dict[str, Raw]:
        """The operands, but for any that is its own default. Of listed ones, only the shapes are true."""
        arrays = {name: self._array(operand) for name, operand in self.operands.items()}
        return {
            name: raw
            for name, raw in arrays.items()
            if raw != arrays.get(self.routine.operands[name].default)
        }

    def _array(self, operand: Operand) -> Raw:
        request, address, dtype = self.request, self.base + operand.address, self._type_of(operand)
        size = dtype.itemsize
        shape: tuple[int, ...] = operand.rows, operand.columns
        strides: tuple[int, ...] = (operand.leading * size, size)[:: 1 if operand.row_major else -1]
        if request.batch > 1 and (operand.stride or request.listed or operand.is_written):
            stride = operand.leading * max(shape) if request.listed else operand.stride
            shape, strides = (request.batch, *shape), (stride * size, *strides)
        return Raw(address, Layout(shape, strides, dtype, self.device, not address % size), self.library)

    def _type_of(self, operand: Operand) -> DType:
        """cuSOLVER's `info` has 32 bits even where its pivots have 64."""
        if operand.element in (Element.SCALAR, Element.REAL):
            return self.dtype if operand.element == Element.SCALAR else real_type(self.dtype)
        is_narrow = operand.element == Element.STATUS and self.device is not None
        return np.dtype(f"i{4 if is_narrow else self.request.width}")

    def batches(self) -> list[dict[str, Raw]]:
        """Returns the arrays for each call of the handler. There is one, unless listed ones lie unevenly."""
        return list(self._listed_batches()) if self.request.listed else [self.arrays]

    def _listed_batches(self) -> Iterator[dict[str, Raw]]:
        count, size, arrays = self.request.batch, self.dtype.itemsize, self.arrays
        lists = {name: self._read(raw.address, np.dtype(np.int64), count) for name, raw in arrays.items()}
        steps = {name: np.unique(np.diff(addresses)).tolist() or [0] for name, addresses in lists.items()}
        is_even = steps["c"][0] > 0 and all(
            len(x) == 1 and x[0] >= 0 and not x[0] % size for x in steps.values()
        )
        for member in range(1 if is_even else count):
            batch = {}
            for name, raw in arrays.items():
                address, step = int(lists[name][member]), steps[name][0] * is_even
                axes = ((count, step),) * bool(step) + raw.layout.axes[-2:]
                batch[name] = Raw(
                    address, Layout.of(axes, self.dtype, self.device, not address % size), self.library
                )
            yield batch
