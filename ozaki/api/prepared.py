"""`prepare`: an operand that is measured and encoded once, and multiplied many times."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, Unpack

import numpy as np

from ozaki.api import recipe
from ozaki.api.frameworks.compilers import compilable
from ozaki.api.recipe import Given, Recipe, Step
from ozaki.arrays import door, numpy_arrays
from ozaki.arrays.library import Memory
from ozaki.core.layout import EMULATED, Layout
from ozaki.core.settings import Options, Settings, resolve
from ozaki.core.site import HOST
from ozaki.core.stack import Stack
from ozaki.engine import prepared as encoding
from ozaki.engine.placement import place
from ozaki.engine.run import Run

Side: TypeAlias = Literal["left", "right"]


class Prepared:
    """What `prepare` returns. It has the `shape` and `dtype` of the array it was made from, and a `side`."""

    __slots__ = ("_encoded", "_parts", "_prepared_labels", "_settings", "dtype", "shape", "side")
    __array_ufunc__ = None  # NumPy would otherwise take this for a scalar object

    def __init__(self, x: Any, side: Side, settings: Settings, parts: Any, encoded: Any = None) -> None:
        # By the ends of their names among a call's operands: the snapshot; a specimen of the caller's
        # array, unless the snapshot is one and its type is not emulated; and any tables and planes.
        self._parts, self._encoded, self._settings = parts, encoded, settings._replace(workspace=None)
        self.side, self.shape, self.dtype = side, tuple(parts[""].shape), parts[""].dtype
        self._prepared_labels = numpy_arrays.labels_of(x)

    def __repr__(self) -> str:
        return f"<prepared {self.side} operand, shape {self.shape}, {self.dtype}>"

    def __array__(self, *args: Any, **keywords: Any) -> Any:
        raise TypeError("a prepared operand is taken only by matmul, grouped_matmul and explain")

    def __reduce__(self) -> tuple[Any, ...]:
        labels = None, {"_prepared_labels": self._prepared_labels}
        return functools.partial(prepare, **self._settings._asdict()), (self._snapshot(), self.side), labels

    def _snapshot(self) -> Any:
        """The values, as the caller's library holds them."""
        if " like" not in self._parts:
            return self._parts[""]
        return recipe.follow(_pose_copy, None, {f"a{end}": x for end, x in self._parts.items()}, Settings())


def _pose_copy(given: Given, _: None) -> Recipe:
    return Recipe(given, (Step(lambda call: call.write("out", call.read("a").copy())),))


@compilable
def prepare(x: Any, side: Side, **options: Unpack[Options]) -> Prepared:
    """Take a snapshot of `x` and encode it, for use as the `side` operand of many `matmul` calls.

    Later changes to `x` are not seen. Give the options here that the products will use: they keep
    their promise under any others too, but may have to encode again.
    """
    settings = resolve(options)
    if side not in ("left", "right"):
        raise ValueError(f'side must be "left" or "right", not {side!r}')
    if not door.shape_of(x):
        raise ValueError("prepare takes a vector, a matrix or a stack of matrices, not a scalar")
    if settings.accuracy == "exact":
        numpy_arrays.check_unrounded(x)
    if door.own_library(Settings(), None, x) not in (None, np) or door.is_meta(x):
        return Prepared(x, side, settings, {"": x.clone() if door.is_tensor(x) else x.copy()})
    (library, *fields), address, _owner = door.describe(x)
    given = Layout(*fields)
    shape, dtype = given.shape, given.dtype.newbyteorder("=")
    if dtype not in EMULATED:
        return Prepared(x, side, settings, {"": recipe.follow(_pose_copy, None, {"a": x}, Settings())})

    batch = [label for label, size in zip(range(2 - len(shape), 0), shape, strict=False) if size != 1]
    problem = encoding.typical_problem(factor_stack("a", given._replace(dtype=dtype), side, batch), settings)
    placement, order = place(problem), "F" if len(shape) == 2 and given.is_packed("F") else "C"
    device = placement.card and placement.card.number
    site = (library if device == given.device else door.adapter("cupy_arrays")).site(device)
    layout, specimen = Layout.packed(shape, dtype, device, order), Layout.packed((1,), dtype, given.device)
    with site.entered():
        start, snapshot = site.empty(layout, order)
        with site.operations():
            source = (HOST if given.device is None else site).array(given, address)
            site.assign(snapshot, site.xp.asarray(source))
        parts = {"": snapshot, " like": library.deliver(library.empty(specimen, "C")[1], specimen)}
        stack, run = factor_stack("a", layout, side, batch), Run(site, placement, {"a": start})
        encoded = None if settings.method == "native" else encoding.encode(problem, stack, run)
    for end in (" tables", " planes") if encoded else ():
        parts[end] = Memory(run.addresses[f"a{end}"], run.owners)
    return Prepared(x, side, settings, parts, encoded)


def term_of(ndim: int, matrix: str) -> list[Any]:
    """Labels for an array of `matmul`. The leading axes are numbered from the right, as they broadcast."""
    return [*range(len(matrix) - ndim, 0), *matrix]


def factor_stack(name: str, layout: Layout, side: Side, batch: Sequence[int]) -> Stack:
    ndim, (matrix, rows) = len(layout.shape), ("mk", "m") if side == "left" else ("kn", "n")
    return recipe.stack_of(name, layout, term_of(ndim, matrix if ndim > 1 else "k"), (batch, rows, "k"))
