"""The options of a call, and where they come from.

A keyword beats `options(...)`, which beats `patch(...)`, which beats the `OZAKI_*` environment.
"""

from __future__ import annotations

import functools
import numbers
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict, Unpack

from ozaki.core.layout import Array, on_gpu

Accuracy: TypeAlias = Literal["entrywise", "normwise", "exact"] | int
Method: TypeAlias = Literal["auto", "ozaki2", "ozaki1", "native"]
Fallback: TypeAlias = Literal["native", "warn", "raise"]
_Layer: TypeAlias = tuple[tuple[str, Any], ...]  # options and their values; later ones win

FEWEST_BITS, MOST_BITS = 8, 106
ALIGNMENT = 512  # of scratch memory: that of CuPy's pool, so that the count is the pool's own


class Options(TypedDict, total=False):
    """The keywords that every function takes."""

    accuracy: Accuracy
    method: Method
    fallback: Fallback
    max_bits: int | None
    workspace: int | Array | None
    device: str


class Buffer(NamedTuple):
    """A workspace of the caller's, but for its address."""

    size: int
    device: int


class Settings(NamedTuple):
    """Every option of one call, checked. With a `Buffer` in place of an array, it is part of a problem."""

    accuracy: Accuracy = "entrywise"
    method: Method = "auto"
    fallback: Fallback = "native"
    max_bits: int | None = None
    workspace: int | Buffer | Array | None = None  # a cap in bytes, or a flat uint8 CuPy array
    device: str = "auto"

    def exceeds(self, precision: int) -> bool:
        """Whether the accuracy rules out floating-point sums of so many bits."""
        return self.accuracy == "exact" or (isinstance(self.accuracy, int) and self.accuracy > precision)

    def without_address(self) -> Settings:
        buffer: Any = self.workspace
        if buffer is None or isinstance(buffer, int):
            return self
        return self._replace(
            workspace=Buffer(max(buffer.nbytes - -buffer.data.ptr % ALIGNMENT, 0), buffer.device.id)
        )


def _consistent(chosen: Mapping[str, Any]) -> Settings:
    settings = Settings(**chosen)
    if settings.accuracy == "exact" and settings.method == "native":
        raise ValueError('accuracy="exact" cannot be combined with method="native": the BLAS rounds')
    if settings.accuracy == "exact" and settings.max_bits is not None:
        raise ValueError('accuracy="exact" cannot be combined with max_bits: it keeps every bit')
    return settings


def resolve(keywords: Mapping[str, Any]) -> Settings:
    """The settings of a call that was given `keywords`."""
    layers = tuple(map(_variable, _RAW_VARIABLES)), _process_options, _scoped_options.get()
    if "workspace" not in keywords:  # or the cache might keep a buffer alive
        try:
            return _resolved(*layers, **keywords)
        except TypeError:  # an option of a block is one
            pass
    return _resolved.__wrapped__(*layers, **keywords)


@functools.lru_cache(maxsize=256, typed=True)
def _resolved(environment: tuple[Any, ...], process: _Layer, scoped: _Layer, /, **keywords: Any) -> Settings:
    return _consistent(_from_environment(environment) | dict(process + scoped) | _checked(keywords))


@contextmanager
def options(**options: Unpack[Options]) -> Iterator[None]:
    """Set default options for a block. Blocks nest, and each thread or task has its own.

    >>> with ozaki.options(accuracy="normwise"):
    ...     c = ozaki.matmul(a, b)
    """
    checked = _checked(options)
    _consistent(checked)  # a contradiction is reported where it was written
    token = _scoped_options.set((*_scoped_options.get(), *checked.items()))
    # A block never left is collected in some other context, or at shutdown, when globals are gone.
    in_any_context = suppress(ValueError)
    try:
        yield
    finally:
        with in_any_context:
            token.var.reset(token)


@contextmanager
def process_wide(keywords: Mapping[str, Any]) -> Iterator[None]:
    """Set default options for every thread. Blocks nest, and may end in any order."""
    checked = _checked(keywords)
    _consistent(checked)
    if on_gpu(checked.get("workspace")):
        raise ValueError(
            "workspace must be None or a number of bytes here: these options cover every thread, "
            "and threads cannot share a buffer"
        )
    key = object()
    with process_lock:
        _process_layers[key] = checked
        _merge_process_layers()
    try:
        yield
    finally:
        with process_lock:
            del _process_layers[key]
            _merge_process_layers()


_scoped_options: ContextVar[_Layer] = ContextVar("ozaki_options", default=())
_process_options: _Layer = ()
_process_layers: dict[object, Mapping[str, Any]] = {}

