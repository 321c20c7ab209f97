"""`prepare`: an operand that is measured and encoded once, and multiplied many times."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, Unpack

import numpy as np

from ozaki.api import recipe
from ozaki.arrays import door
from ozaki.arrays.cupy_arrays import CUPY
from ozaki.arrays.door import Call
from ozaki.arrays.library import Operand
from ozaki.core.layout import EMULATED, Layout
from ozaki.core.settings import Options, Settings, resolve
from ozaki.core.stack import Stack
from ozaki.engine import prepared as encoding
from ozaki.engine.placement import place

Side: TypeAlias = Literal["left", "right"]


class Prepared:
    """What `prepare` returns. It has the `shape` and `dtype` of the array it was made from, and a `side`."""

    __slots__ = ("_kept", "_operand", "_settings", "dtype", "shape", "side")
    __array_ufunc__ = None  # NumPy would otherwise take this for a scalar object

    def __init__(self, side: Side, settings: Settings, operand: Operand | None, kept: Any) -> None:
        self._operand = operand  # the snapshot; None if its type is not emulated
        self._kept = kept  # what holds the encoding, or else the snapshot
        self._settings, like = settings._replace(workspace=None), operand.layout if operand else kept
        self.side, self.shape, self.dtype = side, tuple(like.shape), like.dtype

    def __repr__(self) -> str:
        return f"<prepared {self.side} operand, shape {self.shape}, {self.dtype}>"

    def __array__(self, *args: Any, **keywords: Any) -> Any:
        raise TypeError("a prepared operand is taken only by matmul, grouped_matmul and explain")

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(prepare, **self._settings._asdict()), (self._snapshot(), self.side)

    def _snapshot(self) -> Any:
        """The values, as the caller's library holds them."""
        if self._operand is None:
            return self._kept
        with Call(self._operand) as call, call.site.operations():
            copy = call.adopt(call.array(self._operand).copy(), "C")
        return call.library.deliver(copy)


def prepare(x: Any, side: Side, **options: Unpack[Options]) -> Prepared:
    """Take a snapshot of `x` and encode it, for use as the `side` operand of many `matmul` calls.

    Later changes to `x` are not seen. Give the options here that the products will use: they keep
    their promise under any others too, but may have to encode again.
    """
    settings = resolve(options)
    if side not in ("left", "right"):
        raise ValueError(f'side must be "left" or "right", not {side!r}')
    if not np.shape(x):
        raise ValueError("prepare takes a vector, a matrix or a stack of matrices, not a scalar")
    if door.own_library(Settings(), None, x) not in (None, np):
        return Prepared(side, settings, None, x.clone() if door.is_tensor(x) else x.copy())
    given = door.describe(x)
    shape, dtype = given.layout.shape, given.layout.dtype.newbyteorder("=")
    if dtype not in EMULATED:
        with Call(given) as call, call.site.operations():
            return Prepared(side, settings, None, call.array(given).copy())

    batch = [label for label, size in zip(range(2 - len(shape), 0), shape, strict=False) if size != 1]
    problem = encoding.typical_problem(
        factor_stack("a", given.layout._replace(dtype=dtype), side, batch), settings
    )
    card, order = place(problem).card, "F" if len(shape) == 2 and given.layout.is_packed("F") else "C"
    with Call(
        given._replace(library=CUPY, home=card.number) if card and given.home is None else given
    ) as call:
        snapshot, kept = call.scratch(Layout.packed(shape, dtype, call.device, order), order), None
        with call.site.operations():
            call.site.assign(call.view(snapshot), call.array(given))
        stack = factor_stack("a", snapshot.layout, side, batch)
        if settings.method != "native" and (
            made := encoding.encode(problem, stack, snapshot.address, call.site, card)
        ):
            snapshot, kept = snapshot._replace(encoded=made[0], parts=made[1]), made[2]
    return Prepared(side, settings, snapshot._replace(library=given.library, home=given.home), kept)


def term_of(ndim: int, matrix: str) -> list[Any]:
    """Labels for an array of `matmul`. The leading axes are numbered from the right, as they broadcast."""
    return [*range(len(matrix) - ndim, 0), *matrix]


def factor_stack(name: str, layout: Layout, side: Side, batch: Sequence[int]) -> Stack:
    ndim, (matrix, rows) = len(layout.shape), ("mk", "m") if side == "left" else ("kn", "n")
    return recipe.stack_of(name, layout, term_of(ndim, matrix if ndim > 1 else "k"), (batch, rows, "k"))
