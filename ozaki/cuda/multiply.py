"""Multiply: launches multiply_hopper.cu or multiply_ampere.cu."""

from __future__ import annotations

import functools
import struct

from ozaki.cuda import device, variants, view
from ozaki.cuda.launch import integers, launch
from ozaki.job import Planes
from ozaki.operand import Triangle, Window
from ozaki.planning.tiling import STRIP, Block, padded
from ozaki.schemes.scheme import CHUNK, Scheme
from ozaki.workspace import Buffer

MOST_SUMS = 96
_SUM = struct.Struct("2f2I5B3x")


def multiply(
    scheme: Scheme, left: Planes, right: Planes, block: Block, sums: Buffer, triangle: Triangle | None
) -> None:
    """Add the products over the block's part of k to the sums; the first part starts them afresh."""
    card, out, depth = device.current(), block.out, block.left.columns
    product = (
        _planes(left, block.left, out)
        + _planes(right, block.right, out)
        + view.sums(sums, scheme.planes, out)
        + integers(len(out.matrices), -(-len(depth) // CHUNK), depth.start > 0, view.triangle_sign(triangle))
        + _sums(scheme)
    )
    if card.gemm == "multiply_hopper":
        clusters = min(scheme.planes * _tiles(out, 256, triangle), card.profile.multiprocessors // 2)
        blocks, threads = 2 * clusters, 384
    else:
        blocks, threads = scheme.planes * _tiles(out, 128, triangle), 128
    launch(variants.multiply(card.gemm, scheme.wide), "multiply", blocks, threads, product)


def _tiles(out: Window, side: int, triangle: Triangle | None) -> int:
    """As tiles.cuh counts them."""
    down = -(-len(out.rows) // side)
    return len(out.matrices) * ((down + 1) // 2) * (down + 1) if triangle else view.tiles(out, side, side)


def _planes(planes: Planes, window: Window, out: Window) -> bytes:
    stored, encoding = planes.window, planes.encoding
    chunk_stride = padded(len(stored.rows), STRIP) * CHUNK
    plane_stride = chunk_stride * -(-len(stored.columns) // CHUNK)
    matrix_stride = plane_stride * encoding.planes
    start = (
        planes.buffer
        + (window.first - stored.first) * matrix_stride
        + (window.columns.start - stored.columns.start) // CHUNK * chunk_stride
        + (window.rows.start - stored.rows.start) * CHUNK
    )
    matrices = view.matrix_axes(window.batch_shape, out.batch_shape, matrix_stride)
    return integers(start, chunk_stride, plane_stride, encoding.forms, encoding.digits) + matrices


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
