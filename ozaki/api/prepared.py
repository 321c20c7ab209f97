"""Defines `prepare`, which measures and encodes an operand once so that it can be multiplied many times."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NoReturn, TypeAlias, Unpack

import numpy as np

from ozaki.api import call_plan, labelled_axes
from ozaki.api.call_plan import CallPlan, PlanStep, Signature
from ozaki.api.frameworks.compilers import compilable
from ozaki.arrays import adapters, meta_tensors, numpy_arrays, own_library, pandas_labels
from ozaki.arrays.library import Memory
from ozaki.core.cache import cached
from ozaki.core.context import HOST, Context, GpuUnavailable
from ozaki.core.layout import EMULATED, Array, Layout, on_gpu
from ozaki.core.library import split_key
from ozaki.core.settings import Options, Settings, resolve
from ozaki.core.stack import Stack
from ozaki.engine import prepared as encoding
from ozaki.engine.placement import Placement, place
from ozaki.engine.run import Run

Side: TypeAlias = Literal["left", "right"]
_Labels: TypeAlias = Sequence[object]  # This has a pandas `Index` for each axis, or is empty.
_State: TypeAlias = dict[str, _Labels]  # A pickle holds this beside the arguments of `prepare`.


class Prepared:
    """Stands in for an array as one operand of `matmul`. `prepare` makes it.

    It has the `shape` and `dtype` of that array, and the `side` that it was prepared for.
    """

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
    __array_ufunc__ = None  # NumPy would otherwise take this for a scalar object.

    def __init__(
        self,
        x: Array,
        side: Side,
        settings: Settings,
        parts: dict[str, Array],
        encoded: encoding.Encoded | None = None,
    ) -> None:
        # A call names each part by adding its key to the operand's name, as in "a planes".
        #   ""                    is the snapshot of the values.
        #   " like"               is a tiny array of the caller's library and device, which results follow.
        #   " tables", " planes"  are the memory of the encoding, if there is one.
        # An operand of a type that is not emulated has only the snapshot, in the caller's library.
        self._parts = parts
        self._encoded = encoded
        self._settings = settings._replace(workspace=None)
        self._host_values: Array | None = None  # This is kept if ozaki chose to move a host array to the GPU.
        self._prepared_labels: _Labels = pandas_labels.labels_of(x)
        self.side = side
        self.shape = tuple(parts[""].shape)
        self.dtype = parts[""].dtype

    def __repr__(self) -> str:
        return f"<prepared {self.side} operand, shape {self.shape}, {self.dtype}>"

    def __array__(self, *args: object, **keywords: object) -> NoReturn:
        raise TypeError("a prepared operand is taken only by matmul, grouped_matmul and explain")

    def __reduce__(self) -> tuple[Callable[..., "Prepared"], tuple[Array, Side], _State | None]:
        """Pickles the operand as a call of `ozaki.prepare`, with its values and every option as plain data.

        The encoding is left out, and is made again for the machine that loads the pickle.
        """
        options = self._settings._asdict()
        if self._settings.profile:
            options["profile"] = self._settings.profile.as_fields()
        state = {"labels": self._prepared_labels} if self._prepared_labels else None
        return functools.partial(prepare, **options), (self._snapshot(), self.side), state

    def __setstate__(self, state: _State | tuple[None, _State]) -> None:
        """Restores the pandas labels of a pickled operand."""
        if isinstance(state, tuple):  # Release 0.2.0 stored them in pickle's own form for slots.
            _, slots = state
            self._prepared_labels = slots["_prepared_labels"]
        else:
            self._prepared_labels = state["labels"]

    def _snapshot(self) -> Array:
        """Returns the values as an array of the caller's library, on the caller's device."""
        if " like" not in self._parts:
            return self._parts[""]
        if self._host_values is not None:
            return self._host_values
        return _copy_of({f"a{suffix}": part for suffix, part in self._parts.items()})


def _copy_of(values: dict[str, Array]) -> Array:
    """Returns a copy of the value named "a", as an array of the caller's library."""
    return call_plan.execute(_build_copy_plan, None, values, Settings())


