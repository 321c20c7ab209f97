"""The memory in which a program and its helper exchange operands. It has no name in any file system."""

import contextlib
import ctypes
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

SPARE_BYTES = 2**28
LEAST_PINNED = 2**25


class SharedMemory:
    """It grows to the largest call, and takes up no memory after `give_back`."""

    def __init__(self) -> None:
        self.file = os.memfd_create("ozaki-operands")
        os.fchmod(self.file, 0o600)
        self.address = self._size = self._filled = self._pinned = 0
        self._map: mmap.mmap | None = None

    def reserve(self, size: int, for_gpu: bool) -> None:
        """Makes so many bytes ready, or raises `MemoryError`.

        Memory that is used a second time is pinned, so that the GPU copies it with no help from the CPU. For
        a single call, pinning would take longer than it saves.
        """
        if size > self._filled:
            # The program may yet have to find as much again, for a result that it has not touched.
            if 2 * size - self._filled + SPARE_BYTES > available_bytes():
                raise MemoryError
            self._grow(size)
        elif for_gpu and size > self._pinned and self._filled >= LEAST_PINNED:
            from cupy.cuda import runtime

            self._unpin()
            with contextlib.suppress(runtime.CUDARuntimeError):  # Pageable memory is only slower.
                runtime.hostRegister(self.address, self._filled, 1)
                self._pinned = self._filled

    def _grow(self, size: int) -> None:
        try:
            os.posix_fallocate(self.file, 0, size)  # A page that is missing later would be a bus error.
            if size > self._size:
                self._unpin()
                self._map, self._size = mmap.mmap(self.file, size), size
                self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        except OSError as error:
            raise MemoryError from error
        self._unpin()
        self._filled = size

    def _unpin(self) -> None:
        if self._pinned:
            from cupy.cuda import runtime

            self._pinned = 0
            runtime.hostUnregister(self.address)

    def give_back(self) -> None:
        self._unpin()
        if self._map:
            self._map.madvise(mmap.MADV_REMOVE)
        self._filled = 0


def available_bytes() -> int:
    """Returns how much more memory the job may take before the kernel would end a process for it."""
    free = 1024 * _numbers(Path("/proc/meminfo"))["MemAvailable"]
    return min([free, *_room_in_control_groups()])


def _room_in_control_groups() -> Iterator[int]:
    """Yields what is left under the limit of each of the job's groups. Cached files can be dropped."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        limit, used = (
            ("memory.limit_in_bytes", "memory.usage_in_bytes")
            if controller
            else ("memory.max", "memory.current")
        )
        for folder in (own := Path("/sys/fs/cgroup", controller, group[1:]), *own.parents):
            with contextlib.suppress(OSError, ValueError):  # Most groups have no limit.
                most, counts = int((folder / limit).read_text()), _numbers(folder / "memory.stat")
                cached = (
                    counts.get(f"total_{x}_file", counts.get(f"{x}_file", 0)) for x in ("active", "inactive")
                )
                yield most - int((folder / used).read_text()) + sum(cached)


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"(\w+):? +(\d+)", path.read_text())}
