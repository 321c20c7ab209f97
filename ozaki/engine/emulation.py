"""The steps of an emulated product, block by block. The same steps drive the reference and the GPU.

They follow those of measuring.py. Each block is encoded, multiplied and decoded, and if need be it is proved
first and repaired afterwards.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ozaki.core import steps
from ozaki.core.job import OPEN, Gate, Job, Levels, Planes, Repairs, Target, Trial
from ozaki.core.settings import ALIGNMENT
from ozaki.core.stack import OTHER, Address, Block, View
from ozaki.core.steps import Result, Step
from ozaki.engine.problem import target_stacks
from ozaki.engine.program import SCRATCH, ProgramBuilder, Unroll
from ozaki.engine.staging import Steps, Streamer, table_of
from ozaki.planning import tiling
from ozaki.planning.dispatch import Card
from ozaki.planning.tiling import Footprint, Tiling
from ozaki.schemes import strassen
from ozaki.schemes.scheme import Budget, Encoding, Scaling, Scheme

LEVELS_FOOTPRINT = Footprint(left=0, right=0, out=1)  # An entry's level takes one byte.


class Buffers(NamedTuple):
    """The scratch memory for one block's planes and sums. All blocks of a product use it in turn."""

    left_planes: Address
    right_planes: Address
    sums: Address


class Emulation:
    """Makes the steps that emulate a measured product with one budget.

    `repair` says whether any entry may be left for the repair stage. Those that meet an Inf or NaN always
    are, and `repairs` says which others.
    """

    def __init__(
        self,
        builder: ProgramBuilder,
        job: Job,
        target: Target,
        budget: Budget,
        repair: bool,
        repairs: Repairs | None,
    ) -> None:
        self.builder = builder
        self.job = job
        self.target = target
        self.budget = budget
        self.repair = repair
        self.repairs = repairs
        # If the entries' levels have not been kept, each block finds its own by this trial.
        self.block_trial = repairs.trial if repairs and not repairs.levels else None

        product = footprint(job, budget, builder.card)
        left_capacity, right_capacity, _ = product.limits
        out_capacity = min(stack.capacity for stack in target_stacks(target))
        self.footprint = product._replace(limits=(left_capacity, right_capacity, out_capacity))
        self.footprints = {"product": self.footprint}  # A block needs one set of buffers for each of these.
        if self.block_trial:
            self.footprints["levels"] = LEVELS_FOOTPRINT
        if self.block_trial and self.block_trial.magnitudes:
            self.footprints["proof"] = footprint(job, self.block_trial.budget, builder.card)

    def unroll(self, chosen: Tiling, gate: Gate = OPEN) -> Iterator[Step]:
        """Yields the steps of every block of a tiling. The product's own do nothing if `gate` is shut."""
        job, target, trial, card = self.job, self.target, self.block_trial, self.builder.card
        streamer = Streamer(self.builder.device)
        buffers = {use: _take_buffers(self.builder, chosen, use, x) for use, x in self.footprints.items()}
        multiply = _multiplier(streamer, card, job, self.budget, chosen, buffers["product"], gate)
        multiply_magnitudes = None
        if trial and trial.magnitudes:
            multiply_magnitudes = _multiplier(
                streamer, card, job, trial.budget, chosen, buffers["proof"], trial.magnitudes
            )

        def compute(block: Block) -> Steps[Result]:
            """Yields the steps that leave a block's sums. Returns its `Result`, but for the views."""
            levels = self.repairs.levels if self.repairs else None
            if trial:
                levels = Levels(buffers["levels"].sums, block.out)
                if multiply_magnitudes:
                    yield from multiply_magnitudes(block)
                yield _prove_step(job, trial, block, buffers.get("proof"), levels, tallies=None)
            yield from multiply(block)
            left_rows, right_rows = _tables(job, block)
            return Result(
                block=block,
                out=View(target.out, block.out),
                addend=None,
                bias=None,
                epilogue=target.epilogue,
                triangle=job.written,
                left_rows=left_rows,
                right_rows=right_rows,
                levels=levels,
                level=self.repairs.level if self.repairs else 0,
            )

        def write(result: Result) -> Iterator[Step]:
            """Yields the steps that decode a block's sums, and repair the entries that decoding leaves."""
            yield steps.Decode(self.budget, buffers["product"].sums, result, gate)
            if self.repair:
                left = yield from streamer.view_to_read(job.left.stack, result.block.left)
                right = yield from streamer.view_to_read(job.right.stack, result.block.right)
                triangles = job.left.stack.nonzero_triangle, job.right.stack.nonzero_triangle
                yield steps.Repair(left, right, result, triangles)

        for block in chosen.blocks(job.written):
            result = yield from compute(block)
            addend = bias = None
            if target.addend:
                addend = yield from streamer.view_to_read(target.addend, block.out)
            if target.bias:
                bias = yield from streamer.view_to_read(target.bias, block.out)
            out = streamer.view_to_write(target.out, block.out)
            yield from write(result._replace(out=out, addend=addend, bias=bias))
            if job.fold:
                # The same entries gain those across the diagonal. A block on the diagonal has them already.
                if block.lead:
                    result = yield from compute(block.mirrored())
                out = out.transposed()
                epilogue = target.epilogue._replace(mirrored=True)
                yield from write(
                    result._replace(out=out, addend=out, epilogue=epilogue, triangle=OTHER[job.fold])
                )
            yield from streamer.finish_block(target.out, job.written)
        yield from streamer.pending_fetches


