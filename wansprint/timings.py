"""Timings that decide between kernels.

Kernels differ in their last bits, so a timing that came out otherwise after a restart would change the video of a
seed. The timings are therefore kept in the cache folder, a small file each.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from .compile.cache import cache_folder, key_of


def kept_seconds(facts: object, measure: Callable[[], float]) -> float:
    path = cache_folder() / f"timing-{key_of(facts)}.txt"
    with suppress(OSError, ValueError):
        if 0 < (stored := float(path.read_text(encoding="ascii"))) < math.inf:
            return stored
    measured = measure()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(repr(measured), encoding="ascii")
    return measured


def least_seconds(run: Callable[[], object], device: torch.device) -> float:
    def once() -> float:
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        run()
        torch.cuda.synchronize(device)
        return time.perf_counter() - start

    return min(once() for _ in range(4))
