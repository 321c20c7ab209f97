"""Starts `patch` for JAX, and keeps the programs that JAX compiles under it apart from all others."""

import importlib
from collections.abc import Callable

import jax

from ozaki.arrays import jax_interception, jax_internals
from ozaki.core.interruptions import is_interruption
from ozaki.hooks.xla import lowering
from ozaki.hooks.xla.warning import warn_once

# With this module loaded, `options` and `record` blocks keep JAX's programs apart too.
importlib.import_module("ozaki.api.frameworks.jax_primitive")
_key = jax.make_user_context()


def start() -> Callable[[], None]:
    """Intercepts JAX's lowering, and returns the function that ends that."""
    return jax_interception.intercept_lowering(lowering.for_a_patch, warn_once, is_interruption)


def set_key(key: str | None) -> None:
    """Makes JAX reuse only what it has compiled under this key. None is the key outside every patch."""
    jax_internals.set_for_every_thread(_key, key)