def proof_steps(
    builder: ProgramBuilder, job: Job, trial: Trial, levels: Levels | None, tallies: Address
) -> Unroll:
    """Returns a function that yields the steps of a proof entry by entry.

    The steps count in `tallies` what each level would leave to repair, and fill in any `levels`.
    """
    buffers = None
    if trial.magnitudes:
        magnitudes = footprint(job, trial.budget, builder.card)
        chosen = choose_tiling(builder, job, [magnitudes])
        buffers = _take_buffers(builder, chosen, "proof", magnitudes)
    else:  # Nothing is allocated, so this only bounds the number of entries in a launch.
        chosen = tiling.fitting(job.shape, LEVELS_FOOTPRINT, 2**32, job.triangle is not None)

    def unroll() -> Iterator[Step]:
        multiply = None
        if buffers:
            multiply = _multiplier(Streamer(builder.device), builder.card, job, trial.budget, chosen, buffers)
        for block in chosen.blocks(job.triangle):
            if multiply:
                yield from multiply(block)
            yield _prove_step(job, trial, block, buffers, levels, tallies)

    return unroll


def _prove_step(
    job: Job,
    trial: Trial,
    block: Block,
    buffers: Buffers | None,
    levels: Levels | None,
    tallies: Address | None,
) -> Step:
    """Returns the `Prove` step of a block. `buffers` hold its product of magnitudes, if the trial has one."""
    magnitudes = buffers.sums if buffers else None
    return steps.Prove(trial, block, job.triangle, *_tables(job, block), magnitudes, levels, tallies)


def _tables(job: Job, block: Block) -> tuple[steps.Table, steps.Table]:
    """Returns the measured records of a block's rows in the left factor and in the right."""
    return table_of(job.left, block.left), table_of(job.right, block.right)


def _multiplier(
    streamer: Streamer,
    card: Card | None,
    job: Job,
    budget: Budget,
    chosen: Tiling,
    buffers: Buffers,
    gate: Gate = OPEN,
) -> Callable[[Block], Iterator[Step]]:
    """Returns a function that yields the `Encode` and `Multiply` steps of a block.

    It remembers what the buffers hold, so a window that consecutive blocks share is encoded only once.
    """
    scheme = budget.scheme
    plain = has_plain_planes(card, scheme)
    left_links, right_links = (strassen.LEFT, strassen.RIGHT) if chosen.strassen else ((), ())
    factors = job.left, job.right
    prepared = _prepared_planes(job, budget, card)
    encoded = list(prepared)  # These are the planes that each factor has at present.

    def unroll(block: Block) -> Iterator[Step]:
        triangle = job.triangle if block.lead == 0 else None
        shared = _shared_scheme(job, budget) if triangle else None
        for depth in tiling.pieces(job.shape.k, chosen.depth):
            part = Block(block.left._replace(columns=depth), block.right._replace(columns=depth), block.out)
            wanted = [Planes(buffers.left_planes, part.left, scheme.left, budget.left, left_links, plain)]
            if not shared:
                wanted.append(
                    Planes(buffers.right_planes, part.right, scheme.right, budget.right, right_links, plain)
                )
            to_encode = []
            for side, planes in enumerate(wanted):
                if encoded[side] != planes and not prepared[side]:
                    encoded[side] = planes
                    panel = yield from streamer.panel(factors[side], planes.window)
                    to_encode.append((panel, planes))
            if to_encode:
                yield steps.Encode(tuple(to_encode), gate)
            left, right = encoded
            if shared:
                right = left
            assert left and right
            tables = _tables(job, block)
            yield steps.Multiply(shared or scheme, left, right, part, triangle, buffers.sums, tables, gate)

    return unroll


