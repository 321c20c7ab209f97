"""Decides what a compiled JAX program does for a product or a solver, and writes that in JAX's operations.

It either calls ozaki back, or runs JAX's own routine and only tells the closing table, or is left as it is.
"""

import functools
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ozaki.api.frameworks import xla_queues
from ozaki.api.frameworks.xla_callbacks import buffer_callback
from ozaki.arrays.jax_interception import Operation
from ozaki.arrays.jax_internals import CALLS_SCIPYS_LAPACK, would_miss_the_cache
from ozaki.core import cards
from ozaki.core.cache import cached
from ozaki.core.layout import Device
from ozaki.core.settings import Settings, resolve
from ozaki.cuda import availability
from ozaki.hooks.preload import estimates, handling
from ozaki.hooks.preload.structs import Outcome
from ozaki.hooks.xla import callbacks, counting, products, solvers
from ozaki.hooks.xla.routine import TYPES, XlaRoutine
from ozaki.hooks.xla.solvers import Decomposition
from ozaki.linalg.task import SPARE_BYTES, must_emulate
from ozaki.planning.dispatch import H200

if TYPE_CHECKING:
    from ozaki.arrays.jax_interception import Replacement

LEAST_WORK = 2**24  # Below so many real multiply-adds no card gains, so CuPy need not be imported.
# A call that JAX makes itself is listed only if it takes so long that the callback's cost is lost in it. A
# dry run's limit is lower, since its forecast needs every call that could gain.
LEAST_LISTED_SECONDS, LEAST_FORECAST_SECONDS = 5e-3, 0.5e-3
_FLAG = jax.ShapeDtypeStruct((1,), np.int32)
_FlagAndOutputs: TypeAlias = tuple[jax.Array, list[jax.Array]]
_ROUTINES: dict[str, type[XlaRoutine]] = {
    "dot_general": products.DotGeneral,
    "cholesky": solvers.Cholesky,
    "triangular_solve": solvers.TriangularSolve,
    "lu": solvers.Lu,
    "geqrf": solvers.Geqrf,
    "householder_product": solvers.HouseholderProduct,
    "svd": solvers.Svd,
    "eigh": solvers.Eigh,
}


def for_the_run(operation: Operation) -> "Replacement | None":
    """Returns what takes an operation's place under `ozaki run`, or None to leave it as it is."""
    routine, settings = _routine_for(operation), handling.run_settings()
    if routine and os.environ.get("OZAKI_DRY_RUN"):
        return _for_a_dry_run(routine, settings)
    return _replacement(routine, settings) if routine else None


def for_a_patch(operation: Operation) -> "Replacement | None":
    """Returns what takes an operation's place under `patch`, or None to leave it as it is."""
    routine, settings = _routine_for(operation), resolve({})
    if not isinstance(settings.workspace, int):  # A compiled program cannot keep a buffer.
        settings = settings._replace(workspace=None)
    return _replacement(routine, settings) if routine else None


def _routine_for(operation: Operation) -> XlaRoutine | None:
    """Returns an operation as a call of ozaki, or None if it is empty or has a form that ozaki lacks."""
    kind, dtype = _ROUTINES[operation.name], operation.results[0].dtype
    # If double precision was turned off after the function was traced, JAX would narrow what is written here.
    has_type = dtype.char in TYPES and jax.dtypes.canonicalize_dtype(dtype) == dtype
    is_empty = not all(each.size for each in operation.operands)
    return kind(operation) if has_type and not is_empty and kind.accepts(operation) else None


def _replacement(routine: XlaRoutine, settings: Settings) -> "Replacement | None":
    """Returns the function that takes a call or lists it, or None if it is not worth either."""
    call, platform = routine.call, routine.operation.platform
    is_forced = must_emulate(call.dtype, settings)
    # In single precision, JAX's products on a GPU are usually TF32, which no emulation beats.
    may_gain = platform == "cuda" and call.dtype.char in "dD" and call.multiply_adds >= LEAST_WORK
    if settings.method == "native" or not (is_forced or may_gain):
        return None
    device = _start(platform)
    why = routine.why_passed_on(device, settings)
    if not (why or is_forced or _has_spare_memory(device)):
        why = "XLA's pool leaves too little memory free"
    if not why:
        if isinstance(routine, Decomposition):
            return functools.partial(_by_ozaki_or_jax, routine, settings)
        return functools.partial(_by_ozaki, routine, settings)
    # Compiling a program again in every run would be too high a price for a line of the table.
    if device is None or not counting.has_ledger() or would_miss_the_cache():
        return None
    if call.multiply_adds < LEAST_WORK * routine.library_calls[0]:  # JAX has batched routines for small ones.
        return None
    seconds = routine.library_seconds(availability.card(device).profile)
    if seconds < LEAST_LISTED_SECONDS:
        return None
    return functools.partial(
        _listed, routine, counting.Listing(*routine.library_calls, Outcome.DECLINED, why, seconds)
    )


