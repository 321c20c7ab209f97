"""The launches of each step: kernel, grid and argument. This needs no GPU, so CI checks them."""

import functools
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ozaki.core.job import OPEN
from ozaki.core.stack import Triangle, Window, triangle_sign
from ozaki.core.steps import (
    FINISHED,
    Decode,
    Encode,
    Measure,
    Multiply,
    Prove,
    Repair,
    Screen,
    SelectPrecision,
)
from ozaki.cuda import int8_calls, structs, variants
from ozaki.cuda.structs import Struct
from ozaki.cuda.variants import Reading, Variant
from ozaki.planning.dispatch import Card
from ozaki.planning.proof import LEVELS, REPAIR_TILE
from ozaki.planning.tiling import GRANULE, STRIP, TILE, stored_shape
from ozaki.schemes import strassen
from ozaki.schemes.scheme import CHUNK

MERGED_ROWS = 16  # by a block of measure_rows
WARPS = 8  # in a block of prove, each with a tile
# Dynamic shared memory: the stages, and for Hopper the barriers and room to align.
SHARED_BYTES = {
    "multiply_hopper": 4 * 48 * 1024 + 64 + 1024,
    "multiply_ampere": 96 * 1024,
    "repair": 96 * 1024,
}


class Launch(NamedTuple):
    variant: Variant
    kernel: str
    blocks: int
    threads: int
    argument: Any  # Each kernel takes one struct, by value: a `Struct` or a named tuple.
    shared_bytes: int = 0  # This is its dynamic shared memory, unless `SHARED_BYTES` gives that.
    cooperative: bool = False  # This says whether all its blocks must run at once.


@functools.singledispatch
def launches(step: Any, card: Card) -> Iterator[Launch]:
    """None, for a step that is no kernel of ours."""
    yield from ()


