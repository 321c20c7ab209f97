"""Native GPU products, remembered by layout: for small ones, deciding takes longer than cuBLAS does."""

from __future__ import annotations

import sys
from typing import NamedTuple

from ozaki import layout, report
from ozaki.cuda.cublas import Gemm
from ozaki.operand import Epilogue, Stack, on_gpu
from ozaki.report import Report
from ozaki.settings import Settings

MOST_REMEMBERED = 4096

Call = tuple[layout.Layout, layout.Layout, layout.Layout, tuple[object, ...]]


class _Shortcut(NamedTuple):
    gemm: Gemm
    left_first: bool
    left_overlaps: range
    right_overlaps: range
    report: Report


_known: dict[Call, _Shortcut] = {}


def describe(left: Stack, right: Stack, out: Stack, settings: Settings, steps: Epilogue) -> Call | None:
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
    rest = gpu, settings, out.batch_ndim, left.row_ndim, right.row_ndim, left.conjugate, right.conjugate
    return (
        (a.shape, a.strides, left.dtype),
        (b.shape, b.strides, right.dtype),
        (c.shape, c.strides, out.dtype),
        rest,
    )


def remember(call: Call, gemm: Gemm, left_first: bool, outcome: Report) -> None:
    if len(_known) >= MOST_REMEMBERED:
        _known.clear()
    overlaps = layout.overlapping(call[0], call[2]), layout.overlapping(call[1], call[2])
    _known[call] = _Shortcut(gemm, left_first, *overlaps, outcome)


def repeat(call: Call, left: Stack, right: Stack, out: Stack, steps: Epilogue) -> bool:
    """Compute the product as one like it was, if there was one."""
    known = _known.get(call)
    a, b, c = left.array.data.ptr, right.array.data.ptr, out.array.data.ptr
    if known is None or c - a in known.left_overlaps or c - b in known.right_overlaps:
        return False
    if known.left_first:
        a, b = b, a
    known.gemm(steps.alpha, b, a, steps.beta, c)
    if report.wanted():
        report.publish(known.report)
    return True
