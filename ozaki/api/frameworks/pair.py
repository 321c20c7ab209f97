"""A contraction of two operands: what the PyTorch operator and the JAX primitive stand for."""

import os
import string
from collections.abc import Iterable
from typing import Any, NamedTuple

from ozaki.api import call_plan, contraction, network
from ozaki.api.call_plan import Signature
from ozaki.api.contraction import Contraction
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.cache import cached
from ozaki.core.context import Context
from ozaki.core.layout import Device, DType, Layout, Sizes
from ozaki.core.settings import Settings
from ozaki.engine import build, outcomes
from ozaki.engine.build import Setup
from ozaki.engine.placement import method_for, place
from ozaki.engine.problem import Problem, Scalars
from ozaki.engine.program import Program
from ozaki.report import Report

MOST_LABELS = 40  # of the 52 letters that both frameworks' einsum takes; each vmap needs one more


class Pair(NamedTuple):
    """alpha · einsum(f"{left},{right}->{out}"). No term repeats a letter, and no axis broadcasts."""

    left: str
    right: str
    out: str
    dtype: DType
    alpha: complex
    settings: Settings

    @property
    def subscripts(self) -> str:
        return f"{self.left},{self.right}->{self.out}"

    @property
    def has_buffer(self) -> bool:
        return not isinstance(self.settings.workspace, int | None)

    def check_storable(self) -> None:
        if self.has_buffer:
            raise ValueError("a traced or compiled product cannot keep a workspace buffer: give its size")

    def shape(self, a: Sizes, b: Sizes) -> Sizes:
        sizes = dict(zip(self.left + self.right, (*a, *b), strict=True))
        return tuple(sizes[letter] for letter in self.out)

    def batched(self, left_axis: int | None, right_axis: int | None) -> "Pair":
        """For operands that have one more axis there, which becomes the result's first."""
        new = next(letter for letter in string.ascii_letters if letter not in self.left + self.right)
        left, right = (
            term if axis is None else term[:axis] + new + term[axis:]
            for term, axis in ((self.left, left_axis), (self.right, right_axis))
        )
        return self._replace(left=left, right=right, out=new + self.out)

    def transposed(self, side: int) -> tuple["Pair", tuple[slice | None, ...]]:
        """The product that gives one operand's cotangent, with the result's in that operand's place.

        It lacks the axes that were summed in that operand alone. The index puts them back, of size 1.
        """
        own, other = (self.right, self.left) if side else (self.left, self.right)
        kept = "".join(letter for letter in own if letter in other + self.out)
        left, right = (other, self.out) if side else (self.out, other)
        index = tuple(slice(None) if letter in kept else None for letter in own)
        return self._replace(left=left, right=right, out=kept), index

    def run(self, a: Any, b: Any, out: Any = None) -> Any:
        """On arrays that nothing transforms."""
        planned = cached(_planned, *self[:4], tuple(a.shape), tuple(b.shape))
        values = {"0": a, "1": b} | ({} if out is None else {"out": out})
        return call_plan.execute(contraction.build_plan, planned, values, self.settings, self.alpha)

    def problems(self, a: Layout, b: Layout) -> list[Problem]:
        (context := Context()).device = a.device
        scalars = Scalars() if self.alpha == 1 else Scalars(*Scalars.kinds(self.alpha, 0, self.settings))
        signature = Signature({"0": a, "1": b}, NUMPY, context, scalars, self.settings)
        steps = contraction.build_plan(signature, _planned(*self[:4], a.shape, b.shape)).steps
        return [step.work for step in steps if isinstance(step.work, Problem)]


def letters(labels: Iterable[Any]) -> dict[Any, str]:
    if len(labels := dict.fromkeys(labels)) > MOST_LABELS:
        raise ValueError(f"under a transformation, a product may have at most {MOST_LABELS} indices")
    return dict(zip(labels, string.ascii_letters, strict=False))


def _planned(left: str, right: str, out: str, dtype: DType, *shapes: Sizes) -> Contraction:
    planned = network.plan((tuple(left), tuple(right)), tuple(out), shapes, False)

    def by_library(xp: Any, a: Any, b: Any) -> Any:
        return xp.einsum(f"{left},{right}->{out}", a, b)

    return Contraction(planned, by_library, dtype=dtype, casting="unsafe")


def _first_program(problem: Problem) -> Program[Setup]:
    placement, cap = place(problem), problem.settings.workspace
    workspace_limit = cap if isinstance(cap, int) else placement.workspace_limit
    return cached(build.first, problem, placement, (), False, True, False, workspace_limit)


def native_report(pair: Pair, a: Sizes, b: Sizes, device: Device) -> Report | None:
    """The report, if the framework may make the product itself, because shapes alone send it native.

    Both operands have the result's type. Only in double precision is a framework's product sure to keep
    its type's accuracy.
    """
    if pair.alpha != 1 or pair.dtype.char not in "dD" or not has_plain_blas(device):
        return None
    problems = pair.problems(*(Layout.packed(shape, pair.dtype, device) for shape in (a, b)))
    if not problems or problems[0].must_emulate or method_for(problems[0], place(problems[0]))[0] != "native":
        return None
    setup = _first_program(problems[0]).outcome
    return setup.native and outcomes.report_of(setup, setup.native, 0)


def has_plain_blas(device: Device) -> bool:
    """Not on a CPU, where XLA flushes subnormal numbers, nor where cuBLAS emulates or is sent here."""
    emulates = os.environ.get("CUBLAS_EMULATE_DOUBLE_PRECISION", "0") != "0"
    return device is not None and not emulates and "libozaki" not in os.environ.get("LD_PRELOAD", "")


def scratch_bytes(pair: Pair, a: Layout, b: Layout) -> int:
    """Enough for any budget that the first selection can name. Harder data may need more."""
    programs: list[Program[Any]] = []
    for problem in pair.problems(a, b):
        programs.append(first := _first_program(problem))
        setup, cap = first.outcome, problem.settings.workspace
        workspace_limit = cap if isinstance(cap, int) else setup.usual_limit
        for budget in setup.candidates.budgets if setup.candidates else ():
            programs.append(build.emulated(setup, setup.job, budget, False, None, False, workspace_limit))
    sizes = [
        (region.lasting, size) for each in programs for region, size in each.memory if not region.on_host
    ]
    return sum(size for lasting, size in sizes if lasting) + max((size for _, size in sizes), default=0)