def choose_tiling(builder: ProgramBuilder, job: Job, footprints: Sequence[Footprint]) -> Tiling:
    """Returns the quickest tiling in which the buffers of all these footprints fit the workspace limit."""
    together = functools.reduce(Footprint.plus, footprints)
    padding = (len(footprints) - 1) * (2 * tiling.OVERREAD + ALIGNMENT)  # `together` counts it only once.
    least = sum(tiling.smallest(job.shape).buffers(together)) + padding
    workspace_limit = builder.limit_for(least) - padding
    return tiling.fitting(job.shape, together, workspace_limit, job.written is not None)


def _take_buffers(builder: ProgramBuilder, chosen: Tiling, use: str, needs: Footprint) -> Buffers:
    """Sets aside the scratch memory that one block of a tiling needs for one use."""
    left_bytes, right_bytes, sum_bytes = chosen.buffers(needs)
    return Buffers(
        builder.take(SCRATCH, f"left planes of the {use}", left_bytes),
        builder.take(SCRATCH, f"right planes of the {use}", right_bytes),
        builder.take(SCRATCH, f"sums of the {use}", sum_bytes),
    )


def footprint(job: Job, budget: Budget, card: Card | None) -> Footprint:
    """Returns the bytes that each entry of a block takes under this budget, and what limits the blocks."""
    scheme = budget.scheme
    left_prepared, right_prepared = _prepared_planes(job, budget, card)
    # Only Hopper's kernel takes Strassen's operands, and each sum must be one product, reduced by a modulus.
    on_hopper = card is not None and card.gemm == "multiply_hopper"
    suits_strassen = scheme.gemms == len(scheme.sums) and not scheme.wide
    return Footprint(
        left=0 if left_prepared else scheme.left.planes,
        right=0 if right_prepared else scheme.right.planes,
        out=scheme.planes * scheme.sum_bytes,
        longest_k=scheme.longest_k,
        limits=(job.left.stack.capacity, job.right.stack.capacity, math.inf),
        shared=_shared_scheme(job, budget) is not None,
        may_strassen=on_hopper and suits_strassen and not (job.triangle or left_prepared or right_prepared),
        accumulators=tiling.ACCUMULATOR_BYTES if has_plain_planes(card, scheme) else 0,
    )


def has_plain_planes(card: Card | None, scheme: Scheme) -> bool:
    """Returns whether the scheme's planes are stored row by row, because cuBLAS multiplies them on this card.

    The proof's planes never are, since its margin rests on how they are summed.
    """
    return card is not None and card.gemm == "cublas" and not scheme.floating


def _prepared_planes(job: Job, budget: Budget, card: Card | None) -> tuple[Planes | None, Planes | None]:
    """Returns each factor's prepared planes, or None if it has none that serve this budget on this card."""
    scheme = budget.scheme
    plain = has_plain_planes(card, scheme)

    def if_usable(planes: Planes | None, encoding: Encoding, scaling: Scaling) -> Planes | None:
        if (
            planes
            and planes.scaling == scaling
            and planes.plain == plain
            and planes.encoding.covers(encoding)
        ):
            return planes
        return None

    left = if_usable(job.left.planes, scheme.left, budget.left)
    right = if_usable(job.right.planes, scheme.right, budget.right)
    return left, right


def _shared_scheme(job: Job, budget: Budget) -> Scheme | None:
    """Returns the scheme by which a diagonal block of a rank-k update reads the left planes on both sides.

    It is None for any other product, and where those planes do not include their own conjugates.
    """
    if not job.gram:
        return None
    alike = job.left.stack.conjugate == job.right.stack.conjugate or budget.scheme.floating
    return budget.scheme if alike else budget.scheme.mirrored
