"""How the reference's stages read factors and their per-row records."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ozaki.core import windows
from ozaki.core.context import HOST, Frame
from ozaki.core.job import Gate, Levels
from ozaki.core.layout import Layout
from ozaki.core.stack import View, Window
from ozaki.core.steps import Panel, Table
from ozaki.planning.rows import ROW, SLAB
from ozaki.planning.tiling import row_windows

STRIP_ENTRIES = 2**14  # worked on at once, so that NumPy's temporaries stay small and in cache


def strips(window: Window) -> Iterator[tuple[Window, tuple[slice, ...]]]:
    """A few rows of a window at a time, each with its matrices' and rows' place within the window."""
    count, rows, columns = window.shape
    for part in row_windows(count, rows, columns, max(STRIP_ENTRIES // columns, 1)):
        place = part.slices[:2]
        strip = Window(window.first + part.first, part.batch_shape, window.rows[place[1]], window.columns)
        yield strip, place


def values(view: View, frame: Frame) -> NDArray[Any]:
    entries = windows.read(view, frame)
    return entries.conj() if view.stack.conjugate else entries


def parts(panel: Panel, strip: Window, frame: Frame) -> NDArray[np.float64]:
    """The real and, if any, imaginary parts: part × matrix × row × column."""
    entries = values(View(panel.view.stack, strip), frame)
    return np.array([entries.real, entries.imag] if entries.dtype.kind == "c" else [entries], dtype=float)


def shifts(panel: Panel, frame: Frame) -> NDArray[np.int32] | int:
    columns = panel.view.window.columns
    return frame.records(panel.shifts, np.int32, (columns.stop,))[columns.start :] if panel.shifts else 0


def records(table: Table, window: Window, frame: Frame) -> NDArray[Any]:
    strides = table.pitch * ROW.itemsize, ROW.itemsize
    return HOST.array(Layout(window.shape[:2], strides, ROW, None), frame[table.first])


def occupancies(table: Table, matrices: int, frame: Frame) -> NDArray[np.uint64]:
    return frame.records(table.slabs, np.uint64, (matrices, -(-table.pitch // SLAB)))


def opens(gate: Gate | None, frame: Frame) -> bool:
    return not (gate and gate.selection) or frame.records(gate.selection, np.int64, ()) == gate.level


def levels(stored: Levels, out: Window, frame: Frame) -> NDArray[np.uint8]:
    return frame.records(stored.at, np.uint8, stored.window.shape)[within(out, stored.window)]


def spread(array: NDArray[Any], window: Window, out: Window) -> NDArray[Any]:
    """An array with one item for each of a factor's matrices, repeated for each matrix of the result."""
    numbers = np.arange(len(array)).reshape(window.batch_shape)
    return array[np.broadcast_to(numbers, out.batch_shape).ravel()]


def within(window: Window, outer: Window) -> tuple[slice, ...]:
    pairs = zip(window.slices, outer.slices, strict=True)
    return tuple(slice(inner.start - around.start, inner.stop - around.start) for inner, around in pairs)
