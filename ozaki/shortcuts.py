"""Native GPU products, remembered by layout: for small ones, deciding takes longer than cuBLAS does."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

from ozaki import layout, report
from ozaki.cuda.cublas import Gemm
from ozaki.operand import Array, Epilogue, Stack, on_gpu
from ozaki.report import Report
from ozaki.settings import Settings

MOST_REMEMBERED = 4096

Call = tuple[layout.Layout, layout.Layout, layout.Layout, tuple[object, ...]]


class Shortcut(NamedTuple):
    gemm: Gemm
    left_first: bool
    out: layout.Layout
    left_overlaps: range
    right_overlaps: range
    report: Report

    def run(self, alpha: complex, left: int, right: int, beta: complex, out: int) -> None:
        if self.left_first:
            left, right = right, left
        self.gemm(alpha, right, left, beta, out)
        if report.wanted():
            report.publish(self.report)


_known: dict[Hashable, Shortcut] = {}


def describe(
    left: Stack, right: Stack, out: Stack, settings: Settings, steps: Epilogue, column_major: bool
) -> Call | None:
    """All but the addresses and scalars of a product that one cuBLAS call might compute."""
    a, b, c = left.array, right.array, out.array
    if not (on_gpu(c) and type(a) is type(b) is type(c) and type(left) is type(right) is Stack):
        return None
    in_place = steps.addend.array is c if steps.addend else not steps.beta
    if not (in_place and steps.alpha) or steps.bias or steps.activation or settings.workspace is not None:
        return None
    gpu = sys.modules["cupy"].cuda.runtime.getDevice()
    if not gpu == a.device.id == b.device.id == c.device.id:
        return None
    roles = out.batch_ndim, left.row_ndim, right.row_ndim, left.conjugate, right.conjugate
    return (
        (a.shape, a.strides, left.dtype),
        (b.shape, b.strides, right.dtype),
        (c.shape, c.strides, out.dtype),
        (gpu, settings, column_major, roles),
    )


def remember(call: Call, gemm: Gemm, left_first: bool, outcome: Report) -> Shortcut:
    overlaps = layout.overlapping(call[0], call[2]), layout.overlapping(call[1], call[2])
    shortcut = Shortcut(gemm, left_first, call[2], *overlaps, outcome)
    _store(call, shortcut)
    return shortcut


def repeat(call: Call, left: Stack, right: Stack, out: Stack, steps: Epilogue) -> Shortcut | None:
    """Compute the product as one like it was, if there was one."""
    known = _known.get(call)
    a, b, c = left.array.data.ptr, right.array.data.ptr, out.array.data.ptr
    if known is None or c - a in known.left_overlaps or c - b in known.right_overlaps:
        return None
    known.run(steps.alpha, a, b, steps.beta, c)
    return known


# A plain `a @ b` is also remembered as the caller wrote it: building its stacks costs as much as the launch.


def remember_matmul(a: Array, b: Array, settings: Settings, shortcut: Shortcut) -> None:
    """`shortcut` must read `a` and `b` at their own addresses, and write a new C-ordered array."""
    _store(_matmul_key(a, b, settings), shortcut)


def repeat_matmul(a: Any, b: Any, settings: Settings) -> Array | None:
    if not (on_gpu(a) and on_gpu(b) and settings.workspace is None):
        return None
    known = _known.get(_matmul_key(a, b, settings))
    if known is None:
        return None
    result = sys.modules["cupy"].empty(known.out[0], known.out[2])
    known.run(1.0, a.data.ptr, b.data.ptr, 0.0, result.data.ptr)
    return result


def _matmul_key(a: Array, b: Array, settings: Settings) -> Hashable:
    gpu = sys.modules["cupy"].cuda.runtime.getDevice()
    return a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype, settings, gpu, a.device.id, b.device.id


def _store(key: Hashable, shortcut: Shortcut) -> None:
    if len(_known) >= MOST_REMEMBERED:
        _known.clear()
    _known[key] = shortcut
