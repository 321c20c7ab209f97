"""How `torch.compile` and `jax.jit` come to see our functions, and the blocks that they are called in."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, TypeVar, Unpack, cast

import numpy as np

from ozaki import report
from ozaki.arrays.torch_internals import COMPILER
from ozaki.core import settings
from ozaki.core.settings import Options
from ozaki.report import Report

Front = TypeVar("Front", bound=Callable[..., Any])

_PRIMITIVE = "ozaki.api.frameworks.jax_primitive"
_ARRAY = np.zeros(1)


def _dynamo_is_reading() -> bool:
    return COMPILER in sys.modules and sys.modules["torch.compiler"].is_dynamo_compiling()


def _dynamo_would_read(array: Any) -> bool:
    """It passes over a function that holds no array, but reads those called from there that do."""
    return _dynamo_is_reading()


def compilable(front: Front) -> Front:
    """Keeps `torch.compile` out of a public function: the call is one node, or runs between two graphs."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        if COMPILER in sys.modules and (_dynamo_is_reading() or _dynamo_would_read(_ARRAY)):
            from ozaki.api.frameworks.dynamo import in_place_of

            return in_place_of(front, arguments, keywords)
        return front(*arguments, **keywords)

    call.__code__ = call.__code__.replace(co_name=front.__name__)  # compilations are counted by code object
    return cast(Front, functools.wraps(front)(call))


def options(**options: Unpack[Options]) -> contextlib.AbstractContextManager[None]:
    """Set default options for a block. Blocks nest, and each thread or task has its own.

    >>> with ozaki.options(accuracy="normwise"):
    ...     c = ozaki.matmul(a, b)
    """
    if _dynamo_is_reading():
        from ozaki.api.frameworks import dynamo

        dynamo.check_blocks_are_read()
    return _options_block(options)


@contextlib.contextmanager
def _options_block(options: Options) -> Iterator[None]:
    if _dynamo_is_reading():
        from ozaki.api.frameworks import dynamo

        dynamo.blocks.append(dict(options))
        try:
            yield
        finally:
            dynamo.blocks.pop()
    else:
        with settings.options(**options), traced_apart():
            yield


@contextlib.contextmanager
def record() -> Iterator[list[Report]]:
    """Collect one `Report` for each matrix product that this thread or task computes in a block.

    >>> with ozaki.record() as log:
    ...     ozaki.matmul(a, b)
    >>> print(log[0])
    """
    _wait_for_jax()
    with report.record() as log, traced_apart():
        yield log
        _wait_for_jax()


@contextlib.contextmanager
def traced_apart() -> Iterator[None]:
    """A block that shares JAX's traces only with others of the same options and listeners."""
    loaded = sys.modules  # a block never left ends at shutdown, when globals are gone
    if (name := _PRIMITIVE) in loaded:
        with import_module(name).cache_key((settings.fingerprint(), report.reports_wanted())):
            yield
        return
    try:
        yield
    finally:
        if name in loaded:  # the first trace was made in this block, and JAX knows nothing of that
            loaded["jax"].clear_caches()


def forget_traces() -> None:
    """For options that hold on every thread, since `traced_apart` reaches only its own."""
    if _PRIMITIVE in sys.modules:
        sys.modules["jax"].clear_caches()


def _wait_for_jax() -> None:
    if _PRIMITIVE in sys.modules:
        wait = import_module(_PRIMITIVE).wait  # torch.compile would try to read JAX
        (sys.modules["torch.compiler"].disable(wait) if COMPILER in sys.modules else wait)()