def _has_spare_memory(device: Device) -> bool:
    """Returns whether a GPU has room outside XLA's pool for ozaki's kernels and its libraries."""
    from ozaki.hooks.xla.scratch import XLA

    context = cached(XLA.context, device)
    with context.entered():
        return context.free() >= SPARE_BYTES


def _start(platform: str) -> Device:
    """Starts ozaki on a platform, and returns the device to plan for. It raises if that cannot be used."""
    if platform == "cuda":
        began = time.perf_counter_ns()
        why = availability.unusable()
        counting.note_start(time.perf_counter_ns() - began)
        if why:
            raise RuntimeError(why)
    return xla_queues.watch(platform)


def _for_a_dry_run(routine: XlaRoutine, settings: Settings) -> "Replacement | None":
    """Returns the function that lists a call and samples its data, or None if it should not be listed."""
    call, platform = routine.call, routine.operation.platform
    if platform == "cpu":
        if call.routine != "gemm" and CALLS_SCIPYS_LAPACK:  # The preloaded library lists those calls.
            return None
        seconds = estimates.host_seconds(call)
    else:
        # The card is known only by its name here, because importing CuPy would add a second to the run.
        sheet = cards.datasheet_for(jax.local_devices(backend=platform)[0].device_kind)
        seconds = routine.library_seconds(cards.PROFILES[sheet.card.name] if sheet else H200)
        if seconds < LEAST_FORECAST_SECONDS and not settings.profile:
            return None
    xla_queues.watch(platform)
    return functools.partial(
        _listed, routine, counting.Listing(*routine.library_calls, Outcome.DRY_RUN, "", seconds)
    )


def _by_ozaki(routine: XlaRoutine, settings: Settings, *operands: jax.Array) -> Sequence[jax.Array]:
    """Returns the results from a callback, which has native routines of its own to fall back on."""
    aliases = {} if routine.overwritten is None else {routine.overwritten: 0}
    callback = functools.partial(callbacks.compute, routine, settings)
    outputs = buffer_callback(callback, routine.outputs, input_output_aliases=aliases)(
        *routine.to_inputs(*operands)
    )
    return routine.to_results(*outputs)


def _by_ozaki_or_jax(routine: Decomposition, settings: Settings, *operands: jax.Array) -> Sequence[jax.Array]:
    """Returns the results from a callback, or from JAX's own routine if the callback leaves its flag clear.

    Only decompositions are worth this, since XLA waits for the flag. JAX's routine is the body of a loop that
    runs at most once, because a loop keeps its results in place, where a conditional would copy them.
    """
    inputs, overwritten = routine.to_inputs(*operands), routine.overwritten
    aliases = {0: 0} if overwritten is None else {0: 0, 1 + overwritten: 1}
    callback = functools.partial(callbacks.attempt, routine, settings)
    is_done, *outputs = buffer_callback(callback, (_FLAG, *routine.outputs), input_output_aliases=aliases)(
        jnp.zeros(_FLAG.shape, _FLAG.dtype), *inputs
    )

    def by_jax(state: _FlagAndOutputs) -> _FlagAndOutputs:
        flag, outputs = state
        # An input that shares an output's memory is read from there, or XLA would keep a copy of it.
        given = [outputs[0] if number == overwritten else each for number, each in enumerate(inputs)]
        flag, given = jax.lax.optimization_barrier((flag, given))  # XLA must not move this out of the loop.
        return flag + 1, routine.by_jax(*given)

    _, outputs = jax.lax.while_loop(lambda state: state[0][0] == 0, by_jax, (is_done, outputs))
    return routine.to_results(*outputs)


def _listed(routine: XlaRoutine, listing: counting.Listing, *operands: jax.Array) -> Sequence[jax.Array]:
    """Returns JAX's own results, and adds a callback that lists the call.

    Nothing passes through the callback, so XLA compiles the call just as it would alone.
    """
    results = routine.operation.by_jax(*operands)
    factors = routine.sample(operands, results) if listing.outcome == Outcome.DRY_RUN else ()
    buffer_callback(functools.partial(callbacks.list_call, listing), _FLAG, has_side_effect=True)(*factors)
    return results
