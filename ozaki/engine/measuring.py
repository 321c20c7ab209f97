"""The steps that screen and measure a product's factors, and end with the selection."""

import itertools
from collections.abc import Iterator

from ozaki.core import steps
from ozaki.core.job import Factor, Job
from ozaki.core.settings import ALIGNMENT
from ozaki.core.stack import View, triangle_sign
from ozaki.core.steps import SUMMARIES, VOTES, Ladder, Sampling, Step
from ozaki.engine.program import SCRATCH, ProgramBuilder, Region
from ozaki.engine.staging import Ferry, table
from ozaki.planning import tiling
from ozaki.planning.rows import CHUNK_RECORD, FIGURES, occupancy_bits, table_bytes
from ozaki.planning.screening import MOST_BLOCKS
from ozaki.schemes.scheme import CHUNK

MOST_CHUNK_BYTES = 2**27


class Measuring:
    """Gives the job's factors their rows and summaries in `region`, unless they are prepared."""

    def __init__(self, builder: ProgramBuilder, job: Job, region: Region) -> None:
        self.device, self.sides = builder.device, []
        self.selection = builder.take(region, "selection, summaries and votes", VOTES + 4 * MOST_BLOCKS)
        factors = {"left": job.left, "right": job.right}
        fresh = [use for use, factor in factors.items() if not factor.rows][: 1 if job.gram else 2]
        for use in fresh:
            stack, summary = (
                factors[use].stack,
                self.selection.plus(SUMMARIES + 8 * FIGURES * (use == "right")),
            )
            rows = builder.take(region, f"rows of the {use}", table_bytes(stack.count, stack.rows))
            factors[use] = factors[use]._replace(rows=rows, summary=summary)
        if job.gram:
            factors["right"] = factors["left"]._replace(stack=job.right.stack)
        self.job = job._replace(left=factors["left"], right=factors["right"])

        row_bytes = {use: -(-factors[use].stack.columns // CHUNK) * CHUNK_RECORD for use in fresh}
        least = tiling.padded(max(row_bytes.values(), default=0), ALIGNMENT)
        workspace_limit = min(builder.limit_for(least * len(fresh)) // max(len(fresh), 1), MOST_CHUNK_BYTES)
        for use, size in row_bytes.items():
            stack = factors[use].stack
            fitting = max(workspace_limit // ALIGNMENT * ALIGNMENT // size, 1)
            rows_at_once = int(min(stack.count * stack.rows, fitting, stack.capacity / stack.columns))
            chunks = builder.take(SCRATCH, f"chunks of the {use}", rows_at_once * size)
            self.sides.append((factors[use], rows_at_once, chunks))

    def unroll(
        self, ladder: Ladder | None = None, awaited: bool = True, sampling: Sampling | None = None
    ) -> Iterator[Step]:
        """With a `ladder`, it ends with a selection."""
        job, ferry, votes, selector = self.job, Ferry(self.device), steps.Votes(), None
        if sampling:
            at, (whole,) = self.selection.plus(VOTES), tiling.uncut(job.shape).blocks()
            left, right = View(job.left.stack, whole.left), View(job.right.stack, whole.right)
            yield steps.Screen(left, right, whole, sampling, at)
            votes = steps.Votes(at, sampling.blocks, *sampling.limits)
        if ladder:
            both = tuple(map(_measured_side, job[:2]))
            selector = steps.SelectPrecision(
                both, votes, self.selection, awaited, occupancy_bits(job.shape.k), ladder
            )
            yield from [selector] * (not self.sides)
        direction = triangle_sign(job.triangular)
        cuts = (tiling.row_windows(*factor.stack.whole.shape, rows) for factor, rows, _ in self.sides)
        rounds = itertools.chain(itertools.zip_longest(*cuts), [()])
        for number, (windows, following) in enumerate(itertools.pairwise(rounds)):
            sides = []
            for (factor, _, chunks), window in zip(self.sides, windows, strict=True):
                if window and factor.summary:
                    panel = yield from ferry.panel(factor, window)
                    support = steps.Support(direction, factor.stack.nonzero_triangle is not None)
                    sides.append(steps.Measured(panel, chunks, factor.summary, number == 0, support))
            yield steps.Measure(tuple(sides), votes, None if following else selector)


def _measured_side(factor: Factor) -> steps.MeasuredSide:
    assert factor.summary
    return steps.MeasuredSide(factor.summary, table(factor, factor.stack.whole), factor.stack.count)
