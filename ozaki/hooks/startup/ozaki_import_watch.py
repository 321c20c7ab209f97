"""Calls a function as soon as the program has imported a module, without being the one to import it."""

import sys

TYPE_CHECKING = False  # Importing this from `typing` would load that module at start-up.
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ImportWatch:
    """Calls `imported(name)` after each of `names` is imported, between `start` and `stop`.

    It learns of imports by being the first finder on `sys.meta_path`.
    """

    def __init__(self, names: "Collection[str]", imported: "Callable[[str], None]") -> None:
        self._names, self._imported = names, imported

    def start(self) -> None:
        """Starts watching for imports."""
        # The list is replaced, not changed, since an import on another thread may be part-way along it.
        sys.meta_path = [self, *sys.meta_path]

    def stop(self) -> None:
        """Stops watching for imports."""
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def catch_up(self) -> None:
        """Calls `imported` for the watched modules that were imported before `start`."""
        for name in self._names:
            if sys.modules.get(name) is not None:
                __import__(name)  # This waits if another thread is still importing it.
                self._imported(name)

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        """Has the later finders find a watched module, and wraps its loader to learn when it has run."""
        finders = sys.meta_path
        if name not in self._names or self not in finders:
            return None
        for finder in finders[finders.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _ReportingLoader(spec, self._imported)  # type: ignore[assignment]
                return spec
        return None


class _ReportingLoader:
    """Stands in for a module's loader, and calls `imported(name)` once the module has run."""

    def __init__(self, spec: "ModuleSpec", imported: "Callable[[str], None]") -> None:
        self._spec, self._imported = spec, imported
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        """Runs the module with its own loader, and then reports the import."""
        module.__loader__ = self._spec.loader = self._loader  # This leaves no trace in the module.
        self._loader.exec_module(module)
        self._imported(self._spec.name)
