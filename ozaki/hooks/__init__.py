"""Send the matrix products of SciPy, PySCF and CuPy to ozaki, with no change to the calling code."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Unpack

from ozaki.core.settings import Options, process_wide
from ozaki.hooks.redirection import redirected
from ozaki.report import process_wide_records


@contextmanager
def patch(**options: Unpack[Options]) -> Iterator[None]:
    """Send SciPy's, PySCF's and CuPy's matrix products here for a block.

    The patch is process-wide, since PySCF multiplies in background threads: its options, and the records
    open on the thread that entered it, cover every thread. Blocks nest. PySCF and CuPy are not imported,
    and are patched if the block imports them.

    >>> with ozaki.patch(accuracy="normwise"):
    ...     pyscf.cc.CCSD(mean_field).run()
    """
    shutting_down = sys.is_finalizing
    try:
        with process_wide(options), process_wide_records(), redirected():
            yield
    except Exception:
        if not shutting_down():  # a patch never left ends then, when what it would restore is gone
            raise
