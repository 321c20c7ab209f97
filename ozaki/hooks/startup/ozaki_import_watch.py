"""Hears of a module's import as soon as it ends, without being the one to import it."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ImportWatch:
    """A finder that calls `imported(name)` after each of `names` is imported, between `start` and `stop`."""

    def __init__(self, names: "Collection[str]", imported: "Callable[[str], None]") -> None:
        self._names, self._imported = names, imported

    # sys.meta_path is replaced, not changed: an import on another thread may be part-way along it.
    def start(self) -> None:
        sys.meta_path = [self, *sys.meta_path]

    def stop(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def catch_up(self) -> None:
        """Makes the call for the modules that were imported before `start`."""
        for name in self._names:
            if sys.modules.get(name) is not None:
                __import__(name)  # This waits if another thread is still importing it.
                self._imported(name)

    def find_spec(self, name: str, path: "Sequence[str] | None", target: "Any" = None) -> "ModuleSpec | None":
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
    def __init__(self, spec: "ModuleSpec", imported: "Callable[[str], None]") -> None:
        self._spec, self._imported = spec, imported
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._spec.loader = self._loader  # This leaves no trace in the module.
        self._loader.exec_module(module)
        self._imported(self._spec.name)
