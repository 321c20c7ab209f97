"""Takes JAX's factorizations and triangular solves, each with JAX's conventions for it."""

import abc
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, cast

import jax
import jax.numpy as jnp

from ozaki.arrays.jax_interception import Operation
from ozaki.core.backend import Backend
from ozaki.core.cache import cached
from ozaki.core.context import Context
from ozaki.core.layout import Array, Device, Layout, Sizes
from ozaki.core.library import Library
from ozaki.core.matrix import Matrix
from ozaki.core.raw import Raw
from ozaki.core.settings import Settings
from ozaki.engine.placement import card_of
from ozaki.hooks.preload import decompositions, handling, notes
from ozaki.hooks.preload.decompositions import Results
from ozaki.hooks.preload.estimates import Call
from ozaki.hooks.preload.routines import SvdJob
from ozaki.hooks.xla.routine import Buffers, XlaRoutine, call_of, some_rows
from ozaki.linalg import algebra, entries, getrf, potrf
from ozaki.linalg import task as tasks
from ozaki.linalg.geqrf import Orgqr
from ozaki.linalg.task import Task
from ozaki.linalg.trsm import Triangular
from ozaki.planning import dispatch

# One member after another beats a batched routine only if each one's products take so long natively.
LEAST_MEMBER_SECONDS = 4e-3
LARGEST_JACOBI = 1024  # Up to this size, JAX's SVD on a GPU is Jacobi's by default, and beyond it gesvd.


class Solver(XlaRoutine):
    """A routine of LAPACK's. Its inputs and outputs are batches of matrices that lie by columns.

    A vector counts as a matrix of one column. The members are computed one after another.
    """

    # This says that JAX computes all the members of a batch at once, however large they are.
    is_batched_by_jax: ClassVar[bool] = False

    def __init__(self, operation: Operation) -> None:
        super().__init__(operation)
        *batch, rows, columns = operation.operands[0].shape
        self._batch = tuple(batch)
        routine, m, n, k, multiply_adds = self.sizes(rows, columns)
        self.call = call_of(routine, operation.operands[0].dtype, m, n, k, math.prod(batch), multiply_adds)
        self.outputs = [jax.ShapeDtypeStruct(self._stored(x.shape), x.dtype) for x in operation.results]

    @abc.abstractmethod
    def sizes(self, rows: int, columns: int) -> tuple[str, int, int, int, float]:
        """Returns the routine's name, m, n, k and multiply-adds, given its first operand's shape.

        They are those of its row in preload/routines.py.
        """

    @functools.cached_property
    def member(self) -> Call:
        """The call for one member."""
        return self.call._replace(batch=1, multiply_adds=self.call.multiply_adds / self.call.batch)

    @functools.cached_property
    def task(self) -> Task:
        """The task of one member."""
        return self.member.task

    @property
    def library_calls(self) -> tuple[int, Call]:
        return (1, self.call) if self.is_batched_by_jax else (self.call.batch, self.member)

    def _stored(self, shape: Sizes) -> Sizes:
        """Returns the shape of the row-major array in which a batch of this shape lies by columns."""
        rows, columns = (*shape[len(self._batch) :], 1)[:2]
        return self.call.batch, columns, rows

    def _by_columns(self, array: jax.Array) -> jax.Array:
        """Returns an operand or a result as an input or an output."""
        members, columns, rows = self._stored(array.shape)
        return array.reshape(members, rows, columns).swapaxes(1, 2)

    def why_passed_on(self, device: Device, settings: Settings) -> str | None:
        gains = handling.is_worth_catching(self.task, device, settings)
        is_batched = self.is_batched_by_jax and self.call.batch > 1
        if gains and is_batched and not tasks.must_emulate(self.call.dtype, settings):
            profile = card_of(cast(int, device), settings).profile
            gains = dispatch.native_seconds(profile, self.task.as_product) >= LEAST_MEMBER_SECONDS
        return None if gains else notes.why_library_is_faster(self.call)

    def to_inputs(self, *operands: jax.Array) -> list[jax.Array]:
        return [self._by_columns(each) for each in operands]

    def to_results(self, *outputs: jax.Array) -> list[jax.Array]:
        return _in_shapes(outputs, self.operation.results)

    def _members(self, arrays: Sequence[Raw]) -> Iterator[list[Raw]]:
        """Yields each member's matrices among these inputs and outputs."""
        for number in range(self.call.batch):
            yield [each.member(number).transposed() for each in arrays]


