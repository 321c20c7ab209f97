"""The pool of stream-ordered memory from which caught calls take their scratch.

The driver takes back what lies idle in it when the program needs the memory.
"""

import functools
import sys

from cupy.cuda import runtime


@functools.cache
def of(device: int) -> int:
    """Returns the current GPU's pool, which keeps up to a quarter of the card until it is trimmed."""
    kind = (
        runtime.cudaMemAllocationTypePinned,
        runtime.cudaMemHandleTypeNone,
        runtime.cudaMemLocationTypeDevice,
    )
    pool = runtime.memPoolCreate(runtime.MemPoolProps(*kind, device))
    runtime.memPoolSetAttribute(pool, runtime.cudaMemPoolAttrReleaseThreshold, runtime.memGetInfo()[1] // 4)
    return pool


def idle_bytes(pool: int) -> int:
    """Returns how much a pool can hand out before it has to grow."""
    reserved = runtime.memPoolGetAttribute(pool, runtime.cudaMemPoolAttrReservedMemCurrent)
    return reserved - runtime.memPoolGetAttribute(pool, runtime.cudaMemPoolAttrUsedMemCurrent)


class Allocation:
    """Memory of a pool, which is freed in the stream's order when nothing refers to it."""

    address = 0  # It stays 0 if the allocation fails, so that nothing is freed.

    def __init__(self, pool: int, size: int, stream: int) -> None:
        self._stream = stream
        self.address = runtime.mallocFromPoolAsync(size, pool, stream)

    def __del__(self) -> None:
        if self.address and not sys.is_finalizing():  # By then the stream may be gone.
            runtime.freeAsync(self.address, self._stream)
