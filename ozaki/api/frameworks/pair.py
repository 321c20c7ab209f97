"""A contraction of two operands, which is what the PyTorch operator and the JAX primitive compute."""

import string
from collections.abc import Iterable
from types import ModuleType
from typing import NamedTuple

from ozaki.api import call_plan, contraction, network
from ozaki.api.call_plan import Signature
from ozaki.api.contraction import Contraction
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.cache import cached
from ozaki.core.context import Context
from ozaki.core.layout import Array, DType, Layout, Sizes
from ozaki.core.settings import Settings
from ozaki.engine.problem import Problem, Scalars

MOST_LABELS = 40  # Both frameworks' `einsum` takes 52 letters, and each `vmap` needs one more of them.


class Pair(NamedTuple):
    """Stands for alpha·einsum(f"{left},{right}->{out}", a, b), with a result of type `dtype`.

    No operand repeats a letter, and no axis broadcasts.
    """

    left: str
    right: str
    out: str
    dtype: DType
    alpha: complex
    settings: Settings

    @property
    def subscripts(self) -> str:
        """Returns the product in the notation of `einsum`."""
        return f"{self.left},{self.right}->{self.out}"

    @property
    def has_buffer(self) -> bool:
        """Returns whether the workspace is a buffer of the caller's, and not a number of bytes or None."""
        return not isinstance(self.settings.workspace, int | None)

    def check_storable(self) -> None:
        """Raises if the product has a workspace buffer, which a traced or compiled program cannot keep."""
        if self.has_buffer:
            raise ValueError("a traced or compiled product cannot keep a workspace buffer: give its size")

    def result_shape(self, a: Sizes, b: Sizes) -> Sizes:
        """Returns the shape of the result, for operands of these shapes."""
        sizes = dict(zip(self.left + self.right, (*a, *b), strict=True))
        return tuple(sizes[letter] for letter in self.out)

    def batched(self, left_axis: int | None, right_axis: int | None) -> "Pair":
        """Returns the product for operands that have a batch axis at these positions, as under `vmap`.

        An operand with None has no such axis. The batch becomes the result's first axis.
        """
        batch = next(letter for letter in string.ascii_letters if letter not in self.left + self.right)

        def with_batch(letters: str, axis: int | None) -> str:
            """Returns an operand's letters with the batch's letter inserted at this axis, if it has one."""
            return letters if axis is None else letters[:axis] + batch + letters[axis:]

        return self._replace(
            left=with_batch(self.left, left_axis),
            right=with_batch(self.right, right_axis),
            out=batch + self.out,
        )

    def transposed(self, side: int) -> tuple["Pair", tuple[slice | None, ...]]:
        """Returns the product that gives the cotangent of operand `side` (0 or 1), and an index for it.

        That product takes the result's cotangent in the operand's place. It lacks the axes that were summed
        in that operand alone, and the index puts them back with size 1.
        """
        own, other = (self.right, self.left) if side else (self.left, self.right)
        kept = "".join(letter for letter in own if letter in other + self.out)
        left, right = (other, self.out) if side else (self.out, other)
        index = tuple(slice(None) if letter in kept else None for letter in own)
        return self._replace(left=left, right=right, out=kept), index

    def run(self, a: Array, b: Array, out: Array | None = None) -> Array:
        """Computes the product of arrays that nothing transforms. Returns it, or None if `out` is given."""
        planned = cached(
            _contraction, self.left, self.right, self.out, self.dtype, tuple(a.shape), tuple(b.shape)
        )
        values = {"0": a, "1": b}
        if out is not None:
            values["out"] = out
        return call_plan.execute(contraction.build_plan, planned, values, self.settings, self.alpha)

    def problems(self, a: Layout, b: Layout) -> list[Problem]:
        """Returns the problems that `run` would give the engine for operands with these layouts."""
        context = Context()  # Nothing will run, so the context need only name the device.
        context.device = a.device
        scalars = Scalars() if self.alpha == 1 else Scalars(*Scalars.kinds(self.alpha, 0, self.settings))
        signature = Signature({"0": a, "1": b}, NUMPY, context, scalars, self.settings)
        planned = _contraction(self.left, self.right, self.out, self.dtype, a.shape, b.shape)
        steps = contraction.build_plan(signature, planned).steps
        return [step.work for step in steps if isinstance(step.work, Problem)]


def assign_letters(labels: Iterable[str]) -> dict[str, str]:
    """Returns a letter of `einsum` for each distinct label, in order. Raises if there are too many labels."""
    distinct = dict.fromkeys(labels)
    if len(distinct) > MOST_LABELS:
        raise ValueError(f"under a transformation, a product may have at most {MOST_LABELS} indices")
    return dict(zip(distinct, string.ascii_letters, strict=False))


def spelled(labels: Iterable[str], letters: dict[str, str]) -> str:
    """Returns a tensor's subscripts, given its labels and the letters that `assign_letters` chose."""
    return "".join(letters[label] for label in labels)


def _contraction(left: str, right: str, out: str, dtype: DType, a: Sizes, b: Sizes) -> Contraction:
    """Returns the contraction with these subscripts and this type, for operands of shapes `a` and `b`."""
    planned = network.plan((tuple(left), tuple(right)), tuple(out), (a, b), optimize=False)

    def by_library(xp: ModuleType, x: Array, y: Array) -> Array:
        """Has the array library `xp` do the contraction itself."""
        return xp.einsum(f"{left},{right}->{out}", x, y)

    return Contraction(planned, by_library, dtype=dtype, casting="unsafe")
