"""The kernel, grid and argument of each launch that a step makes. This needs no GPU, so CI checks them."""

import functools
import math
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
    Step,
)
from ozaki.cuda import int8_calls, remainders, structs, variants
from ozaki.cuda.structs import Struct
from ozaki.cuda.variants import FactorKind, Variant
from ozaki.planning.dispatch import Card
from ozaki.planning.proof import LEVELS, REPAIR_TILE
from ozaki.planning.tiling import GRANULE, STRIP, TILE, stored_shape
from ozaki.schemes import strassen
from ozaki.schemes.scheme import CHUNK

MERGED_ROWS = 16  # A block of `measure_rows` merges the chunks of this many rows.
PROVE_WARPS = 8  # A block of `prove` has this many warps, and each takes one tile at a time.
# These kernels' pipelines take dynamic shared memory. Hopper's also has barriers, and slack for aligning.
SHARED_BYTES = {
    "multiply_hopper": 4 * 48 * 1024 + 64 + 1024,
    "multiply_ampere": 96 * 1024,
    "repair": 96 * 1024,
}
# These kernels begin with `await_previous_kernel` of gate.cuh, so they may be started before that has ended.
STARTING_EARLY = frozenset(
    ("measure_chunks", "measure_rows", "select_precision", "encode", "encode_strassen", "multiply", "decode")
)
# So many blocks of `measure_chunks` for each multiprocessor run without waiting for the screen's votes. They
# take about as long as the screen and the host's answer to it.
HEAD_START_BLOCKS = 8


class Launch(NamedTuple):
    """One launch of a kernel, on a one-dimensional grid."""

    variant: Variant
    kernel: str
    blocks: int
    threads: int
    argument: Any  # Each kernel takes one struct, by value: a `Struct` or a named tuple.
    shared_bytes: int = 0  # This is its dynamic shared memory, unless `SHARED_BYTES` gives that.
    cooperative: bool = False  # This says whether all its blocks must run at once.
    prefers_cluster: bool = False  # Such blocks then form one cluster, if the stream has room for that.


class _Work(NamedTuple):
    """What a launch must do for one factor or for both: so many blocks of a variant, with this field."""

    variant: Variant
    blocks: int
    field: object


@functools.singledispatch
def launches(step: Step, card: Card) -> Iterator[Launch]:
    """Yields the launches that carry out a step on this card. A step with no kernel of ours has none."""
    yield from ()