def _tiles(window: Window, height: int, width: int) -> int:
    count, rows, columns = window.shape
    return count * -(-rows // height) * -(-columns // width)


def _shared(sides: list[tuple[Variant, int, Any]]) -> Iterator[tuple[Variant, int, Struct]]:
    """strip.cuh's Sides. Two factors share a launch where they share a variant."""
    for group in [sides] if sides[0][0] == sides[-1][0] else [sides[:1], sides[1:]]:
        (variant, split, first), (_, _, last) = group[0], group[-1]
        yield variant, sum(blocks for _, blocks, _ in group), {"split": split, "sides": [first, last]}


@launches.register
def _screen(step: Screen, card: Card) -> Iterator[Launch]:
    blocks, chunk_step, hard_from, reaches, _ = step.sampling
    argument = {
        "left": step.left,
        "right": step.right,
        **structs.factor_matrices(step.block),
        "votes": step.votes,
        "matrices": step.block.out.shape[0],
        "chunk_step": chunk_step,
        "hard_from": hard_from,
        "reaches": list(reaches),
    }
    yield Launch(variants.screen(step.left.stack, step.right.stack), "screen", blocks, 512, argument)


@launches.register
def _measure(step: Measure, card: Card) -> Iterator[Launch]:
    readings = [Reading.of(side.panel) for side in step.sides]
    merging = variants.measure(readings[0]._replace(structured=bool(step.sides[0].support.direction)))
    chunks, rows, finished = [], [], step.selector and step.selector.selection.plus(FINISHED)
    for reading, side in zip(readings, step.sides, strict=True):
        window = side.panel.view.window
        chunks.append((variants.measure(reading), _tiles(window, STRIP, CHUNK), side))
        rows.append((merging, -(-window.shape[0] * len(window.rows) // MERGED_ROWS), side))
    for variant, blocks, factors in _shared(chunks):
        argument = {"votes": step.votes, "factors": factors, "finished": finished}
        yield Launch(variant, "measure_chunks", blocks, 256, argument)
    ((variant, blocks, factors),) = _shared(rows)
    selector = structs.selector(step.selector) if step.selector else structs.NO_SELECTOR
    both = {"measure": argument | {"factors": factors}, "selector": selector}
    yield Launch(variant, "measure_rows", blocks, 32 * MERGED_ROWS, both)


@launches.register
def _select_precision(step: SelectPrecision, card: Card) -> Iterator[Launch]:
    yield Launch(variants.SELECT_PRECISION, "select_precision", 1, 32 * MERGED_ROWS, structs.selector(step))


@launches.register
def _prove(step: Prove, card: Card) -> Iterator[Launch]:
    out, trial = step.block.out, step.trial
    argument = {
        "gate": trial.magnitudes or OPEN,
        "left": step.left,
        "right": step.right,
        **structs.factor_matrices(step.block),
        "magnitudes": structs.sums(step.magnitudes, 1, out),
        "levels": structs.levels(step.levels, out),
        "tallies": step.tallies,
        **dict(zip(("matrices", "rows", "columns"), out.shape, strict=True)),
        "triangle": triangle_sign(step.triangle),
        "lead": step.block.lead,
        "by_norm": trial.by_norm,
        "rooted": trial.rooted,
        "level_count": len(trial.ladder),
        "least_weight": trial.least_weight,
        "unit": trial.unit,
        "excess": trial.excess,
        "ladder": b"".join(struct.pack("4f", *each) for each in trial.ladder).ljust(16 * LEVELS, b"\0"),
    }
    blocks = min(-(-_tiles(out, REPAIR_TILE, REPAIR_TILE) // WARPS), 8 * card.multiprocessors)
    yield Launch(variants.PROVE, "prove", blocks, 32 * WARPS, argument)


@launches.register
def _encode(step: Encode, card: Card) -> Iterator[Launch]:
    sides = []
    for panel, (at, window, encoding, scaling, links, plain) in step.sides:
        bits = encoding.digit_bits or scaling.integer_bits + strassen.EXTRA_BITS * bool(links)
        variant = variants.encode(
            Reading.of(panel), encoding.family, -(-bits // 32), encoding.digit_bits, links
        )
        _, rows, columns = stored_shape(len(window.rows), len(window.columns), bool(links))
        side = {
            "panel": panel,
            "scaling": scaling,
            "digits": encoding.digits,
            "forms": encoding.forms,
            "stored_rows": rows,
            "complete": step.complete or plain,  # cuBLAS skips no zeros
            "plain": plain,
            "planes": at,
        }
        sides.append((variant, window.shape[0] * (rows // STRIP) * (columns // CHUNK), side))
    for variant, blocks, factors in _shared(sides):
        magnitudes = "encode_roots" if encoding.rooted else "encode_magnitudes"
        kernel = variant.source if encoding.family else magnitudes
        yield Launch(variant, kernel, blocks, 256, {"gate": step.gate, "factors": factors})


@launches.register
def _multiply(step: Multiply, card: Card) -> Iterator[Launch]:
    scheme, (left, right, out), with_strassen = step.scheme, step.block, bool(step.left.links)
    per_chunk = 1 + scheme.floating
    argument = {
        "gate": step.gate,
        "left": structs.planes(step.left, left, out, step.tables[0]),
        "right": structs.planes(step.right, right, out, step.tables[1]),
        "out": structs.sums(step.sums, scheme.planes, out),
        "matrices": out.shape[0],
        "first_chunk": left.columns.start // CHUNK * per_chunk,
        "chunks": stored_shape(1, len(left.columns), with_strassen)[2] // CHUNK * per_chunk,
        "triangle": triangle_sign(step.triangle),
        "lowest_diagonal": scheme.lowest_diagonal,
        "sum_count": len(scheme.sums),
        "sums": structs.sum_records(scheme),
    }
    source, kernel = card.gemm, "multiply"
    if step.left.plain:
        source, kernel = "multiply_cublas", "multiply_reduce"
        blocks, threads = _tiles(out, GRANULE, GRANULE), 128
        argument = {
            "product": argument,
            "accumulators": int8_calls.accumulators(step),
            "plane": structs.PLANE,
        }
    elif source == "multiply_hopper":
        tiles = scheme.planes * _square_tiles(out, TILE * (1 + with_strassen), step.triangle)
        blocks, threads = 2 * min(tiles, card.multiprocessors // 2), 384
    else:
        source, blocks, threads = (
            "multiply_ampere",
            scheme.planes * _square_tiles(out, 128, step.triangle),
            128,
        )
    yield Launch(
        variants.multiply(source, scheme.sum_bytes, with_strassen), kernel, blocks, threads, argument
    )


def _square_tiles(out: Window, side: int, triangle: Triangle | None) -> int:
    """As tiles.cuh counts them."""
    down = -(-len(out.rows) // side)
    return out.shape[0] * ((down + 1) // 2) * (down + 1) if triangle else _tiles(out, side, side)


@launches.register
def _decode(step: Decode, card: Card) -> Iterator[Launch]:
    (scheme, left, right), result = step.budget, step.result
    plain = not any((*result.epilogue, result.addend, result.bias, result.triangle, result.levels))
    argument = {
        "gate": step.gate,
        "target": structs.target(result),
        "sums": structs.sums(step.sums, scheme.planes, result.block.out),
        "left": left,
        "right": right,
        "lowest_bit": scheme.lowest_diagonal * scheme.digit_bits,
    }
    variant = variants.decode(result.out.stack.dtype, scheme, plain, result.epilogue.fused)
    yield Launch(variant, "decode", _tiles(result.block.out, GRANULE, GRANULE), 256, argument)


@launches.register
def _repair(step: Repair, card: Card) -> Iterator[Launch]:
    left, right, result, triangles = step
    variant = variants.repair(result.out.stack.dtype, left.stack, right.stack, any(triangles))
    signs = list(map(triangle_sign, triangles))
    argument = {"target": structs.target(result), "left": left, "right": right, "triangles": signs}
    width = 64 if result.out.stack.dtype.kind == "c" else 128
    yield Launch(variant, "repair", _tiles(result.block.out, 128, width), 256, argument)
