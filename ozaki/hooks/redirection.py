"""Put the routes in place of other libraries' functions while any patch is open, and put those back after."""

import functools
import os
import pkgutil
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from scipy.linalg.blas import get_blas_funcs

from ozaki.arrays.unpatched import UNPATCHED
from ozaki.hooks.routes import ROUTES, SWITCHED_OFF, Place, Route
from ozaki.hooks.startup.ozaki_import_watch import ImportWatch

# Guards all that a patch changes. A fork waits for it, or the child could find it held for ever.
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
def redirected() -> Iterator[None]:
    """Keep the routes in place for a block. Blocks may overlap, on any threads."""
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
    # Names are resolved outside the lock, because that imports, and an import can be waiting for the lock.
    routes = [(place, pkgutil.resolve_name(place[0]), route) for place, route in ROUTES[library].items()]
    switches = [(pkgutil.resolve_name(owner), name) for owner, name in SWITCHED_OFF.get(library, ())]
    with patch_lock:
        if not _open_patches or library in _patched_libraries:
            return
        _patched_libraries.add(library)
        for place, owner, route in routes:
            original = getattr(owner, place[1], None)
            if original is not None:  # releases of a library differ in their private names
                UNPATCHED[place] = original
                _undo.callback(UNPATCHED.pop, place)
                _replace(owner, place[1], _Routed(original, route, place))
        for owner, name in switches:
            _replace(owner, name, None)
        _forget_blas_lookups()


_watch = ImportWatch(ROUTES, _patch_library)


def _replace(owner: Any, name: str, value: object) -> None:
    if name in vars(owner):
        _undo.callback(setattr, owner, name, vars(owner)[name])
    else:  # inherited, as the methods of CuPy's arrays are
        _undo.callback(delattr, owner, name)
    setattr(owner, name, value)


class _Routed:
    """Stands in for a library's function. Like that, it becomes a method only if the original would."""

    def __init__(self, original: Callable[..., Any], route: Route, place: Place) -> None:
        self._original, self._route = original, route
        functools.update_wrapper(self, original, updated=())
        self.__module__, self.__qualname__ = place

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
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

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        binds = instance is not None and hasattr(type(self._original), "__get__")
        return types.MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        """Gives the original's attributes, such as the `_cpointer` by which compiled code calls SciPy."""
        return getattr(self._original, name)

    def __reduce__(self) -> str:
        return self.__qualname__


def _forget_blas_lookups() -> None:
    """`get_blas_funcs` remembers the functions that it has handed out."""
    getattr(get_blas_funcs, "memo", {}).clear()
