"""Where a call's operands meet: which library each belongs to, and which one makes the result."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from ozaki.arrays import raw_pointers
from ozaki.arrays.library import Description, Framework, Library, Memory
from ozaki.arrays.numpy_arrays import NUMPY, whole
from ozaki.core.context import Context
from ozaki.core.layout import EMULATED, Device, DType, Layout, Sizes, one_device
from ozaki.core.settings import Settings

_EMULATED_NAMES = frozenset(dtype.name for dtype in EMULATED)
by_type: Any = functools.lru_cache(maxsize=128)  # for functions of classes

# What `ozaki.patch` has replaced, by (module name, function name).
UNPATCHED: dict[tuple[str, str], Callable[..., Any]] = {}


def unpatched(module: ModuleType, name: str) -> Callable[..., Any]:
    """A library's own function, even while `ozaki.patch` sends it here."""
    return UNPATCHED.get((module.__name__, name)) or getattr(module, name)


def adapter(module: str) -> Any:
    return importlib.import_module(f"ozaki.arrays.{module}").LIBRARY


@by_type
def _library_of_type(kind: type) -> Library | None:
    if kind is raw_pointers.Raw:
        return raw_pointers.LIBRARY
    # By name, because a type can only come from a library that is already imported.
    names = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    if ("torch", "Tensor") in names or ("cupy", "ndarray") in names:
        return adapter("torch_tensors" if ("torch", "Tensor") in names else "cupy_arrays")
    is_literal = issubclass(kind, np.ndarray | int | float | complex)  # JAX has subclasses of these
    if {package for package, _ in names} & {"jax", "jaxlib"} and not (
        is_literal or "sparse" in kind.__module__
    ):
        return adapter("jax_arrays")
    return NUMPY if ("numpy", "ndarray") in names else None


def library_of(value: Any) -> Library:
    library = _library_of_type(type(value))
    return library or (adapter("cupy_arrays") if hasattr(value, "__cuda_array_interface__") else NUMPY)


@by_type
def describer(kind: type) -> Callable[[Any], Description]:
    if kind is Memory:
        return lambda memory: ((), memory.address, memory)
    return library.describe if (library := _library_of_type(kind)) else describe


def describe(value: Any) -> Description:
    return library_of(value).describe(value)


@by_type
def are_plain(*kinds: Any) -> bool:
    """Whether none of these types can have a gradient, labels, a mask or a library's own arithmetic."""
    cupy_array = getattr(sys.modules.get("cupy"), "ndarray", None)
    return {*kinds} <= {type(None), int, float, complex, list, np.ndarray, cupy_array, raw_pointers.Raw}


def shape_of(value: Any) -> Sizes:
    if type(shape := getattr(value, "shape", None)) is tuple:
        return shape
    return describe(value)[0][1] if shape is None else library_of(value).shape_of(value)


def type_of(value: Any) -> DType:
    return adapter("torch_tensors").type_of(value) if is_meta(value) else describe(value)[0][3]


def for_own_library(*values: Any) -> list[Any]:
    return [whole(value) if library_of(value) is NUMPY else value for value in values]


def meet(operands: Iterable[tuple[Library, Device]]) -> tuple[Library, Context]:
    """The library and the context of the result: those of an operand on a GPU, if there is one."""
    places = dict.fromkeys(operands)
    device = one_device(device for _, device in places)
    libraries = [library for library, home in places if home == device]
    leader = functools.reduce(lambda first, second: second if second.outranks(first) else first, libraries)
    context = leader.context(device)
    context.partners = [library.context(device) for library in libraries if type(library) is not type(leader)]
    return leader, context


def as_output(out: Any) -> Any:
    """The array that the caller means by `out`, if it may be written to."""
    if (out := out[0] if type(out) is tuple and len(out) == 1 else out) is None:
        return None
    if (library := library_of(out)) is NUMPY and not isinstance(out, np.ndarray):
        raise TypeError(f"out must be an array, not {type(out).__name__}")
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


def is_tensor(value: Any) -> bool:
    return library_of(value).namespace == "torch"


def is_meta(value: Any) -> bool:
    """Returns whether this is a tensor on PyTorch's meta device, which has a shape but no values."""
    return getattr(value, "is_meta", False) is True and is_tensor(value)


def meta_stand_ins(values: dict[str, Any]) -> dict[str, raw_pointers.Raw] | None:
    """Returns the values' layouts without memory, if "out" and an operand are both meta tensors.

    A call can be checked on these, but must never be run.
    """
    if not is_meta(values.get("out")) or sum(map(is_meta, values.values())) < 2:
        return None

    def stand_in(value: Any) -> raw_pointers.Raw:
        if is_meta(value):
            return raw_pointers.Raw(0, adapter("torch_tensors").layout_of_meta(value), NUMPY)
        return raw_pointers.Raw(0, Layout(*describe(value)[0][1:])._replace(device=None), NUMPY)

    return {name: stand_in(value) for name, value in values.items() if type(value) is not Memory}


@by_type
def framework_of(*kinds: type) -> Framework | None:
    """The one that all these types belong to, if there is one."""
    first, *others = {*map(_library_of_type, kinds)}
    return first if isinstance(first, Framework) and not others else None


def transformer(*values: Any) -> Framework | None:
    """The framework that is transforming any of the values."""
    frameworks = ((framework_of(type(value)), value) for value in values)
    return next((each for each, value in frameworks if each and each.is_transformed(value)), None)


def own_library(settings: Settings, out: Any, *values: Any) -> ModuleType | None:
    """The library that must multiply these values itself, for their type or their class, if one must."""
    for value in values:
        library = library_of(value)
        if library.namespace and str(value.dtype).removeprefix("torch.") not in _EMULATED_NAMES:
            types = " ".join(str(getattr(each, "dtype", "")) for each in values)
            if settings.accuracy != "exact" or not ("float" in types or "complex" in types):
                return importlib.import_module(library.namespace)
        elif out is None and library.has_own_arithmetic(value) and not settings.exceeds(53):
            return importlib.import_module(library.namespace or "numpy")
    return None
