"""The steps of an emulated product, block by block. The same ones drive the reference and the GPU.

After those of measuring.py: (prove) → encode → multiply → decode → repair
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ozaki.core import steps
from ozaki.core.job import OPEN, Gate, Job, Levels, Planes, Repairs, Target, Trial
from ozaki.core.settings import ALIGNMENT
from ozaki.core.stack import OTHER, Address, Block, View
from ozaki.core.steps import Result, Step
from ozaki.engine.program import SCRATCH, ProgramBuilder, Unroll
from ozaki.engine.staging import Ferry, Steps, table
from ozaki.planning import tiling
from ozaki.planning.dispatch import Card
from ozaki.planning.tiling import Footprint, Tiling
from ozaki.schemes import strassen
from ozaki.schemes.scheme import MAGNITUDES, Budget, Encoding, Scaling, Scheme

Buffers: TypeAlias = Sequence[Address]  # the left planes, the right planes and the sums

ONE_BYTE_EACH = Footprint(left=0, right=0, out=1)


class Emulation:
    """`repair` says whether any entry may be left to repair, and `repairs` which, besides the non-finite."""

    def __init__(
        self,
        builder: ProgramBuilder,
        job: Job,
        target: Target,
        budget: Budget,
        repair: bool,
        repairs: Repairs | None,
    ) -> None:
        self.builder, self.job, self.target, self.budget = builder, job, target, budget
        self.repair, self.repairs = repair, repairs
        self.retrial = repairs.trial if repairs and not repairs.levels else None  # made again block by block
        main = footprint(job, budget, builder.card)
        capacity = min(stack.capacity for stack in target[:3] if stack)
        self.cost = main._replace(limits=(*main.limits[:2], capacity))
        self.uses = {"product": self.cost}
        if self.retrial:
            self.uses["levels"] = ONE_BYTE_EACH
        if self.retrial and self.retrial.magnitudes:
            self.uses["proof"] = footprint(job, self.retrial.budget, builder.card)

    def unroll(self, chosen: Tiling, gate: Gate = OPEN) -> Iterator[Step]:
        job, (out, addend, bias, epilogue), ferry = self.job, self.target, Ferry(self.builder.device)
        card = self.builder.card
        buffers = {use: take_buffers(self.builder, chosen, use, each) for use, each in self.uses.items()}
        multiply = multiplier(ferry, card, job, self.budget, chosen, buffers["product"], gate)
        proof, proof_gate = buffers.get("proof", ()), self.retrial and self.retrial.magnitudes
        proof_budget = self.retrial.budget if self.retrial else MAGNITUDES
        magnitudes = multiplier(ferry, card, job, proof_budget, chosen, proof, proof_gate or OPEN)
        _, level, levels = self.repairs or (None, 0, None)
        factors = job.left.stack, job.right.stack

        def compute(block: Block) -> Steps[Result]:
            """Where the entries go is yet to be filled in."""
            found = levels
            if self.retrial:
                found = Levels(buffers["levels"][2], block.out)
                yield from magnitudes(block) if proof else ()
                yield prove(job, self.retrial, block, proof, found, None)
            yield from multiply(block)
            view = View(out, block.out)
            return Result(block, view, None, None, epilogue, job.written, *_tables(job, block), found, level)

        def write(result: Result) -> Iterator[Step]:
            yield steps.Decode(self.budget, buffers["product"][2], result, gate)
            if self.repair:
                left = yield from ferry.incoming(factors[0], result.block.left)
                right = yield from ferry.incoming(factors[1], result.block.right)
                yield steps.Repair(left, right, result, tuple(each.nonzero_triangle for each in factors))

        for block in chosen.blocks(job.written):
            result = yield from compute(block)
            added = addend and (yield from ferry.incoming(addend, block.out))
            biases = bias and (yield from ferry.incoming(bias, block.out))
            view = ferry.outgoing(out, block.out)
            yield from write(result._replace(out=view, addend=added, bias=biases))
            if job.fold:  # the same entries gain those across the diagonal
                result = (yield from compute(block.mirrored())) if block.lead else result
                view, mirrored = view.transposed(), epilogue._replace(mirrored=True)
                yield from write(
                    result._replace(out=view, addend=view, epilogue=mirrored, triangle=OTHER[job.fold])
                )
            yield from ferry.deliver(out, job.written)
        yield from ferry.leaving


def proving(
    builder: ProgramBuilder, job: Job, trial: Trial, levels: Levels | None, tallies: Address
) -> Unroll:
    """The steps that try every entry, and count what each level would leave."""
    if trial.magnitudes:
        chosen = cut(builder, job, [cost := footprint(job, trial.budget, builder.card)])
    else:
        chosen = tiling.fitting(job.shape, ONE_BYTE_EACH, 2**32, job.triangle is not None)
    buffers = take_buffers(builder, chosen, "proof", cost) if trial.magnitudes else []

    def unroll() -> Iterator[Step]:
        multiply = multiplier(Ferry(builder.device), builder.card, job, trial.budget, chosen, buffers)
        for block in chosen.blocks(job.triangle):
            yield from multiply(block) if buffers else ()
            yield prove(job, trial, block, buffers, levels, tallies)

    return unroll


def prove(
    job: Job, trial: Trial, block: Block, buffers: Buffers, levels: Levels | None, tallies: Address | None
) -> Step:
    magnitudes = buffers[2] if buffers else None
    return steps.Prove(trial, block, job.triangle, *_tables(job, block), magnitudes, levels, tallies)


def _tables(job: Job, block: Block) -> tuple[steps.Table, steps.Table]:
    return table(job.left, block.left), table(job.right, block.right)


def multiplier(
    ferry: Ferry,
    card: Card | None,
    job: Job,
    budget: Budget,
    chosen: Tiling,
    buffers: Buffers,
    gate: Gate = OPEN,
) -> Callable[[Block], Iterator[Step]]:
    """Encodes and multiplies one block at a time, in buffers that all blocks share."""
    sides = (
        (job.left, budget.scheme.left, budget.left, strassen.LEFT * chosen.strassen),
        (job.right, budget.scheme.right, budget.right, strassen.RIGHT * chosen.strassen),
    )
    plain, prepared = is_plain(card, budget.scheme), _prepared(job, budget, card)
    latest = list(prepared)

    def unroll(block: Block) -> Iterator[Step]:
        triangle = job.triangle if block.lead == 0 else None
        shared = _shared_scheme(job, budget) if triangle else None
        for depth in tiling.pieces(job.shape.k, chosen.depth):
            part = Block(block.left._replace(columns=depth), block.right._replace(columns=depth), block.out)
            fresh = []
            for side, (factor, encoding, scaling, links) in enumerate(sides[: 1 if shared else 2]):
                planes = Planes(buffers[side], part[side], encoding, scaling, links, plain)
                if latest[side] != planes and not prepared[side]:
                    latest[side] = planes
                    fresh.append(((yield from ferry.panel(factor, part[side])), planes))
            if fresh:
                yield steps.Encode(tuple(fresh), gate)
            left, right = latest[0], latest[0 if shared else 1]
            assert left and right
            scheme = shared or budget.scheme
            yield steps.Multiply(scheme, left, right, part, triangle, buffers[2], _tables(job, block), gate)

    return unroll


def cut(builder: ProgramBuilder, job: Job, footprints: Sequence[Footprint]) -> Tiling:
    """One tiling for several uses at once, within the builder's room."""
    together = functools.reduce(Footprint.plus, footprints)
    padding = (len(footprints) - 1) * (2 * tiling.OVERREAD + ALIGNMENT)
    workspace_limit = builder.limit_for(sum(tiling.smallest(job.shape).buffers(together)) + padding) - padding
    return tiling.fitting(job.shape, together, workspace_limit, job.written is not None)


