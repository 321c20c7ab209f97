"""The kernels' C++ structs, as dictionaries that have the same fields in the same order.

Every field is one or more 64-bit words. It may be an int, a float, an `Address` or None for a pointer, bytes
for what is packed already, a `View`, or a list, dictionary or named tuple of these. The tests check
each against the compiled struct.
"""

import functools
import struct
from collections.abc import Iterable
from typing import TypeAlias

from ozaki.core.job import Levels, Planes
from ozaki.core.layout import Axes
from ozaki.core.matrix import Matrix
from ozaki.core.stack import MOST_AXES, Address, Block, View, Window, matrix_axes, triangle_sign
from ozaki.core.steps import Result, Rung, SelectPrecision, Table
from ozaki.cuda import variants
from ozaki.planning.selection import MOST_RUNGS
from ozaki.planning.tiling import GRANULE, stored_shape
from ozaki.schemes.ozaki2 import MOST_SUMS
from ozaki.schemes.scheme import CHUNK, Scheme

Struct: TypeAlias = dict[str, object]

MAILBOX = Address("mailbox")  # This is pinned host memory, in which the selection is left for the host.
PLANE = Address("plane")  # This is a plane's number, which a run fills in as it does an address.
ALPHA = bytes(16)  # This marks where each run writes alpha, with beta after it.
SUM = struct.Struct("2f2I5B3x")  # This packs a `Sum` of tiles.cuh.
_ACTIVATIONS = {None: 0, "relu": 1, "gelu": 2}
_STRUCTURES = None, "symmetric", "hermitian", "triangular", "unit"


@functools.lru_cache(maxsize=1024)
def axes(merged: Axes) -> bytes:
    """Returns an `Axes` of view.cuh, packed. It has the fastest axis first."""
    unused = [(1, 0)] * (MOST_AXES - len(merged))
    sizes, strides = zip(*reversed(merged), *unused, strict=True)
    return struct.pack(f"{1 + 2 * MOST_AXES}q", len(merged), *sizes, *strides)


# These stand for a `View` and a `SelectPrecision` that a kernel does not use.
NO_VIEW = bytes(8 * 11) + 3 * axes(((1, 0),))
NO_SELECTOR = bytes(8 * (26 + 3 * MOST_RUNGS))

# These are the fields of a solver's `Matrix` that its namesake in scalars.cuh has.
MATRIX = "address", "rows", "columns", "down", "across", "members", "pitch"


def fields(value: object) -> Iterable[tuple[str | int, object]]:
    """Returns the name and value of each field of a struct, or the index and value of each item of a list."""
    if isinstance(value, list):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, View):
        return view(value).items()
    if isinstance(value, Matrix):
        return [(name, getattr(value, name)) for name in MATRIX]
    assert hasattr(value, "_asdict")  # All that is left is a named tuple.
    return value._asdict().items()


def view(source: View) -> Struct:
    """Returns a `View` of view.cuh."""
    stack, window = source.stack, source.window
    matrices, rows, columns = window.shape
    kind, triangle = stack.structure or (None, None)
    matrix_group, row_group, column_group = stack.groups
    return {
        "data": None if stack.ragged else stack.at,
        "members": stack.at if stack.ragged else None,
        "conjugate": stack.conjugate,
        "first_matrix": window.first,
        "first_row": window.rows.start,
        "first_column": window.columns.start,
        "matrices": matrices,
        "rows": rows,
        "columns": columns,
        "structure": _STRUCTURES.index(kind),
        "triangle": triangle_sign(triangle),
        "matrix_axes": axes(matrix_group),
        "row_axes": axes(row_group),
        "column_axes": axes(column_group),
    }


def outbox(step: SelectPrecision | None) -> Struct:
    """Returns an `Outbox` of selection.cuh. Without a step, its pointers are null."""
    return {"selection": step and step.selection, "mailbox": MAILBOX if step and step.awaited else None}


