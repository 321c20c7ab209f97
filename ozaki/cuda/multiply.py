"""Multiply: launches multiply_hopper.cu or multiply_ampere.cu."""

from __future__ import annotations

import functools
import struct

from ozaki.cuda import device, variants, view
from ozaki.cuda.launch import Struct, integers, launch
from ozaki.job import Planes
from ozaki.operand import Triangle, Window
from ozaki.planning.tiling import TILE, Block, stored_shape
from ozaki.schemes.scheme import CHUNK, Scheme
from ozaki.workspace import Buffer

MOST_SUMS = 96
_SUM = struct.Struct("2f2I5B3x")


def can_halve(scheme: Scheme) -> bool:
    """Whether the kernel takes Strassen's operands. Each sum must be one product, reduced by a modulus."""
    return not scheme.wide and scheme.gemms == len(scheme.sums) and device.current().gemm == "multiply_hopper"


def multiply(
    scheme: Scheme, left: Planes, right: Planes, block: Block, sums: Buffer, triangle: Triangle | None
) -> None:
    """Add the products over the block's part of k to the sums; the first part starts them afresh."""
    card, out, depth = device.current(), block.out, block.left.columns
    halved = bool(left.links)
    chunks = stored_shape(1, len(depth), halved)[2] // CHUNK
    product = (
        *_planes(left, block.left, out),
        *_planes(right, block.right, out),
        *view.sums(sums, scheme.planes, out),
        integers(len(out.matrices), chunks, depth.start > 0, view.triangle_sign(triangle)),
        _sums(scheme),
    )
    if card.gemm == "multiply_hopper":
        clusters = min(
            scheme.planes * _tiles(out, TILE * (1 + halved), triangle), card.profile.multiprocessors // 2
        )
        blocks, threads = 2 * clusters, 384
    else:
        blocks, threads = scheme.planes * _tiles(out, 128, triangle), 128
    launch(variants.multiply(card.gemm, scheme.wide, halved), "multiply", blocks, threads, product)


def _tiles(out: Window, side: int, triangle: Triangle | None) -> int:
    """As tiles.cuh counts them."""
    down = -(-len(out.rows) // side)
    return len(out.matrices) * ((down + 1) // 2) * (down + 1) if triangle else view.tiles(out, side, side)


def _planes(planes: Planes, window: Window, out: Window) -> Struct:
    stored, encoding = planes.window, planes.encoding
    operands, rows, columns = stored_shape(len(stored.rows), len(stored.columns), bool(planes.links))
    chunk_stride, plane_stride = rows * CHUNK, rows * columns
    matrix_stride = plane_stride * operands * encoding.planes
    start = (
        planes.buffer
        + (window.first - stored.first) * matrix_stride
        + (window.columns.start - stored.columns.start) // CHUNK * chunk_stride
        + (window.rows.start - stored.rows.start) * CHUNK
    )
    matrices = view.matrix_axes(window.batch_shape, out.batch_shape, matrix_stride)
    return start, integers(chunk_stride, plane_stride, encoding.forms, operands * encoding.digits), matrices


@functools.cache
def _sums(scheme: Scheme) -> bytes:
    records = []
    for each in scheme.sums:
        p, (left, right) = each.modulus or 1, zip(each.pairs[0], each.pairs[-1], strict=True)
        reduction = variants.inverse(p), -p, variants.byte_weights(p), -(2**31) % p
        records.append(_SUM.pack(*reduction, len(each.pairs), *left, *right))
    assert len(records) <= MOST_SUMS
    return integers(scheme.lowest_diagonal, len(records)) + b"".join(records).ljust(
        MOST_SUMS * _SUM.size, b"\0"
    )
