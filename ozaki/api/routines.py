"""Every Level 3 routine as one product: what its flags mean, and the steps that follow from them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ozaki.api import call_plan
from ozaki.api.call_plan import CallData, PlanStep, Signature
from ozaki.core.job import Activation, Factor, Target
from ozaki.core.layout import DType, Layout
from ozaki.core.stack import Stack, Structure, Triangle
from ozaki.engine.problem import Problem


class Level3Routine(NamedTuple):
    """c = alpha·op(a)·op(b) + beta·c, where b is a if the call has no b."""

    trans_a: int  # 0, 1, or 2 for the conjugate transpose
    trans_b: int
    triangle: Triangle | None = None  # all that is written of c
    activation: Activation | None = None
    hermitian: bool = False  # c's diagonal is made real
    keeps_c: bool = False  # beta is 1: with nothing to add, the BLAS then leaves even an imaginary diagonal
    folded: bool = False  # the first term's transpose is added too, or its adjoint if Hermitian
    structure: Structure | None = None  # of a
    side: int = 0  # 1 for op(b)·op(a)


def of_rank(trans: int, lower: int, hermitian: bool, folded: bool, beta: complex) -> Level3Routine:
    flags = (1 + hermitian, 0) if trans else (0, 1 + hermitian)
    return Level3Routine(*flags, _triangle(lower), None, hermitian, hermitian and beta == 1, folded)


def symmetric(side: int, lower: int, hermitian: bool) -> Level3Routine:
    structure = Structure("hermitian" if hermitian else "symmetric", _triangle(lower))
    return Level3Routine(0, 0, structure=structure, side=side)


def triangular(side: int, lower: int, trans: int, unit: int) -> Level3Routine:
    return Level3Routine(
        trans, 0, structure=Structure("unit" if unit else "triangular", _triangle(lower)), side=side
    )


def _triangle(lower: int) -> Triangle:
    return "lower" if lower else "upper"


def factors(
    layouts: dict[str, Layout], routine: Level3Routine, names: tuple[str, str] = ("a", "b")
) -> list[Stack]:
    """The left and the right one, with their columns along k; or an error that names the shapes."""
    (trans_a, trans_b), names = routine[:2], names if names[1] in layouts else names[:1] * 2
    a, b = stack_of(names[0], layouts, trans_a), stack_of(names[1], layouts, trans_b)
    a, shapes = a._replace(structure=routine.structure), (a.whole.shape[1:], b.whole.shape[1:])
    left, right = a.transposed() if trans_a else a, b if trans_b else b.transposed()
    left, right = (right.transposed(), left.transposed()) if routine.side else (left, right)
    if routine.structure and not a.rows == a.columns == left.columns == right.columns:
        raise ValueError(
            f"with side={routine.side} and b of shape {shapes[1]}, a must be square of order "
            f"{shapes[1][routine.side]}, but has shape {shapes[0]}"
        )
    if routine.folded and shapes[0] != shapes[1]:
        raise ValueError(f"a and b must have the same shape, not {shapes[0]} and {shapes[1]}")
    if left.columns != right.columns:
        raise ValueError(
            f"cannot multiply shapes {shapes[0]} and {shapes[1]} with trans_a={trans_a} and "
            f"trans_b={trans_b}: the inner sizes {left.columns} and {right.columns} differ"
        )
    shape = left.rows, right.rows
    if "c" in layouts and stack_of("c", layouts).whole.shape[1:] != shape:
        raise ValueError(f"c has shape {layouts['c'].shape}, but the product has shape {shape}")
    return [left, right]


def steps(
    signature: Signature, routine: Level3Routine, dtype: DType, written: str, makes: str | None = None
) -> Iterator[PlanStep]:
    """The result goes to the array named `written`. If that is "out", a new one, a triangle's holds c."""
    layouts, _, _, scalars, settings = signature
    (left, right), out, triangle = factors(layouts, routine), stack_of(written, layouts), routine.triangle
    multiplies, folded = scalars.multiplies and left.layout.size > 0, routine.folded
    hermitian = routine.hermitian and dtype.kind == "c" and (multiplies or not routine.keeps_c)
    if folded and multiplies and settings.accuracy == "exact" and (scalars.fused or not hermitian):
        # One product of inner size 2k, so that the sum of the two is rounded once.
        yield from (_joined(signature, names, 0 if routine.trans_a else 1) for names in ("ab", "ba"))
        (left, right), folded = factors(layouts, routine, ("ab", "ba")), False

    def spread(name: str) -> Stack:
        term, sizes = "bmn"[3 - len(layouts[name].shape) :], dict(zip("bmn", out.whole.shape, strict=True))
        return call_plan.stack_of(name, layouts[name], term, ("b" * len(out.batch_axes), "m", "n"), sizes)

    addend = None
    if scalars.adds:
        addend = spread("addend") if "addend" in layouts else out if triangle else stack_of("c", layouts)
    epilogue = scalars.epilogue(hermitian)._replace(activation=routine.activation)
    stacks = (
        Factor(left),
        Factor(right),
        Target(out, addend, spread("bias") if "bias" in layouts else None, epilogue),
    )
    how = multiplies, triangle, not triangle
    yield PlanStep(Problem(*stacks, dtype, settings, *how, is_new=written == "out", folded=folded), makes)


def _joined(signature: Signature, names: str, axis: int) -> PlanStep:
    """Makes an array of both operands, one after the other along this axis."""
    shape = stack_of("a", signature.layouts).whole.shape[1:]
    dtype = np.result_type(*(signature.layouts[name].dtype for name in names))
    doubled = tuple(size << (number == axis) for number, size in enumerate(shape))
    signature.layouts[names] = Layout.packed(doubled, dtype, signature.context.device, "C")

    def join(call: CallData) -> None:
        for name, half in zip(names, signature.context.xp.split(call.view(names), 2, axis), strict=True):
            signature.context.assign(half, call.read(name, signature.layouts[name]).reshape(shape))

    return PlanStep(join, names)


def stack_of(name: str, layouts: dict[str, Layout], trans: int = 0) -> Stack:
    """A scalar is 1×1 and a vector is a column. Beside a stack, a matrix stands for each of its members."""
    axes = (layout := layouts[name]).axes
    batch = axes[:-2] or ((1, 0),) * any(len(each.shape) > 2 for each in layouts.values())
    stack = Stack.of(name, layout, batch, axes[-2:][:1], axes[-2:][1:])
    return stack._replace(conjugate=trans == 2 and layout.dtype.kind == "c")
