"""The steps that screen and measure a product's factors, and end with the selection."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ozaki.core import steps
from ozaki.core.job import Factor, Job
from ozaki.core.settings import ALIGNMENT
from ozaki.core.stack import Address, View, triangle_sign
from ozaki.core.steps import SUMMARIES, VOTES, Ladder, Sampling, Step
from ozaki.engine.program import SCRATCH, ProgramBuilder, Region
from ozaki.engine.staging import Streamer, table_of
from ozaki.planning import tiling
from ozaki.planning.rows import CHUNK_RECORD, FIGURES, occupancy_bits, table_bytes
from ozaki.planning.screening import MOST_BLOCKS, VOTE
from ozaki.schemes.scheme import CHUNK

MOST_CHUNK_BYTES = 2**27  # A factor whose chunks need more scratch than this is measured in several steps.


class _Side(NamedTuple):
    """A factor that is to be measured, so many rows at a time, with the scratch for those rows' chunks."""

    factor: Factor
    rows_at_once: int
    chunks: Address


class Measuring:
    """Makes the steps that measure those of a job's factors that are not prepared.

    It sets aside their tables and summaries in `region`. Its own `job` has the addresses of those, and
    `selection` is where the selection will lie.
    """

    def __init__(self, builder: ProgramBuilder, job: Job, region: Region) -> None:
        self.device = builder.device
        size = VOTES + VOTE.itemsize * MOST_BLOCKS
        self.selection = builder.take(region, "selection, summaries and votes", size)
        summaries = {"left": SUMMARIES, "right": SUMMARIES + 8 * FIGURES}
        factors = {"left": job.left, "right": job.right}
        unmeasured = [name for name, factor in factors.items() if not factor.rows]
        if job.gram:  # Both factors are the same array, so they share one table.
            unmeasured = unmeasured[:1]
        for name in unmeasured:
            stack = factors[name].stack
            rows = builder.take(region, f"rows of the {name}", table_bytes(stack.count, stack.rows))
            factors[name] = factors[name]._replace(rows=rows, summary=self.selection.plus(summaries[name]))
        if job.gram:
            factors["right"] = factors["left"]._replace(stack=job.right.stack)
        self.job = job._replace(left=factors["left"], right=factors["right"])

        # The factors get equal shares of the scratch, and each share holds the chunks of at least one row.
        row_bytes = {name: -(-factors[name].stack.columns // CHUNK) * CHUNK_RECORD for name in unmeasured}
        least = tiling.padded(max(row_bytes.values(), default=0), ALIGNMENT)
        workspace_limit = builder.limit_for(least * len(unmeasured))
        share = min(workspace_limit // max(len(unmeasured), 1), MOST_CHUNK_BYTES) // ALIGNMENT * ALIGNMENT
        self.sides: list[_Side] = []
        for name, size in row_bytes.items():
            stack = factors[name].stack
            rows_in_share = max(share // size, 1)
            rows_at_once = int(min(stack.count * stack.rows, rows_in_share, stack.capacity / stack.columns))
            chunks = builder.take(SCRATCH, f"chunks of the {name}", rows_at_once * size)
            self.sides.append(_Side(factors[name], rows_at_once, chunks))

    def unroll(
        self, ladder: Ladder | None = None, awaited: bool = True, sampling: Sampling | None = None
    ) -> Iterator[Step]:
        """Yields the steps that measure the factors.

        With a `sampling`, they first screen the product. With a `ladder`, they end by selecting one of its
        budgets, and if the selection is `awaited` it goes to the host too.
        """
        job = self.job
        votes = steps.Votes()
        if sampling:
            at = self.selection.plus(VOTES)
            (whole,) = tiling.uncut(job.shape).blocks()
            left, right = View(job.left.stack, whole.left), View(job.right.stack, whole.right)
            yield steps.Screen(left, right, whole, sampling, at)
            votes = steps.Votes(at, sampling.blocks, *sampling.limits)

        selector = None
        if ladder:
            both = _measured_side(job.left), _measured_side(job.right)
            bits = occupancy_bits(job.shape.k)
            selector = steps.SelectPrecision(both, votes, self.selection, awaited, bits, ladder)
            if not self.sides:  # Otherwise the last `Measure` makes the selection, which saves a launch.
                yield selector

        # Each round measures the next window of each factor that has one left. An empty round marks the end.
        streamer = Streamer(self.device)
        direction = triangle_sign(job.triangular)
        cuts = (tiling.row_windows(*side.factor.stack.whole.shape, side.rows_at_once) for side in self.sides)
        rounds = itertools.chain(itertools.zip_longest(*cuts), [()])
        for number, (windows, next_round) in enumerate(itertools.pairwise(rounds)):
            measured = []
            for side, window in zip(self.sides, windows, strict=True):
                factor = side.factor
                if window and factor.summary:
                    panel = yield from streamer.panel(factor, window)
                    support = steps.Support(direction, factor.stack.nonzero_triangle is not None)
                    measured.append(
                        steps.MeasureInput(panel, side.chunks, factor.summary, number == 0, support)
                    )
            yield steps.Measure(tuple(measured), votes, None if next_round else selector)


def _measured_side(factor: Factor) -> steps.MeasuredSide:
    """Returns where `SelectPrecision` finds a measured factor's summary and table."""
    assert factor.summary
    return steps.MeasuredSide(factor.summary, table_of(factor, factor.stack.whole), factor.stack.count)
