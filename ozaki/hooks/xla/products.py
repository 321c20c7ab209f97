"""Takes JAX's `dot_general`, to which all its products are lowered, as a batch of matrix products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from ozaki.api import call_plan, level3
from ozaki.arrays.jax_interception import Operation
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.layout import Device, Layout, Sizes
from ozaki.core.raw import Raw
from ozaki.core.settings import Settings
from ozaki.engine.placement import method_for, place
from ozaki.engine.problem import Problem
from ozaki.hooks.preload import notes
from ozaki.hooks.xla.routine import TYPES, Buffers, XlaRoutine, call_of, some_rows
from ozaki.planning import dispatch

CALLBACK_SECONDS = 400e-6  # The GPU stands idle for about so long around a callback.


class _Factor(NamedTuple):
    """Says how a product's operand becomes a batch of matrices, whose columns run along the inner axis."""

    shape: Sizes  # These are the members, the rows and the columns.
    axes: Sizes  # The operand's axes are merged in this order.
    is_transposed: bool  # This says that the input holds each member's transpose, which spares XLA a copy.

    @staticmethod
    def of(shape: Sizes, batched: Sizes, contracted: Sizes) -> "_Factor":
        """Returns the factor for an operand of this shape, which has these batch and contracted axes."""
        free = tuple(axis for axis in range(len(shape)) if axis not in (*batched, *contracted))
        sizes = tuple(math.prod(shape[axis] for axis in axes) for axes in (batched, free, contracted))
        is_transposed = len(shape) - 1 in free
        first, second = (contracted, free) if is_transposed else (free, contracted)
        return _Factor(sizes, (*batched, *first, *second), is_transposed)

    @property
    def stored_shape(self) -> Sizes:
        """The shape of the callback's input."""
        members, rows, columns = self.shape
        return (members, columns, rows) if self.is_transposed else self.shape


class DotGeneral(XlaRoutine):
    """A product, with any batch and contracted axes."""

    def __init__(self, operation: Operation) -> None:
        super().__init__(operation)
        contracted, batched = operation.parameters["dimension_numbers"]
        self._factors = [
            _Factor.of(operand.shape, batched[side], contracted[side])
            for side, operand in enumerate(operation.operands)
        ]
        (batch, m, k), (_, n, _) = (factor.shape for factor in self._factors)
        dtype = operation.results[0].dtype
        self.call = call_of("gemm", dtype, m, n, k, batch, m * n * k)
        self.outputs = [jax.ShapeDtypeStruct((batch, m, n), dtype)]

    @staticmethod
    def accepts(operation: Operation) -> bool:
        """Returns whether the product is computed in its result's type, to which no operand is rounded."""
        dtype, precision = operation.results[0].dtype, operation.parameters["precision"]
        types = [each.dtype for each in operation.operands]
        are_widened = all(x.kind in "biu" or (x.char in TYPES and np.can_cast(x, dtype)) for x in types)
        presets = jax.lax.DotAlgorithmPreset
        names_no_algorithm = precision in (None, presets.DEFAULT) or type(precision) is tuple
        asks_for_doubles = precision == presets.F64_F64_F64 and dtype == np.float64
        has_floats = any(each.char in TYPES for each in types)
        return are_widened and has_floats and (names_no_algorithm or asks_for_doubles)

    def _gemm(
        self, a: Raw, b: Raw, c: Raw, settings: Settings, execute: level3.Execute = call_plan.execute
    ) -> list[Problem] | None:
        """Calls `level3.gemm` for the callback's inputs and output."""
        left, right = self._factors
        a, b, c = (each.member(0) if self.call.batch == 1 else each for each in (a, b, c))
        return level3.gemm(
            1, a, b, 0, c, left.is_transposed, not right.is_transposed, settings, execute=execute
        )

    def why_passed_on(self, device: Device, settings: Settings) -> str | None:
        shapes = *(factor.stored_shape for factor in self._factors), self.outputs[0].shape
        a, b, c = (Raw(0, Layout.packed(shape, self.call.dtype, device), NUMPY) for shape in shapes)
        (problem,) = self._gemm(a, b, c, settings, execute=level3.problems) or []
        if problem.must_emulate:
            return None
        placement = place(problem)
        method, why = method_for(problem, placement)
        if method == "native" or not placement.profile:
            return notes.in_few_words(why)
        seconds = dispatch.estimates(placement.profile, problem.work, settings.accuracy)
        # XLA could have fused a transposition or a sum into its own product, and must now make that pass.
        overhead = CALLBACK_SECONDS + problem.work.bytes / placement.profile.bandwidth
        return notes.NATIVE_IS_FASTER if seconds[method] + overhead >= seconds["native"] else None

    def to_inputs(self, *operands: jax.Array) -> list[jax.Array]:
        return [
            operand.transpose(factor.axes).reshape(factor.stored_shape).astype(self.call.dtype)
            for operand, factor in zip(operands, self._factors, strict=True)
        ]

    def to_results(self, *outputs: jax.Array) -> list[jax.Array]:
        return [outputs[0].reshape(self.operation.results[0].shape)]

    def run(self, buffers: Buffers, settings: Settings) -> None:
        (a, b), (c,) = buffers.inputs, buffers.outputs
        self._gemm(a, b, c, settings)

    def sample(self, operands: Sequence[jax.Array], results: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return [
            some_rows(stored[0].T if factor.is_transposed else stored[0])
            for stored, factor in zip(self.to_inputs(*operands), self._factors, strict=True)
        ]