def selector(step: SelectPrecision) -> Struct:
    """Returns a `SelectPrecision` of selection.cuh."""
    ladder = step.ladder
    unused = [Rung(0.0, 0.0, 0.0)] * (MOST_RUNGS - len(ladder.rungs))
    return {
        "sides": list(step.sides),
        "votes": step.votes,
        "outbox": outbox(step),
        "occupancy_bits": step.occupancy_bits,
        "accuracy": ("entrywise", "normwise", "bits").index(ladder.accuracy),
        "count": len(ladder.rungs),
        "margins": list(ladder.margins),
        "rungs": [*ladder.rungs, *unused],
    }


def sums(at: Address | None, planes: int, out: Window) -> Struct:
    """Returns a `Sums` of sums.cuh, for so many planes of a window of the result."""
    return {"data": at, "planes": planes, "groups": -(-len(out.columns) // GRANULE), "rows": len(out.rows)}


def factor_matrices(block: Block) -> Struct:
    """Returns the two fields that lead from the number of a matrix of the result to those of its factors."""
    return {
        "left_matrix": axes(matrix_axes(block.left.batch_shape, block.out.batch_shape)),
        "right_matrix": axes(matrix_axes(block.right.batch_shape, block.out.batch_shape)),
    }


def levels(source: Levels | None, out: Window) -> Struct:
    """Returns a `Levels` of rows.cuh: the cheapest budget that proves each entry, from `out`'s corner."""
    if source is None:
        return {"data": None, "matrix_stride": 0, "row_stride": 0}
    stored = source.window
    _, rows, columns = stored.shape
    row = (out.first - stored.first) * rows + out.rows.start - stored.rows.start
    first = source.at.plus(row * columns + out.columns.start - stored.columns.start)
    return {"data": first, "matrix_stride": rows * columns, "row_stride": columns}


def target(result: Result) -> Struct:
    """Returns a `Target` of result.cuh."""
    return {
        "out": result.out,
        "addend": result.addend or NO_VIEW,
        "bias": result.bias or NO_VIEW,
        "alpha": ALPHA,
        "beta": [0.0, 0.0],
        "activation": _ACTIVATIONS[result.epilogue.activation],
        "hermitian": result.epilogue.hermitian,
        "mirrored": result.epilogue.mirrored,
        "triangle": triangle_sign(result.triangle),
        "lead": result.block.lead,
        "left_rows": result.left_rows,
        "right_rows": result.right_rows,
        **factor_matrices(result.block),
        "levels": levels(result.levels, result.block.out),
        "level": result.level,
    }


def planes(source: Planes, window: Window, out: Window, table: Table) -> Struct:
    """Returns a `Planes` of tiles.cuh, for a window of the planes that `source` holds."""
    stored, encoding = source.window, source.encoding
    operands, rows, columns = stored_shape(len(stored.rows), len(stored.columns), bool(source.links))
    matrix_stride = rows * columns * operands * encoding.planes
    start = (
        (window.first - stored.first) * matrix_stride
        + (window.columns.start - stored.columns.start) * rows
        + (window.rows.start - stored.rows.start) * CHUNK
    )
    return {
        "data": source.at.plus(start),
        "chunk_stride": rows * CHUNK,
        "plane_stride": rows * columns,
        "matrix_stride": matrix_stride,
        "forms": encoding.forms,
        "digits": operands * encoding.digits,
        "matrix_axes": axes(matrix_axes(window.batch_shape, out.batch_shape)),
        "rows": table,
    }


@functools.cache
def sum_records(scheme: Scheme) -> bytes:
    """Returns the array of `Sum` in a `Product` of tiles.cuh, packed."""
    records = []
    for each in scheme.sums:
        p = each.modulus or 1
        # A sum has one pair of forms or two, and the struct always holds two.
        left_forms, right_forms = zip(each.pairs[0], each.pairs[-1], strict=True)
        reduction = variants.inverse(p), -p, variants.byte_weights(p), -(2**31) % p
        records.append(SUM.pack(*reduction, len(each.pairs), *left_forms, *right_forms))
    assert len(records) <= MOST_SUMS
    return b"".join(records).ljust(MOST_SUMS * SUM.size, b"\0")
