"""The options of a call, and where they come from.

A keyword beats `options(...)`, which beats `patch(...)`, which beats the `OZAKI_*` environment.
"""

import functools
import importlib
import math
import numbers
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict, Unpack

from ozaki.core import cards
from ozaki.core.layout import Array, on_gpu
from ozaki.core.profile import Profile, from_fields

Accuracy: TypeAlias = Literal["entrywise", "normwise", "exact"] | int
Method: TypeAlias = Literal["auto", "ozaki2", "ozaki1", "native"]
Fallback: TypeAlias = Literal["native", "warn", "raise"]
# A layer holds the options that one source sets, as pairs of a name and a checked value of that option's
# type. Where a name is repeated, the later value wins.
_Layer: TypeAlias = tuple[tuple[str, Any], ...]
# This holds the raw value of each OZAKI_* variable, or None where it is unset.
_Environment: TypeAlias = tuple[str | bytes | None, ...]

# Scratch memory is aligned as CuPy's pool aligns it, so that our count of bytes agrees with the pool's.
ALIGNMENT = 512


class _Rule(NamedTuple):
    """The values that an option takes.

    Attributes:
        description: What an error message says that the option takes.
        words: A regular expression for the strings that it takes. An option that has none takes None.
        bounds: The least and the greatest whole number that it takes, if it takes any.
    """

    description: str
    words: str = ""
    bounds: tuple[int, float] | None = None


_RULES = {
    "accuracy": _Rule(
        '"entrywise", "normwise", "exact", or a whole number of bits from 8 to 106',
        words="entrywise|normwise|exact",
        bounds=(8, 106),
    ),
    "method": _Rule('"auto", "ozaki2", "ozaki1" or "native"', words="auto|ozaki2|ozaki1|native"),
    "fallback": _Rule('"native", "warn" or "raise"', words="native|warn|raise"),
    "max_bits": _Rule("None or a positive whole number", bounds=(1, math.inf)),
    "workspace": _Rule(
        "None, a number of bytes, or a contiguous, writable device buffer", bounds=(0, math.inf)
    ),
    "device": _Rule('"auto", "cpu", "cuda", or "cuda:N" for GPU number N', words="auto|cpu|cuda(:[0-9]+)?"),
    "profile": _Rule("None, a card's name, or a file from `ozaki calibrate`"),
}
# os.environ raises and catches a KeyError for each unset name, which would cost more than the rest of a
# small call. The dictionary under it does not.
_VARIABLES = tuple(os.environ.encodekey(f"OZAKI_{name.upper()}") for name in _RULES)
_variable = os.environ._data.get  # type: ignore[attr-defined]

_scoped_options: ContextVar[_Layer] = ContextVar("ozaki_options", default=())
_process_options: dict[object, _Layer] = {}


class Options(TypedDict, total=False):
    """The keywords that every function takes."""

    accuracy: Accuracy
    method: Method
    fallback: Fallback
    max_bits: int | None
    workspace: int | Array | None
    device: str
    profile: str | os.PathLike[str] | None


class Buffer(NamedTuple):
    """The usable bytes and the GPU of a caller's workspace buffer. It has no address, so it can be cached."""

    size: int
    device: int


class Settings(NamedTuple):
    """Every option of one call, checked.

    `workspace` is a cap in bytes, or a flat CuPy array of bytes. Before the settings become part of a cached
    problem, `without_address` puts a `Buffer` in place of that array. A `profile` of None means the card's
    own profile.
    """

    accuracy: Accuracy = "entrywise"
    method: Method = "auto"
    fallback: Fallback = "native"
    max_bits: int | None = None
    workspace: int | Buffer | Array | None = None
    device: str = "auto"
    profile: Profile | None = None

    def exceeds(self, precision: int) -> bool:
        """Returns whether the accuracy asks for more than native arithmetic with so many bits can give."""
        return self.accuracy == "exact" or (isinstance(self.accuracy, int) and self.accuracy > precision)

    def without_address(self) -> "Settings":
        """Returns these settings with a `Buffer` in place of any workspace array, fit to be cached."""
        buffer: Array = self.workspace
        if not on_gpu(buffer):
            return self
        padding = -buffer.data.ptr % ALIGNMENT
        return self._replace(workspace=Buffer(max(buffer.nbytes - padding, 0), buffer.device.id))


def resolve(keywords: Mapping[str, object]) -> Settings:
    """Returns the settings of a call: its `keywords`, checked, on top of the defaults that are in force."""
    layers = tuple(map(_variable, _VARIABLES)), *_process_options.values(), _scoped_options.get()
    # These two keywords bypass the cache, which might keep a buffer alive or miss that a file has changed.
    if "workspace" not in keywords and "profile" not in keywords:
        try:
            return _resolved(*layers, **keywords)
        except TypeError:
            # Some value cannot be hashed, such as the buffer of an enclosing `options` block. If the error
            # was an unknown keyword, the call below raises it again.
            pass
    return _resolved.__wrapped__(*layers, **keywords)


@functools.lru_cache(maxsize=256, typed=True)
def _resolved(environment: _Environment, /, *layers: _Layer, **keywords: object) -> Settings:
    """Returns the settings from the environment, each layer in turn and the keywords. Later ones win."""
    return _to_settings(sum(layers, _environment_layer(environment)) + _checked_layer(keywords))


def from_environment() -> Settings:
    """Returns the settings that the OZAKI_* variables alone give."""
    return _resolved(tuple(map(_variable, _VARIABLES)))


def fingerprint() -> str:
    """Returns a text that changes whenever the default options do, as a key for the caches of compilers."""
    return _fingerprint(*_process_options.values(), _scoped_options.get())


