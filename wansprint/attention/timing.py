"""Which backend is the fastest on this card."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import torch

from ..compile.cache import installed_versions
from ..timings import kept_seconds, least_seconds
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
    return kept_seconds(facts, lambda: _measure(backend, site))


def _measure(backend: Backend, site: Site) -> float:
    generator, shape = torch.Generator(site.device).manual_seed(0), (3, TOKENS, HEADS * site.head_size)
    q, k, v = torch.randn(shape, generator=generator, device=site.device, dtype=site.dtype)
    try:
        with leaving_no_trace(site.device):
            return least_seconds(lambda: backend.attend(q, k, v, HEADS), site.device)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # it takes only short inputs
        return math.inf


@functools.cache
def _machine(device: torch.device) -> tuple[object, ...]:
    versions = installed_versions(LIBRARIES)
    kernels = [path.read_bytes() for path in sorted(Path(__file__).with_name("kernels").glob("*.py"))]
    return torch.cuda.get_device_name(device), torch.__version__, versions, kernels
