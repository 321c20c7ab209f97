"""Offers JAX's large products and solvers to ozaki, as JAX lowers them. XLA's own calls cannot be caught.

Small ones are lowered by JAX's own rules, and ozaki is imported only at the first that is not small.
"""

import os
import sys

TYPE_CHECKING = False  # Importing this from `typing` would load that module at start-up.
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

    from ozaki.arrays.jax_interception import Operation, Replacement
    from ozaki.hooks.startup.ozaki_import_watch import ImportWatch

OLDEST_JAX = 0, 7, 2
ITERATIVE_MULTIPLE = 16  # An SVD or an eigensolver takes as long as about so many products of its size.
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_warnings: "list[str]" = []


def install(import_watch: "type[ImportWatch]") -> None:
    """Arranges for JAX to be adapted as soon as the program imports it."""
    import_watch({"jax"}, _adapt).start()


def _warn_once(message: str) -> None:
    """Writes the hook's first warning to standard error."""
    if not _warnings and sys.stderr:
        _warnings.append(message)
        print("ozaki: warning:", message.splitlines()[0], file=sys.stderr)


def _adapt(name: str) -> None:
    """Intercepts the lowering of the JAX that has just been imported, if the preloaded library is there."""
    import ctypes
    import functools

    library = ctypes.CDLL(None)
    if not hasattr(library, "ozaki_least_xla_work"):
        return
    if getattr(sys.modules[name], "__version_info__", ()) < OLDEST_JAX:
        return
    least_work = library.ozaki_least_xla_work
    least_work.restype, least_work.argtypes = ctypes.c_uint64, (ctypes.c_bool, ctypes.c_bool)
    interruptions = _load("ozaki_interruptions", "core", "interruptions.py", is_listed=False)
    start_ozaki = functools.cache(functools.partial(_start_ozaki, interruptions.is_interruption))

    def offer(operation: "Operation") -> "Replacement | None":
        dtype, on_gpu = operation.results[0].dtype, operation.platform == "cuda"
        if on_gpu:
            library.ozaki_note_jax_on_gpu()
        if dtype.char not in "fdFD":
            return None
        if _work(operation) < least_work(dtype.char in "dD", on_gpu):
            return None
        return start_ozaki()(operation)

    try:
        interception = _load("ozaki_jax_interception", "arrays", "jax_interception.py", is_listed=False)
    except Exception as error:
        if interruptions.is_interruption(error):
            raise
        _warn_once(f"JAX is left alone, since its internals have changed ({error!r})")
    else:
        interception.intercept_lowering(offer, _warn_once, interruptions.is_interruption)


def _work(operation: "Operation") -> int:
    """Returns about the real multiply-adds of a product, or of one member of a solver's batch."""
    import math

    first, last = operation.operands[0], operation.operands[-1]
    if operation.name == "dot_general":
        (contracted, _), _ = operation.parameters["dimension_numbers"]
        work = operation.results[0].size * math.prod(first.shape[axis] for axis in contracted)
    else:
        matrix = last if operation.name == "triangular_solve" else first
        work = math.prod(matrix.shape[-2:]) * min(first.shape[-2:])
        work *= ITERATIVE_MULTIPLE if operation.name in ("svd", "eigh") else 1
    return work * (4 if first.dtype.kind == "c" or last.dtype.kind == "c" else 1)


def _start_ozaki(
    is_interruption: "Callable[[Exception], bool]",
) -> "Callable[[Operation], Replacement | None]":
    """Imports the ozaki that this hook belongs to, and returns its interceptor.

    If that fails, it warns and returns one that takes nothing.
    """
    import importlib.util
    import time

    began = time.perf_counter_ns()
    try:
        spec = importlib.util.find_spec("ozaki")
        if not spec:
            _load("ozaki", "__init__.py", is_listed=True)
        elif not os.path.samefile(os.path.dirname(spec.origin or ""), _PACKAGE):
            raise ImportError(f"it has {spec.origin}, and the run was started by {_PACKAGE}")
        from ozaki.hooks.xla import counting, lowering
    except Exception as error:
        if is_interruption(error):
            raise
        _warn_once(f"JAX is left alone, since {sys.executable} cannot import the run's ozaki: {error}")
        return lambda operation: None
    counting.note_start(time.perf_counter_ns() - began)
    return lowering.for_the_run


def _load(name: str, *parts: str, is_listed: bool) -> "ModuleType":
    """Runs a file of ozaki's as a module of this name, which is put in `sys.modules` if it `is_listed`."""
    import importlib.util

    spec = importlib.util.spec_from_file_location(name, os.path.join(_PACKAGE, *parts))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    if is_listed:
        sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return module
