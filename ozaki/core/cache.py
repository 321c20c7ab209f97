"""The one cache of problems and programs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

MOST_ENTRIES = 4096


class _Cache(Protocol):
    def __call__(self, build: Callable[..., T], *arguments: Any) -> T: ...

    def cache_clear(self) -> None: ...


# `cached(build, *arguments)` is `build(*arguments)`, for a pure `build` and arguments that hold no array.
cached: _Cache = functools.lru_cache(MOST_ENTRIES)(lambda build, *arguments: build(*arguments))
