"""Replaces other libraries' functions while any `patch` is open, and puts them back when the last one ends.

routes.py lists the functions, and has the route that takes each one's calls to ozaki.
"""

import functools
import os
import pkgutil
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from ozaki.arrays.unpatched import UNPATCHED
from ozaki.core.interruptions import is_interruption
from ozaki.core.settings import process_wide, process_wide_fingerprint
from ozaki.hooks.routes import ROUTES, SWITCHED_OFF, Place, Route
from ozaki.hooks.startup.ozaki_import_watch import ImportWatch
from ozaki.hooks.startup.ozaki_jax_hook import OLDEST_JAX
from ozaki.hooks.xla.warning import warn_once

# This lock guards all that a patch changes. A fork waits for it, or the child could find it held for ever.
patch_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=patch_lock.acquire, after_in_parent=patch_lock.release, after_in_child=patch_lock.release
    )

_thread = threading.local()
_open_patches = 0
_patched_libraries: set[str] = set()
_undo = ExitStack()


@contextmanager
def redirected(options: Mapping[str, object]) -> Iterator[None]:
    """Keeps the libraries' functions replaced, and the options in force on every thread, for a block.

    Blocks may overlap, on any threads.
    """
    try:
        with process_wide(options), _replaced():
            _keep_jax_programs_apart()
            yield
    finally:
        _keep_jax_programs_apart()


@contextmanager
def _replaced() -> Iterator[None]:
    """Keeps the libraries' functions replaced for a block."""
    global _open_patches
    with patch_lock:
        _open_patches += 1
        if _open_patches == 1:
            _watch.start()
    try:
        _watch.catch_up()
        yield
    finally:
        with patch_lock:
            _open_patches -= 1
            if _open_patches == 0:
                _watch.stop()
                _undo.close()
                _patched_libraries.clear()
                _forget_blas_lookups()


def _patch_library(library: str) -> None:
    """Replaces the functions of one imported library, unless that is done already or no patch is open."""
    # Names are resolved outside the lock, because that imports, and an import can be waiting for the lock.
    routes, switches = ROUTES[library], SWITCHED_OFF.get(library, [])
    owners = {place: pkgutil.resolve_name(place.owner) for place in (*routes, *switches)}
    with patch_lock:
        if not _open_patches or library in _patched_libraries:
            return
        _patched_libraries.add(library)
        for place, route in routes.items():
            original = getattr(owners[place], place.name, None)
            if original is not None:  # Releases of a library differ in their private names.
                UNPATCHED[place] = original
                _undo.callback(UNPATCHED.pop, place)
                _set_until_undone(owners[place], place.name, _RoutedFunction(original, route, place))
        for place in switches:
            _set_until_undone(owners[place], place.name, None)
        _forget_blas_lookups()


def _patch_jax() -> None:
    """Intercepts JAX's lowering, unless that is done already, no patch is open, or JAX is too old."""
    if getattr(sys.modules["jax"], "__version_info__", ()) < OLDEST_JAX:
        return
    try:
        from ozaki.hooks.xla import patching
    except Exception as error:
        if is_interruption(error):
            raise
        warn_once(f"JAX is left alone, since its internals have changed ({error!r})")
        return
    with patch_lock:
        if _open_patches and "jax" not in _patched_libraries:
            _patched_libraries.add("jax")
            _undo.callback(patching.start())
            _keep_jax_programs_apart()


def _keep_jax_programs_apart() -> None:
    """Makes JAX reuse only the programs that it compiled under the same patches as are open now."""
    with patch_lock:
        if set_key := getattr(sys.modules.get("ozaki.hooks.xla.patching"), "set_key", None):
            set_key(process_wide_fingerprint() if "jax" in _patched_libraries else None)


_watch = ImportWatch([*ROUTES, "jax"], lambda name: _patch_jax() if name == "jax" else _patch_library(name))


def _set_until_undone(owner: object, name: str, value: object) -> None:
    """Sets an attribute of a module or a class, and arranges to restore it when the last patch ends."""
    if name in vars(owner):
        _undo.callback(setattr, owner, name, vars(owner)[name])
    else:  # The attribute is missing or inherited, as the methods of CuPy's arrays are.
        _undo.callback(delattr, owner, name)
    setattr(owner, name, value)


class _RoutedFunction:
    """Stands in for a library's function. Each call goes to a route, or failing that to the original."""

    def __init__(self, original: Callable[..., object], route: Route, place: Place) -> None:
        self._original, self._route = original, route
        functools.update_wrapper(self, original, updated=())
        self.__module__, self.__qualname__ = place.owner, place.name  # Pickle looks for the function there.

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        # A reference taken inside the block outlives it, and from then on must act as the original.
        if _open_patches and not getattr(_thread, "inside_route", False):
            try:
                _thread.inside_route = True
                result = self._route(*args, **kwargs)
            finally:
                _thread.inside_route = False
            if result is not NotImplemented:
                return result
        return self._original(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., object]:
        """Makes the function a method only if the original would become one."""
        binds = instance is not None and hasattr(type(self._original), "__get__")
        return types.MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> object:
        """Returns the original's attributes, such as the `_cpointer` by which compiled code calls SciPy."""
        return getattr(self._original, name)

    def __reduce__(self) -> str:
        """Pickles the function by its name, as the original is."""
        return self.__qualname__


def _forget_blas_lookups() -> None:
    """Empties the cache of SciPy's `get_blas_funcs`, which would go on handing out the earlier functions."""
    get_blas_funcs = getattr(sys.modules.get("scipy.linalg.blas"), "get_blas_funcs", None)
    getattr(get_blas_funcs, "memo", {}).clear()
