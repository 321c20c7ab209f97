"""Copies of a matrix: within a device, or between the host and a GPU."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.arrays.raw_pointers import Raw
from ozaki.core.context import HOST, Context, Frame, address_of
from ozaki.core.layout import EMULATED, Layout
from ozaki.core.stack import Address, Stack, Triangle, View
from ozaki.core.steps import Fetch, Send

STRIP_BYTES = 2**27
DIAGONAL_BLOCK = 512


def raw_of(array: NDArray[Any]) -> Raw:
    """Returns a NumPy array by its address. The caller must keep the array."""
    layout = Layout(array.shape, array.strides, array.dtype, None, array.flags.aligned)
    return Raw(address_of(array), layout, NUMPY)


def strips(rows: int, row_bytes: int, most: int = 2**31) -> Iterator[range]:
    """Yields runs of at most `most` rows, short enough that no temporary is as large as a large matrix."""
    step = min(max(STRIP_BYTES // max(row_bytes, 1), 1), most)
    return (range(start, min(start + step, rows)) for start in range(0, rows, step))


def copy(source: Raw, target: Raw, context: Context, triangle: Triangle | None = None) -> None:
    """Copies and casts a matrix or a batch. Between the host and a GPU, only a `triangle` need cross."""
    crosses = source.layout.device != target.layout.device
    if len(source.shape) > 2:  # A batch is small, and crosses only to the GPU.
        with context.operations():
            values = (HOST if crosses else context).array(source.layout, source.address)
            values = context.readable(values.astype(target.dtype)) if crosses else values
            context.assign(context.array(target.layout, target.address), values)
        return
    down, across = (source if crosses and source.layout.device is None else target).layout.strides
    if abs(down) < abs(across):  # The host's memory, or else the target's, is walked in its own order.
        source, target = source.transposed(), target.transposed()
        triangle = triangle and ("lower" if triangle == "upper" else "upper")
    if not crosses:
        context = HOST if source.layout.device is None else context
        with context.operations():
            context.assign(
                context.array(target.layout, target.address), context.array(source.layout, source.address)
            )
        return
    (height, width), size = source.shape, target.dtype.itemsize
    for rows in strips(height, width * size, DIAGONAL_BLOCK if triangle else height):
        beside = {None: range(width), "lower": range(rows.start), "upper": range(rows.stop, width)}[triangle]
        for columns, part in [(beside, None)] * bool(beside) + [(rows, triangle)] * bool(triangle):
            _cross(source.block(rows, columns), target.block(rows, columns), context, part)


def _cross(source: Raw, target: Raw, context: Context, triangle: Triangle | None) -> None:
    """Copies one block between the host and a GPU, through packed memory on the GPU."""
    from ozaki.cuda import transfer

    host, arrives = (source, True) if source.layout.device is None else (target, False)
    if host.dtype not in EMULATED:  # A GPU may not know the type.
        host = raw_of(_cast := HOST.array(host.layout, host.address).astype(target.dtype, order="C"))
    layout = Layout.packed(host.shape, host.dtype, context.device)
    address, _owner = context.allocate(layout.size * layout.dtype.itemsize)
    stack = Stack.of("host", host.layout, (), host.layout.axes[:1], host.layout.axes[1:])
    packed, frame = (
        Raw(address, layout, host.library),
        Frame(context, {"host": host.address, "packed": address}),
    )
    if arrives:
        transfer.send(Send(View(stack, stack.whole), Address("packed")), frame)
        copy(packed, target, context)
    else:
        copy(source, packed, context)
        transfer.fetch(Fetch(Address("packed"), View(stack, stack.whole), triangle), frame)
