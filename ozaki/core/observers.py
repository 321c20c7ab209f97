"""The hook through which `ozaki run` counts and times the work that a program gives to ozaki itself."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from ozaki.core.context import Context
from ozaki.core.settings import Settings

_UNOBSERVED = nullcontext()

# It is given each product, group of products or solver's task, and returns a block for that to run in.
observer: Callable[[object, Context, Settings], AbstractContextManager[object]] | None = None


def observed(work: object, context: Context, settings: Settings) -> AbstractContextManager[object]:
    """Returns the block in which a piece of work must run, so that any observer sees it."""
    return observer(work, context, settings) if observer else _UNOBSERVED
