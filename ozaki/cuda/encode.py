"""Encode: launches encode.cu."""

from __future__ import annotations

from ozaki.cuda import variants, view
from ozaki.cuda.launch import launch
from ozaki.job import Factor, Planes
from ozaki.planning.tiling import STRIP
from ozaki.schemes.scheme import CHUNK


def encode(factor: Factor, planes: Planes) -> None:
    stack, window, encoding = factor.stack, planes.window, planes.encoding
    words = -(-(encoding.digit_bits or planes.scaling.integer_bits) // 32)
    variant = variants.encode(
        stack.dtype, factor.shifts is not None, encoding.family, words, encoding.digit_bits
    )
    source = view.view(stack, window), factor.shifts or 0, view.table(factor.rows, stack, window)
    blocks = view.tiles(window, STRIP, CHUNK)
    if encoding.family:
        scaling = view.scaling(planes.scaling)
        launch(
            variant, "encode", blocks, 256, *source, scaling, encoding.digits, encoding.forms, planes.buffer
        )
    else:
        launch(variant, "encode_magnitudes", blocks, 256, *source, planes.buffer)
