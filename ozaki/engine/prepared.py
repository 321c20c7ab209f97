"""A factor that is measured and encoded once, for many products."""

from typing import NamedTuple

from ozaki.core.context import KernelError, OutOfMemory
from ozaki.core.job import Factor, Planes, Target
from ozaki.core.settings import Settings
from ozaki.core.stack import Address, Stack
from ozaki.engine import adp, build
from ozaki.engine.emulation import is_plain
from ozaki.engine.problem import Problem
from ozaki.engine.run import Run
from ozaki.planning import budgets, tiling
from ozaki.planning.proof import Promise
from ozaki.schemes.scheme import Budget


class Encoded(NamedTuple):
    """What a problem knows of a prepared factor, whose tables and planes are addressed by its name."""

    budget: Budget
    rows: int  # offsets into the tables
    summary: int
    plain: bool  # as its planes are

    def factor(self, stack: Stack) -> Factor:
        tables, name = Address(f"{stack.at.name} tables"), stack.at.name
        scheme, scaling, _ = self.budget
        planes = Planes(Address(f"{name} planes"), stack.whole, scheme.left, scaling, plain=self.plain)
        return Factor(stack, tables.plus(self.rows), tables.plus(self.summary), None, planes, self.budget)


def typical_problem(stack: Stack, settings: Settings) -> Problem:
    """The factor times one like itself, which decides where and how it is encoded."""
    out = stack._replace(column_axes=stack.row_axes, at=Address("out"))
    # What excludes these options is the type of a product, which is not known yet.
    method = "auto" if settings.method == "native" else settings.method
    settings = settings._replace(method=method, max_bits=None, workspace=None)
    return Problem(Factor(stack), Factor(stack), Target(out), stack.dtype, settings)


def encode(problem: Problem, stack: Stack, run: Run) -> Encoded | None:
    """The run keeps the tables and planes. None where products will be native."""
    card, settings, k = run.card, problem.settings, stack.columns
    if not problem.multiplies or (card.obstacle if card else not problem.must_emulate):
        return None
    build.check_size(problem.job.shape)
    method = "ozaki2" if settings.method == "auto" else settings.method
    job = problem.job._replace(left=Factor(stack), right=Factor(stack), gram=True)  # so measured once
    try:
        measured = run.execute(build.measurement, card, job, "a tables").left
        assert measured.rows and measured.summary
        promise = Promise(method, settings.accuracy, problem.work.precision, job.kinds, k, k)
        budget = budgets.for_any_partner(promise, adp.summary(run, measured))
        encoded = Encoded(
            budget, measured.rows.offset, measured.summary.offset, is_plain(card, budget.scheme)
        )
        run.take("a planes", tiling.planes_bytes(stack.count * budget.scheme.left.planes, stack.rows, k))
        run.execute(build.encoding, card, encoded.factor(stack))
    except (OutOfMemory, KernelError):
        if problem.must_emulate:
            raise
        return None
    return encoded
