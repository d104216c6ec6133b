"""A server's peak memory, seen from outside, and a cap on it."""

import mmap
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from torch import Tensor

from harness.server import Server


def vram_in_use() -> int:
    """On the whole card, so it counts what torch's allocator does not see."""
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return total - free


class Peaks:
    """VRAM above `idle`, and RAM that no file backs, in GiB."""

    def __init__(self, process: psutil.Process, idle: int) -> None:
        self.vram = self.private_ram = 0.0
        self._process, self._idle, self._done = process, idle, threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> "Peaks":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._done.wait(0.02):
            self.vram = max(self.vram, (vram_in_use() - self._idle) / 2**30)
            self.private_ram = max(self.private_ram, self._private_bytes() / 2**30)

    def _private_bytes(self) -> int:
        if psutil.WINDOWS:
            return self._process.memory_info().private
        status = Path(f"/proc/{self._process.pid}/status").read_text().splitlines()
        # Pinned memory counts as shared memory.
        return 1024 * sum(int(line.split()[1]) for line in status if line.startswith(("RssAnon", "RssShmem")))


def unload(server: Server) -> None:
    server.request("/free", {"unload_models": True})
    time.sleep(2)


@contextmanager
def card_of(gib: int | None, idle: int) -> Iterator[int]:
    """Holds the rest of the card, and yields those bytes. A cap includes the CUDA context. None is the whole card."""
    has_card = torch.cuda.is_available()
    size = torch.cuda.mem_get_info()[1] - idle - (gib << 30) if has_card and gib else 0
    ballast = torch.empty(size, dtype=torch.uint8, device="cuda" if has_card else "cpu")
    try:
        yield size
    finally:
        del ballast
        torch.cuda.empty_cache()


@contextmanager
def capped(server: Server, gib: int | None, idle: int) -> Iterator[Peaks]:
    """Shrinks the card under a running server."""
    unload(server)
    with card_of(gib, idle) as held, Peaks(server.process, idle + held) as peaks:
        yield peaks


def ram_ballast(free_gib: float) -> Tensor:
    """Returns a tensor that holds all of the available RAM but that much. It needs Linux, with no swap."""
    size = max(mmap.PAGESIZE, psutil.virtual_memory().available - int(free_gib * 2**30))
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8).fill_(1)


def read_into_cache(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass


def read_from_disk() -> int:
    """Returns the bytes that the whole machine has read since it started."""
    return psutil.disk_io_counters().read_bytes
