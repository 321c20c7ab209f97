"""The solvers' backend on the host: SciPy's BLAS and LAPACK, called on blocks where they lie."""

import contextlib
import ctypes
import functools
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cython_blas, cython_lapack

from ozaki.core.context import address_of
from ozaki.core.layout import DType
from ozaki.cpu.blas import TYPE_LETTERS, routine
from ozaki.linalg.backend import Backend, Integers, trsm_arguments
from ozaki.linalg.copies import STRIP_BYTES
from ozaki.linalg.matrix import Matrix

_OPERATIONS = b"N", b"T", b"C"
LARGEST_FOR_NUMPY = 16  # Up to this order, a loop in Python over a batch would cost more than its routines.


@functools.cache
def lapack_integer() -> DType:
    """Returns the type of LAPACK's integers, which has 64 bits in some builds of SciPy."""
    version = np.full(3, -1, np.int64)
    routine(cython_lapack, "ilaver")(*(ctypes.c_void_p(address_of(version) + 8 * part) for part in range(3)))
    return np.dtype(np.int64 if version[0] >= 0 else np.int32)


class _PerMember(NamedTuple):
    """An argument that lies further on in memory for each member of a batch."""

    address: int
    pitch: int


@functools.cache
def _routine(name: str, dtype: DType) -> Callable[..., None]:
    return routine(
        cython_blas if name in ("trsm", "gemm") else cython_lapack, TYPE_LETTERS[dtype.char] + name
    )


class Host(Backend):
    @property
    def integer(self) -> DType:  # type: ignore[override]
        return lapack_integer()

    def _call(self, name: str, members: int, *arguments: Matrix | _PerMember | int | bytes) -> None:
        """Calls a routine for each member. A matrix stands for its address and its leading dimension."""
        words: list[Any] = []
        for each in arguments:
            if isinstance(each, (Matrix, _PerMember)):
                addresses = map(ctypes.c_void_p, itertools.count(each.address, each.pitch))
                words.append(addresses if members > 1 else ctypes.c_void_p(each.address))
                if isinstance(each, _PerMember):
                    continue
                each = each.leading
            # Fortran takes an integer by reference, and little-endian bytes suit either width.
            words.append(each if isinstance(each, bytes) else each.to_bytes(8, "little", signed=True))
        if members == 1:
            _routine(name, self.dtype)(*words)
        else:
            columns = (itertools.repeat(each, members) if type(each) is bytes else each for each in words)
            deque(map(_routine(name, self.dtype), *columns), maxlen=0)

    def gemm(self, beta: complex, c: Matrix, a: Matrix, b: Matrix) -> None:
        flags, sizes = (_OPERATIONS[a.operation], _OPERATIONS[b.operation]), (c.rows, c.columns, a.columns)
        self._call("gemm", 1, *flags, *sizes, self.scalar(-1), a, b, self.scalar(beta), c)

    def trsm(self, alpha: complex, t: Matrix, b: Matrix, lower: bool, unit: bool) -> None:
        right, stored_lower, operation, m, n = trsm_arguments(t, b, lower)
        flags = b"R" if right else b"L", b"L" if stored_lower else b"U", _OPERATIONS[operation]
        self._call("trsm", b.members, *flags, b"U" if unit else b"N", m, n, self.scalar(alpha), t, b)

    def start_potrf(self, a: Matrix, info: int) -> None:
        infos = _PerMember(info, self.integer.itemsize)
        self._call("potrf", a.members, b"U" if a.by_rows else b"L", a.rows, a, infos)

    def potrf(self, a: Matrix, clean: bool) -> NDArray[np.integer]:
        if a.members > 1 and a.rows <= LARGEST_FOR_NUMPY:
            with contextlib.suppress(np.linalg.LinAlgError):  # NumPy does not say which member failed.
                values, lower = (a if a.by_rows else a.T).values, np.tri(a.rows, dtype=bool)
                factors = np.linalg.cholesky(values, upper=not a.by_rows)
                np.copyto(values, factors, where=clean or (lower if a.by_rows else lower.T))
                return np.zeros(a.members, self.integer)
        return super().potrf(a, clean)

    def getrf(self, a: Matrix) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        pivots, infos = (np.empty((a.members, count), self.integer) for count in (min(a.rows, a.columns), 1))
        outputs = (_PerMember(address_of(each), each.strides[0]) for each in (pivots, infos))
        self._call("getrf", a.members, a.rows, a.columns, a, *outputs)
        return pivots - 1, infos[:, 0]

    def gesv(self, a: Matrix, b: Matrix) -> None:
        if a.rows <= LARGEST_FOR_NUMPY:
            with contextlib.suppress(np.linalg.LinAlgError), self.context.operations():
                b.values[...] = np.linalg.solve(a.values, b.values)
                return
        super().gesv(a, b)

    def swap_rows(self, a: Matrix, pivots: Integers, first: int, count: int, backwards: bool = False) -> None:
        rows = first + 1, first + count, _PerMember(pivots.address, count * self.integer.itemsize)
        self._call("laswp", a.members, a.columns, a, *rows, -1 if backwards else 1)

    def clear_above(self, a: Matrix) -> None:
        order, zero = a.rows - 1, self.scalar(0)
        self._call("laset", a.members, b"L" if a.by_rows else b"U", order, order, zero, zero, a[:order, 1:])

    def is_finite(self, a: Matrix) -> bool:
        if (values := a.values).nbytes <= STRIP_BYTES:
            return bool(np.isfinite(values).all())
        return all(np.isfinite(line).all() for line in (values if a.by_rows else values.T))

    def copy(self, source: Matrix, target: Matrix, lower_only: bool = False) -> None:
        np.copyto(target.values, source.values, where=not lower_only or np.tri(source.rows, dtype=bool))
