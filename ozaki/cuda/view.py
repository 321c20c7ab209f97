"""The kernels' structs for stacks, per-row records and sums: view.cuh, rows.cuh and sums.cuh."""

from __future__ import annotations

import functools
import math
import struct

import numpy as np

from ozaki import layout
from ozaki.cuda.launch import Struct, integers
from ozaki.cuda.staging import Staged
from ozaki.operand import Stack, Window
from ozaki.planning.rows import ROW
from ozaki.planning.tiling import GRANULE
from ozaki.schemes.scheme import Scaling
from ozaki.workspace import Buffer, Workspace

MOST_AXES = 6  # in each of a stack's three groups, once merged


class Group(Stack):
    """Matrices of differing shapes, read as one stack that is padded with zeros."""

    __slots__ = ("members",)

    def __init__(self, members: list[Stack], workspace: Workspace) -> None:
        self.dtype, self.conjugate, self.batch_shape = members[0].dtype, members[0].conjugate, (len(members),)
        self.rows, self.columns = max(each.rows for each in members), max(each.columns for each in members)
        table = [(each.array.data.ptr, *each.array.shape, *each.array.strides) for each in members]
        self.members = workspace.upload(np.array(table, np.int64))


@functools.lru_cache(maxsize=4096)
def _axes(*groups: layout.Axes) -> bytes:
    def packed(axes: layout.Axes) -> bytes:
        sizes, strides = zip(*axes, *[(1, 0)] * (MOST_AXES - len(axes)), strict=True)
        return integers(len(axes), *sizes, *strides)

    return b"".join(map(packed, groups))


_NO_AXES = _axes(*[((1, 0),)] * 3)
NO_VIEW: Struct = 0, 0, integers(*[0] * 7), _NO_AXES


def view(stack: Stack, window: Window) -> Struct:
    if isinstance(stack, Staged):
        stack, window = stack.on_device(window)
    if isinstance(stack, Group):
        data, members, axes = 0, stack.members, _NO_AXES
    else:
        data, members, axes = stack.array.data.ptr, 0, _axes(*layout.groups(stack))
    corner = window.first, window.rows.start, window.columns.start
    return data, members, integers(stack.conjugate, *corner, *window.shape), axes


def broadcast(batch: tuple[int, ...], out_batch: tuple[int, ...], step: int = 1) -> layout.Axes:
    """From the number of a matrix of the result to `step` times that of a factor's."""
    strides = [step * math.prod(batch[axis + 1 :]) * (size > 1) for axis, size in enumerate(batch)]
    return layout.merged(out_batch, tuple(strides))


@functools.lru_cache(maxsize=1024)
def matrix_axes(batch: tuple[int, ...], out_batch: tuple[int, ...], step: int = 1) -> bytes:
    return _axes(broadcast(batch, out_batch, step))


def table(records: Buffer, stack: Stack, window: Window, size: int = ROW.itemsize) -> Struct:
    return records + (window.first * stack.rows + window.rows.start) * size, integers(stack.rows)


def scaling(rule: Scaling) -> bytes:
    return struct.pack("dq", *rule)


def sums(buffer: Buffer, planes: int, out: Window) -> Struct:
    return buffer or 0, integers(planes, -(-len(out.columns) // GRANULE), len(out.rows))


def triangle_sign(triangle: str | None) -> int:
    return 0 if triangle is None else 1 if triangle == "upper" else -1


def tiles(window: Window, height: int, width: int) -> int:
    count, rows, columns = window.shape
    return count * -(-rows // height) * -(-columns // width)
