"""Tries a backend on this device: whether it gives the right numbers, and how long it takes."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..kernels.select import ProbeResult, selector
from ..util.errors import WanSprintError
from ..util.quality import relative_error
from .backends import Backend, Kind
from .interface import AttentionContext, AttentionSpec

PROBE_HEADS = 3
# No multiple of a tile, and so short that keys of padding would take a tenth of the softmax if they were not masked.
PROBE_TOKENS = 321
# Above these a backend is broken, not merely lossy.
WORST_ERROR = {Kind.EXACT: 0.02, Kind.EIGHT_BIT: 0.08, Kind.SPARSE: 0.08}
# Enough to fill a large card for milliseconds.
TIMED_HEADS, TIMED_TOKENS = 16, 16_381


def probe(backend: Backend, spec: AttentionSpec, backward: bool = False) -> ProbeResult:
    """With `backward`, of the gradients of Q, K and V."""
    if not backend.runs_on(spec.device):
        return ProbeResult(failure=f"it does not run on {spec.device}")
    error = partial(_gradient_error if backward else _error, backend, spec)
    return selector.probe((backend, spec, backward), spec.device, error, WORST_ERROR[backend.kind])


def timings(
    backends: Sequence[Backend], spec: AttentionSpec, check_cancel: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """Seconds by name, on a CUDA device, for backends that passed the probe."""

    def runs() -> dict[str, Callable[[], Tensor]]:
        generator = torch.Generator(spec.device).manual_seed(0)
        shape = (3, TIMED_TOKENS, TIMED_HEADS * spec.head_size)
        q, k, v = torch.randn(shape, generator=generator, device=spec.device, dtype=spec.dtype)
        return {backend.name: partial(backend, q, k, v, TIMED_HEADS, AttentionContext()) for backend in backends}

    task = ("attention", spec.dtype, spec.head_size, TIMED_HEADS, TIMED_TOKENS)
    return selector.timings(task, [backend.name for backend in backends], spec.device, runs, check_cancel)


def _gradient_error(backend: Backend, spec: AttentionSpec) -> float:
    """Nodes run under inference_mode, which enable_grad alone does not undo."""
    with torch.inference_mode(False), torch.enable_grad():
        return _error(backend, spec, backward=True)


def _error(backend: Backend, spec: AttentionSpec, backward: bool = False) -> float:
    generator = torch.Generator().manual_seed(0)
    q, k, v, upstream, places = torch.randn(
        5, PROBE_TOKENS, PROBE_HEADS * spec.head_size, generator=generator, device="cpu"
    )
    if backend.kind is Kind.SPARSE:  # it counts on tokens that attend to their neighbours, as a video's do
        q, k = (t + places[torch.arange(PROBE_TOKENS) // 64] for t in (q, k))
    inputs = [t.to(spec.device, spec.dtype).requires_grad_(backward) for t in (q, k, v)]
    precise = [t.detach().to("cpu", torch.float32, copy=True).requires_grad_(backward) for t in inputs]
    actual = backend(inputs[0], inputs[1], inputs[2], PROBE_HEADS, AttentionContext())
    expected = _by_definition(*precise)
    if (actual.shape, actual.dtype) != (expected.shape, spec.dtype):
        raise WanSprintError(f"it returns {actual.dtype} {list(actual.shape)} for {spec.dtype} {list(expected.shape)}")
    if backward:
        actual = torch.stack(torch.autograd.grad(actual, inputs, upstream.to(actual)))
        expected = torch.stack(torch.autograd.grad(expected, precise, upstream))
    return relative_error(actual.detach().cpu(), expected.detach())


def _by_definition(*qkv: Tensor) -> Tensor:
    q, k, v = (t.unflatten(-1, (PROBE_HEADS, -1)).transpose(0, 1) for t in qkv)
    return ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(0, 1).flatten(1)
