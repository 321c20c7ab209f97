"""The one cache, which holds problems, programs and all else that follows from shapes and options alone."""

import functools
from typing import Any

MOST_ENTRIES = 4096

# `cached(build, *arguments)` returns `build(*arguments)`, and remembers the result. `build` must be pure, and
# the arguments must be hashable and hold no array.
cached: Any = functools.lru_cache(MOST_ENTRIES)(lambda build, *arguments: build(*arguments))
