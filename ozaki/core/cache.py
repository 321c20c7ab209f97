"""The one cache of problems and programs."""

import functools
from typing import Any

MOST_ENTRIES = 4096

# `cached(build, *arguments)` is `build(*arguments)`, for a pure `build` and arguments that hold no array.
cached: Any = functools.lru_cache(MOST_ENTRIES)(lambda build, *arguments: build(*arguments))
