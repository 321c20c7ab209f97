"""Sends the matrix products of other libraries to ozaki, with no change to the calling code.

`patch` does so by replacing Python functions, and `preload/` by catching calls to compiled libraries. Both
reach JAX through `xla/`.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Unpack

from ozaki.api.frameworks.compilers import traced_apart
from ozaki.core.settings import Options
from ozaki.hooks.redirection import redirected
from ozaki.report import patching_threads

if "libozaki" in os.environ.get("LD_PRELOAD", ""):  # This is so under `ozaki run`, and after `ozaki env`.
    from ozaki.hooks import meter

    meter.install()


@contextmanager
def patch(**options: Unpack[Options]) -> Iterator[None]:
    """Sends other libraries' matrix products to ozaki for a block.

    It covers the products of SciPy, PySCF and CuPy, NumPy's large solves, and JAX's products and solvers.
    The patch is process-wide, since PySCF multiplies in background threads: its options, and the records
    open on the thread that entered it, cover every thread. Blocks nest. PySCF, CuPy and JAX are not
    imported, and are patched if the block imports them.

    >>> with ozaki.patch(accuracy="normwise"):
    ...     pyscf.cc.CCSD(mean_field).run()
    """
    # A patch that is never left ends at shutdown, when globals are gone. So the clean-up uses local names.
    is_shutting_down, threads = sys.is_finalizing, patching_threads
    thread = threading.get_ident()
    threads.append(thread)
    try:
        with redirected(options), traced_apart():
            yield
    except Exception:
        if not is_shutting_down():  # At shutdown, what the patch would restore may be gone.
            raise
    finally:
        threads.remove(thread)
