"""Takes a call of a public decomposition from its operands to its results.

An ordinary matrix on which we gain nothing goes straight to the library. Any other gets the function's
careful way, which scales it if need be and may try our method.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ozaki.arrays.adapters import raw_of
from ozaki.core.backend import Backend
from ozaki.core.layout import Array, DType, Layout, Sizes
from ozaki.core.matrix import Matrix
from ozaki.core.observers import observed
from ozaki.core.raw import Raw
from ozaki.linalg import algebra
from ozaki.linalg import task as tasks
from ozaki.linalg.call import SolverCall
from ozaki.linalg.decomposition import NARROWING, Decomposition, Found, NotFinite, ignoring_flags
from ozaki.linalg.operands import Operands
from ozaki.linalg.scaling import Moderate

# One of the results as it is computed: a matrix on the device, or an array there or on the host.
Part: TypeAlias = Matrix | Array


def matrix_shape(operands: Operands, name: str = "a") -> tuple[int, int]:
    """Returns an operand's rows and columns, or raises SciPy's error if it is not a matrix or a batch."""
    shape = operands.shape(name)
    if len(shape) < 2:
        raise ValueError(f"expected a matrix, a 2-D array, but {name} has shape {shape}")
    return shape[-2], shape[-1]


class Result(NamedTuple):
    """One of a function's results, for one member of a batch."""

    shape: Sizes
    dtype: DType
    is_unitary: bool = False  # For an empty matrix, such a result is the identity, and any other is zero.


class _Router(NamedTuple):
    """Chooses between a function's two ways. `run` describes the fields."""

    task: Decomposition
    results: Sequence[Result]
    check_finite: bool
    carefully: Callable[..., Sequence[Part]]
    plainly: Callable[..., Sequence[Part] | None]
    columns_matter: bool

    def parts(self, backend: Backend, operands: Sequence[Raw], lacks_memory: bool) -> Sequence[Part] | None:
        """Returns the results, or None for a batch whose members must be taken one at a time."""
        if not self.task.order:
            return [_filled(result, 0) for result in self.results]
        matrices = [backend.view(raw) or backend.load(raw) for raw in operands]
        are_ordinary = [self.is_ordinary(matrix) for matrix in matrices]
        if all(are_ordinary) and (lacks_memory or not self.task.leaf_on(backend)):
            with observed(self.task, backend.context, backend.settings), backend.context.operations():
                if (parts := self.plainly(*matrices)) is not None:
                    return parts
        try:
            return self.carefully(*matrices) if matrices[0].members == 1 else None
        except NotFinite:
            return [_filled(result, np.nan) for result in self.results]

    def is_ordinary(self, a: Matrix) -> bool:
        """Returns whether a matrix or a batch is finite and needs no scaling. This does `check_finite`."""
        norms, moderate = a.backend.start_norm_range(a)(), Moderate.of(self.task.dtype, NARROWING)
        if self.check_finite and math.isnan(norms.greatest):
            raise ValueError("array must not contain infs or NaNs")
        if moderate.bounds.covers(norms):
            return True
        if self.columns_matter or not norms.greatest <= moderate.bounds.greatest:
            return False
        # Some columns are tiny or zero, which matters only if they make up a whole matrix.
        if a.members == 1:
            return norms.greatest >= moderate.bounds.least
        return not moderate.are_extreme(a.backend.one_norms(a)).any()


@ignoring_flags
def run(
    call: SolverCall,
    results: Sequence[Result],
    check_finite: bool,
    carefully: Callable[..., Sequence[Part]],
    plainly: Callable[..., Sequence[Part] | None],
    in_batches: bool = True,
    columns_matter: bool = False,
) -> list[Array]:
    """Computes a public function's results, and returns them as the caller's kind of array.

    Both functions get the operands as matrices, which they must not change. `carefully` takes any one member.
    `plainly` calls the library, or returns None if that will not do. With `in_batches`, it may get many small
    members at once. It gets only operands that need no scaling, as a whole or, if `columns_matter`, in any
    column.
    """
    assert isinstance(call.task, Decomposition)
    router = _Router(call.task, results, check_finite, carefully, plainly, columns_matter)
    return _run_batch(call, router, in_batches) if call.operands.batch else _run_one(call, router)


