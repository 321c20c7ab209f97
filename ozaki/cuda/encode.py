"""Encode: launches encode.cu or encode_halves.cu."""

from __future__ import annotations

from ozaki.cuda import variants, view
from ozaki.cuda.launch import integers, launch
from ozaki.job import Factor, Planes
from ozaki.planning.tiling import STRIP, stored_shape
from ozaki.schemes import strassen
from ozaki.schemes.scheme import CHUNK


def encode(factor: Factor, planes: Planes) -> None:
    stack, window, encoding, links = factor.stack, planes.window, planes.encoding, planes.links
    bits = encoding.digit_bits or planes.scaling.integer_bits + strassen.EXTRA_BITS * bool(links)
    variant = variants.encode(
        stack.dtype, factor.shifts is not None, encoding.family, -(-bits // 32), encoding.digit_bits, links
    )
    source = view.view(stack, window), factor.shifts or 0, view.table(factor.rows, stack, window)
    _, rows, columns = stored_shape(len(window.rows), len(window.columns), bool(links))
    blocks = len(window.matrices) * (rows // STRIP) * (columns // CHUNK)
    if not encoding.family:
        launch(variant, "encode_magnitudes", blocks, 256, *source, planes.buffer)
        return
    sizes = integers(rows if links else encoding.digits), integers(encoding.forms)
    launch(variant, variant.source, blocks, 256, *source, view.scaling(planes.scaling), *sizes, planes.buffer)
