"""Steers the system's cache of mapped model files: it reads ahead what is needed next, and evicts what is not.

Left alone, the system evicts the oldest pages. A job uses its models in a circle, so those are just the ones that it
needs next. Nothing here can change a result, since a page that is missing is read when it is touched.
"""

import math
import threading
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter

import torch
from torch import Tensor

from ..util.pages import Pages

# An SSD needs several requests at once for its full speed. Each reader takes one whole weight, of 26 MB or more.
READERS = 4
POLL_SECONDS = 0.002

Reads = Sequence[Future[None]]


@dataclass(frozen=True)
class Schedule:
    """Says which weights will be read from their files, and which of them may stay in RAM."""

    order: Sequence[Pages] = ()
    """The weights that the card does not hold, in the order of their next use."""
    budget: float = math.inf
    """The most bytes to have in RAM."""
    kept: Collection[Pages] | None = None
    """These are never evicted. With None, nothing is."""
    used_once: Collection[Pages] = ()
    """These will stay on the card after their upload."""


class PageCache:
    """Follows a schedule on threads of its own. All models share one, as they share the RAM."""

    def __init__(self) -> None:
        self.waited = 0.0
        """The seconds for which a device has had nothing to do but to wait for a read."""
        self._schedule = Schedule()
        self._scheduled: set[Pages] = set()
        self._queue: dict[Pages, None] = {}
        self._reads: dict[Pages, Future[None]] = {}
        """The weights that count against the budget, each with the read that brings or has brought it."""
        self._held = 0
        self._running = 0
        self._touched: set[Pages] = set()
        self._lock = threading.RLock()
        self._threads = ThreadPoolExecutor(READERS, thread_name_prefix="wansprint-read")

    def follow(self, schedule: Schedule, in_doubt: Iterable[Pages] = ()) -> None:
        """Replaces the schedule. The weights `in_doubt` are read again, in case another program has pushed them out."""
        with self._lock:
            self._schedule = schedule
            self._scheduled = set(schedule.order)
            wanted = self._affordable()
            for pages in list(self._reads):
                if not pages.is_open:
                    self._forget(pages)
                elif schedule.kept is not None and pages not in wanted:
                    self._evict(pages)
            for pages in wanted.intersection(in_doubt, self._reads):
                self._forget(pages)
            self._queue = dict.fromkeys(pages for pages in schedule.order if pages not in self._reads)
            self._read_ahead()

    def read(self, tensors: Iterable[Tensor]) -> Reads:
        """Starts reading those of an upload's tensors that are on the schedule, before all others."""
        mapped = list(filter(None, map(Pages.of, tensors)))
        with self._lock:
            self._touched.update(mapped)
            return [self._reads.get(pages) or self._start(pages) for pages in mapped if pages in self._scheduled]

    def wait(self, reads: Reads, device: torch.device) -> None:
        """Waits for reads. The time counts only once the device has finished all its work."""
        while not all(read.done() for read in reads):
            is_idle = device.type != "cuda" or torch.cuda.current_stream(device).query()
            started = perf_counter()
            wait(reads, POLL_SECONDS)
            if is_idle:
                self.waited += perf_counter() - started

    def uploaded(self, tensors: Iterable[Tensor]) -> None:
        """Evicts those that the card now keeps, and those that were read although the budget was spent."""
        with self._lock:
            schedule = self._schedule
            if schedule.kept is None:
                return
            for pages in map(Pages.of, tensors):
                is_spare = pages in schedule.used_once or self._held > schedule.budget
                if pages in self._reads and pages not in schedule.kept and is_spare:
                    self._evict(pages)
            self._read_ahead()

    def trim(self) -> None:
        """Trims all that uploads have touched. Until then, Windows counts those pages as RAM that is in use."""
        with self._lock:
            touched = self._touched
            self._touched = set()
        for pages in touched:
            pages.trim()

    def _affordable(self) -> set[Pages]:
        """Returns the kept weights, and as many of the next ones as fit beside them."""
        wanted = set(self._schedule.kept or ())
        room = self._schedule.budget - sum(pages.size for pages in wanted)
        for pages in self._schedule.order:
            if pages not in wanted:
                room -= pages.size
                if room < 0:
                    break
                wanted.add(pages)
        return wanted

    def _read_ahead(self) -> None:
        while self._queue and self._running < READERS:
            pages = next(iter(self._queue))
            if self._schedule.kept is not None and self._held + pages.size > self._schedule.budget:
                break
            self._start(pages)

    def _start(self, pages: Pages) -> Future[None]:
        read = self._threads.submit(self._read, pages)
        self._queue.pop(pages, None)
        self._reads[pages] = read
        self._held += pages.size
        self._running += 1
        return read

    def _read(self, pages: Pages) -> None:
        pages.read()
        with self._lock, suppress(RuntimeError):  # The threads take no more work when Python exits.
            self._running -= 1
            self._read_ahead()

    def _evict(self, pages: Pages) -> None:
        self._forget(pages)
        self._threads.submit(pages.evict)

    def _forget(self, pages: Pages) -> None:
        del self._reads[pages]
        self._held -= pages.size


page_cache = PageCache()
