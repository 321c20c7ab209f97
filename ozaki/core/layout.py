"""Layouts, which say how an array lies in memory. A program knows nothing else about an array."""

import functools
import itertools
import math
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

# This is an array of any library. The libraries share no base class, and most of them are optional.
Array: TypeAlias = Any
DType: TypeAlias = np.dtype[Any]
Sizes: TypeAlias = tuple[int, ...]
# Each axis is a size and a stride in bytes. The axis whose index varies slowest comes first.
Axes: TypeAlias = tuple[tuple[int, int], ...]
# A device is a GPU's number, or None for the host.
Device: TypeAlias = int | None

# Products of these types can be emulated.
EMULATED = frozenset(map(np.dtype, "fdFD"))


def on_gpu(array: object) -> bool:
    """Returns whether this is a CuPy array."""
    # Whoever holds a CuPy array has imported CuPy, so there is no need to import it here.
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def one_device(devices: Iterable[Device]) -> Device:
    """Returns the one GPU among the devices of a call's arrays, or None. Two GPUs raise a ValueError."""
    gpus = sorted({device for device in devices if device is not None})
    if len(gpus) > 1:
        raise ValueError(f"the arrays are on two GPUs, cuda:{gpus[0]} and cuda:{gpus[1]}; move them to one")
    return gpus[0] if gpus else None


class Layout(NamedTuple):
    """An array without its address or its values.

    The strides are in bytes. `aligned` says whether the device can load an entry from the array's address.
    """

    shape: Sizes
    strides: Sizes
    dtype: DType
    device: Device
    aligned: bool = True

    @staticmethod
    def of(axes: Axes, dtype: DType, device: Device, aligned: bool = True) -> "Layout":
        """Returns the layout that has these pairs of a size and a stride."""
        return Layout(sizes_of(axes), tuple([stride for _, stride in axes]), dtype, device, aligned)

    @staticmethod
    def packed(shape: Sizes, dtype: DType, device: Device, order: str = "C") -> "Layout":
        """Returns the layout of a contiguous array in "C" or "F" order."""
        sizes = (shape[axis + 1 :] if order == "C" else shape[:axis] for axis in range(len(shape)))
        return Layout(shape, tuple(dtype.itemsize * math.prod(each) for each in sizes), dtype, device)

    @property
    def axes(self) -> Axes:
        """Returns the size and the stride of each axis."""
        return tuple(zip(self.shape, self.strides, strict=True))

    @property
    def size(self) -> int:
        """Returns the number of entries."""
        return math.prod(self.shape)

    @property
    def regular(self) -> bool:
        """Returns whether the array is aligned, and each of its strides is a whole number of entries."""
        return self.aligned and not any(step % self.dtype.itemsize for size, step in self.axes if size > 1)

    @property
    def byte_range(self) -> range:
        """Returns the range of bytes that the array lies within, as offsets from its address."""
        ends = [(size - 1) * stride for size, stride in self.axes]
        low = sum(min(end, 0) for end in ends)
        high = sum(max(end, 0) for end in ends)
        return range(low, high + self.dtype.itemsize) if self.size else range(0)

    def is_packed(self, order: str) -> bool:
        """Returns whether the array is contiguous in "C" or "F" order."""
        packed = Layout.packed(self.shape, self.dtype, self.device, order)
        return not self.size or merged(self.axes) == merged(packed.axes)

    def overlaps_itself(self) -> bool:
        """Returns whether any two entries share memory."""
        axes = sorted((abs(stride), size) for size, stride in self.axes if size > 1)
        # No entries meet if each stride steps over all that the smaller strides cover.
        extents = itertools.accumulate([self.dtype.itemsize, *(stride * (size - 1) for stride, size in axes)])
        if not self.size or all(stride >= extent for (stride, _), extent in zip(axes, extents, strict=False)):
            return False
        if self.size * self.dtype.itemsize > len(self.byte_range):
            return True
        # The axes interleave, so only a list of the entries can tell.
        offsets = functools.reduce(np.add.outer, (np.arange(size) * stride for stride, size in axes))
        return bool(np.diff(np.sort(offsets, axis=None)).min() < self.dtype.itemsize)


def meeting(first: range, second: range) -> range:
    """Returns the distances from one array's address to another's at which their byte ranges meet."""
    return range(first.start - second.stop + 1, first.stop - second.start) if first and second else range(0)


class Overlap(NamedTuple):
    """The distances from one array's address to another's at which they may share bytes.

    `distance in overlap` tests one. Two blocks of a larger array can interleave without meeting, so their
    offsets are also compared modulo each stride, such as the leading dimension. Modulo a stride, a block
    reaches only as far as its other axes take it.

    Attributes:
        distances: The distances at which the two arrays' ranges of bytes meet.
        residues: Each stride that can tell the arrays apart, with the distances at which they meet modulo it.
    """

    distances: range
    residues: tuple[tuple[int, range], ...]

    @staticmethod
    def of(first: Layout, second: Layout) -> "Overlap":
        """Returns the distances from the first array's address to the second's at which they may overlap."""

        def reach_modulo(layout: Layout, period: int) -> range:
            other_axes = tuple((size, stride) for size, stride in layout.axes if stride % period)
            return Layout.of(other_axes, layout.dtype, None).byte_range

        periods = {abs(stride) for size, stride in first.axes + second.axes if size > 1 and stride}
        residues = []
        for period in periods:
            near = meeting(reach_modulo(first, period), reach_modulo(second, period))
            if len(near) < period:
                residues.append((period, near))
        return Overlap(meeting(first.byte_range, second.byte_range), tuple(residues))

    def __contains__(self, distance: Any) -> bool:  # It is an int, but a tuple's method must take anything.
        return distance in self.distances and all(
            (distance - near.start) % period < len(near) for period, near in self.residues
        )


def merged(axes: Iterable[tuple[int, int]]) -> Axes:
    """Returns the fewest axes, but at least one, that visit the same addresses in the same order."""
    found: list[tuple[int, int]] = []
    for size, stride in axes:
        if size == 1:
            continue
        if found:
            outer_size, outer_stride = found[-1]
            if outer_stride == size * stride:
                found[-1] = outer_size * size, stride
                continue
        found.append((size, stride))
    return tuple(found) or ((1, 0),)


def sizes_of(axes: Axes) -> Sizes:
    """Returns the sizes of the axes, without their strides."""
    return tuple([size for size, _ in axes])


def broadcast(first: Sizes, second: Sizes) -> Sizes | None:
    """Returns the shape that two shapes broadcast to, or None. NumPy's own function stops at 32 axes."""
    pairs = list(itertools.zip_longest(reversed(first), reversed(second), fillvalue=1))[::-1]
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        return None
    return tuple(y if x == 1 else x for x, y in pairs)


def real_type(dtype: DType) -> DType:
    """Returns the real floating-point type of the same precision."""
    return np.dtype(dtype.char.lower())