def _run_one(call: SolverCall, router: _Router) -> list[Array]:
    """Does `run` for operands that are not batches. The results are allocated only once they are known."""
    delivered: list[Array] = []

    def deliver(backend: Backend, lacks_memory: bool) -> None:
        parts = router.parts(backend, [*call.inputs.values()], lacks_memory)
        delivered[:] = [_delivered(call, backend, part) for part in parts or ()]

    tasks.run(call.task, call.library, call.context, call.settings, lambda on: _sparing_memory(deliver, on))
    return delivered


def _run_batch(call: SolverCall, router: _Router, in_batches: bool) -> list[Array]:
    """Does `run` for a batch."""
    # `call.run` does nothing if the first result is empty, so any empty ones are declared last.
    numbers = sorted(range(len(router.results)), key=lambda number: 0 in router.results[number].shape)
    declared = [(router.results[number].shape, router.results[number].dtype) for number in numbers]

    def fill(backend: Backend, *raws: Raw) -> None:
        homes, operands = raws[: len(numbers)], raws[len(numbers) :]
        parts = _sparing_memory(lambda on, lacks_memory: router.parts(on, operands, lacks_memory), backend)
        if parts is None:
            for member in range(homes[0].shape[0]):
                fill(backend, *(raw.member(member) for raw in raws))
        else:
            for number, home in zip(numbers, homes, strict=True):
                _store(backend, parts[number], home)

    arrays = call.run(fill, declared, in_batches and bool(call.task.order))
    return [arrays[numbers.index(number)] for number in range(len(numbers))]


def _sparing_memory(work: Callable[[Backend, bool], Found], backend: Backend) -> Found:
    """Returns `work(backend, False)`, or if memory runs out `work(backend, True)`, which should need less."""
    with contextlib.suppress(MemoryError):
        return work(backend, False)
    backend.context.release()
    return work(backend, True)


def _filled(result: Result, value: float) -> Array:
    """Returns a result on the host that holds only NaN, or that is right for an empty matrix."""
    if result.is_unitary and not value:
        return np.eye(*result.shape, dtype=result.dtype)
    if result.dtype.kind == "i":  # These are pivots, which then move nothing.
        return np.arange(*result.shape, dtype=result.dtype)
    return np.full(result.shape, value, result.dtype)


def _store(backend: Backend, part: Part, home: Raw) -> None:
    """Writes a part to the memory of its result, in which a vector counts as a column."""
    if not home.layout.size:
        return
    if isinstance(part, Matrix):
        backend.store(algebra.explicit(part) if part.conjugate else part, home)
        return
    array = part if part.ndim == len(home.shape) else part[..., None]
    if target := backend.view(home):
        backend.assign(target, raw_of(array))
    else:
        backend.copy_array(raw_of(array), home)


def _delivered(call: SolverCall, backend: Backend, part: Part) -> Array:
    """Returns a part as the caller's kind of array. A library's own result of that kind is not copied."""
    library, device = call.library, call.context.device
    if isinstance(part, Matrix):
        shape, dtype = (part.rows, part.columns), backend.dtype
    elif library.namespace is None and isinstance(part, np.ndarray) == (device is None):
        return part
    else:
        shape, dtype = part.shape, part.dtype
    order = "C" if library.row_major else "F"
    layout = Layout.packed(shape, dtype, device, order)
    address, array = library.empty(layout, order)
    _store(backend, part, Raw(address, Layout.packed((*shape, 1)[:2], dtype, device, order), library))
    return library.deliver(array, layout)
