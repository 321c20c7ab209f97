"""Where a call's operands meet: which library each belongs to, and which one makes the result."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

import numpy as np

from ozaki.arrays.cupy_arrays import CUPY
from ozaki.arrays.library import Library, Operand
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.layout import EMULATED, Array, Device, Layout, Sizes
from ozaki.core.settings import Settings
from ozaki.core.site import HOST

_EMULATED_NAMES = frozenset(dtype.name for dtype in EMULATED)

# What `ozaki.patch` has replaced, by (module name, function name).
UNPATCHED: dict[tuple[str, str], Callable[..., Any]] = {}


def unpatched(module: ModuleType, name: str) -> Callable[..., Any]:
    """A library's own function, even while `ozaki.patch` sends it here."""
    return UNPATCHED.get((module.__name__, name)) or getattr(module, name)


@functools.lru_cache(maxsize=128)
def _library_of_type(kind: type) -> Library | None:
    # By name, because a type can only come from a library that is already imported.
    names = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    if ("torch", "Tensor") in names:
        return importlib.import_module("ozaki.arrays.torch_tensors").TORCH
    if {package for package, _ in names} & {"jax", "jaxlib"} and "sparse" not in kind.__module__:
        return importlib.import_module("ozaki.arrays.jax_arrays").JAX
    return CUPY if ("cupy", "ndarray") in names else NUMPY if ("numpy", "ndarray") in names else None


def library_of(value: Any) -> Library:
    return _library_of_type(type(value)) or (CUPY if hasattr(value, "__cuda_array_interface__") else NUMPY)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=128)
def _are_plain(*kinds: type) -> bool:
    plain = type(None), int, float, complex, list, np.ndarray
    return all(kind in plain or _library_of_type(kind) is CUPY for kind in kinds)


def are_plain(*values: Any) -> bool:
    """Whether none of the values can have a gradient, labels, a subclass or a library's own arithmetic."""
    return _are_plain(*map(type, values))


def describe(value: Any) -> Operand:
    return library_of(value).describe(value)


def as_output(out: Any) -> Any:
    """The array that the caller means by `out`, if it may be written to."""
    out = out[0] if type(out) is tuple and len(out) == 1 else out
    if out is None:
        return None
    library = library_of(out)
    if library is NUMPY and not isinstance(out, np.ndarray):
        raise TypeError(f"out must be an array, not {type(out).__name__}")
    if library is NUMPY and not out.flags.writeable:
        raise ValueError("out is read-only")
    if refusal := library.refusal_to_write(out):
        raise ValueError(f"cannot write to out: {refusal}")
    return out


def check_output(out: Layout, device: Device, shape: Sizes) -> None:
    if out.device != device:
        raise TypeError("out is on the host but an operand is on the GPU; pass an out that is on that GPU")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    if out.overlaps_itself():
        raise ValueError("entries of out share memory, as in a broadcast array, so it cannot hold a result")


def assign(out: Any, result: Any) -> Any:
    """Copy a result that PyTorch or JAX computed itself into `out`."""
    strides, dtype = (out.stride(), np.dtype("B")) if is_tensor(out) else (out.strides, out.dtype)
    check_output(Layout(tuple(out.shape), strides, dtype, None), None, tuple(result.shape))
    out[...] = result
    return out


def written(out: Any) -> Any:
    library_of(out).note_write(out)
    return out


def scalar_if_0d(result: Any) -> Any:
    """NumPy returns scalars for results with no axes; the others have none."""
    return result[()] if type(result) is np.ndarray and not result.ndim else result


def is_tensor(value: Any) -> bool:
    return library_of(value).namespace == "torch"


def tracks_gradient(value: Any) -> bool:
    return is_tensor(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled()


def own_library(settings: Settings, out: Any, *values: Any) -> ModuleType | None:
    """The library that must multiply these values itself, for their type or their class, if one must."""
    for value in values:
        library = library_of(value)
        if library.namespace and str(value.dtype).removeprefix("torch.") not in _EMULATED_NAMES:
            types = " ".join(str(getattr(each, "dtype", "")) for each in values)
            if settings.accuracy != "exact" or not ("float" in types or "complex" in types):
                return importlib.import_module(library.namespace)
        elif library.has_own_arithmetic(value) and out is None and not settings.exceeds(53):
            return importlib.import_module(library.namespace or "numpy")
    return None


class Call:
    """The library and the site of a call's result: those of an operand on a GPU, if there is one.

    Work is queued, and memory taken, inside a `with` on it.
    """

    __slots__ = ("device", "library", "site")

    def __init__(self, first: Operand, *others: Operand) -> None:
        self.library, self.device = first.library, first.home
        for other in others:
            if other.library is not self.library or other.home != self.device:
                self._mix([first, *others])
                return
        self.site = self.library.site(self.device)

    def _mix(self, operands: list[Operand]) -> None:
        gpus = sorted({each.home for each in operands if each.home is not None})
        if len(gpus) > 1:
            raise ValueError(
                f"the arrays are on two GPUs, cuda:{gpus[0]} and cuda:{gpus[1]}; move them to one"
            )
        self.device = gpus[0] if gpus else None
        libraries = dict.fromkeys(each.library for each in operands if each.home == self.device)
        self.library = max(libraries, key=lambda library: library.namespace is not None)
        self.site = self.library.site(self.device)
        if gpus:
            sites: list[Any] = [library.site(self.device) for library in libraries]
            vars(self.site).update(
                partners=tuple({site.stream for site in sites} - {self.site.stream}),
                waits=any(site.waits for site in sites),
            )

    def __enter__(self) -> Self:
        self.site.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self.site.__exit__()

    def scratch(self, layout: Layout, order: str) -> Operand:
        """An array that the caller will not see, from its library's memory all the same."""
        if self.library.namespace is None or self.device is None:
            return (NUMPY if self.device is None else CUPY).empty(layout, order)
        owner, address = self.site.allocate(max(len(layout.reach), 1))
        return Operand(layout, address, self.site.array(layout, address, owner), CUPY, self.device)

    # The rest is for the parts of a call that NumPy or CuPy computes, inside `site.operations()`.

    def view(self, operand: Operand, layout: Layout | None = None) -> Array:
        """The operand where it lies, through its own layout or another."""
        if layout is None and operand.library.namespace is None:
            return operand.value
        layout = layout or operand.layout
        return (HOST if layout.device is None else self.site).array(layout, operand.address)

    def array(self, operand: Operand, layout: Layout | None = None) -> Array:
        """Its values at this call's site."""
        if operand.layout.device != self.device and self.device is None:
            return operand.value.get()  # a host array that was prepared on a GPU
        return self.site.regular(self.site.xp.asarray(self.view(operand, layout)))

    def adopt(self, array: Array, order: str) -> Operand:
        """An array at this call's site, as one of this call's library."""
        if self.library.namespace is None:
            return (NUMPY if self.site is HOST else CUPY).describe(array)
        result = self.library.empty(Layout.packed(array.shape, array.dtype, self.device, order), order)
        self.site.assign(self.view(result), array)
        return result
