"""The functions through which the reference stages read factors, their tables, and gates and levels."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ozaki.core import windows
from ozaki.core.context import HOST, Frame
from ozaki.core.job import Gate, Levels
from ozaki.core.layout import Layout
from ozaki.core.stack import View, Window
from ozaki.core.steps import Panel, Table
from ozaki.planning.rows import ROW, SLAB, RowRecords
from ozaki.planning.tiling import row_windows

# About this many entries are worked on at once, so that NumPy's temporaries stay small and in cache.
STRIP_ENTRIES = 2**14


def strips(window: Window) -> Iterator[tuple[Window, tuple[slice, slice]]]:
    """Yields a window a few rows at a time.

    Each strip comes as a window of the same stack, with the slices of matrices and rows that pick it from an
    array of the given window's shape.
    """
    count, height, width = window.shape
    for part in row_windows(count, height, width, max(STRIP_ENTRIES // width, 1)):
        matrices, rows, _ = part.slices
        strip = Window(window.first + part.first, part.batch_shape, window.rows[rows], window.columns)
        yield strip, (matrices, rows)


def values(view: View, frame: Frame) -> NDArray[np.inexact]:
    """Returns a window's entries as matrix × row × column, conjugated if its stack is marked so."""
    entries = windows.read(view, frame)
    return entries.conj() if view.stack.conjugate else entries


def parts(panel: Panel, strip: Window, frame: Frame) -> NDArray[np.float64]:
    """Returns a copy of a strip's real parts and any imaginary ones, as part × matrix × row × column."""
    entries = values(View(panel.view.stack, strip), frame)
    return np.array([entries.real, entries.imag] if entries.dtype.kind == "c" else [entries], dtype=float)


def shifts(panel: Panel, frame: Frame) -> NDArray[np.int32] | int:
    """Returns the exponent by which balancing scales each of the panel's columns, or 0 if there is none."""
    columns = panel.view.window.columns
    return frame.records(panel.shifts, np.int32, (columns.stop,))[columns.start :] if panel.shifts else 0


def records(table: Table, window: Window, frame: Frame) -> RowRecords:
    """Returns the memory of the records of a window's rows, as an array of matrix × row."""
    strides = table.pitch * ROW.itemsize, ROW.itemsize
    return HOST.array(Layout((window.matrices, len(window.rows)), strides, ROW, None), frame[table.first])


def broadcast_records(table: Table, window: Window, out: Window, frame: Frame) -> RowRecords:
    """Returns the records of a factor's window as matrix × row, with one matrix for each of the result's."""
    return records(table, window, frame)[matrix_numbers(window, out)]


def occupancies(table: Table, matrices: int, frame: Frame) -> NDArray[np.uint64]:
    """Returns the memory of the occupancies of so many whole matrices, as an array of matrix × slab."""
    return frame.records(table.slabs, np.uint64, (matrices, -(-table.pitch // SLAB)))


def is_open(gate: Gate | None, frame: Frame) -> bool:
    """Returns whether a step behind this gate is to run, given the level that was selected."""
    if gate is None or gate.selection is None:
        return True
    return frame.records(gate.selection, np.int64, ()) == gate.level


def levels(stored: Levels, out: Window, frame: Frame) -> NDArray[np.uint8]:
    """Returns the memory of the levels of the entries in `out`, which is a part of the stored window."""
    return frame.records(stored.at, np.uint8, stored.window.shape)[within(out, stored.window)]


def matrix_numbers(window: Window, out: Window) -> NDArray[np.intp]:
    """Returns, for each matrix of the result's window, the number of the one that it uses in a factor's."""
    numbers = np.arange(window.matrices).reshape(window.batch_shape)
    return np.broadcast_to(numbers, out.batch_shape).ravel()


def within(window: Window, outer: Window) -> tuple[slice, ...]:
    """Returns the index that picks a window from an array that holds the larger window `outer`."""
    pairs = zip(window.slices, outer.slices, strict=True)
    return tuple(slice(inner.start - around.start, inner.stop - around.start) for inner, around in pairs)