def _build_copy_plan(signature: Signature, _: None) -> CallPlan:
    """Returns the plan of a call whose result is a copy of its operand "a"."""
    return CallPlan(signature, (PlanStep(lambda call: call.write("out", call.read("a").copy())),))


@compilable
def prepare(x: Array, side: Side, **options: Unpack[Options]) -> Prepared:
    """Takes a snapshot of `x` and encodes it, for use as the `side` operand of many `matmul` calls.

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
    library, source = split_key(key)
    shape, dtype = source.shape, source.dtype.newbyteorder("=")
    if dtype not in EMULATED:
        return Prepared(x, side, settings, {"": _copy_of({"a": x})})

    batch = [label for label, size in zip(range(2 - len(shape), 0), shape, strict=False) if size != 1]
    source_stack = factor_stack("a", source._replace(dtype=dtype), side, batch)
    problem = encoding.typical_problem(source_stack, settings)
    order = "F" if len(shape) == 2 and source.is_packed("F") else "C"

    def prepared_at(context: Context, placement: Placement) -> Prepared:
        """Copies the values to the context's device, and encodes them there."""
        layout = Layout.packed(shape, dtype, context.device, order)
        snapshot_address, snapshot = context.empty(layout, order)
        with context.operations():
            values = (HOST if source.device is None else context).array(source, address)
            context.assign(snapshot, context.xp.asarray(values))
        specimen_layout = Layout.packed((1,), dtype, source.device)
        _, specimen = library.empty(specimen_layout, "C")
        parts = {"": snapshot, " like": library.deliver(specimen, specimen_layout)}
        stack = factor_stack("a", layout, side, batch)
        run = Run(context, placement, {"a": snapshot_address})
        encoded = None if settings.method == "native" else encoding.encode(problem, stack, run)
        if encoded:
            for suffix in " tables", " planes":
                parts[suffix] = Memory(run.addresses[f"a{suffix}"], run.owners)
        return Prepared(x, side, settings, parts, encoded)

    placement = place(problem)
    if placement.card and source.device is None:  # A host array is to be kept on a GPU.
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
    context = library.context(source.device)
    with context.entered():
        return prepared_at(context, placement)


# New pickles name the function by its public path. Those of release 0.2.0 look for it in this module.
prepare.__module__ = "ozaki"


def usable_now(*operands: Array) -> tuple[Array, ...]:
    """Returns a call's arrays, with a host array's values in place of its `Prepared` if the GPU is unusable.

    That is so in a forked child, for example. A call that has an array on the GPU is left as it is.
    """

    def as_on_host(operand: Array) -> Array:
        if isinstance(operand, Prepared) and operand._host_values is not None:
            return operand._host_values
        return operand

    on_host = tuple(map(as_on_host, operands))
    moved = [x._parts[""] for x, values in zip(operands, on_host, strict=True) if x is not values]
    if not moved or any(on_gpu(x) or getattr(x, "is_cuda", False) for x in on_host):
        return operands
    from ozaki.cuda.visit import can_visit

    return operands if can_visit(moved[0].device.id) else on_host


def term_of(ndim: int, matrix: str) -> list[int | str]:
    """Returns an einsum label for each axis of an operand or a result of `matmul`.

    The last axes get the letters of `matrix`. The batch axes before them are numbered from the right, as
    they broadcast, so four axes and "mk" give [-2, -1, "m", "k"].
    """
    return [*range(len(matrix) - ndim, 0), *matrix]


def factor_stack(name: str, layout: Layout, side: Side, batch: Sequence[int]) -> Stack:
    """Returns an operand of `matmul` as a stack of matrices whose columns run along k, on either side.

    `batch` lists the batch axes by their labels from `term_of`.
    """
    ndim = len(layout.shape)
    matrix, rows = ("mk", "m") if side == "left" else ("kn", "n")
    term = term_of(ndim, matrix if ndim > 1 else "k")
    return labelled_axes.stack_of(name, layout, term, (batch, rows, "k"))
