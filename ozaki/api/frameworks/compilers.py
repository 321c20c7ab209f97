"""Makes the public functions, and the `options` and `record` blocks, work with `torch.compile` and `jax.jit`.

Importing this module imports neither framework.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import ParamSpec, TypeVar, Unpack

import numpy as np

from ozaki import report
from ozaki.arrays.torch_internals import COMPILER
from ozaki.core import settings
from ozaki.core.settings import Options
from ozaki.report import Report

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_PRIMITIVE = "ozaki.api.frameworks.jax_primitive"  # It is imported by a traced call, or by a patch of JAX.
_QUEUES = "ozaki.api.frameworks.xla_queues"  # It is imported before any program of JAX's can call ozaki back.
_ARRAY = np.zeros(1)


def _dynamo_is_reading() -> bool:
    """Returns whether Dynamo, the first stage of `torch.compile`, is reading this code to make a graph."""
    return COMPILER in sys.modules and sys.modules["torch.compiler"].is_dynamo_compiling()


def _dynamo_would_read(array: np.ndarray) -> bool:
    """Returns whether Dynamo would read a function that is called from here with an array.

    Dynamo passes over a function that holds no array, but still reads those called from there that do.
    """
    return _dynamo_is_reading()


def compilable(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorates a public function, so that `torch.compile` does not read its body.

    A call of it becomes one node of the graph, or else runs between two graphs.
    """

    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        if COMPILER in sys.modules and (_dynamo_is_reading() or _dynamo_would_read(_ARRAY)):
            from ozaki.api.frameworks.dynamo import in_place_of

            return in_place_of(function, arguments, keywords)
        return function(*arguments, **keywords)

    # PyTorch limits the compilations of each code object, so each public function gets one of its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)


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
    """Puts the options in force for a block, or passes them to its calls if Dynamo is reading it."""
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
    """Opens a block in which JAX reuses only traces made under the same options and the same recording."""
    # A block that is never left ends at shutdown, when globals are gone, so these two are kept as locals.
    loaded = sys.modules
    name = _PRIMITIVE
    if name in loaded:
        with import_module(name).cache_key((settings.fingerprint(), report.reports_wanted())):
            yield
        return
    try:
        yield
    finally:
        # If the first trace was made in this block, JAX has cached it without the block's key.
        if name in loaded:
            loaded["jax"].clear_caches()


def _wait_for_jax() -> None:
    """Waits until any products that JAX has queued have run and been reported."""
    if _QUEUES in sys.modules:
        wait = import_module(_QUEUES).wait
        if COMPILER in sys.modules:
            wait = sys.modules["torch.compiler"].disable(wait)  # Otherwise Dynamo would try to read JAX.
        wait()
