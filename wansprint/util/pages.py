"""Asks Linux or Windows to read, trim or evict the pages of a mapped file.

Each call is advice: it changes no byte, and a system that refuses it only reads the pages later. No call touches the
memory itself, since ComfyUI on Windows may unmap a file for a moment at any time.
"""

import ctypes
import functools
import mmap
import sys
import weakref
from contextlib import suppress
from ctypes import c_size_t, c_void_p
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
from torch import Tensor

# These are Linux's numbers, which Python does not name. The last one needs Linux 5.14.
MADV_HUGEPAGE = 14
MADV_PAGEOUT = 21
MADV_POPULATE_READ = 22
THIS_PROCESS = c_void_p(-1)
CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Pages:
    """The memory of one mapped tensor. It does not keep the file open, and does nothing once that is closed."""

    address: int
    size: int
    storage: "weakref.ref[torch.UntypedStorage]" = field(compare=False)

    @staticmethod
    def of(tensor: Tensor) -> "Pages | None":
        """Returns None for a tensor that torch has allocated. Only memory that it was lent cannot be resized."""
        tensor = getattr(tensor, "_qdata", tensor)  # comfy-kitchen's tensors wrap their codes
        if not tensor.is_cpu or not tensor.is_contiguous() or tensor.untyped_storage().resizable():
            return None
        return Pages(tensor.data_ptr(), tensor.nbytes, weakref.ref(tensor.untyped_storage()))

    @property
    def is_open(self) -> bool:
        return self.storage() is not None

    def read(self) -> None:
        """Reads the pages into RAM in large requests. A page fault would read little at a time."""
        if sys.platform == "win32":
            self._call("PrefetchVirtualMemory", THIS_PROCESS, c_size_t(1), (c_size_t * 2)(self.address, self.size), 0)
        elif sys.platform == "linux":
            self._advise(MADV_HUGEPAGE)
            self._advise(MADV_POPULATE_READ)

    def trim(self) -> None:
        """Takes the pages out of the working set on Windows. They stay cached, and count as free RAM again.

        ComfyUI remaps a file for that, which would crash a thread that is reading it.
        """
        if sys.platform == "win32":
            self._call("VirtualUnlock", c_void_p(self.address), c_size_t(self.size))

    def evict(self) -> None:
        """Gives the RAM back, so that the system need not take other pages. Windows has no way but to trim."""
        self.trim()
        if sys.platform == "linux":
            self._advise(MADV_PAGEOUT)

    def _advise(self, advice: int) -> None:
        before = self.address % mmap.PAGESIZE
        self._call("madvise", c_void_p(self.address - before), c_size_t(self.size + before), advice)

    def _call(self, function: str, *arguments: object) -> None:
        storage = self.storage()  # It keeps the file mapped during the call.
        if storage is not None:
            getattr(_system_library(), function)(*arguments)


@functools.cache
def _system_library() -> ctypes.CDLL:
    return ctypes.CDLL("kernel32" if sys.platform == "win32" else None)


def available_ram() -> int:
    """Returns the bytes that are free or only cache files. In a container, its own limit counts too."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # A container with no limit has the word "max" there.
        limit = int((CGROUP / "memory.max").read_text())
        used = dict(map(str.split, (CGROUP / "memory.stat").read_text().splitlines()))
        return min(available, limit - int(used["anon"]) - int(used["shmem"]))
    return available
