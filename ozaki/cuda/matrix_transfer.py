"""Copies a solver's matrix between the host and a GPU, in strips that need little memory beside it."""

from ozaki.core import matrix
from ozaki.core.backend import Backend
from ozaki.core.context import HOST, Frame, address_of
from ozaki.core.layout import EMULATED, Layout
from ozaki.core.raw import Raw
from ozaki.core.stack import Address, Stack, Triangle, View
from ozaki.core.steps import Fetch, Send
from ozaki.cuda import transfer

DIAGONAL_BLOCK = 512  # A triangle crosses in strips of so many rows, each with its block of the diagonal.


def copy_across(backend: Backend, source: Raw, target: Raw, triangle: Triangle | None) -> None:
    """Copies and casts a matrix from the host to the GPU or back. With a `triangle`, only that crosses."""
    context = backend.context
    if len(source.shape) > 2:  # A batch is small, and crosses only to the GPU.
        values = HOST.array(source.layout, source.address).astype(target.dtype)
        with context.operations():
            context.assign(context.array(target.layout, target.address), context.readable(values))
        return
    down, across = (source if source.layout.device is None else target).layout.strides
    if abs(down) < abs(across):  # The host's memory is walked in its own order.
        source, target = source.transposed(), target.transposed()
        triangle = triangle and ("lower" if triangle == "upper" else "upper")
    height, width = source.shape
    step = max(matrix.STRIP_BYTES // max(width * target.dtype.itemsize, 1), 1)
    step = min(step, DIAGONAL_BLOCK) if triangle else step
    for top in range(0, height, step):
        rows = range(top, min(top + step, height))
        beside = {None: range(width), "lower": range(top), "upper": range(rows.stop, width)}[triangle]
        if beside:
            _copy_block(backend, source.block(rows, beside), target.block(rows, beside), None)
        if triangle:
            _copy_block(backend, source.block(rows, rows), target.block(rows, rows), triangle)


def _copy_block(backend: Backend, source: Raw, target: Raw, triangle: Triangle | None) -> None:
    """Copies one block between the host and a GPU, through packed memory on the GPU."""
    context, arrives = backend.context, source.layout.device is None
    host = source if arrives else target
    if host.dtype not in EMULATED:  # A GPU may not know the type.
        cast = HOST.array(host.layout, host.address).astype(target.dtype, order="C")
        host = Raw(address_of(cast), Layout.packed(host.shape, target.dtype, None), host.library)
    layout = Layout.packed(host.shape, host.dtype, context.device)
    address, _owner = context.allocate(layout.size * layout.dtype.itemsize)
    packed = Raw(address, layout, host.library)
    rows, columns = host.layout.axes
    stack = Stack.of("host", host.layout, (), (rows,), (columns,))
    frame = Frame(context, {"host": host.address, "packed": address})
    if arrives:
        transfer.send(Send(View(stack, stack.whole), Address("packed")), frame)
        _copy_on_gpu(backend, packed, target)
    else:
        _copy_on_gpu(backend, source, packed)
        transfer.fetch(Fetch(Address("packed"), View(stack, stack.whole), triangle), frame)


def _copy_on_gpu(backend: Backend, source: Raw, target: Raw) -> None:
    """Copies within the GPU, by our own kernel if that can take both arrays."""
    if target_matrix := backend.view(target):
        backend.assign(target_matrix, source)
    else:
        backend.copy_array(source, target)