class Recursion(Solver):
    """A routine that halves its matrix in place. On a GPU, a repeated call runs from a trace."""

    @abc.abstractmethod
    def solve(self, backend: Backend, *matrices: Raw) -> None:
        """Computes one member, given its inputs and then its outputs."""

    def run(self, buffers: Buffers, settings: Settings) -> None:
        arrays, library, task = (*buffers.inputs, *buffers.outputs), buffers.library, self.task
        run_task = functools.partial(tasks.run, task, library, buffers.context, settings)
        run_task(functools.partial(tasks.recursion_leaf, task))  # This loads the kernels, which could fail.
        buffers.is_spoiled = self.overwritten is not None
        if buffers.context.device is None:
            run_task(functools.partial(self._solve_each, arrays))
        else:
            replay = cached(self._replay, library, buffers.context, settings, *(x.layout for x in arrays))
            replay([each.address for each in arrays], ())

    def _solve_each(self, arrays: Sequence[Raw], backend: Backend) -> None:
        """Computes every member of these inputs and outputs."""
        for matrices in self._members(arrays):
            self.solve(backend, *matrices)

    def _replay(
        self, library: Library, context: Context, settings: Settings, *layouts: Layout
    ) -> Callable[[list[int], tuple[()]], object]:
        """Returns the function that computes the call on a GPU, given the addresses and no scalars."""
        from ozaki.cuda.replay import Replay

        def work(addresses: Sequence[int], _scalars: object, backend: Backend) -> None:
            self._solve_each([Raw(*each, library) for each in zip(addresses, layouts, strict=True)], backend)

        run_task = functools.partial(tasks.run, self.task, library, settings=settings)
        return Replay(context, run_task, work, results=(), overwrites=True, is_counted=True).run


class Cholesky(Recursion):
    """Cholesky's factorization of the lower triangle. A member that is not definite becomes all NaN."""

    overwritten, is_batched_by_jax = 0, True

    def sizes(self, rows: int, columns: int) -> tuple[str, int, int, int, float]:
        return "potrf", rows, rows, rows, rows**3 / 6

    def solve(self, backend: Backend, *matrices: Raw) -> None:
        _, a = matrices
        matrix = backend.load(a, a)
        if potrf.factor(matrix).any():
            nan = complex(math.nan, math.nan) if backend.dtype.kind == "c" else math.nan
            backend.compute(entries.fill, matrix, nan)
        backend.store(matrix, a)


