"""`prepare`: an operand that is measured and encoded once, and multiplied many times."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, Unpack

import numpy as np

from ozaki.api import call_plan, labelled_axes
from ozaki.api.call_plan import CallPlan, PlanStep, Signature
from ozaki.api.frameworks.compilers import compilable
from ozaki.arrays import adapters, meta_tensors, numpy_arrays, own_library, pandas_labels
from ozaki.arrays.library import Memory, split_key
from ozaki.core.cache import cached
from ozaki.core.context import HOST, Context, GpuUnavailable
from ozaki.core.layout import EMULATED, Layout, on_gpu
from ozaki.core.settings import Options, Settings, resolve
from ozaki.core.stack import Stack
from ozaki.engine import prepared as encoding
from ozaki.engine.placement import Placement, place
from ozaki.engine.run import Run

Side: TypeAlias = Literal["left", "right"]


class Prepared:
    """What `prepare` returns. It has the `shape` and `dtype` of the array it was made from, and a `side`."""

    __slots__ = (
        "_encoded",
        "_host_values",
        "_parts",
        "_prepared_labels",
        "_settings",
        "dtype",
        "shape",
        "side",
    )
    __array_ufunc__ = None  # NumPy would otherwise take this for a scalar object

    def __init__(self, x: Any, side: Side, settings: Settings, parts: Any, encoded: Any = None) -> None:
        # By the ends of their names among a call's operands: the snapshot; a specimen of the caller's
        # array, unless the snapshot is one and its type is not emulated; and any tables and planes.
        self._parts, self._encoded, self._settings = parts, encoded, settings._replace(workspace=None)
        self.side, self.shape, self.dtype = side, tuple(parts[""].shape), parts[""].dtype
        self._host_values: Any = None  # These are kept too if ozaki chose to move a host array to the GPU.
        self._prepared_labels = pandas_labels.labels_of(x)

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
        if self._host_values is not None:
            return self._host_values
        return _copy_of({f"a{end}": x for end, x in self._parts.items()})


def _copy_of(values: dict[str, Any]) -> Any:
    """Returns a copy of the value named "a", as the caller's library holds it."""
    return call_plan.execute(_build_copy_plan, None, values, Settings())


def _build_copy_plan(signature: Signature, _: None) -> CallPlan:
    return CallPlan(signature, (PlanStep(lambda call: call.write("out", call.read("a").copy())),))


@compilable
def prepare(x: Any, side: Side, **options: Unpack[Options]) -> Prepared:
    """Take a snapshot of `x` and encode it, for use as the `side` operand of many `matmul` calls.

    Later changes to `x` are not seen. Give the options here that the products will use: they keep
    their promise under any others too, but may have to encode again.
    """
    settings = resolve(options)
    if side not in ("left", "right"):
        raise ValueError(f'side must be "left" or "right", not {side!r}')
    if not adapters.shape_of(x):
        raise ValueError("prepare takes a vector, a matrix or a stack of matrices, not a scalar")
    if settings.accuracy == "exact":
        numpy_arrays.check_unrounded(x)
    if own_library.required_by(Settings(), None, x) not in (None, np) or meta_tensors.is_meta(x):
        return Prepared(x, side, settings, {"": x.clone() if adapters.is_tensor(x) else x.copy()})
    key, address, _owner = adapters.describe(x)
    library, signature = split_key(key)
    shape, dtype = signature.shape, signature.dtype.newbyteorder("=")
    if dtype not in EMULATED:
        return Prepared(x, side, settings, {"": _copy_of({"a": x})})

    batch = [label for label, size in zip(range(2 - len(shape), 0), shape, strict=False) if size != 1]
    problem = encoding.typical_problem(
        factor_stack("a", signature._replace(dtype=dtype), side, batch), settings
    )
    order, specimen = (
        "F" if len(shape) == 2 and signature.is_packed("F") else "C",
        Layout.packed((1,), dtype, signature.device),
    )

    def prepared_at(context: Context, placement: Placement) -> Prepared:
        start, snapshot = context.empty(layout := Layout.packed(shape, dtype, context.device, order), order)
        with context.operations():
            source = (HOST if signature.device is None else context).array(signature, address)
            context.assign(snapshot, context.xp.asarray(source))
        parts = {"": snapshot, " like": library.deliver(library.empty(specimen, "C")[1], specimen)}
        stack, run = factor_stack("a", layout, side, batch), Run(context, placement, {"a": start})
        encoded = None if settings.method == "native" else encoding.encode(problem, stack, run)
        for end in (" tables", " planes") if encoded else ():
            parts[end] = Memory(run.addresses[f"a{end}"], run.owners)
        return Prepared(x, side, settings, parts, encoded)

    if (placement := place(problem)).card and signature.device is None:
        from ozaki.cuda.visit import visit

        try:
            with visit(placement.card.number, []) as gpu:
                prepared = prepared_at(gpu, placement)
            if settings.device == "auto":
                prepared._host_values = _copy_of({"a": x})
            return prepared
        except (GpuUnavailable, MemoryError):
            if settings.device != "auto":
                raise
            placement = cached(Placement, None)
    with (context := library.context(signature.device)).entered():
        return prepared_at(context, placement)


def usable_now(*operands: Any) -> tuple[Any, ...]:
    """Returns a call's arrays, with a host array's values in place of its `Prepared` if the GPU is unusable.

    That is so in a forked child, for example. A call that has an array on the GPU is left as it is.
    """

    def as_on_host(operand: Any) -> Any:
        return (
            operand._host_values
            if isinstance(operand, Prepared) and operand._host_values is not None
            else operand
        )

    on_host = tuple(map(as_on_host, operands))
    moved = [x._parts[""] for x, values in zip(operands, on_host, strict=True) if x is not values]
    if not moved or any(on_gpu(x) or getattr(x, "is_cuda", False) for x in on_host):
        return operands
    from ozaki.cuda.visit import can_visit

    return operands if can_visit(moved[0].device.id) else on_host


def term_of(ndim: int, matrix: str) -> list[Any]:
    """Labels for an array of `matmul`. The leading axes are numbered from the right, as they broadcast."""
    return [*range(len(matrix) - ndim, 0), *matrix]


def factor_stack(name: str, layout: Layout, side: Side, batch: Sequence[int]) -> Stack:
    ndim, (matrix, rows) = len(layout.shape), ("mk", "m") if side == "left" else ("kn", "n")
    return labelled_axes.stack_of(
        name, layout, term_of(ndim, matrix if ndim > 1 else "k"), (batch, rows, "k")
    )
