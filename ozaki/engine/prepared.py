"""The engine's part of `prepare`, which measures and encodes a factor once for many products."""

from typing import NamedTuple

from ozaki.core.context import KernelError, OutOfMemory
from ozaki.core.job import Factor, Planes, Target
from ozaki.core.settings import Settings
from ozaki.core.stack import Address, Stack
from ozaki.engine import adp, build
from ozaki.engine.emulation import has_plain_planes
from ozaki.engine.problem import Problem
from ozaki.engine.run import Run
from ozaki.planning import budgets, tiling
from ozaki.planning.proof import Promise
from ozaki.schemes.scheme import Budget


class Encoded(NamedTuple):
    """What a problem knows of a prepared factor. If that is named "a", it has "a tables" and "a planes"."""

    budget: Budget
    rows: int  # The records of its rows start so many bytes into its tables.
    summary: int  # Its summary starts so many bytes into them.
    plain: bool  # Its planes are stored row by row, for cuBLAS.

    def factor(self, stack: Stack) -> Factor:
        """Returns the stack as a factor that has these tables and planes."""
        name, budget = stack.at.name, self.budget
        tables = Address(f"{name} tables")
        planes = Planes(
            Address(f"{name} planes"), stack.whole, budget.scheme.left, budget.left, plain=self.plain
        )
        return Factor(stack, tables.plus(self.rows), tables.plus(self.summary), planes=planes, budget=budget)


def typical_problem(stack: Stack, settings: Settings) -> Problem:
    """Returns the problem of a factor times one like itself, which decides where and how it is encoded."""
    out = stack._replace(column_axes=stack.row_axes, at=Address("out"))
    # Whether "native" and `max_bits` are allowed depends on the type of a product, which is not known yet.
    method = "auto" if settings.method == "native" else settings.method
    settings = settings._replace(method=method, max_bits=None, workspace=None)
    return Problem(Factor(stack), Factor(stack), Target(out), stack.dtype, settings)


def encode(problem: Problem, stack: Stack, run: Run) -> Encoded | None:
    """Measures and encodes the stack named "a", and leaves its tables and planes in the run's memory.

    `problem` is its `typical_problem`. Returns None if the stack's products will be native, or if they may be
    and the memory or a kernel is lacking.
    """
    card, settings = run.card, problem.settings
    if not problem.multiplies or (card.obstacle if card else not problem.must_emulate):
        return None
    build.check_size(problem.job.shape)
    method = "ozaki2" if settings.method == "auto" else settings.method
    k = stack.columns
    # In a Gram product both factors are one array, so it is measured only once.
    job = problem.job._replace(left=Factor(stack), right=Factor(stack), gram=True)
    try:
        measured = run.execute(build.measurement, card, job, "a tables").left
        assert measured.rows and measured.summary
        promise = Promise(method, settings.accuracy, problem.work.precision, job.kinds, k, k)
        budget = budgets.for_any_partner(promise, adp.download_summary(run, measured))
        plain = has_plain_planes(card, budget.scheme)
        encoded = Encoded(budget, measured.rows.offset, measured.summary.offset, plain)
        run.take("a planes", tiling.planes_bytes(stack.count * budget.scheme.left.planes, stack.rows, k))
        run.execute(build.encoding, card, encoded.factor(stack))
    except (OutOfMemory, KernelError):
        if problem.must_emulate:
            raise
        return None
    return encoded