class TriangularSolve(Recursion):
    """A solve with a triangle on either side, which may be transposed, conjugated, or both."""

    overwritten, is_batched_by_jax = 1, True

    @staticmethod
    def accepts(operation: Operation) -> bool:
        a, b = operation.operands
        return a.dtype == b.dtype and a.shape[:-2] == b.shape[:-2]

    def sizes(self, rows: int, columns: int) -> tuple[str, int, int, int, float]:
        m, n = self.operation.operands[1].shape[-2:]
        return "trsm", m, n, rows, m * n * rows / 2

    def _is_transposed(self) -> bool:
        """Returns whether the triangle is transposed, once the solve is written with it on the left."""
        return bool(self.operation.parameters["transpose_a"]) == bool(self.operation.parameters["left_side"])

    def solve(self, backend: Backend, *matrices: Raw) -> None:
        (a, _, b), flags = matrices, self.operation.parameters
        # XLA may give one buffer for both operands, and then the triangle must be copied out of the way.
        matrix, x = backend.load(a, None if a.address == b.address else a), backend.load(b, b)
        triangle = Triangular(matrix, bool(flags["lower"]), bool(flags["unit_diagonal"])).checked()
        triangle = triangle.H.T if flags["conjugate_a"] else triangle
        (triangle.T if self._is_transposed() else triangle).solve(x if flags["left_side"] else x.T)
        backend.store(x, b)

    def sample(self, operands: Sequence[jax.Array], results: Sequence[jax.Array]) -> Sequence[jax.Array]:
        flags, half = self.operation.parameters, self.call.k // 2
        a, x = _first_member(operands[0]), _first_member(results[0])
        a, x = a.T if self._is_transposed() else a, x.T if flags["left_side"] else x
        is_lower = bool(flags["lower"]) != self._is_transposed()
        one, two = (slice(half), slice(half, None))[:: 1 if is_lower else -1]
        return some_rows(a[two, one]), some_rows(x[:, one])


class Lu(Recursion):
    """LU with partial pivoting. Its pivots count from 0, and a singular matrix is no failure.

    The input stays whole and lies by rows, since a matrix with an extreme pivot is factored a second time.
    """

    def __init__(self, operation: Operation) -> None:
        super().__init__(operation)
        del self.outputs[-1]  # JAX finds the permutation from the pivots.

    def sizes(self, rows: int, columns: int) -> tuple[str, int, int, int, float]:
        order = min(rows, columns)
        return "getrf", rows, columns, order, rows * columns * order / 3

    def to_inputs(self, *operands: jax.Array) -> list[jax.Array]:
        return [operands[0].reshape(self.call.batch, self.call.m, self.call.n)]

    def solve(self, backend: Backend, *matrices: Raw) -> None:
        transposed, lu, pivots = matrices
        a = transposed.transposed()
        factored = getrf.factor(backend.load(a, lu, by_columns=True), a)
        backend.store(factored.matrix, lu)
        backend.store_integers(factored.pivots, pivots, -1)

    def to_results(self, *outputs: jax.Array) -> list[jax.Array]:
        factors, pivots = super().to_results(*outputs)
        return [factors, pivots, jax.lax.linalg.lu_pivots_to_permutation(pivots, self.call.m)]

    def sample(self, operands: Sequence[jax.Array], results: Sequence[jax.Array]) -> Sequence[jax.Array]:
        factors, half = _first_member(results[0]), self.call.k // 2
        return some_rows(factors[half:, :half]), some_rows(factors[:half, half:].T)


class Decomposition(Solver):
    """A routine that may be passed on to JAX as the program runs: for a NaN, say, or for lack of memory.

    So it writes nothing until it has every member's results.
    """

    names: ClassVar[tuple[str, ...]]  # These are LAPACK's names for the outputs.

    @abc.abstractmethod
    def decompose(self, backend: Backend, *inputs: Raw) -> Results:
        """Returns one member's outputs by their names."""

    def run(self, buffers: Buffers, settings: Settings) -> None:
        work = functools.partial(self._decompose_each, buffers)
        tasks.run(self.task, buffers.library, buffers.context, settings, work)

    def _decompose_each(self, buffers: Buffers, backend: Backend) -> None:
        """Computes every member, and then stores the results."""
        count, pending = len(buffers.inputs), []
        for member in self._members((*buffers.inputs, *buffers.outputs)):
            found = self.decompose(backend, *member[:count])
            for name, output in zip(self.names, member[count:], strict=False):
                part = found[name]
                if isinstance(part, Matrix) and part.conjugate:
                    part = algebra.explicit(part)
                pending.append((part, output))
        buffers.is_spoiled = self.overwritten is not None
        for part, output in pending:
            if isinstance(part, Matrix):
                backend.store(part, output)
            else:
                backend.store_integers(part, output)

    def by_jax(self, *inputs: jax.Array) -> list[jax.Array]:
        """Returns the callback's outputs as JAX's own routine computes them."""
        results = self.operation.by_jax(*_in_shapes(inputs, self.operation.operands))
        return [self._by_columns(each) for each in results]


