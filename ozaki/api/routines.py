"""Expresses every Level 3 routine as one product: what its flags mean, and the steps that follow from them.

blas.py and level3.py both build their plans from these steps.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ozaki.api import labelled_axes
from ozaki.api.call_plan import CallData, PlanStep, Signature
from ozaki.core.job import Activation, Factor, Target
from ozaki.core.layout import DType, Layout
from ozaki.core.stack import Stack, Structure, Triangle
from ozaki.engine.problem import Problem


class Level3Routine(NamedTuple):
    """Describes a routine as c = alpha·op(a)·op(b) + beta·c, where b is a if the call has no b."""

    trans_a: int  # It is 0 for a itself, 1 for its transpose, and 2 for its conjugate transpose.
    trans_b: int
    triangle: Triangle | None = None  # Only this triangle of c is written.
    activation: Activation | None = None
    hermitian: bool = False  # The diagonal of c is made real.
    # It is True for a Hermitian update with beta = 1. If there is then no product to add, the BLAS leaves c
    # alone, even if its diagonal is not real.
    keeps_c: bool = False
    folded: bool = False  # The product's transpose is added too, or its adjoint if the update is Hermitian.
    structure: Structure | None = None  # It says that a is symmetric, Hermitian or triangular.
    side: int = 0  # With 1, the product is op(b)·op(a).


def rank_update(trans: int, lower: int, hermitian: bool, folded: bool, beta: complex) -> Level3Routine:
    """Returns the routine for `syrk` or `herk`, or with `folded` for `syr2k` or `her2k`."""
    transposition = 2 if hermitian else 1
    return Level3Routine(
        trans_a=transposition if trans else 0,
        trans_b=0 if trans else transposition,
        triangle=_triangle(lower),
        hermitian=hermitian,
        keeps_c=hermitian and beta == 1,
        folded=folded,
    )


def symmetric(side: int, lower: int, hermitian: bool) -> Level3Routine:
    """Returns the routine for `symm` or `hemm`."""
    structure = Structure("hermitian" if hermitian else "symmetric", _triangle(lower))
    return Level3Routine(trans_a=0, trans_b=0, structure=structure, side=side)


def triangular(side: int, lower: int, trans: int, unit: int) -> Level3Routine:
    """Returns the routine for `trmm`."""
    structure = Structure("unit" if unit else "triangular", _triangle(lower))
    return Level3Routine(trans_a=trans, trans_b=0, structure=structure, side=side)


def _triangle(lower: int) -> Triangle:
    """Returns the triangle that the flag `lower` selects."""
    return "lower" if lower else "upper"


def factors(
    layouts: dict[str, Layout], routine: Level3Routine, a_name: str = "a", b_name: str = "b"
) -> tuple[Stack, Stack]:
    """Returns the left and the right factor of the routine's product, both with their columns along k.

    Raises if the shapes of a, b and c do not fit.
    """
    a = operand_stack(a_name, layouts, routine.trans_a)._replace(structure=routine.structure)
    b = operand_stack(b_name if b_name in layouts else a_name, layouts, routine.trans_b)
    left = a.transposed() if routine.trans_a else a
    right = b if routine.trans_b else b.transposed()
    if routine.side:
        left, right = right.transposed(), left.transposed()

    a_shape = a.rows, a.columns
    b_shape = b.rows, b.columns
    if routine.structure and not a.rows == a.columns == left.columns == right.columns:
        raise ValueError(
            f"with side={routine.side} and b of shape {b_shape}, a must be square of order "
            f"{b.columns if routine.side else b.rows}, but has shape {a_shape}"
        )
    if routine.folded and a_shape != b_shape:
        raise ValueError(f"a and b must have the same shape, not {a_shape} and {b_shape}")
    if left.columns != right.columns:
        raise ValueError(
            f"cannot multiply shapes {a_shape} and {b_shape} with trans_a={routine.trans_a} and "
            f"trans_b={routine.trans_b}: the inner sizes {left.columns} and {right.columns} differ"
        )
    if "c" in layouts:
        c = operand_stack("c", layouts)
        shape = left.rows, right.rows
        if (c.rows, c.columns) != shape:
            raise ValueError(f"c has shape {layouts['c'].shape}, but the product has shape {shape}")
    return left, right


def steps(
    signature: Signature, routine: Level3Routine, dtype: DType, written: str, allocates: str | None = None
) -> Iterator[PlanStep]:
    """Yields the steps that compute the routine into the array named `written`.

    That name is "out" for a new array, which the last step allocates if `allocates` names it too. If only a
    triangle is computed, the array must hold c already.
    """
    layouts = signature.layouts
    scalars = signature.scalars
    left, right = factors(layouts, routine)
    out = operand_stack(written, layouts)
    multiplies = scalars.multiplies and left.layout.size > 0
    hermitian = routine.hermitian and dtype.kind == "c" and (multiplies or not routine.keeps_c)

    folded = routine.folded
    if folded and multiplies and signature.settings.accuracy == "exact" and (scalars.fused or not hermitian):
        # The sum a·bᵀ + b·aᵀ becomes the one product [a b]·[b a]ᵀ, so that it is rounded only once.
        inner_axis = 0 if routine.trans_a else 1
        yield _concatenation(signature, "a", "b", inner_axis)
        yield _concatenation(signature, "b", "a", inner_axis)
        left, right = factors(layouts, routine, "ab", "ba")
        folded = False

    if not scalars.adds:
        addend = None
    elif "addend" in layouts:
        addend = _broadcast_to(out, "addend", layouts["addend"])
    else:
        addend = out if routine.triangle else operand_stack("c", layouts)
    bias = _broadcast_to(out, "bias", layouts["bias"]) if "bias" in layouts else None
    epilogue = scalars.epilogue(hermitian)._replace(activation=routine.activation)
    problem = Problem(
        Factor(left),
        Factor(right),
        Target(out, addend, bias, epilogue),
        dtype,
        signature.settings,
        multiplies=multiplies,
        triangle=routine.triangle,
        column_major=not routine.triangle,
        is_new=written == "out",
        folded=folded,
    )
    yield PlanStep(problem, allocates)


def _broadcast_to(out: Stack, name: str, layout: Layout) -> Stack:
    """Returns the named array, of up to three axes, as a stack that is broadcast to the shape of `out`."""
    labels = "bmn"[3 - len(layout.shape) :]
    groups = "b" * len(out.batch_axes), "m", "n"
    sizes = {"b": out.count, "m": out.rows, "n": out.columns}
    return labelled_axes.stack_of(name, layout, labels, groups, sizes)


def _concatenation(signature: Signature, first: str, second: str, axis: int) -> PlanStep:
    """Returns a plan's step that joins two operands along an axis, into an array named `first + second`."""
    layouts = signature.layouts
    context = signature.context
    joined = first + second
    half = operand_stack("a", layouts)
    shape = (2 * half.rows, half.columns) if axis == 0 else (half.rows, 2 * half.columns)
    dtype = np.result_type(layouts[first].dtype, layouts[second].dtype)
    layouts[joined] = Layout.packed(shape, dtype, context.device, "C")

    def concatenate(call: CallData) -> None:
        """Copies each of the two operands into its half of the new array."""
        halves = context.xp.split(call.view(joined), 2, axis)
        for name, target in zip((first, second), halves, strict=True):
            context.assign(target, call.read(name, layouts[name]).reshape((half.rows, half.columns)))

    return PlanStep(concatenate, allocates=joined)


def operand_stack(name: str, layouts: dict[str, Layout], trans: int = 0) -> Stack:
    """Returns the named operand as a stack of matrices, which is conjugated if `trans` is 2.

    A scalar is a 1×1 matrix, and a vector is a column. If another operand is a stack, a single matrix is
    broadcast to all its members. Any transposition is left to the caller.
    """
    layout = layouts[name]
    batch_axes, matrix_axes = layout.axes[:-2], layout.axes[-2:]
    if not batch_axes and any(len(other.shape) > 2 for other in layouts.values()):
        batch_axes = (labelled_axes.MISSING_AXIS,)
    stack = Stack.of(name, layout, batch_axes, matrix_axes[:1], matrix_axes[1:])
    return stack._replace(conjugate=trans == 2 and layout.dtype.kind == "c")
