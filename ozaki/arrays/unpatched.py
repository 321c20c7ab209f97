"""The registry of the functions that `ozaki.patch` has replaced, through which ozaki can still call them."""

from collections.abc import Callable
from types import ModuleType

from ozaki.core.layout import Array

# This maps (module name, function name) to the original function, for as long as that is replaced.
UNPATCHED: dict[tuple[str, str], Callable[..., Array]] = {}


def unpatched(module: ModuleType, name: str) -> Callable[..., Array]:
    """Returns a module's own function of this name, even while `ozaki.patch` has replaced it."""
    return UNPATCHED.get((module.__name__, name)) or getattr(module, name)
