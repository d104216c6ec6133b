"""Which backend is the fastest on this card.

Backends differ in their last bits, so a timing that came out otherwise after a restart would change the video of a
seed. The timings are therefore kept in the cache folder, a small file each.
"""

import functools
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from ..compile.cache import cache_folder, installed_versions, key_of
from .backends import Backend
from .probe import Site, leaving_no_trace

# Enough to fill a large card for milliseconds.
HEADS, TOKENS = 16, 16_381
# A later row of the table must win by this factor.
CLEAR_WIN = 1.05
LIBRARIES = (
    *("triton", "triton-windows", "xformers", "flash-attn", "flash-attn-3"),
    *("sageattention", "comfy-kitchen", "nvidia-cudnn-frontend"),
)


def fastest(backends: Sequence[Backend], site: Site) -> Backend:
    """Of backends that passed the probe. Only CUDA has a choice worth a timing."""
    best, *rivals = backends
    for rival in rivals if site.device.type == "cuda" else ():
        if seconds(rival, site) * CLEAR_WIN < seconds(best, site):
            best = rival
    return best


@functools.cache
def seconds(backend: Backend, site: Site) -> float:
    facts = (backend.name, site.dtype, site.head_size, HEADS, TOKENS, _machine(site.device))
    path = cache_folder() / f"timing-{key_of(facts)}.txt"
    with suppress(OSError, ValueError):
        if 0 < (stored := float(path.read_text(encoding="ascii"))) < math.inf:
            return stored
    measured = _measure(backend, site)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(repr(measured), encoding="ascii")
    return measured


def _measure(backend: Backend, site: Site) -> float:
    generator, shape = torch.Generator(site.device).manual_seed(0), (3, TOKENS, HEADS * site.head_size)
    q, k, v = torch.randn(shape, generator=generator, device=site.device, dtype=site.dtype)

    def once() -> float:
        torch.cuda.synchronize(site.device)
        start = time.perf_counter()
        backend.attend(q, k, v, HEADS)
        torch.cuda.synchronize(site.device)
        return time.perf_counter() - start

    try:
        with leaving_no_trace(site.device):
            return min(once() for _ in range(4))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # it takes only short inputs
        return math.inf


@functools.cache
def _machine(device: torch.device) -> tuple[object, ...]:
    versions = installed_versions(LIBRARIES)
    kernels = [path.read_bytes() for path in sorted(Path(__file__).with_name("kernels").glob("*.py"))]
    return torch.cuda.get_device_name(device), torch.__version__, versions, kernels
