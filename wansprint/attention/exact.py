"""Exact attention, on the fastest of SDPA's kernels that gives the right numbers on this card."""

import functools
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..numerics import relative_error

KERNELS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}
PROBE_HEADS = 8
# No multiple of a tile, and long enough to fill a large card.
PROBE_TOKENS = 8191
# A later kernel must win by this factor, so that timing noise does not change the video from one start to the next.
CLEAR_WIN = 1.1


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    """q [L, C], k and v [S, C] -> [L, C]"""
    q, k, v = (t.unflatten(-1, (heads, -1)).transpose(0, 1)[None] for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)


def preferring(kernels: Sequence[str]) -> AbstractContextManager[object]:
    """Inside, `attend` takes the first of these that accepts its shapes. With none, torch chooses."""
    if not kernels:
        return nullcontext()
    return sdpa_kernel([*(KERNELS[name] for name in kernels), SDPBackend.MATH], set_priority=True)


def working_kernels(device: torch.device, dtype: torch.dtype, head_size: int) -> tuple[str, ...]:
    """In a fixed order, which makes it fit for a cache key."""
    return tuple(_probe(device, dtype, head_size))


def fastest_kernels(device: torch.device, dtype: torch.dtype, head_size: int) -> tuple[str, ...]:
    seconds = _probe(device, dtype, head_size)
    return tuple(sorted(seconds, key=lambda name: seconds[name] * CLEAR_WIN ** list(KERNELS).index(name)))


@functools.cache
def _probe(device: torch.device, dtype: torch.dtype, head_size: int) -> dict[str, float]:
    """The time of each kernel that works. Only CUDA has a choice."""
    if device.type != "cuda":
        return {}
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = torch.randn(3, PROBE_TOKENS, PROBE_HEADS * head_size, generator=generator, device=device, dtype=dtype)
    with sdpa_kernel(SDPBackend.MATH):
        last_rows = attend(q[-128:].float(), k.float(), v.float(), PROBE_HEADS)
    seconds = {}
    for name, backend in KERNELS.items():
        try:
            with sdpa_kernel(backend):
                out = attend(q, k, v, PROBE_HEADS)
                if out.isfinite().all() and relative_error(out[-128:], last_rows) < 0.02:
                    seconds[name] = min(_time(q, k, v) for _ in range(5))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            continue
    return seconds


def _time(q: Tensor, k: Tensor, v: Tensor) -> float:
    torch.cuda.synchronize(q.device)
    start = time.perf_counter()
    attend(q, k, v, PROBE_HEADS)
    torch.cuda.synchronize(q.device)
    return time.perf_counter() - start
