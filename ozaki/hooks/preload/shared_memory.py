"""Manages the memory in which a program and its helper exchange operands."""

import contextlib
import ctypes
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

SPARE_BYTES = 2**28  # A call is refused unless it leaves the job so much memory.
LEAST_PINNED = 2**25  # Fewer bytes than this are never pinned.
_CLOSE_ON_EXEC = 1  # This is MFD_CLOEXEC.


def anonymous_file(name: str) -> int:
    """Returns the descriptor of a new file in memory, which only this user can open.

    It asks the C library, because conda-forge's Python is built without `os.memfd_create`.
    """
    file = ctypes.CDLL(None, use_errno=True).memfd_create(os.fsencode(name), _CLOSE_ON_EXEC)
    if file < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    os.fchmod(file, 0o600)
    return file


class SharedMemory:
    """Holds an anonymous file, which the helper and the program both map and no file system names.

    It grows to the size of the largest call, and takes up no memory after `give_back`.
    """

    def __init__(self) -> None:
        self.file = anonymous_file("ozaki-operands")
        self.address = 0
        self._mapped_bytes = 0
        self._allocated_bytes = 0  # So much of the mapping has pages behind it.
        self._pinned_bytes = 0
        self._map: mmap.mmap | None = None

    def reserve(self, size: int, for_gpu: bool) -> None:
        """Makes so many bytes ready, or raises `MemoryError`.

        Memory that is used a second time is pinned, so that the GPU copies it with no help from the CPU. For
        a single call, pinning would take longer than it saves.
        """
        if size > self._allocated_bytes:
            # The program may yet have to find as much again, for a result that it has not touched.
            if 2 * size - self._allocated_bytes + SPARE_BYTES > available_bytes():
                raise MemoryError
            self._grow(size)
        elif for_gpu and size > self._pinned_bytes and self._allocated_bytes >= LEAST_PINNED:
            from cupy.cuda import runtime

            self._unpin()
            with contextlib.suppress(runtime.CUDARuntimeError):  # Pageable memory is only slower.
                runtime.hostRegister(self.address, self._allocated_bytes, 1)
                self._pinned_bytes = self._allocated_bytes

    def _grow(self, size: int) -> None:
        """Allocates pages for `size` bytes, and maps the file anew if the mapping is too short."""
        try:
            os.posix_fallocate(self.file, 0, size)  # A page that is missing later would be a bus error.
            if size > self._mapped_bytes:
                self._unpin()
                self._map, self._mapped_bytes = mmap.mmap(self.file, size), size
                self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        except OSError as error:
            raise MemoryError from error
        self._unpin()
        self._allocated_bytes = size

    def _unpin(self) -> None:
        """Makes the memory pageable again, if CUDA has pinned it."""
        if self._pinned_bytes:
            from cupy.cuda import runtime

            self._pinned_bytes = 0
            runtime.hostUnregister(self.address)

    def give_back(self) -> None:
        """Returns every page to the system, and keeps the mapping for the next call."""
        self._unpin()
        if self._map:
            self._map.madvise(mmap.MADV_REMOVE)
        self._allocated_bytes = 0


def available_bytes() -> int:
    """Returns how much more memory the job may take before the kernel would end a process for it."""
    free = 1024 * _read_counters(Path("/proc/meminfo"))["MemAvailable"]
    return min([free, *_bytes_left_in_control_groups()])


def _bytes_left_in_control_groups() -> Iterator[int]:
    """Yields the memory left under the limit of each control group that the job is in, or is nested in.

    Cached files count as free memory, since the kernel can drop them.
    """
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller:  # Only version 1 of control groups names the controller.
            limit_file, usage_file = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            limit_file, usage_file = "memory.max", "memory.current"
        own_folder = Path("/sys/fs/cgroup", controller, group.removeprefix("/"))
        for folder in own_folder, *own_folder.parents:
            with contextlib.suppress(OSError, ValueError):  # Most groups have no limit.
                limit = int((folder / limit_file).read_text())
                counters = _read_counters(folder / "memory.stat")
                cached = sum(
                    counters.get(f"total_{name}", counters.get(name, 0))
                    for name in ("active_file", "inactive_file")
                )
                yield limit - int((folder / usage_file).read_text()) + cached


def _read_counters(path: Path) -> dict[str, int]:
    """Returns the numbers in a kernel file that has a name and a number on each line."""
    return {name: int(number) for name, number in re.findall(r"(\w+):? +(\d+)", path.read_text())}