class Geqrf(Decomposition):
    """The first half of JAX's QR, which gives R and the reflectors, with LAPACK's signs."""

    names, overwritten = ("a", "tau"), 0

    def sizes(self, rows: int, columns: int) -> tuple[str, int, int, int, float]:
        order = min(rows, columns)
        return "geqrf", rows, columns, order, rows * columns * order - order**3 / 3

    def decompose(self, backend: Backend, *inputs: Raw) -> Results:
        return decompositions.reflectors(backend, *inputs)


class HouseholderProduct(Decomposition):
    """The second half of JAX's QR, which forms Q from the reflectors."""

    names, overwritten = ("a",), 0

    def sizes(self, rows: int, columns: int) -> tuple[str, int, int, int, float]:
        count = self.operation.operands[1].shape[-1]
        multiply_adds = 2 * rows * columns * count + 2 * count**3 / 3 - (rows + columns) * count**2
        return "orgqr", rows, columns, count, multiply_adds

    @functools.cached_property
    def task(self) -> Task:
        return Orgqr(self.call.m, self.call.k, self.call.dtype)  # Its gain follows from the reflectors.

    def decompose(self, backend: Backend, *inputs: Raw) -> Results:
        return decompositions.explicit_q(backend, *inputs)


class Svd(Decomposition):
    """The SVD. Where JAX would call gesvd, a graded matrix is passed on, as it is for a caught gesvd."""

    names = "s", "u", "v"

    def sizes(self, rows: int, columns: int) -> tuple[str, int, int, int, float]:
        algorithm = getattr(self.operation.parameters.get("algorithm"), "name", "DEFAULT")
        if algorithm == "QR":
            routine = "gesvd"
        elif self.operation.platform == "cpu":
            routine = "gesdd"
        else:
            routine = "gesvd" if algorithm == "DEFAULT" and max(rows, columns) > LARGEST_JACOBI else "gesvdj"
        order = min(rows, columns)
        if self.operation.parameters["compute_uv"]:
            return routine, rows, columns, order, 3 * rows * columns * order + 2 * order**3
        return routine, rows, columns, order, 2 * rows * columns * order - 2 * order**3 / 3

    def decompose(self, backend: Backend, *inputs: Raw) -> Results:
        (a,), flags = inputs, self.operation.parameters
        with_vectors = SvdJob.ALL if flags["full_matrices"] else SvdJob.SOME
        job = with_vectors if flags["compute_uv"] else SvdJob.NO_VECTORS
        if self.call.routine == "gesvd":
            return decompositions.svd_by_two_jobs(backend, a, job, job)
        return decompositions.svd_by_one_job(backend, a, job)


class Eigh(Decomposition):
    """The Hermitian eigenproblem of one triangle. As in JAX, the eigenvalues always ascend."""

    names, overwritten = ("a", "w"), 0

    def sizes(self, rows: int, columns: int) -> tuple[str, int, int, int, float]:
        return "syevd", rows, rows, rows, 7 * rows**3 / 3

    def decompose(self, backend: Backend, *inputs: Raw) -> Results:
        (a,) = inputs
        return decompositions.eigenpairs(backend, a, vectors=True, lower=self.operation.parameters["lower"])


def _in_shapes(stored: Sequence[jax.Array], like: Sequence[Array]) -> list[jax.Array]:
    """Returns a solver's inputs or outputs in the shapes of its operands or results."""
    return [each.swapaxes(1, 2).reshape(other.shape) for each, other in zip(stored, like, strict=False)]


def _first_member(batch: jax.Array) -> jax.Array:
    """Returns the first matrix of a batch that may have any number of axes."""
    return jnp.reshape(batch, (-1, *batch.shape[-2:]))[0]