def process_wide_fingerprint() -> str:
    """Does `fingerprint` for the options that hold on every thread."""
    return _fingerprint(*_process_options.values())


def _fingerprint(*layers: _Layer) -> str:
    """Returns a text that tells these layers, and the environment, from any others."""
    chosen = {name: "buffer" if on_gpu(value) else value for layer in layers for name, value in layer}
    return f"{chosen} {[*map(_variable, _VARIABLES)]}"


@contextmanager
def options(**options: Unpack[Options]) -> Iterator[None]:
    """Sets default options for a `with` block. Blocks can be nested, and each thread or task has its own.

    >>> with ozaki.options(accuracy="normwise"):
    ...     c = ozaki.matmul(a, b)
    """
    layer = _checked_layer(options)
    _to_settings(layer)  # This reports a contradiction where it was written, and not at a later call.
    token = _scoped_options.set(_scoped_options.get() + layer)
    # A block that is never left is closed by the garbage collector. That may be in another context, where
    # the reset raises a ValueError, or at shutdown, when this module's globals are gone.
    in_any_context = suppress(ValueError)
    try:
        yield
    finally:
        with in_any_context:
            token.var.reset(token)


@contextmanager
def process_wide(keywords: Mapping[str, object]) -> Iterator[None]:
    """Sets default options for every thread during a block. Blocks may overlap, and end in any order."""
    layer = _checked_layer(keywords)
    if on_gpu(_to_settings(layer).workspace):
        raise ValueError("workspace must be None or a number of bytes here: threads cannot share a buffer")
    key = object()
    _process_options[key] = layer
    try:
        yield
    finally:
        del _process_options[key]


def _to_settings(layer: _Layer) -> Settings:
    """Returns the settings that a layer gives, or raises a ValueError if two of its options conflict."""
    settings = Settings(**dict(layer))
    if settings.accuracy == "exact" and settings.method == "native":
        raise ValueError('accuracy="exact" cannot be combined with method="native": the BLAS rounds')
    if settings.accuracy == "exact" and settings.max_bits is not None:
        raise ValueError('accuracy="exact" cannot be combined with max_bits: it keeps every bit')
    return settings


def _checked_layer(keywords: Mapping[str, object]) -> _Layer:
    """Returns the keywords as a layer, after checking each by itself."""
    return tuple((name, _checked_value(name, value)) for name, value in keywords.items())


def _checked_value(name: str, value: object) -> object:
    """Returns an option's value as `Settings` holds it, or raises an error that says what is allowed."""
    if name not in _RULES:
        raise TypeError(f"unexpected keyword argument {name!r}; the options are {', '.join(_RULES)}")
    rule = _RULES[name]
    if rule.words:
        if isinstance(value, str) and re.fullmatch(rule.words, value):
            return value
    elif value is None:
        return None

    # A number of bytes may be written as a float, such as 2e9.
    number = int(value) if name == "workspace" and isinstance(value, float) and value.is_integer() else value
    if isinstance(number, numbers.Integral) and type(number) is not bool:
        if rule.bounds:
            least, greatest = rule.bounds
            if least <= int(number) <= greatest:
                return int(number)
    elif name == "workspace" and (buffer := _device_bytes(value)) is not None:
        return buffer
    elif name == "profile" and isinstance(value, str | os.PathLike | Profile):
        return value if isinstance(value, Profile) else cards.named(value)
    elif name == "profile" and isinstance(value, dict):  # A pickled `Prepared` holds its profile so.
        return from_fields(value)

    is_array = getattr(value, "ndim", 0)
    given = f"this {type(value).__module__}.{type(value).__name__}" if is_array else repr(value)
    raise ValueError(f"{name} must be {rule.description}, not {given}")


def _device_bytes(buffer: Array) -> Array | None:
    """Returns a flat CuPy array over a contiguous, writable GPU buffer, or None for anything else."""
    if cupy := sys.modules.get("cupy"):
        if isinstance(buffer, cupy.cuda.BaseMemory):
            buffer = cupy.cuda.MemoryPointer(buffer, 0)
        if isinstance(buffer, cupy.cuda.MemoryPointer):
            return cupy.ndarray((buffer.mem.ptr + buffer.mem.size - buffer.ptr,), "uint8", buffer)
    if not on_gpu(buffer):
        if not hasattr(buffer, "__cuda_array_interface__"):
            return None
        _, is_read_only = buffer.__cuda_array_interface__["data"]
        if is_read_only:
            return None
        buffer = importlib.import_module("cupy").asarray(buffer)
    buffer = buffer if buffer.flags.c_contiguous else buffer.T
    return buffer.reshape(-1).view("uint8") if buffer.flags.c_contiguous else None


@functools.lru_cache(maxsize=1)
def _environment_layer(environment: _Environment) -> _Layer:
    """Returns the options that the OZAKI_* variables set.

    The result is cached so that a profile's file is read only once, even if the program changes directory.
    """
    layer = []
    for name, raw in zip(_RULES, environment, strict=True):
        text = os.fsdecode(raw or "").strip()
        if not text:
            continue
        value = parsed(text)
        if name == "profile" and value:
            value = text  # The name of a file may look like a number.
        try:
            layer.append((name, _checked_value(name, value)))
        except ValueError as error:
            raise ValueError(f"bad OZAKI_{name.upper()} in the environment: {error}") from None
    return tuple(layer)


def parsed(text: str) -> str | float | None:
    """Returns the value that an option's text spells: a number, None for "none", or else the text itself."""
    for number in int, float:
        with suppress(ValueError):
            return number(text)
    return None if text.lower() == "none" else text
