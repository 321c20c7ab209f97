"""`prepare`: an operand that is measured and encoded once, and multiplied many times."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias, Unpack

from ozaki import prepared as encoding
from ozaki.api import foreign
from ozaki.api.arrays import EMULATED, DType, Shape, as_array, cast, empty, gpu_of, moved, using
from ozaki.operand import Array, Stack
from ozaki.settings import Options, resolve

Side: TypeAlias = Literal["left", "right"]


class Prepared:
    """What `prepare` returns. It has the `shape` and `dtype` of the array it was made from, and a `side`."""

    __slots__ = ("_specimen", "_stack", "dtype", "shape", "side")
    __array_ufunc__ = None  # NumPy would otherwise take this for a scalar object

    def __init__(
        self, side: Side, shape: Shape, dtype: DType, stack: encoding.Prepared | None, specimen: Any
    ) -> None:
        self.side = side
        self.shape = shape
        self.dtype = dtype
        self._stack = stack  # None if the type is not emulated
        # An array of the caller's library and device, which results follow. Without a stack, the snapshot.
        self._specimen = specimen

    def __repr__(self) -> str:
        return f"<prepared {self.side} operand, shape {self.shape}, {self.dtype}>"

    def __array__(self, *args: Any, **keywords: Any) -> Any:
        raise TypeError("a prepared operand is taken only by matmul, grouped_matmul and explain")

    def _snapshot(self) -> Any:
        """The values, as the caller's library holds them."""
        if self._stack is None:
            return self._specimen
        array = _along_k(self._stack.array, self.side)
        return foreign.call(lambda like, _: moved(array, gpu_of(like)).copy(), [self._specimen])


def prepare(x: Any, side: Side, **options: Unpack[Options]) -> Prepared:
    """Take a snapshot of `x` and encode it, for use as the `side` operand of many `matmul` calls.

    Later changes to `x` are not seen. Give the options here that the products will use: they keep
    their promise under any others too, but may have to encode again.
    """
    settings = resolve(options)
    if side not in ("left", "right"):
        raise ValueError(f'side must be "left" or "right", not {side!r}')
    if not foreign.among(x):
        x = as_array(x)
    shape = tuple(x.shape)
    if not shape:
        raise ValueError("prepare takes a vector, a matrix or a stack of matrices, not a scalar")
    if foreign.unemulated_library(x) or not (foreign.among(x) or x.dtype.newbyteorder("=") in EMULATED):
        with using(gpu_of(x)):
            return Prepared(side, shape, x.dtype, None, x.clone() if foreign.is_tensor(x) else x.copy())

    stacks = []

    def encode(array: Array, _: None) -> Array:
        array = cast(array, array.dtype.newbyteorder("="))
        stacks.append(encoding.prepare(as_stack(array, side, max(array.ndim - 2, 0)), settings))
        return empty((1,), array.dtype, gpu_of(array))

    specimen = foreign.call(encode, [x])
    return Prepared(side, shape, stacks[0].dtype, stacks[0], specimen)


def as_stack(operand: Array | Prepared, side: Side, batch_ndim: int) -> Stack:
    """An operand of `matmul` as a stack with `batch_ndim` batch axes. A vector has no row axis."""
    if isinstance(operand, Prepared):
        stack = operand._stack
        assert stack is not None
        missing = batch_ndim - stack.batch_ndim
        return stack.with_batch_ndim(batch_ndim) if missing else stack
    row_ndim = 1 if operand.ndim > 1 else 0
    missing = batch_ndim + row_ndim + 1 - operand.ndim
    operand = _along_k(operand, side)
    return Stack(operand[(None,) * missing] if missing else operand, batch_ndim, row_ndim)


def _along_k(array: Array, side: Side) -> Array:
    return array if side == "left" or array.ndim == 1 else array.swapaxes(-1, -2)