def _tile_count(window: Window, height: int, width: int) -> int:
    """Returns how many tiles of this size cover all the matrices of a window."""
    count, rows, columns = window.shape
    return count * -(-rows // height) * -(-columns // width)


def _merge_sides(sides: list[_Work]) -> Iterator[_Work]:
    """Yields the work of one or two factors as that of launches, whose field is a `Sides` of strip.cuh.

    Two factors share a launch if they have the same variant.
    """
    is_shared = len({side.variant for side in sides}) == 1
    for group in [sides] if is_shared else [[side] for side in sides]:
        first, last = group[0], group[-1]
        field = {"split": first.blocks, "sides": [first.field, last.field]}
        yield _Work(first.variant, sum(side.blocks for side in group), field)


@launches.register
def _screen_launches(step: Screen, card: Card) -> Iterator[Launch]:
    sampling = step.sampling
    argument = {
        "left": step.left,
        "right": step.right,
        **structs.factor_matrices(step.block),
        "votes": step.votes,
        "matrices": math.prod(step.block.out.batch_shape),
        "chunk_step": sampling.chunk_step,
        "hard_from": sampling.hard_from,
        "reaches": list(sampling.reaches),
    }
    left, right = step.left.stack, step.right.stack
    threads = 256 if "c" in (left.dtype.kind, right.dtype.kind) else 512
    yield Launch(variants.screen(left, right), "screen", sampling.blocks, threads, argument)


@launches.register
def _measure_launches(step: Measure, card: Card) -> Iterator[Launch]:
    """Yields the launches that measure each chunk, and then the one that merges each row's chunks."""
    finished = step.selector.selection.plus(FINISHED) if step.selector else None

    def measure_struct(work: _Work) -> Struct:
        return {"votes": step.votes, "factors": work.field, "finished": finished}

    # Merging reads no entries, so one variant serves both factors. It is structured if either is triangular.
    first = step.sides[0]
    merging = variants.measure(FactorKind.of(first.panel)._replace(structured=bool(first.support.direction)))
    by_chunks, by_rows = [], []
    for side in step.sides:
        window = side.panel.view.window
        matrices, rows, _ = window.shape
        variant = variants.measure(FactorKind.of(side.panel))
        by_chunks.append(_Work(variant, _tile_count(window, STRIP, CHUNK), side))
        by_rows.append(_Work(merging, -(-matrices * rows // MERGED_ROWS), side))

    for number, work in enumerate(_merge_sides(by_chunks)):
        follows_screen = number == 0 and first.first and step.votes.words
        chunks = {
            "measure": measure_struct(work),
            "outbox": structs.outbox(step.selector if number == 0 and step.votes.words else None),
            "head_start": HEAD_START_BLOCKS * card.multiprocessors if follows_screen else 0,
        }
        yield Launch(work.variant, "measure_chunks", work.blocks, 256, chunks)
    (work,) = _merge_sides(by_rows)
    selector = structs.selector(step.selector) if step.selector else structs.NO_SELECTOR
    argument = {"measure": measure_struct(work), "selector": selector}
    yield Launch(work.variant, "measure_rows", work.blocks, 32 * MERGED_ROWS, argument)


@launches.register
def _select_precision_launches(step: SelectPrecision, card: Card) -> Iterator[Launch]:
    yield Launch(variants.SELECT_PRECISION, "select_precision", 1, 32 * MERGED_ROWS, structs.selector(step))


@launches.register
def _prove_launches(step: Prove, card: Card) -> Iterator[Launch]:
    out, trial = step.block.out, step.trial
    matrices, rows, columns = out.shape
    argument = {
        "gate": trial.magnitudes or OPEN,
        "left": step.left,
        "right": step.right,
        **structs.factor_matrices(step.block),
        "magnitudes": structs.sums(step.magnitudes, 1, out),
        "levels": structs.levels(step.levels, out),
        "tallies": step.tallies,
        "matrices": matrices,
        "rows": rows,
        "columns": columns,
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
    tiles = _tile_count(out, REPAIR_TILE, REPAIR_TILE)
    blocks = min(-(-tiles // PROVE_WARPS), 8 * card.multiprocessors)
    yield Launch(variants.PROVE, "prove", blocks, 32 * PROVE_WARPS, argument)


@launches.register
def _encode_launches(step: Encode, card: Card) -> Iterator[Launch]:
    sides = []
    for panel, planes in step.sides:
        encoding, links = planes.encoding, planes.links
        bits = encoding.digit_bits or planes.scaling.integer_bits + (strassen.EXTRA_BITS if links else 0)
        words = -(-bits // 32)
        kind = FactorKind.of(panel)
        variant = variants.encode(kind, encoding.family, words, encoding.digit_bits, bool(links))
        matrices, rows, columns = planes.window.shape
        _, stored_rows, stored_columns = stored_shape(rows, columns, bool(links))
        encoded = {
            "panel": panel,
            "scaling": planes.scaling,
            "digits": encoding.digits,
            "forms": encoding.forms,
            "stored_rows": stored_rows,
            "complete": step.complete or planes.plain,  # cuBLAS skips no zeros.
            "plain": planes.plain,
            "planes": planes.at,
        }
        side = _Work(variant, matrices * (stored_rows // STRIP) * (stored_columns // CHUNK), encoded)
        if links:
            (work,) = _merge_sides([side])
            argument = {"encode": {"gate": step.gate, "factors": work.field}, "links": list(links)}
            yield Launch(variant, "encode_strassen", work.blocks, 256, argument)
        else:
            sides.append(side)
    for work in _merge_sides(sides):
        # The proof's encodings have no forms, and both sides of a step are the proof's if either is.
        kernel = "encode" if encoding.family else "encode_roots" if encoding.rooted else "encode_magnitudes"
        yield Launch(work.variant, kernel, work.blocks, 256, {"gate": step.gate, "factors": work.field})


@launches.register
def _multiply_launches(step: Multiply, card: Card) -> Iterator[Launch]:
    """Yields the launch that multiplies the planes, or if cuBLAS does that, the one that reduces sums."""
    scheme, block, out = step.scheme, step.block, step.block.out
    left_table, right_table = step.tables
    with_strassen = bool(step.left.links)
    _, _, stored_columns = stored_shape(1, len(block.left.columns), with_strassen)
    entry_bytes = 2 if scheme.floating else 1  # The kernels count chunks of 128 bytes, and BF16 takes two.
    product = {
        "gate": step.gate,
        "left": structs.planes(step.left, block.left, out, left_table),
        "right": structs.planes(step.right, block.right, out, right_table),
        "out": structs.sums(step.sums, scheme.planes, out),
        "matrices": math.prod(out.batch_shape),
        "first_chunk": block.left.columns.start // CHUNK * entry_bytes,
        "chunks": stored_columns // CHUNK * entry_bytes,
        "triangle": triangle_sign(step.triangle),
        "lowest_diagonal": scheme.lowest_diagonal,
        "sum_count": len(scheme.sums),
        "sums": structs.sum_records(scheme),
    }
    if step.left.plain:
        variant = variants.multiply("multiply_cublas", scheme.sum_bytes, with_strassen)
        argument = {"product": product, "accumulators": int8_calls.accumulators(step), "plane": structs.PLANE}
        yield Launch(variant, "multiply_reduce", _tile_count(out, GRANULE, GRANULE), 128, argument)
    elif card.gemm == "multiply_hopper":
        variant = variants.multiply("multiply_hopper", scheme.sum_bytes, with_strassen)
        side = 2 * TILE if with_strassen else TILE
        tiles = scheme.planes * _multiply_tile_count(out, side, step.triangle)
        clusters = min(tiles, card.multiprocessors // 2)
        yield Launch(variant, "multiply", 2 * clusters, 384, product)
    else:
        variant = variants.multiply("multiply_ampere", scheme.sum_bytes, with_strassen)
        tiles = scheme.planes * _multiply_tile_count(out, 128, step.triangle)
        yield Launch(variant, "multiply", tiles, 128, product)


def _multiply_tile_count(out: Window, side: int, triangle: Triangle | None) -> int:
    """Returns how many square tiles tiles.cuh lists for one plane. It folds a triangle into a rectangle."""
    if not triangle:
        return _tile_count(out, side, side)
    matrices, rows, _ = out.shape
    down = -(-rows // side)
    return matrices * ((down + 1) // 2) * (down + 1)


@launches.register
def _decode_launches(step: Decode, card: Card) -> Iterator[Launch]:
    scheme, result = step.budget.scheme, step.result
    run, place = remainders.run_of(scheme)
    plain = not any((*result.epilogue, result.addend, result.bias, result.triangle, result.levels))
    argument = {
        "gate": step.gate,
        "target": structs.target(result),
        "sums": structs.sums(step.sums, scheme.planes, result.block.out),
        "left": step.budget.left,
        "right": step.budget.right,
        "lowest_bit": scheme.lowest_diagonal * scheme.digit_bits - remainders.shift(scheme, run.limbs),
        "scheme": place,
        "sum_count": len(scheme.sums),
    }
    variant = variants.decode(result.out.stack.dtype, run, plain, result.epilogue.fused)
    threads = variants.decode_threads(run, result.epilogue.fused)
    yield Launch(variant, "decode", _tile_count(result.block.out, GRANULE, GRANULE), threads, argument)


@launches.register
def _repair_launches(step: Repair, card: Card) -> Iterator[Launch]:
    dtype = step.result.out.stack.dtype
    variant = variants.repair(dtype, step.left.stack, step.right.stack, any(step.triangles))
    argument = {
        "target": structs.target(step.result),
        "left": step.left,
        "right": step.right,
        "triangles": [triangle_sign(triangle) for triangle in step.triangles],
    }
    width = 64 if dtype.kind == "c" else 128
    yield Launch(variant, "repair", _tile_count(step.result.block.out, 128, width), 256, argument)
