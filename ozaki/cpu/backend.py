"""The solvers' backend on the host: SciPy's BLAS and LAPACK, called on blocks where they lie."""

import contextlib
import ctypes
import functools
import itertools
from collections import deque
from collections.abc import Callable

import numpy as np

from ozaki.core import matrix
from ozaki.core.backend import (
    Backend,
    LapackArgument,
    NormRange,
    Vector,
    Workspace,
    members_of,
    trsm_arguments,
)
from ozaki.core.context import Bytes, address_of
from ozaki.core.layout import DType
from ozaki.core.matrix import Integers, Matrix
from ozaki.cpu.blas import TYPE_LETTERS, routine

_OPERATIONS = "NTC"
LARGEST_FOR_NUMPY = 16  # Up to this order, a loop in Python over a batch would cost more than its routines.


@functools.cache
def lapack_integer() -> DType:
    """Returns the type of LAPACK's integers, which has 64 bits in some builds of SciPy."""
    version = np.full(3, -1, np.int64)
    routine("lapack", "ilaver")(*(ctypes.c_void_p(address_of(version) + 8 * part) for part in range(3)))
    return np.dtype(np.int64 if version[0] >= 0 else np.int32)


@functools.cache
def _routine(name: str, dtype: DType) -> Callable[..., None]:
    """Returns SciPy's Fortran routine of this name, for a type."""
    return routine("blas" if name in ("trsm", "gemm") else "lapack", TYPE_LETTERS[dtype.char] + name)


def _by_reference(number: int) -> bytes:
    """Returns an integer as Fortran takes it. Little-endian bytes suit either width."""
    return number.to_bytes(8, "little", signed=True)


class HostBackend(Backend):
    """The backend that uses LAPACK, the BLAS and NumPy. `Backend` says what each method does."""

    @property
    def integer(self) -> DType:  # type: ignore[override]
        return lapack_integer()

    def lapack(self, name: str, *arguments: LapackArgument) -> None:
        for place, argument in enumerate(arguments):
            if isinstance(argument, Workspace):  # The routine is first asked how much it wants.
                before, after, wanted = arguments[:place], arguments[place + 1 :], self.empty(1, 1)
                self._call(name, 1, *before, Vector(wanted), -1, *after)
                work = self.empty(int(wanted.values.real.item()), 1)
                work.pitch = 0  # The members use it one after another.
                arguments = (*before, Vector(work), work.rows, *after)
        self._call(name, members_of(arguments), *arguments)

    def _call(self, name: str, members: int, *arguments: LapackArgument | bytes) -> None:
        """Calls a Fortran routine for so many members of its matrices, with no Python between the calls."""

        def addresses(first: int, pitch: int) -> object:
            return (
                ctypes.c_void_p(first)
                if members == 1
                else map(ctypes.c_void_p, itertools.count(first, pitch))
            )

        words: list[object] = []
        for each in arguments:
            if isinstance(each, Matrix):
                words += addresses(each.address, each.pitch), _by_reference(each.leading)
            elif isinstance(each, int):
                words.append(_by_reference(each))
            elif isinstance(each, Integers):
                words.append(addresses(each.address, each.count // members * each.dtype.itemsize))
            elif isinstance(each, Vector):
                words.append(addresses(each.column.address, each.column.pitch))
            else:
                words.append(each.encode() if isinstance(each, str) else each)
        if members == 1:
            _routine(name, self.dtype)(*words)
        else:
            columns = (each if isinstance(each, map) else itertools.repeat(each, members) for each in words)
            deque(map(_routine(name, self.dtype), *columns), maxlen=0)

    def gemm(self, beta: complex, c: Matrix, a: Matrix, b: Matrix) -> None:
        flags = _OPERATIONS[a.operation], _OPERATIONS[b.operation]
        self._call(
            "gemm", 1, *flags, c.rows, c.columns, a.columns, self.scalar(-1), a, b, self.scalar(beta), c
        )

    def trsm(self, alpha: complex, t: Matrix, b: Matrix, lower: bool, unit: bool) -> None:
        right, stored_lower, operation, m, n = trsm_arguments(t, b, lower)
        flags = (
            "R" if right else "L",
            "L" if stored_lower else "U",
            _OPERATIONS[operation],
            "U" if unit else "N",
        )
        self._call("trsm", b.members, *flags, m, n, self.scalar(alpha), t, b)

    def potrf(self, a: Matrix, infos: Integers) -> None:
        if a.members > 1 and a.rows <= LARGEST_FOR_NUMPY:
            with contextlib.suppress(np.linalg.LinAlgError):  # NumPy does not say which member failed.
                values, lower = (a if a.by_rows else a.T).values, np.tri(a.rows, dtype=bool)
                factors = np.linalg.cholesky(values, upper=not a.by_rows)
                np.copyto(values, factors, where=lower if a.by_rows else lower.T)
                infos.write(np.zeros(a.members, infos.dtype))
                return
        super().potrf(a, infos)

    def gesv(self, a: Matrix, b: Matrix) -> None:
        if a.rows <= LARGEST_FOR_NUMPY:
            with contextlib.suppress(np.linalg.LinAlgError), self.context.operations():
                b.values[...] = np.linalg.solve(a.values, b.values)
                return
        super().gesv(a, b)

    def swap_rows(self, a: Matrix, pivots: Integers, first: int, count: int, backwards: bool = False) -> None:
        self._call("laswp", a.members, a.columns, a, first + 1, first + count, pivots, -1 if backwards else 1)

    def clear_above(self, a: Matrix) -> None:
        if a.members > 1 and a.rows <= LARGEST_FOR_NUMPY:
            super().clear_above(a)
            return
        order, zero = a.rows - 1, self.scalar(0)
        self._call("laset", a.members, "L" if a.by_rows else "U", order, order, zero, zero, a[:order, 1:])

    def copy(self, source: Matrix, target: Matrix, lower_only: bool = False) -> None:
        np.copyto(
            target.values, source.values, where=not lower_only or np.tri(source.rows, source.columns, 0, bool)
        )

    def copy_integers(self, source: Integers, target: Integers, shift: int = 0) -> None:
        given, result = (
            np.frombuffer(Bytes.from_address(x.address), x.dtype, x.count) for x in (source, target)
        )
        np.add(given, shift, out=result)

    def start_norm_range(self, a: Matrix) -> Callable[[], NormRange]:
        if a.rows == 1 and self.dtype.kind == "f":  # Nothing need be summed, so nothing can overflow.
            magnitudes = abs(a.values)
            least, greatest = float(magnitudes.min()), float(magnitudes.max())
            return lambda: NormRange(least, greatest if greatest < np.inf else np.nan)
        return super().start_norm_range(a)

    def are_finite(self, *matrices: Matrix) -> bool:
        for a in matrices:
            values = a.values
            parts = (values,) if values.nbytes <= matrix.STRIP_BYTES else values if a.by_rows else values.T
            if not all(np.isfinite(part).all() for part in parts):
                return False
        return True
