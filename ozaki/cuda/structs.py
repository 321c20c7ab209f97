"""The kernels' structs, as dictionaries with the fields' names and order.

Every field is one or more 64-bit words: an int, a float, an `Address` or None for a pointer, bytes for
what is packed already, a `View`, or a list, dictionary or named tuple of these.
"""

import functools
import struct
from collections.abc import Iterable
from typing import Any, TypeAlias

from ozaki.core.job import Levels, Planes
from ozaki.core.layout import Axes
from ozaki.core.stack import MOST_AXES, Address, Block, View, Window, matrix_axes, triangle_sign
from ozaki.core.steps import Result, Rung, SelectPrecision, Table
from ozaki.cuda import variants
from ozaki.planning.selection import MOST_RUNGS
from ozaki.planning.tiling import GRANULE, stored_shape
from ozaki.schemes.ozaki2 import MOST_SUMS
from ozaki.schemes.scheme import CHUNK, Scheme

Struct: TypeAlias = dict[str, Any]

MAILBOX = Address("mailbox")  # pinned host memory
PLANE = Address("plane")  # no address, but a number that each launch is given in the same way
ALPHA = bytes(16)  # stands where each run writes alpha, and then beta
SUM = struct.Struct("2f2I5B3x")
_ACTIVATIONS = {None: 0, "relu": 1, "gelu": 2}
_STRUCTURES = None, "symmetric", "hermitian", "triangular", "unit"


@functools.lru_cache(maxsize=1024)
def axes(merged: Axes) -> bytes:
    sizes, strides = zip(*reversed(merged), *[(1, 0)] * (MOST_AXES - len(merged)), strict=True)
    return struct.pack(f"{1 + 2 * MOST_AXES}q", len(merged), *sizes, *strides)


NO_VIEW = bytes(8 * 11) + 3 * axes(((1, 0),))
NO_SELECTOR = bytes(8 * (26 + 3 * MOST_RUNGS))


def fields(value: Any) -> Iterable[tuple[Any, Any]]:
    """The names or indices, and values, of a struct or an array."""
    if isinstance(value, tuple):
        value = view(value) if isinstance(value, View) else value._asdict()  # type: ignore[attr-defined]
    return enumerate(value) if isinstance(value, list) else value.items()


def view(source: View) -> Struct:
    stack, window = source
    (matrices, rows, columns), (kind, triangle) = window.shape, stack.structure or (None, None)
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
    } | dict(zip(("matrix_axes", "row_axes", "column_axes"), map(axes, stack.groups), strict=True))


def selector(step: SelectPrecision) -> Struct:
    accuracy, margins, rungs = step.ladder
    return {
        "sides": list(step.sides),
        "votes": step.votes,
        "selection": step.selection,
        "mailbox": MAILBOX if step.awaited else None,
        "occupancy_bits": step.occupancy_bits,
        "accuracy": ("entrywise", "normwise", "bits").index(accuracy),
        "count": len(rungs),
        "margins": list(margins),
        "rungs": [*rungs, *[Rung(0.0, 0.0, 0.0)] * (MOST_RUNGS - len(rungs))],
    }


def sums(at: Address | None, planes: int, out: Window) -> Struct:
    return {"data": at, "planes": planes, "groups": -(-len(out.columns) // GRANULE), "rows": len(out.rows)}


def factor_matrices(block: Block) -> Struct:
    left, right = (axes(matrix_axes(side.batch_shape, block.out.batch_shape)) for side in block[:2])
    return {"left_matrix": left, "right_matrix": right}


def levels(source: Levels | None, out: Window) -> Struct:
    if source is None:
        return {"data": None, "matrix_stride": 0, "row_stride": 0}
    stored = source.window
    _, rows, columns = stored.shape
    row = (out.first - stored.first) * rows + out.rows.start - stored.rows.start
    first = source.at.plus(row * columns + out.columns.start - stored.columns.start)
    return {"data": first, "matrix_stride": rows * columns, "row_stride": columns}


def target(result: Result) -> Struct:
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
    records = []
    for each in scheme.sums:
        p, (left, right) = each.modulus or 1, zip(each.pairs[0], each.pairs[-1], strict=True)
        reduction = variants.inverse(p), -p, variants.byte_weights(p), -(2**31) % p
        records.append(SUM.pack(*reduction, len(each.pairs), *left, *right))
    assert len(records) <= MOST_SUMS
    return b"".join(records).ljust(MOST_SUMS * SUM.size, b"\0")
