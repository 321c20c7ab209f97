"""A solver's operands without their data, with the checks that the solvers share."""

from typing import NamedTuple, TypeAlias

import numpy as np
import scipy

from ozaki.api.call_plan import Signature
from ozaki.core.layout import DType, Layout, Sizes, broadcast

# A result is declared by the name of the operand that holds it, or else by its type and one member's shape.
Declared: TypeAlias = str | tuple[Sizes, DType]


class Operands(NamedTuple):
    """A call's operands, by name. In `layouts`, a vector counts as a column."""

    signature: Signature
    layouts: dict[str, Layout]
    batch: Sizes
    # The caller lets the operands of these names be overwritten, and none shares memory with another operand.
    offered: tuple[str, ...] = ()

    @staticmethod
    def of(signature: Signature) -> "Operands":
        """Returns a signature's operands. Raises unless they hold numbers, and their batches broadcast."""
        layouts: dict[str, Layout] = {}
        batch: Sizes = ()
        for name, layout in signature.layouts.items():
            if layout.dtype.kind in "Om":
                raise ValueError(f"{name} must hold numbers, not {layout.dtype}: cast it")
            layouts[name] = with_axes(layout, 1 if name == "piv" and layout.shape else 2 - len(layout.shape))
            wider = broadcast(batch, layouts[name].shape[:-2])
            if wider is None:
                which = f"the batch of {name}, which has shape {layout.shape},"
                raise ValueError(f"{which} does not broadcast with {batch}")
            batch = wider
        return Operands(signature, layouts, batch)

    def shape(self, name: str) -> Sizes:
        """Returns an operand's shape as the caller gave it."""
        return self.signature.layouts[name].shape

    def order(self, name: str, side: int = 0) -> int:
        """Returns the order of a square operand. Any b must have as many rows, or with `side` columns."""
        *_, m, n = self.layouts[name].shape
        if m != n:
            raise ValueError(f"expected a square matrix, but {name} has shape {self.shape(name)}")
        if "b" in self.layouts and n != self.layouts["b"].shape[side - 2]:
            shapes = f"shapes of {name} {self.shape(name)} and b {self.shape('b')}"
            lines = "columns with side=1" if side else "rows"
            raise ValueError(f"{shapes} are incompatible: b needs {n} {lines}")
        return n

    def lapack_type(self) -> DType:
        """Returns the type that most of `scipy.linalg` computes in. Narrow integers give single precision."""
        dtypes = [layout.dtype for name, layout in self.layouts.items() if name != "piv"]
        if all(dtype.char in "fdFD" for dtype in dtypes):  # These need no rule of SciPy's, nor its import.
            return np.result_type(*dtypes)
        _prefix, dtype, _prefers_fortran = scipy.linalg.find_best_blas_type([np.empty(0, x) for x in dtypes])
        return dtype

    def may_overwrite(self, name: str, dtype: DType) -> bool:
        """Returns whether an operand is offered, and its own memory could hold a result of this type."""
        own = self.layouts[name]
        is_like_a_result = own.dtype == dtype and own.shape[:-2] == self.batch
        is_at_hand = name in self.offered and own.device == self.signature.context.device
        return is_at_hand and is_like_a_result and not own.overlaps_itself()

    def result_like(self, name: str, dtype: DType, least_axes: int = 0) -> Declared:
        """Declares a result with an operand's shape. It is the operand itself, if that may be overwritten."""
        shape = self.shape(name)[-2:]
        return name if self.may_overwrite(name, dtype) else (shape + (1,) * (least_axes - len(shape)), dtype)


def with_axes(layout: Layout, count: int) -> Layout:
    """Returns a layout with so many more axes of size 1 at its end."""
    strides = layout.strides + (layout.dtype.itemsize,) * count
    return layout._replace(shape=layout.shape + (1,) * count, strides=strides)
