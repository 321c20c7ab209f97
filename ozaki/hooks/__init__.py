"""Send the matrix products of SciPy, PySCF and CuPy to ozaki, with no change to the calling code."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Unpack

from ozaki.api.frameworks.compilers import forget_traces, traced_apart
from ozaki.core.settings import Options, process_wide
from ozaki.hooks.redirection import redirected
from ozaki.report import threads_hearing_all

if "libozaki" in os.environ.get("LD_PRELOAD", ""):  # This is so under `ozaki run`, and after `ozaki env`.
    from ozaki.hooks import meter

    meter.install()


@contextmanager
def patch(**options: Unpack[Options]) -> Iterator[None]:
    """Send SciPy's, PySCF's and CuPy's matrix products, and NumPy's large solves, here for a block.

    The patch is process-wide, since PySCF multiplies in background threads: its options, and the records
    open on the thread that entered it, cover every thread. Blocks nest. PySCF and CuPy are not imported,
    and are patched if the block imports them.

    >>> with ozaki.patch(accuracy="normwise"):
    ...     pyscf.cc.CCSD(mean_field).run()
    """
    shutting_down, hearing = sys.is_finalizing, threads_hearing_all
    hearing.append(thread := threading.get_ident())
    try:
        with ExitStack() as after, process_wide(options), redirected(), traced_apart():
            if options:
                forget_traces()
                after.callback(forget_traces)
            yield
    except Exception:
        if not shutting_down():  # a patch never left ends then, when what it would restore is gone
            raise
    finally:
        hearing.remove(thread)