def take_buffers(builder: ProgramBuilder, chosen: Tiling, use: str, cost: Footprint) -> Buffers:
    parts = zip(("left planes", "right planes", "sums"), chosen.buffers(cost), strict=True)
    return [builder.take(SCRATCH, f"{part} of the {use}", size) for part, size in parts]


def footprint(job: Job, budget: Budget, card: Card | None) -> Footprint:
    scheme, prepared = budget.scheme, _prepared(job, budget, card)
    # Only Hopper's kernel takes Strassen's operands, and each sum must be one product, reduced by a modulus.
    on_hopper, single = card and card.gemm == "multiply_hopper", scheme.gemms == len(scheme.sums)
    return Footprint(
        left=0 if prepared[0] else scheme.left.planes,
        right=0 if prepared[1] else scheme.right.planes,
        out=scheme.planes * scheme.sum_bytes,
        longest_k=scheme.longest_k,
        limits=(job.left.stack.capacity, job.right.stack.capacity, math.inf),
        shared=_shared_scheme(job, budget) is not None,
        may_strassen=bool(on_hopper and single) and not (scheme.wide or job.triangle or any(prepared)),
        accumulators=tiling.ACCUMULATOR_BYTES * is_plain(card, scheme),
    )


def is_plain(card: Card | None, scheme: Scheme) -> bool:
    """Whether cuBLAS multiplies the planes. Never the proof's, whose margin rests on how they are summed."""
    return card is not None and card.gemm == "cublas" and not scheme.floating


def _prepared(job: Job, budget: Budget, card: Card | None) -> list[Planes | None]:
    """Each factor's own planes, if they serve."""

    def serving(planes: Planes | None, encoding: Encoding, scaling: Scaling) -> Planes | None:
        fits = planes and (planes.scaling, planes.plain) == (scaling, is_plain(card, budget.scheme))
        return planes if planes and fits and planes.encoding.covers(encoding) else None

    scheme, left, right = budget
    return [serving(job.left.planes, scheme.left, left), serving(job.right.planes, scheme.right, right)]


def _shared_scheme(job: Job, budget: Budget) -> Scheme | None:
    """For a block on the diagonal of a rank-k update: the scheme that reads the left planes on both sides."""
    if not job.gram:
        return None
    alike = job.left.stack.conjugate == job.right.stack.conjugate or budget.scheme.floating
    return budget.scheme if alike else budget.scheme.mirrored
