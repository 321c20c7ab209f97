"""`prepare`: an operand that is measured and encoded once, and multiplied many times."""

from __future__ import annotations

import functools
from typing import Any, Literal, TypeAlias, Unpack

import numpy as np

from ozaki.arrays import door
from ozaki.arrays.cupy_arrays import CUPY
from ozaki.arrays.door import Call
from ozaki.arrays.library import Operand
from ozaki.core.layout import EMULATED, Layout, Sizes
from ozaki.core.settings import Options, Settings, resolve
from ozaki.core.site import KernelError, OutOfMemory
from ozaki.core.stack import Stack
from ozaki.engine import prepared as encoding
from ozaki.engine.placement import place

Side: TypeAlias = Literal["left", "right"]


class Prepared:
    """What `prepare` returns. It has the `shape` and `dtype` of the array it was made from, and a `side`."""

    __slots__ = ("_kept", "_operand", "_settings", "dtype", "shape", "side")
    __array_ufunc__ = None  # NumPy would otherwise take this for a scalar object

    def __init__(self, side: Side, settings: Settings, operand: Operand | None, kept: Any) -> None:
        self.side, self._settings = side, settings._replace(workspace=None)
        self._operand = operand  # the snapshot; None if its type is not emulated
        self._kept = kept  # what holds the encoding, or else the snapshot
        self.shape: Sizes = operand.layout.shape if operand else tuple(kept.shape)
        self.dtype = operand.layout.dtype if operand else kept.dtype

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
            copy = call.adopt(call.array(self._operand).copy())
        return call.library.deliver(copy)


def prepare(x: Any, side: Side, **options: Unpack[Options]) -> Prepared:
    """Take a snapshot of `x` and encode it, for use as the `side` operand of many `matmul` calls.

    Later changes to `x` are not seen. Give the options here that the products will use: they keep
    their promise under any others too, but may have to encode again.
    """
    settings = resolve(options)
    if side not in ("left", "right"):
        raise ValueError(f'side must be "left" or "right", not {side!r}')
    given = None if door.own_library(Settings(), None, x) not in (None, np) else door.describe(x)
    if not (given.layout.shape if given else x.shape):
        raise ValueError("prepare takes a vector, a matrix or a stack of matrices, not a scalar")
    if given is None:
        return Prepared(side, settings, None, x.clone() if door.is_tensor(x) else x.copy())
    layout = given.layout._replace(dtype=given.layout.dtype.newbyteorder("="))
    if layout.dtype not in EMULATED:
        with Call(given) as call, call.site.operations():
            return Prepared(side, settings, None, call.array(given).copy())

    batch = tuple(size != 1 for size in layout.shape[:-2])
    problem = encoding.typical_problem(as_stack("a", layout, side, batch), settings)
    card = place(problem).card
    keeper = given._replace(library=CUPY, home=card.number) if card and given.home is None else given
    order = "F" if len(layout.shape) == 2 and layout.is_packed("F") else "C"
    with Call(keeper) as call:
        snapshot = call.scratch(Layout.packed(layout.shape, layout.dtype, call.device, order), order)
        with call.site.operations():
            call.site.assign(call.view(snapshot), call.array(given))
        snapshot = snapshot._replace(library=given.library, home=given.home)
        can_emulate = not card.obstacle if card else problem.must_emulate
        if settings.method == "native" or not can_emulate or not layout.size:
            return Prepared(side, settings, snapshot, None)
        try:
            stack = as_stack("a", snapshot.layout, side, batch)
            encoded, run = encoding.encode(problem, stack, snapshot.address, call.site, card)
        except (OutOfMemory, KernelError):
            if problem.must_emulate:
                raise
            return Prepared(side, settings, snapshot, None)
    parts = tuple((part, run.addresses[f"a {part}"]) for part in ("tables", "planes"))
    return Prepared(side, settings, snapshot._replace(encoded=encoded, parts=parts), run.owners)


def as_stack(name: str, layout: Layout, side: Side, batch: tuple[bool, ...]) -> Stack:
    """An operand of `matmul` as a stack. `batch` says which of the result's leading axes it is to have."""
    axes = layout.axes
    leading = ((1, 0),) * (len(batch) - len(axes[:-2])) + axes[:-2]
    *rows, k = axes[-2:] if side == "left" else axes[-2:][::-1]
    return Stack.of(
        name,
        layout,
        tuple(axis for axis, kept in zip(leading, batch, strict=True) if kept),
        tuple(rows),
        (k,),
    )