# Guards all that a patch changes. A fork waits for it, or the child could find it held for ever.
process_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=process_lock.acquire, after_in_parent=process_lock.release, after_in_child=process_lock.release
    )


def _merge_process_layers() -> None:
    global _process_options
    _process_options = tuple(item for layer in _process_layers.values() for item in layer.items())


class _Refused(Exception):
    """A value that an option does not take."""


def _is_integer(value: object) -> bool:
    return isinstance(value, int | numbers.Integral) and not isinstance(value, bool)


def _one_of(*words: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if isinstance(value, str) and value in words:
            return value
        raise _Refused

    return check


def _accuracy(value: Any) -> Any:
    if isinstance(value, str) and value in ("entrywise", "normwise", "exact"):
        return value
    if _is_integer(value) and FEWEST_BITS <= value <= MOST_BITS:
        return int(value)
    raise _Refused


def _max_bits(value: Any) -> int | None:
    if value is None:
        return None
    if _is_integer(value) and value > 0:
        return int(value)
    raise _Refused


def _device(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch("auto|cpu|cuda(:[0-9]+)?", value):
        return value
    raise _Refused


def _workspace(value: Any) -> int | Array | None:
    if value is None:
        return None
    if _is_integer(value) or (isinstance(value, float) and value.is_integer()):  # 2e9 is a fair way to ask
        if value < 0:
            raise _Refused
        return int(value)
    buffer = value if on_gpu(value) else _as_cupy_array(value)
    if not (buffer.flags.c_contiguous or buffer.flags.f_contiguous):
        raise _Refused
    if buffer.ndim == 1 and buffer.dtype.char == "B":
        return buffer
    return (buffer if buffer.flags.c_contiguous else buffer.T).reshape(-1).view("uint8")


def _as_cupy_array(buffer: Any) -> Array:
    interface = getattr(buffer, "__cuda_array_interface__", None)
    if interface is not None:
        _, read_only = interface["data"]
        if read_only:
            raise _Refused
        import cupy

        return cupy.asarray(buffer)
    if "cupy" in sys.modules:
        import cupy

        if isinstance(buffer, cupy.cuda.BaseMemory):
            buffer = cupy.cuda.MemoryPointer(buffer, 0)
        if isinstance(buffer, cupy.cuda.MemoryPointer):
            size = buffer.mem.ptr + buffer.mem.size - buffer.ptr
            return cupy.ndarray((size,), "uint8", buffer)
    raise _Refused


_RULES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "accuracy": (
        _accuracy,
        f'"entrywise", "normwise", "exact", or a whole number of bits from {FEWEST_BITS} to {MOST_BITS}',
    ),
    "method": (_one_of("auto", "ozaki2", "ozaki1", "native"), '"auto", "ozaki2", "ozaki1" or "native"'),
    "fallback": (_one_of("native", "warn", "raise"), '"native", "warn" or "raise"'),
    "max_bits": (_max_bits, "None or a positive whole number"),
    "workspace": (_workspace, "None, a number of bytes, or a contiguous, writable device buffer"),
    "device": (_device, '"auto", "cpu", "cuda", or "cuda:N" for GPU number N'),
}


def _checked(keywords: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for name, value in keywords.items():
        if name not in _RULES:
            raise TypeError(f"unexpected keyword argument {name!r}; the options are {', '.join(_RULES)}")
        check, allowed = _RULES[name]
        try:
            checked[name] = check(value)
        except _Refused:
            is_array = getattr(value, "ndim", 0) > 0
            shown = f"this {type(value).__module__}.{type(value).__name__}" if is_array else repr(value)
            raise ValueError(f"{name} must be {allowed}, not {shown}") from None
    return checked


_VARIABLES = tuple(f"OZAKI_{name.upper()}" for name in _RULES)
# os.environ raises and catches a KeyError for each unset name, which would cost more than the rest of a
# small call. The dictionary under it does not.
_RAW_VARIABLES = tuple(map(os.environ.encodekey, _VARIABLES))
_variable = os.environ._data.get  # type: ignore[attr-defined]


def _from_environment(state: tuple[str | bytes | None, ...]) -> dict[str, Any]:
    chosen = {}
    for name, variable, raw in zip(_RULES, _VARIABLES, state, strict=True):
        text = os.fsdecode(raw or "").strip()
        if text:
            try:
                chosen.update(_checked({name: _parsed(text)}))
            except ValueError as error:
                raise ValueError(f"bad {variable} in the environment: {error}") from None
    return chosen


def _parsed(text: str) -> str | float | None:
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            pass
    return None if text.lower() == "none" else text
